"""A rerun takes over only what the same settings made, and with `overwrite` nothing that it cannot check."""

import json

import fsspec
import numpy as np
import pytest
from support.released.interface import wav
from support.sets import RATE, signal

import streamload
from streamload import Audio, DataError, ShardSet, add_fields
from streamload.hashing import digest

SETTINGS = {"sample_rate": RATE, "channel": 0}
OTHER_SETTINGS = [{"sample_rate": 8000}, {"channel": 1}, {"load": "audio"}, {"sample_rate": {"clean": 8000}}]


@pytest.fixture(scope="module")
def stereo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stereo")
    audio, clean = Audio(np.stack([signal("a", 0.2), signal("b", 0.2)]), rate=RATE), Audio(signal("c", 0.2), rate=RATE)
    samples = [{"id": f"u{n}", "audio": audio, "clean": clean} for n in range(8)]
    assert streamload.convert(samples, folder, audio="wav", shard_size=0.05, jobs=1).shards == 4
    return folder


def model(name, batches=100):
    """A function that marks samples with its name, and fails after so many batches. Each shard is one batch."""
    allowed = iter(range(batches))

    def compute(batch):
        if next(allowed, None) is None:
            raise MemoryError
        return {"model": [name] * len(batch["id"])}

    return compute


def interrupt(shards, out, name, batches, **options):
    with pytest.raises(MemoryError):
        add_fields(shards, out, model(name, batches), **SETTINGS | options)


def models(out):
    return {sample["meta"]["model"] for sample in ShardSet(out)}


@pytest.mark.parametrize("other", OTHER_SETTINGS)
def test_other_settings_cannot_continue_a_run(stereo, tmp_path, other):
    interrupt(stereo, tmp_path, "old", 2)
    with pytest.raises(DataError, match=r"was begun with .*audio at 16000 Hz, channel 0.*overwrite=True"):
        add_fields(stereo, tmp_path, model("new"), **SETTINGS | other)
    same = {"sample_rate": None, "channel": {"audio": 0, "clean": 0}, "load": ["clean", "audio"], "max_duration": 50}
    assert add_fields(stereo, tmp_path, model("old"), **same).reused == 2
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("other", OTHER_SETTINGS)
def test_parts_and_their_finish_share_their_settings(stereo, tmp_path, other):
    add_fields(stereo, tmp_path, model("old"), part=(0, 2), **SETTINGS)
    with pytest.raises(DataError, match="was begun with"):
        add_fields(stereo, tmp_path, model("new"), part=(1, 2), **SETTINGS | other)
    add_fields(stereo, tmp_path, model("new"), part=(1, 2), overwrite=True, **SETTINGS | other)
    with pytest.raises(DataError, match="2 of 4 shards are missing"):
        add_fields(stereo, tmp_path, None, finish=True)
    add_fields(stereo, tmp_path, model("new"), part=(0, 2), **SETTINGS | other)
    with pytest.raises(DataError, match="was begun with"):
        add_fields(stereo, tmp_path, None, finish=True, **SETTINGS)
    add_fields(stereo, tmp_path, None, finish=True)
    assert models(tmp_path) == {"new"}


def test_a_run_that_made_nothing_binds_no_settings(stereo, tmp_path):
    interrupt(stereo, tmp_path, "old", 0)
    assert add_fields(stereo, tmp_path, model("new"), channel=1).samples == 8


@pytest.mark.parametrize("overwrote", [False, True])
def test_an_interrupted_overwrite_leaves_nothing_old_to_reuse(stereo, tmp_path, overwrote):
    interrupt(stereo, tmp_path, "old", 3, overwrite=overwrote)
    interrupt(stereo, tmp_path, "new", 1, overwrite=True)
    assert add_fields(stereo, tmp_path, model("new"), **SETTINGS).reused == 1
    assert models(tmp_path) == {"new"}


def test_overwriting_one_part_retires_the_others(stereo, tmp_path):
    for part in range(2):
        add_fields(stereo, tmp_path, model("old"), part=(part, 2), **SETTINGS)
    add_fields(stereo, tmp_path, model("new"), part=(0, 2), overwrite=True, **SETTINGS)
    with pytest.raises(DataError, match="cannot be finished"):
        add_fields(stereo, tmp_path, None, finish=True)
    assert add_fields(stereo, tmp_path, model("new"), part=(1, 2), **SETTINGS).reused == 0
    add_fields(stereo, tmp_path, None, finish=True)
    assert models(tmp_path) == {"new"}


