import io
import json
import shutil
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
import webdataset
from support.fields import SECONDS, assert_is_the_corpus, assert_same, expected, samples, unpadded
from support.formats import encoded, noise, put
from support.processes import cli
from support.sets import RATE, ROOT, ids, loader, signal

import streamload
from streamload import Array, Audio, DataError


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_way_to_give_audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stereo, mono = noise(0, 0.5, 2), noise(1, 0.5)[:, 0]
    put(tmp_path / "stereo.flac", stereo)
    path = put(tmp_path / "mono.wav", mono[:, None])
    ways = {
        "text path": ("mono.wav", mono),
        "path": (path, mono),
        "bytes": (path.read_bytes(), mono),
        "stretch": (Audio(path, start=0.1, end=0.3), mono[1600:4800]),
        "channel": (Audio("stereo.flac", channel=1, start=0.25), stereo[4000:, 1]),
        "mix": (Audio(np.stack([mono, mono]), rate=RATE, channel="mix"), mono),
        "int16": (Audio((mono * 32768).astype(np.int16), rate=RATE, end=0.25), mono[:4000]),
        "tensor": (Audio(torch.from_numpy(mono)[None], rate=RATE), mono),
        "any floats": (Audio(mono / 3, rate=RATE), mono / 3),
    }
    corpus = [{"id": k, "audio": v, "copy": v if isinstance(v, Audio) else Audio(v)} for k, (v, _) in ways.items()]
    streamload.convert(corpus, "out")
    assert_same(unpadded(loader("out")), {k: {"audio": v, "copy": v} for k, (_, v) in ways.items()})


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", ">i4", "int64", "uint64", "float16", "float64", "complex64"]
)
def test_arrays_keep_dtype_and_values(tmp_path, dtype):
    kind = np.dtype(dtype).kind
    edges = [np.iinfo(dtype).min, np.iinfo(dtype).max] if kind in "iu" else [0, 1] if kind == "b" else [np.nan, 1 / 3]
    arrays = [np.array([edges] * 3, dtype), np.ones((1, 2), dtype), np.asfortranarray(np.eye(2, dtype=dtype)[::-1])]
    np.save(tmp_path / "a.npy", arrays[2])
    given = [*arrays[:2], tmp_path / "a.npy", np.zeros((0, 5))]
    streamload.convert([{"x": Array(values)} for values in given], tmp_path / "out", jobs=1)
    wanted = {str(n): {"x": array.astype(np.dtype(dtype).name)} for n, array in enumerate(arrays)} | {"3": {}}
    for options in ({"workers": 1}, {"transforms": [lambda sample, rng: sample]}):
        assert_same(unpadded(loader(tmp_path / "out", **options)), wanted)


def test_tokens_are_stored_compactly_and_stock_webdataset_reads_all_members(fielded):
    found = list(webdataset.WebDataset(sorted(map(str, fielded.glob("*.tar"))), shardshuffle=False))
    assert sorted(sample["__key__"] for sample in found) == list(SECONDS)
    for sample in found:
        for field, values in expected(sample["__key__"]).items():
            if f"{field}.npy" in sample:
                assert np.array_equal(np.load(io.BytesIO(sample[f"{field}.npy"])), values)
            else:
                data = sample["flac" if field == "audio" else f"{field}.flac"]
                assert np.array_equal(soundfile.read(io.BytesIO(data))[0], values)
        assert len(sample["codes.npy"]) == 128 + 2 * expected(sample["__key__"])["codes"].size


def test_long_names_and_names_that_tars_use_for_labels(tmp_path):
    fields = {"F" * 64: Array([1]), "labels": Array([2]), "json": Array([3]), "speaker": Audio(noise(0), rate=RATE)}
    sample = {"id": "k" * 90, "features": Array(np.ones((10, 3), np.float16), rate=100), **fields}
    streamload.convert([sample], tmp_path / "out")
    streamload.convert(tmp_path / "out/shard-000000.tar", tmp_path / "again")
    (first,), (again,) = loader(tmp_path / "out"), loader(tmp_path / "again")
    assert first["features"].dtype == torch.float16 and fields.keys() < first.keys()
    assert_same(unpadded([again]), unpadded([first]))
    (read,) = webdataset.WebDataset(str(tmp_path / "out/shard-000000.tar"), shardshuffle=False)
    assert read["__key__"] == "k" * 90 and "f" * 64 + ".npy" in read


