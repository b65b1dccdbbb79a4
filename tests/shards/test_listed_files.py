"""Reading sets of format 3, whose payloads lie in loose files, long recordings or Snappy blocks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from benchmarks.range_server import web_server
from support.in_place import loose_rows, snappy_rows, write_set
from support.sets import RATE, ids, imprint, lengths, loader, make_corpus, signal, write_manifest

import streamload
from streamload.cli import main
from streamload.shards.format.file_table import Place
from streamload.shards.reader import SetReader
from streamload.storage.location import Location

SECONDS = dict(zip((f"utt{n:04d}" for n in range(60)), lengths(60, 0.2, 1.5)))


def segment_rows(files, recording, url=None):
    """Writes the files as one recording, with a pause after each."""
    parts = [soundfile.read(file, dtype="float32")[0] for file in files]
    soundfile.write(recording, np.concatenate([np.append(part, np.zeros(800)) for part in parts]), RATE, "PCM_16")
    starts, data = np.cumsum([0] + [len(part) + 800 for part in parts]).tolist(), recording.read_bytes()
    place = Place(url or str(recording), file_size=len(data))
    return [(file.stem, data, place, start, len(part)) for file, start, part in zip(files, starts, parts)]


def make_set(folder, kind, url=None):
    """The set, and the file that holds the sample utt0007."""
    corpus = make_corpus(folder / "corpus", SECONDS.values(), suffix="flac").parent
    files = sorted(corpus.glob("*.flac"))
    if kind == "loose":
        return write_set(folder / "set", loose_rows(files, url)), files[7]
    file = corpus / ("all.parquet" if kind == "snappy" else "all.flac")
    rows = (snappy_rows if kind == "snappy" else segment_rows)(files, file, url and f"{url}/{file.name}")
    for unused in files:
        unused.unlink()
    return write_set(folder / "set", rows), file


def assert_exact(source, names=SECONDS, workers=0, **options):
    batches = list(loader(source, workers, **options))
    assert sorted(ids(batches)) == sorted(names)
    for batch in batches:
        for name, audio, length in zip(batch["id"], batch["audio"], batch["audio_lens"]):
            assert np.array_equal(audio[:length], signal(name, SECONDS[name]))


@pytest.fixture(params=["loose", "segments", "snappy"])
def kind(request):
    return request.param


def test_every_tool_works_on_listed_files(tmp_path, kind):
    shards, _ = make_set(tmp_path, kind)
    assert_exact(shards, workers=2)
    assert streamload.verify(shards, decode=True, jobs=1) == []
    assert np.array_equal(streamload.ShardSet(shards)["utt0007"]["audio"], signal("utt0007", SECONDS["utt0007"]))
    streamload.relabel(shards, tmp_path / "odd", lambda s: s if s["meta"]["number"] % 2 else None)
    streamload.relabel(shards, tmp_path / "even", lambda s: None if s["meta"]["number"] % 2 else s)
    assert_exact(tmp_path / "odd", list(SECONDS)[1::2])
    streamload.convert(tmp_path / "even", tmp_path / "tars", jobs=1)
    streamload.merge([tmp_path / "odd", tmp_path / "tars"], tmp_path / "merged")
    peaks = lambda batch: {"peak": [streamload.Array(np.array([row.max()])) for row in batch["audio"].numpy()]}  # noqa: E731
    streamload.add_fields(tmp_path / "merged", tmp_path / "added", peaks)
    assert_exact(tmp_path / "added")
    assert streamload.verify(tmp_path / "added", jobs=1) == []
    assert streamload.ShardSet(tmp_path / "added")["utt0007"]["peak"] == signal("utt0007", SECONDS["utt0007"]).max()


def test_ranks_resume_on_another_layout_while_the_main_process_opens_nothing(tmp_path, kind, monkeypatch):
    shards, _ = make_set(tmp_path, kind)
    ranks = [loader(shards, 1, rank=rank, world_size=2) for rank in range(2)]
    resumed, opened, real_open = loader(shards, 2), [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest, **more: opened.append(path) or real_open(path, *rest, **more))
    first = [next(iter(rank)) for rank in ranks]
    resumed.load_state_dict(ranks[0].state_dict())
    assert sorted(ids([*first, *resumed])) == list(SECONDS)
    assert not [path for path in opened if str(tmp_path) in str(path)]


def test_snappy_blocks_may_be_literal_or_compressed(tmp_path):
    rng = np.random.default_rng(0)
    sounds = [rng.integers(-top, top, 50_000).astype(np.int16) for top in (30000, 30000, 1, 30000, 1, 1, 30000)]
    files = [tmp_path / f"{number}.wav" for number in range(len(sounds))]
    for file, sound in zip(files, sounds):
        soundfile.write(file, sound, RATE)
    rows = snappy_rows(files, tmp_path / "all.parquet")
    assert {block.size > block.length for _, _, place in rows for block in place.blocks} == {True, False}
    shards = streamload.ShardSet(write_set(tmp_path / "set", rows))
    for number, sound in enumerate(sounds):
        assert np.array_equal(shards[str(number)]["audio"] * 32768, sound)


def spoil(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("damage", [spoil, cut, Path.unlink])
def test_a_file_that_changed_or_went_is_named_or_counted(tmp_path, kind, damage):
    shards, file = make_set(tmp_path, kind)
    damage(file)
    with pytest.raises(streamload.DataError, match=rf"sample \d+ \('utt\d+'\): {file}: "):
        list(loader(shards))
    faults = streamload.verify(shards, jobs=1)
    assert faults and all(str(file) in fault for fault in faults)
    if kind == "loose" or damage is not Path.unlink:
        skipping = loader(shards, on_error="skip")
        left = ids(skipping)
        assert 0 < len(left) == 60 - skipping.stats()["skipped"] < 60
        assert_exact(shards, left, on_error="skip")


def test_verify_finds_a_file_that_has_grown(tmp_path):
    shards, file = make_set(tmp_path, "loose")
    file.write_bytes(file.read_bytes() + b"more")
    (fault,) = streamload.verify(shards, jobs=1)
    assert str(file) in fault


def say_moved(shards, old, new):
    manifest = shards / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"moved":{}', f'"moved":{json.dumps({str(old): str(new)})}'))


def test_a_state_outlives_every_move(tmp_path, kind):
    shards, _ = make_set(tmp_path / "first", kind)
    running = loader(shards)
    batches = iter(running)
    next(batches)
    state, rest = running.state_dict(), list(map(imprint, batches))

    def resumed(source):
        again = loader(source)
        again.load_state_dict(state)
        return list(map(imprint, again))

    (tmp_path / "first").rename(tmp_path / "together")
    assert resumed(tmp_path / "together/set") == rest
    (tmp_path / "together").rename(tmp_path / "first")
    alone = shards.rename(tmp_path / "alone")
    assert resumed(alone) == rest
    corpus = (tmp_path / "first/corpus").rename(tmp_path / "a #1 corpus")
    with pytest.raises(streamload.DataError, match=rf'{tmp_path}/first/corpus/.*missing.*"moved"'):
        resumed(alone)
    say_moved(alone, tmp_path / "first/corpus", corpus)
    assert resumed(alone) == rest
    streamload.relabel(alone, tmp_path / "derived", lambda sample: sample)
    assert resumed(tmp_path / "derived") == rest
    with web_server(corpus) as server:
        say_moved(tmp_path / "derived", corpus, server.url)
        assert resumed(tmp_path / "derived") == rest


def test_a_set_takes_its_own_files_along_and_leaves_the_corpus(tmp_path):
    files = sorted(make_corpus(tmp_path / "corpus", SECONDS.values()).parent.glob("*.wav"))
    (tmp_path / "set").mkdir()
    own = snappy_rows(files[::2], tmp_path / "set/shard-own.arrays")
    write_set(tmp_path / "set", own + loose_rows(files[1::2]), per_shard=60)
    (tmp_path / "far").mkdir()
    assert_exact((tmp_path / "set").rename(tmp_path / "far/moved"))


def test_remote_files_are_read_once_and_then_come_from_the_cache(tmp_path, kind):
    with web_server(tmp_path / "corpus") as server:
        shards, _ = make_set(tmp_path, kind, server.url.replace("//", "//ann:secret@"))
        assert not any(b"secret" in file.read_bytes() for file in shards.iterdir())
        assert_exact(shards, max_duration=60)
        assert server.sent <= 1.05 * sum(file.stat().st_size for file in server.folder.iterdir())
        assert len(server.requests) <= (60 if kind == "loose" else 12)
        assert_exact(shards, cache_dir=tmp_path / "cache")
        server.requests.clear()
        assert_exact(shards, cache_dir=tmp_path / "cache")
        assert not server.requests


def test_several_workers_read_a_small_remote_container_in_runs(tmp_path):
    with web_server(tmp_path / "corpus") as server:
        shards, file = make_set(tmp_path, "snappy", server.url)
        assert_exact(shards, workers=2, max_duration=4)
        assert server.sent <= 1.3 * file.stat().st_size


@pytest.mark.parametrize("number", [0, 31, 59])
def test_one_segment_costs_little_of_its_recording(tmp_path, number):
    with web_server(tmp_path / "corpus") as server:
        shards, recording = make_set(tmp_path, "segments", server.url)
        name = f"utt{number:04d}"
        streamload.relabel(shards, tmp_path / "one", lambda sample: sample if sample["id"] == name else None)
        assert_exact(tmp_path / "one", [name])
        assert server.sent < recording.stat().st_size / 10
        assert next(tmp_path.glob("one/*.idx")).stat().st_size < 450
        with pytest.raises(SystemExit, match="0"):
            main(["export", str(tmp_path / "one"), str(tmp_path / "files"), "--id", name])
        assert server.sent < recording.stat().st_size / 4
    assert np.array_equal(soundfile.read(tmp_path / f"files/{name}.flac")[0], signal(name, SECONDS[name]))


def test_options_give_what_they_give_on_tars(tmp_path, kind):
    shards, _ = make_set(tmp_path, kind)
    for options in ({"crop": 0.3}, {"chunks": streamload.Chunks(0.2, step=0.2)}):
        for batch in loader(shards, **options):
            for name, audio, length in zip(batch["id"], batch["audio"], batch["audio_lens"]):
                whole = signal(name[:7], SECONDS[name[:7]])
                assert audio[:length].numpy().tobytes() in whole.tobytes()
    noisy = [streamload.AddNoise(shards, snr_db=(0, 0), p=1), streamload.Reverb(streamload.ShardSet(shards), p=1)]
    assert len(ids(loader(shards, transforms=noisy))) == 60


SLOW_OPENS = """
import resource, sys, threading, time
import streamload
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
in_turn = []
def delay(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".flac"):
        in_turn.append(threading.current_thread() is threading.main_thread())
        time.sleep(0.005)
