"""Tars that users already have: indexed in place, streamed without an index, and relabelled."""

import gzip
import io
import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
import webdataset
from support.processes import cli
from support.sets import RATE, ids, imprint, lengths, loader, signal

import streamload

SECONDS = {f"u{number:03d}": seconds for number, seconds in enumerate(lengths(120))}


def encoded(samples, container="FLAC", rate=RATE):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, "PCM_16", format=container)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    with webdataset.ShardWriter(str(folder / "train-%03d.tar"), maxcount=25, verbose=0) as sink:
        for name, seconds in SECONDS.items():
            sink.write({"__key__": name, "flac": encoded(signal(name, seconds)), "txt": f"text of {name}"})
    for tar in folder.glob("*.tar"):
        tar.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.read_bytes(), 1))
    return folder


def assert_is_the_corpus(batches):
    assert sorted(ids(batches)) == list(SECONDS)
    for batch in batches:
        assert batch["audio"].numel() <= 8 * RATE
        for name, text, row, length in zip(batch["id"], batch["text"], batch["audio"].numpy(), batch["audio_lens"]):
            assert text == f"text of {name}" and np.array_equal(row[:length], signal(name, SECONDS[name]))


def test_indexed_tars_are_untouched_and_have_the_guarantees(tars, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in tars.iterdir()}
    done = cli("index", f"{tars}/train-{{000..004}}.tar", tmp_path)
    assert "120 samples" in done.stdout and before == {path: path.stat().st_mtime_ns for path in tars.iterdir()}
    assert streamload.verify(tmp_path, decode=True) == []
    delivered = []
    for rank in range(7):
        running = loader(tmp_path, max_duration=2, rank=rank, world_size=7)
        delivered += itertools.islice(running, 2)
    rest = loader(tmp_path, 2)
    rest.load_state_dict(running.state_dict())
    assert_is_the_corpus(delivered + list(rest))


def test_compressed_tars_cannot_be_indexed_but_can_be_converted(tars, tmp_path):
    pattern = f"{tars}/train-{{000..004}}.tar.gz"
    with pytest.raises(streamload.DataError, match="compressed"):
        streamload.index(pattern, tmp_path / "index")
    streamload.convert(pattern, tmp_path / "shards", shard_size=0.3)
    assert_is_the_corpus(list(loader(tmp_path / "shards")))