def test_labels_go_to_meta(tmp_path):
    sample = {"id": 7, "n": np.int64(3), "tags": ("a", np.float32(0.5)), "meta": {"room": None}, "duration": 9}
    streamload.convert([sample | {"audio": encoded(noise(0))}], tmp_path)
    (batch,) = loader(tmp_path)
    assert (batch["id"], batch["text"]) == (["7"], [""])
    assert batch["meta"] == [{"n": 3, "tags": ["a", 0.5], "room": None, "duration": 9}]
    with pytest.warns(UserWarning, match=r"under clean are not stored.*Audio\(\)"):
        assert streamload.convert([{"clean": "a.wav"}], tmp_path / "bare").left_out == ("clean",)


GOOD = {"audio": Audio(signal("a", 1), rate=RATE), "codes": Array(np.zeros((50, 2), int), rate=50)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"codes": Array(np.zeros((56, 2), int), rate=50)}, "codes lasts 1.12 s and audio 1 s.* within 0.1 s"),
        ({"clean": Audio(signal("a", 0.89), rate=RATE)}, "clean lasts 0.89 s"),
        ({"audio": None, "clean": Audio(signal("a", 2), rate=RATE)}, "codes lasts 1 s and clean 2 s"),
        ({"codes": Array(np.zeros((50, 3), int), rate=50)}, r"int64 \(T, 3\) at 50 Hz here, but int64 \(T, 2\)"),
        ({"codes": Array(np.zeros((50, 2)), rate=50)}, "float64 .* here"),
        ({"codes": Audio(signal("a", 1), rate=RATE)}, "is audio here"),
        ({"Codes": Array([1])}, "differ only in case"),
        ({"codes": np.zeros(3)}, r"Array\(...\)"),
        ({"clean": b"RIFF"}, r"Audio\(...\)"),
        ({"audio": np.zeros(9)}, r"Audio\(samples, rate=16000\)"),
        ({"audio": Audio(np.full(RATE, np.nan), rate=RATE)}, "NaN"),
        ({"audio": Audio([1, 2], rate=RATE)}, "int64; give floats"),
        ({"clean": Audio("absent.wav")}, r"field 'clean': .*absent\.wav: the file does not exist"),
        ({"clean": Audio(b"junk" * 99)}, "field 'clean': the data given in memory"),
        ({"clean": Audio(b"x", start=2, end=1)}, "from 2 s to 1 s"),
        ({"words": Array(["a"])}, "not an array of numbers"),
        ({"words": Array([[1], [1, 2]])}, "rows of one length"),
        ({"score": Array(3.0)}, "belongs in meta"),
        ({"codes": Array("codes.pt")}, "never loaded"),
        ({"audio_lens": Array([1])}, "batches use it"),
        ({"a.b": Array([1])}, "cannot name a field"),
        ({"turns": ["hello"]}, "start, end, speaker"),
        ({"text": 3}, "not a string"),
        ({"id": "1"}, "duplicate id"),
    ],
)
def test_a_faulty_sample_stops_the_run_or_is_listed(tmp_path, fault, message):
    corpus = [GOOD | fault, GOOD, GOOD]
    with pytest.raises(DataError, match=rf"sample \d of the iterable.*{message}"):
        streamload.convert(corpus, tmp_path, jobs=1)
    assert not list(tmp_path.glob(".spool*"))
    if "Codes" not in fault:  # neither spelling is the faulty one
        summary = streamload.convert(corpus, tmp_path, on_error="skip", jobs=1)
        assert (summary.samples, summary.skipped, summary.fields) == (2, 1, {"codes": 2})
        assert len(ids(loader(tmp_path))) == 2


