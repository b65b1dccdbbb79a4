"""One test for each guarantee, through real workers. Guarantee 4 is in test_join.py, and the other files go deeper."""

import json
import multiprocessing
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
from support.sets import RATE, ids, imprint, lengths, loader, make_corpus, make_shards, signal, write_manifest

import streamload

ALL = [f"utt{number:04d}" for number in range(200)]
SECONDS = dict(zip(ALL, lengths(200)))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 3), (3, 2), (8, 1)])
def test_once(shards, ranks, workers):
    batches = [batch for rank in range(ranks) for batch in loader(shards, workers, rank=rank, world_size=ranks)]
    assert sorted(ids(batches)) == ALL
    for batch in batches:
        for name, row, length in zip(batch["id"], batch["audio"].numpy(), batch["audio_lens"].tolist()):
            assert np.array_equal(row[:length], signal(name, SECONDS[name])) and not row[length:].any()


def test_bounded(shards):
    slowed = [streamload.SpeedPerturb((0.7, 1.0, 1.2))]
    for batch in loader(shards, 2, max_duration=4, transforms=slowed):
        assert batch["audio"].numel() <= 4 * RATE
    for batch in loader(shards, max_duration=3.333, transforms=slowed, features=streamload.Fbank()):
        assert batch["features"][..., 0].numel() <= 333
    with pytest.raises(streamload.DataError, match=r"shard-\d+\.tar, sample \d+ \('utt\d+'\).*max_sample_duration=0.9"):
        loader(shards, max_duration=0.9)
    assert ids(loader(shards, max_duration=0.9, max_sample_duration=0.9))
    with pytest.raises(streamload.DataError, match=r"max_sample_duration=0\.84"):
        loader(shards, max_duration=1.2, transforms=slowed)


def test_balanced(tmp_path):
    unequal = make_shards(tmp_path, [0.1] * 200 + [1.0] * 200, shuffle=False)
    ranks = [list(loader(unequal, 2, max_duration=4, rank=rank, world_size=3)) for rank in range(3)]
    audio = [sum(int(batch["audio_lens"].sum()) for batch in batches) for batches in ranks]
    assert max(audio) - min(audio) <= 4 * RATE  # four of the longest samples; see also test_planner.py
    alike = [len({batch["audio"].shape[1] for batch in step}) == 1 for step in zip(*ranks)]
    assert np.mean(alike) > 0.6


def test_repeatable(shards):
    def epoch(number, seed=0, **how):
        augmented = loader(shards, 2, how, seed=seed, transforms=[streamload.SpeedPerturb(), streamload.Gain()])
        augmented.set_epoch(number)
        return list(map(imprint, augmented))

    assert epoch(1) == epoch(1, persistent_workers=True, prefetch_factor=5)
    for other in (epoch(0), epoch(0, seed=1)):
        assert not {frozenset(names) for names, _ in epoch(1)} & {frozenset(names) for names, _ in other}


def test_resumable(shards):
    before = [loader(shards, 2, max_duration=4, rank=rank, world_size=2) for rank in range(2)]
    delivered, rest = [], []
    for rank in (1, 0):
        for step, batch in enumerate(before[rank], 1):
            (delivered if step <= 5 else rest).append(batch)
            if step == 5:
                state = json.dumps(before[rank].state_dict())

    def resume(workers, rank, ranks):
        after = loader(shards, workers, max_duration=4, rank=rank, world_size=ranks)
        after.load_state_dict(json.loads(state))
        return list(after)

    assert len(state) < 1000
    assert list(map(imprint, resume(2, 1, 2) + resume(2, 0, 2))) == list(map(imprint, rest))
    assert sorted(ids(delivered + [batch for rank in range(3) for batch in resume(1, rank, 3)])) == ALL


def test_honest(shards, tmp_path):
    damaged = shutil.copytree(shards, tmp_path / "copy")
    tar = damaged / "shard-000001.tar"
    data = bytearray(tar.read_bytes())
    data[1000] ^= 1
    tar.write_bytes(data)
    victim = data[:100].split(b".")[0].decode()
    with pytest.raises(streamload.DataError, match=rf"shard-000001\.tar, sample 0 \('{victim}'\).*CRC"):
        list(loader(damaged, 2))
    skipping = loader(damaged, 2, on_error="skip")
    assert Counter(ALL) - Counter(ids(skipping)) == {victim: 1}
    assert skipping.stats()["skipped"] == 1


def test_flat(shards):
    """Without an index or a tar, the main process can neither plan nor decode. An audit hook needs a fresh process."""
    process = multiprocessing.get_context("fork").Process(target=_watch_the_main_process, args=(shards,))
    process.start()
    process.join(60)
    assert process.exitcode == 0


def _watch_the_main_process(shards):
    first, second, opened = loader(shards, 2), loader(shards, 3), []
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert second.num_batches() == 1 + len(list(second))
    assert len(second.worst_batches()) == 3
    assert not [path for path in opened if str(shards) in path]
    list(loader(shards, 0))  # which shows that the hook would have seen an index or a tar
    assert {path.rpartition(".")[2] for path in opened if str(shards) in path} >= {"idx", "tar"}


def test_accounted_for(tmp_path):
    folder = make_corpus(tmp_path / "corpus", [2.0]).parent
    rows = [{"wav": "utt0000.wav", "text": f"part {n}", "a": n, "b": n + 1} for n in range(2)]
    source = write_manifest(folder / "m.jsonl", [*rows, rows[0] | {"_skipme": 1}])
    with pytest.raises(streamload.DataError, match=r"m.jsonl:1 .*--start-column and --end-column"):
        streamload.convert(source, tmp_path / "out", id_column="text", text_column="text")
    summary = streamload.convert(source, tmp_path / "out", start_column="a", end_column="b")
    assert summary.left_out == ("rows marked _skipme (1)",)
    second = streamload.ShardSet(tmp_path / "out")["utt0000.wav@1-2"]
    assert second["text"] == "part 1" and np.array_equal(second["audio"], signal("utt0000", 2.0)[RATE:])