def test_nemo_rows_that_share_a_member(tmp_path):
    with tarfile.open(tmp_path / "audio_0.tar", "w") as archive:
        data = encoded(signal("long", 3), "FLAC")
        member = tarfile.TarInfo("long.flac")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    names = ["long.flac", "long-sub1.flac", "long-sub2.flac"]
    rows = [
        {"audio_filepath": n, "offset": at, "duration": 1.0, "text": str(at), "shard_id": 0}
        for at, n in enumerate(names)
    ]
    (tmp_path / "tarred_audio_manifest.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    streamload.index(tmp_path / "audio_0.tar", tmp_path / "index")
    assert streamload.verify(tmp_path / "index", decode=True) == []
    for source in (tmp_path / "index", tmp_path / "audio_0.tar"):
        (batch,) = loader(source)
        assert np.array_equal(batch["audio"][np.argsort(batch["text"])].flatten(), signal("long", 3))


def test_the_real_wenet_shard(samples, tmp_path):
    tar = samples / "shards" / "wenet_000000000.tar"
    streamload.index(tar, tmp_path)
    expected = {s["__key__"]: s for s in webdataset.WebDataset(str(tar), shardshuffle=False)}
    for source in (tmp_path, tar):
        (batch,) = loader(source, max_duration=60)
        assert len(batch["id"]) == len(expected) == 2
        for name, text, row, length in zip(batch["id"], batch["text"], batch["audio"], batch["audio_lens"]):
            assert text == expected[name]["txt"].decode().strip()
            assert np.array_equal(row[:length], soundfile.read(io.BytesIO(expected[name]["wav"]), dtype="float32")[0])


@pytest.mark.parametrize(
    "pattern", ["{0}/train-{{000..004}}.tar", "{0}/train-{{000..004}}.tar.gz", "pipe:cat {0}/train-{{000..004}}.tar"]
)
def test_tars_without_an_index_arrive_once(tars, pattern):
    assert_is_the_corpus([b for rank in range(2) for b in loader(pattern.format(tars), 2, rank=rank, world_size=2)])


def test_a_list_of_tars_repeats_and_changes_by_epoch(tars):
    first, second = (loader(sorted(tars.glob("*.tar")), 2, transforms=[streamload.SpeedPerturb()]) for _ in range(2))
    epochs = [list(map(imprint, first)) for _ in range(2)]
    assert epochs[0] == list(map(imprint, second)) and epochs[0] != epochs[1]


def test_replay_resumes_on_the_same_layout_only(tars):
    pattern = f"{tars}/train-{{000..004}}.tar"
    running, batches, states = loader(pattern, 3), [], []
    for batch in running:
        batches.append(imprint(batch))
        states.append(running.state_dict())
    for cut, state in enumerate(states, 1):
        running.load_state_dict(state)
        assert list(map(imprint, running)) == batches[cut:]
    other = loader(pattern, 2)
    other.load_state_dict(states[0])
    with pytest.raises(streamload.DataError, match="streamload index"):
        list(other)
    with pytest.raises(TypeError, match="streamload index"):
        running.num_batches()


def test_more_consumers_than_tars_is_a_warning(tars):
    with pytest.warns(UserWarning, match="2 tars without an index cannot feed 3 workers"):
        assert len(ids(loader(f"{tars}/train-{{000..001}}.tar", 3))) == 50


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_tar_cut_at_a_member_boundary_is_an_error(tars, tmp_path, on_error):
    with tarfile.open(tars / "train-000.tar") as archive:
        boundary = archive.getmembers()[20].offset
    (tmp_path / "cut.tar").write_bytes((tars / "train-000.tar").read_bytes()[:boundary])
    with pytest.raises(streamload.DataError, match=r"cut\.tar"):
        list(loader(tmp_path / "cut.tar", 1, on_error=on_error))


def test_bad_samples_and_mixed_rates_without_an_index(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as sink:
        for name, data in (
            ("good", encoded(signal("a", 1))),
            ("bad", b"junk" * 99),
            ("slow", encoded(signal("a", 1), rate=8000)),
        ):
            sink.write({"__key__": name, "flac": data, "txt": name})
    with pytest.raises(streamload.DataError, match=r"a\.tar, sample 2 \('slow'\).*sample_rate="):
        list(loader(tmp_path / "a.tar"))
    with pytest.raises(streamload.DataError, match=r"a\.tar, sample 1 \('bad'\)"):
        list(loader(tmp_path / "a.tar", sample_rate=RATE))
    skipping = loader(tmp_path / "a.tar", sample_rate=RATE, on_error="skip")
    assert sorted(ids(skipping)) == ["good", "slow"] and skipping.stats()["skipped"] == 1
    assert streamload.index(tmp_path / "a.tar", tmp_path / "index", on_error="skip").skipped == 1


def test_relabel_fixes_text_and_cuts_a_subset_without_audio(shards, tmp_path):
    original = shutil.copytree(shards, tmp_path / "original")
    (tmp_path / "text").write_text("\ufeffutt0001 new words\r\nutt0002\tothers\r\nnobody x\r\n")
    (tmp_path / "keep").write_text("utt0001\nutt0002\nutt0003\n")
    done = cli("relabel", original, tmp_path / "fixed", "--text", tmp_path / "text", "--keep", tmp_path / "keep")
    assert "'nobody'" in done.stderr and not list((tmp_path / "fixed").glob("*.tar"))
    (batch,) = loader(tmp_path / "fixed")
    assert dict(zip(batch["id"], batch["text"])) == {
        "utt0001": "new words",
        "utt0002": "others",
        "utt0003": "word word word word",
    }
    assert streamload.verify(tmp_path / "fixed") == streamload.verify(original) == []
    with pytest.raises(streamload.DataError, match="another folder"):
        streamload.relabel(original, original, lambda label: label, overwrite=True)
    summary = streamload.relabel(original, tmp_path / "long", lambda label: label if label["duration"] > 0.9 else None)
    assert summary.samples == len(ids(loader(tmp_path / "long"))) == sum(s > 0.9 for s in lengths(200))


def test_an_index_beside_its_tars_moves_with_them_and_spares_other_files(tars, tmp_path):
    folder = shutil.copytree(tars, tmp_path / "here", ignore=shutil.ignore_patterns("*.gz"))
    for name in ("notes.unfinished", "shard-000009.idx"):
        (folder / name).write_text("mine")
    with pytest.raises(streamload.DataError, match="another program's index"):
        streamload.index(folder, folder, overwrite=True)
    (folder / "shard-000009.idx").unlink()
    streamload.index(folder, folder)
    assert (folder / "notes.unfinished").exists()
    assert_is_the_corpus(list(loader(folder.rename(tmp_path / "there"))))


def test_a_state_from_other_tars_of_the_same_name_is_refused(tars, tmp_path):
    shutil.copy(tars / "train-001.tar", tmp_path / "train-000.tar")
    with pytest.raises(streamload.DataError, match="data was"):
        loader(tmp_path / "train-000.tar").load_state_dict(loader(tars / "train-000.tar").state_dict())


def test_filters_that_leave_nothing_of_the_tars_are_a_warning(tars):
    with pytest.warns(UserWarning, match="no sample"):
        assert not list(loader(tars / "train-000.tar", min_sample_duration=100))


def test_relabel_refuses_a_field_that_it_would_lose(shards, tmp_path):
    with pytest.raises(streamload.DataError, match="speaker would be lost"):
        streamload.relabel(shards, tmp_path, lambda label: label | {"speaker": "x"})