def test_lengths_within_the_tolerance_are_kept_as_they_are(tmp_path):
    fields = {"clean": Audio(signal("a", 0.9), rate=RATE), "slow": Array(np.zeros(4), rate=2)}
    streamload.convert([GOOD | fields], tmp_path)
    (batch,) = loader(tmp_path)
    assert [int(batch[f"{name}_lens"]) for name in ("audio", "clean", "slow")] == [RATE, 14400, 4]


def test_misuse_is_explained(tmp_path):
    for make in (lambda: Audio(np.zeros(9)), lambda: Audio("a.wav", rate=RATE), lambda: Array([1], rate=0)):
        with pytest.raises(ValueError, match="rate"):
            make()
    with pytest.raises(DataError, match="takes one corpus"):
        streamload.convert(["a.jsonl", "b.jsonl"], tmp_path)
    with pytest.raises(ValueError, match="name their own fields"):
        streamload.convert([GOOD], tmp_path, text_column="words")
    with pytest.raises(DataError, match="no usable samples"):
        streamload.convert(iter([]), tmp_path)


def test_the_same_bytes_for_any_jobs_and_parts_and_a_rerun_knows_its_input(fielded, tmp_path):
    for part in range(2):
        streamload.convert(samples(), tmp_path, shard_size=1, part=(part, 2), jobs=1)
    summary = streamload.convert(samples(), tmp_path, shard_size=1, finish=True)
    assert contents(tmp_path) == contents(fielded) and summary.shards > 3
    assert summary.fields == {"clean": 72, "codes": 90, "f0": 90, "other": 90, "prompt": 60, "voice": 90}
    assert all(0.5e6 < tar.stat().st_size < 1.5e6 for tar in tmp_path.glob("*.tar"))
    assert streamload.convert(samples(), tmp_path, shard_size=1).reused == summary.shards
    changed = (s | {"voice": Array(-s["voice"].values)} if s["id"] == "u007" else s for s in samples())
    with pytest.raises(DataError, match="--overwrite"):
        streamload.convert(changed, tmp_path, shard_size=1)
    assert contents(tmp_path) == contents(fielded)


KILLED_AFTER_TWO_SHARDS = """
import os, sys, streamload
from support.fields import samples
def die_on_the_third_tar(event, details):
    if event == "os.rename" and details[1].endswith("shard-000002.tar"):
        os._exit(9)
sys.addaudithook(die_on_the_third_tar)
streamload.convert(samples(), sys.argv[1], shard_size=1, jobs=1)
"""


def test_a_killed_conversion_carries_on(fielded, tmp_path):
    paths = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    done = subprocess.run([sys.executable, "-c", KILLED_AFTER_TWO_SHARDS, tmp_path], env=paths, timeout=120)
    assert done.returncode == 9 and not (tmp_path / "manifest.json").exists()
    assert streamload.convert(samples(), tmp_path, shard_size=1).reused == 2
    assert contents(tmp_path) == contents(fielded)