def test_a_job_array_may_always_overwrite(stereo, tmp_path):
    add_fields(stereo, tmp_path, model("old"), part=(0, 2), overwrite=True, **SETTINGS)
    interrupt(stereo, tmp_path, "old", 1, part=(1, 2), overwrite=True)
    for part in (1, 0):
        add_fields(stereo, tmp_path, model("new"), part=(part, 2), overwrite=True, **SETTINGS)
    add_fields(stereo, tmp_path, None, finish=True, overwrite=True)
    with pytest.raises(DataError, match="already has a manifest"):
        add_fields(stereo, tmp_path, None, finish=True, overwrite=True)
    assert models(tmp_path) == {"new"}


def test_receipts_without_settings_are_finished_but_not_continued(stereo, tmp_path):
    """Version 0.1 kept no settings, and knew a shard by its index's CRC and its tar's path."""
    for out in (tmp_path / "finished", tmp_path / "continued"):
        add_fields(stereo, out, model("old"), part=(0, 1), **SETTINGS)
        (out / ".settings").unlink()
        for number, shard in enumerate(json.loads((stereo / "manifest.json").read_text())["shards"]):
            file, inputs = out / f".shard-{number:06d}.receipt", digest(shard["index_crc"], str(stereo / shard["tar"]))
            file.write_text(json.dumps(json.loads(file.read_text()) | {"inputs": f"{inputs:016x}"}))
    add_fields(stereo, tmp_path / "finished", None, finish=True, **SETTINGS)
    add_fields(stereo, tmp_path / "continued", model("new"), channel=1)
    assert (models(tmp_path / "finished"), models(tmp_path / "continued")) == ({"old"}, {"new"})


class Constant:
    """An extractor whose setting is not a plain attribute, so that `convert` cannot see it."""

    def __init__(self, value):
        self.values = np.full(2, value, np.float32)

    def num_frames(self, samples, rate):
        return samples // 160

    def __call__(self, samples, rate):
        return np.tile(self.values, (len(samples) // 160, 1))


@pytest.mark.parametrize("part", [None, (0, 1)])
def test_convert_overwrites_the_features_of_a_users_extractor(stereo, tmp_path, part):
    options = {"channel": 0, "feature_codec": "float16", "jobs": 1}
    streamload.convert(stereo, tmp_path, features=Constant(1), part=part, **options)
    assert streamload.convert(stereo, tmp_path, features=Constant(2), overwrite=True, **options).reused == 0
    assert ShardSet(tmp_path)["u0"]["features"].min() == 2
    assert streamload.convert(stereo, tmp_path, features=Constant(2), **options).reused == 1


@pytest.mark.parametrize("entry", ["memory://{}/a.wav", "cat {}/a.wav |"])
def test_convert_overwrites_audio_whose_changes_it_cannot_see(tmp_path, entry):
    (tmp_path / "wav.scp").write_text(f"a {entry.format(tmp_path)}\n")
    for level in (1024, 2048):
        for store in ("memory", "file"):
            fsspec.filesystem(store).pipe(f"{tmp_path}/a.wav", wav(np.full(800, level), 8000))
        streamload.convert(tmp_path, tmp_path / "out", allow_shell=True, overwrite=True, jobs=1)
        assert ShardSet(tmp_path / "out")["a"]["audio"].min() == level / 32768
    assert streamload.convert(tmp_path, tmp_path / "out", allow_shell=True, jobs=1).reused == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda source, out, **options: streamload.relabel(source, out, lambda sample: sample, **options),
        lambda source, out, **options: streamload.merge([source], out, **options),
        lambda source, out, **options: streamload.index(source, out, jobs=1, **options),
    ],
    ids=["relabel", "merge", "index"],
)
def test_new_indexes_take_over_nothing(stereo, tmp_path, step):
    streamload.convert([{"id": "new", "audio": Audio(signal("a", 0.2), rate=RATE)}], tmp_path / "new", jobs=1)
    step(stereo, tmp_path / "out")
    with pytest.raises(DataError, match="overwrite"):
        step(tmp_path / "new", tmp_path / "out")
    step(tmp_path / "new", tmp_path / "out", overwrite=True)
    assert [sample["id"] for sample in ShardSet(tmp_path / "out")] == ["new"]
    assert len(list((tmp_path / "out").glob("*.idx"))) == 1