sys.addaudithook(delay)
batches = streamload.Loader(streamload.ShardDataset(sys.argv[1], batch_size=2), 0)
print(len({name for batch in batches for name in batch["id"]}), len(in_turn), sum(in_turn))
"""


def test_slow_opens_are_made_ahead_with_few_descriptors(tmp_path):
    files = sorted(make_corpus(tmp_path / "corpus", SECONDS.values(), suffix="flac").parent.glob("*.flac"))
    shards = write_set(tmp_path / "set", loose_rows(files), per_shard=2)
    done = subprocess.run([sys.executable, "-c", SLOW_OPENS, shards], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["60", "60", "8"], done.stderr


def test_remote_files_need_few_descriptors(tmp_path):
    code = (
        "import resource, sys, streamload; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32));"
        "dataset = streamload.ShardDataset(sys.argv[1], batch_size=60, cache_dir=sys.argv[2]);"
        "print([len(batch['id']) for batch in streamload.Loader(dataset, 0)])"
    )
    with web_server(tmp_path / "corpus", latency=0.05) as server:
        command = [sys.executable, "-c", code, make_set(tmp_path, "loose", server.url)[0], tmp_path / "cache"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[60]\n", done.stderr


def test_rows_remember_segments_that_were_left_out(tmp_path):
    (file,) = make_corpus(tmp_path / "corpus", [1.0]).parent.glob("*.wav")
    starts = {"a": 0, "b": 2000, "c": 4000, "d": 6000, "inside_d": 6200, "e": 8000, "f": 10000, "g": 12000}
    rows = [(name, file.read_bytes(), Place(str(file)), start, 1000) for name, start in starts.items()]
    write_set(tmp_path / "all", rows)
    streamload.relabel(tmp_path / "all", tmp_path / "some", lambda s: None if s["id"] == "inside_d" else s)
    streamload.relabel(tmp_path / "some", tmp_path / "fewer", lambda s: None if s["id"] == "f" else s)
    streamload.add_fields(tmp_path / "fewer", tmp_path / "last", lambda batch: {"text": batch["id"]})
    index = SetReader(Location.of(tmp_path / "last")).shard(0).index
    assert index.same_recording.tolist() == [False, True, True, True, True, True]
    assert [name for name, is_set in zip("abcdeg", index.after_left_out) if is_set] == ["d", "e", "g"]
    assert not index.continues.any()


def test_sparse_segments_keep_their_pauses_through_a_pooled_split(tmp_path):
    """The rare value has three neighbouring segments in each recording, and only their blocks are listed."""
    rows = []
    for recording in ("r0", "r1", "r2"):
        soundfile.write(tmp_path / f"{recording}.flac", signal(recording, 80), RATE, "PCM_16")
        for n in range(16):
            times = {"offset": 5 * n, "duration": 1, "lang": "rare" if 7 <= n <= 9 else "usual"}
            rows.append({"id": f"{recording}-{n}", "audio_filepath": f"{recording}.flac", "text": "word"} | times)
    manifest = write_manifest(tmp_path / "all.jsonl", rows)
    streamload.index(manifest, tmp_path / "listed", jobs=1)
    streamload.convert(manifest, tmp_path / "tars", whole_recordings=True, shard_size=1, jobs=1)
    for source in ("listed", "tars"):
        rare = streamload.split(tmp_path / source, tmp_path / f"{source}-by-lang", by="lang")["rare"]
        assert streamload.verify(rare, decode=True, jobs=1) == []
        joined = 0
        for batch in loader(rare, max_duration=30, concat=12):
            for name, audio, length in zip(batch["id"], batch["audio"], batch["audio_lens"]):
                recording, number = name.split("-")
                assert np.array_equal(audio[:length], signal(recording, 80)[int(number) * 5 * RATE :][:length])
                joined += length > RATE
        assert joined