def test_memory_does_not_grow_with_the_corpus_and_buffers_may_be_reused(tmp_path):
    def corpus():
        buffer = np.empty(250_000, np.float32)
        for n in range(100):  # 100 MB
            buffer[:] = n
            yield {"id": n, "big": Array(buffer)}

    convert = streamload.convert
    tracemalloc.start()
    convert(corpus(), tmp_path, jobs=1, shard_size=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert all((fields["big"] == int(name)).all() for name, fields in unpadded(loader(tmp_path)).items())


def test_fields_survive_convert_index_and_relabel(fielded, tmp_path):
    streamload.convert(fielded / "*.tar", tmp_path / "converted", jobs=1)
    streamload.index(fielded / "*.tar", tmp_path / "indexed", jobs=1)
    streamload.relabel(tmp_path / "indexed", tmp_path / "relabelled", lambda sample: {"text": "new"})
    for name in ("converted", "indexed", "relabelled"):
        assert_is_the_corpus(loader(tmp_path / name))
        assert streamload.verify(tmp_path / name, decode=True, jobs=1) == []
    streamload.relabel(fielded, tmp_path / "subset", lambda sample: sample if sample["id"] == "u015" else None)
    assert_same(unpadded(loader(tmp_path / "subset")), {"u015": expected("u015")})


def test_conversion_options_apply_to_every_audio_field(tmp_path):
    sample = {"audio": Audio(noise(0, 1, 2), rate=RATE), "clean": Audio(np.zeros((8000, 2)), rate=8000)}
    streamload.convert([sample, {"text": "no audio"}], tmp_path, sample_rate=24000, channel="mix", features="fbank")
    found = unpadded(loader(tmp_path))
    assert {name: value.shape for name, value in found["0"].items()} == {"features": (100, 80), "clean": (24000,)}
    assert found["1"] == {}


def test_inspect_knows_all_fields(fielded, tmp_path):
    shown = cli("inspect", fielded, "--picture", tmp_path / "a.png").stdout
    assert "int64 (T, 8) at 75 Hz" in shown and "unaligned audio at 8000 Hz" in shown and "in 67% of" in shown
    done = cli("inspect", fielded, "--id", "u005", "--field", "other", "--save-audio", tmp_path / "a.wav", "--json")
    fields = json.loads(done.stdout)["fields"]
    assert fields.keys() == expected("u005").keys() and fields["voice"] == {"shape": [12], "rate": None}
    audio, rate = soundfile.read(tmp_path / "a.wav")
    assert rate == 24000 and np.array_equal(audio, expected("u005")["other"])
    assert "--field among" in cli("inspect", fielded, "--id", "u005", "--save-audio", tmp_path / "b.wav").stderr


def test_a_manifest_that_lost_or_changed_a_line_is_refused(fielded, tmp_path):
    manifest = shutil.copytree(fielded, tmp_path / "copy") / "manifest.json"
    text, lines = manifest.read_text(), manifest.read_text().splitlines(keepends=True)
    for damaged, message in [
        ("".join(lines[:2] + lines[3:]), r"lists \d+ shards, but had \d+"),
        ("".join([*lines[:2], lines[1], *lines[3:]]), "checksum"),
        (text.replace('"rate":75.0', '"rate":76.0'), "checksum"),
        (text.replace('"count"', '"xount"'), "but had None"),
    ]:
        manifest.write_text(damaged)
        for read in (loader, streamload.verify):
            with pytest.raises(DataError, match=rf"manifest\.json: .*{message}"):
                read(manifest.parent)
    (manifest.parent / "shard-000000.tar").rename(tmp_path / "moved.tar")
    edited = json.loads(text.replace("shard-000000.tar", str(tmp_path / "moved.tar")))
    manifest.write_text(json.dumps(edited, indent=2), newline="\r\n")
    assert_is_the_corpus(loader(manifest.parent))


def test_verify_finds_the_line_that_a_manifest_of_version_1_lost(tmp_path):
    manifest = shutil.copytree(ROOT / "tests/fixtures/v1/second", tmp_path / "copy") / "manifest.json"
    lines = manifest.read_text().splitlines(keepends=True)
    manifest.write_text("".join(lines[:2] + lines[3:]))
    (fault,) = streamload.verify(manifest.parent, jobs=1)
    assert "shard-000001.idx: the manifest does not list" in fault


def test_a_tar_that_lost_a_field_s_member_is_refused(fielded, tmp_path):
    with tarfile.open(fielded / "shard-000000.tar") as whole, tarfile.open(tmp_path / "a.tar", "w") as cut:
        for member in whole:
            if not member.name.endswith("voice.npy"):
                cut.addfile(member, whole.extractfile(member))
    with pytest.raises(DataError, match="member of the field 'voice' is missing"):
        streamload.convert(tmp_path / "a.tar", tmp_path / "out")
