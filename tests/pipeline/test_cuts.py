"""Crops and chunks cut every aligned field at the same times."""

import numpy as np
import pytest
from support.fields import RATES, SECONDS, expected, unpadded
from support.sets import RATE, ids, lengths, loader, make_shards, signal

import streamload
from streamload import Array, Audio, Chunks

ALIGNED = {"audio": 16000, "clean": 16000, "other": 24000, "codes": 75, "f0": 100}


def starts(batches):
    return {name: meta["start"] for batch in batches for name, meta in zip(batch["id"], batch["meta"])}


def assert_is_cut(name, got, start, seconds):
    assert start * 25 == pytest.approx(round(start * 25))  # where frames at 75 and 100 Hz meet
    for field, values in got.items():
        whole, rate = expected(name)[field], ALIGNED.get(field)
        assert np.array_equal(values, whole[round(start * rate) :][: round(seconds * rate)] if rate else whole), field


@pytest.mark.parametrize("load", [None, ["codes", "f0", "voice"]])
def test_crops_cut_aligned_fields_together_on_their_grid(fielded, load):
    running = loader(fielded, 2, max_duration=2.4, crop=0.5, load=load)
    batches = list(running)
    assert max(len(batch["id"]) for batch in batches) >= 5
    for name, got in unpadded(batches).items():
        assert got.keys() == (set(load) if load else expected(name).keys())
        assert_is_cut(name, got, starts(batches)[name], 0.48)
        assert len(got["f0"]) == min(48, len(expected(name)["f0"]))
    assert len(ids(batches)) == len(SECONDS) and starts(running) != starts(batches)


@pytest.mark.parametrize("step", [None, 0.13])
@pytest.mark.parametrize("load", [None, ["codes", "f0"]])
def test_chunks_cut_aligned_fields_too(fielded, step, load):
    batches = list(loader(fielded, max_duration=2, chunks=Chunks(0.4, step), load=load))
    assert {batch["codes"].shape[1] for batch in batches} == {30}
    chunks = unpadded(batches)
    for name, got in chunks.items():
        assert_is_cut(name.split("@")[0], got, starts(batches)[name], 0.4)
    covered = {name.split("@")[0] for name in chunks}
    assert covered == {name for name, seconds in SECONDS.items() if step or seconds >= 0.4} and "other" in RATES


def test_stored_features_are_cut(tmp_path):
    stored = make_shards(tmp_path, [1.0, 2.0], features="fbank", audio="none")
    for options in ({"crop": 0.5}, {"chunks": Chunks(0.5)}):
        (batch,) = loader(stored, **options)
        for name, meta, rows in zip(batch["id"], batch["meta"], batch["features"].numpy()):
            whole = streamload.ShardSet(stored)[name.split("@")[0]]["features"]
            assert np.array_equal(rows, whole[round(meta["start"] * 100) :][:50])


@pytest.mark.parametrize("indexed", [True, False])
def test_crops_start_anywhere_and_short_samples_stay_whole(shards, indexed):
    batches = list(loader(shards if indexed else sorted(shards.glob("*.tar")), crop=0.3))
    seconds, shares = dict(zip(sorted(ids(batches)), lengths(200), strict=True)), []
    for name, got in unpadded(batches).items():
        whole, first = signal(name, seconds[name]), round(starts(batches)[name] * RATE)
        assert np.array_equal(got["audio"], whole[first:][:4800]) and len(got["audio"]) == min(len(whole), 4800)
        shares += [first / (len(whole) - 4800)] if len(whole) > 4800 else []
    assert np.histogram(shares, 4, (0, 1))[0].min() > len(shares) / 8


def _speed_class(sample, rng):
    return sample | {"factor": sample["speed"]}


def test_crops_under_speed_keep_their_length_and_their_turns(tmp_path):
    ramp = np.arange(3 * RATE, dtype=np.float32) / (4 * RATE)  # a value tells its time
    samples = ({"id": str(n), "audio": Audio(ramp, rate=RATE), "turns": [(1.2, 1.8, "a")]} for n in range(30))
    streamload.convert(samples, tmp_path, jobs=1)
    transforms = [streamload.SpeedPerturb((0.8, 1.0, 1.25)), _speed_class]
    (batch,) = loader(tmp_path, max_duration=30, crop=1, transforms=transforms, stack=["factor"])
    assert set(batch["audio_lens"].tolist()) == {RATE} and len(set(batch["factor"].tolist())) == 3
    for row, meta, turns, speed in zip(batch["audio"], batch["meta"], batch["turns"], batch["factor"].tolist()):
        assert (4 * row[[4000, 12000]]).tolist() == pytest.approx(meta["start"] + speed * np.array([0.25, 0.75]), 1e-3)
        begin, end = np.clip((np.array([1.2, 1.8]) - meta["start"]) / speed, 0, 1)
        assert turns == ([(pytest.approx(begin), pytest.approx(end), "a")] if begin < end else [])


def test_a_crop_lies_within_labels_that_end_before_the_audio(tmp_path):
    audio, labels = Audio(signal("a", 1.08), rate=RATE), Array(np.arange(50), rate=50)
    streamload.convert(({"audio": audio, "units": labels} for _ in range(40)), tmp_path, jobs=1)
    (batch,) = loader(tmp_path, max_duration=40, crop=0.9)
    assert set(batch["units_lens"].tolist()) == {45} and set(batch["units"][:, 0].tolist()) == set(range(6))
