"""What a transform returns is used as it is meant, or refused with its name."""

import subprocess
import traceback

import numpy as np
import pytest
import soxr
from support.sets import RATE, ids, loader, make_shards

import streamload
from streamload import AddNoise, Audio, Fbank, Gain, Mel, SpeedPerturb

TONE = (0.9 * np.sin(np.arange(RATE) * 0.1)).astype(np.float32)


def convert(folder, *samples):
    streamload.convert(samples, folder, jobs=1)
    return folder


@pytest.mark.parametrize("features", [None, Fbank()])
@pytest.mark.parametrize("claim", [{"sample_rate": 8000}, {"sample_rates": {"audio": 8000}}])
def test_another_sample_rate_is_refused(shards, features, claim):
    def narrow(sample, rng):
        return sample | {"audio": soxr.resample(sample["audio"], RATE, 8000)} | claim

    with pytest.raises(ValueError, match=r"'utt\d+'.*sample rate of audio from 16000 to 8000.*sample_rate=8000"):
        next(iter(loader(shards, transforms=[narrow], features=features)))


def test_a_rate_may_change_between_transforms(shards):
    def to_rate(rate):
        return lambda sample, rng: sample | {"audio": sample["audio"][::2], "sample_rate": rate}

    assert "sample_rate" not in next(iter(loader(shards, transforms=[to_rate(8000), Gain(), to_rate(RATE)])))


def add_target(sample, rng):
    return sample | {"target": sample["audio"].copy(), "aligned": (*sample["aligned"], "target")}


@pytest.mark.parametrize("options", [{}, {"pad_to": 3}, {"max_duration": None, "pack": 2 * RATE, "cost": "audio"}])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_marked_target_is_scaled_and_padded_as_a_stored_one(tmp_path, channels, options):
    sounds = [Audio(np.squeeze([TONE[:length]] * channels), rate=RATE) for length in (RATE, 9000)]
    speech = convert(tmp_path / "speech", *({"audio": sound, "stored": sound} for sound in sounds))
    noise = convert(tmp_path / "noise", {"audio": Audio(np.random.default_rng(0).normal(0, 0.1, RATE), rate=RATE)})
    transforms = [add_target, AddNoise(noise, snr_db=(5, 5), p=1), Gain((-6, -6))]
    (batch,) = loader(speech, transforms=transforms, channel="all" if channels > 1 else None, **options)
    assert batch["target"].equal(batch["stored"]) and 0.1 < batch["target"].max() < 0.4
    assert batch["target_lens"].equal(batch["audio_lens"]) and "aligned" not in batch


def test_only_a_waveform_can_be_marked(shards):
    def add_pitch(sample, rng):
        return sample | {"pitch": np.ones(7), "aligned": (*sample["aligned"], "pitch")}

    with pytest.raises(ValueError, match=r"names 'pitch', which is not a waveform.*add_pitch"):
        next(iter(loader(shards, transforms=[add_pitch])))


@pytest.mark.parametrize("own", [True, ["some", "words"]])
def test_a_transforms_own_value_under_aligned_is_delivered(shards, own):
    assert next(iter(loader(shards, transforms=[lambda sample, rng: sample | {"aligned": own}])))["aligned"][0] == own


def spell(sample, rng):
    return sample | {"labels": np.array(list(sample["text"].encode()))}


def test_a_padding_key_that_pads_nothing_is_reported(shards):
    for typo in ("label", "Labels", "lables"):
        with pytest.raises(ValueError, match=f"names '{typo}'.*'labels' would be padded with 0"):
            next(iter(loader(shards, transforms=[spell], padding={typo: -100})))
    with pytest.warns(UserWarning, match=r"names 'tokens'.*\['labels'\] are padded with 0"):
        next(iter(loader(shards, transforms=[spell], padding={"tokens": -100})))


@pytest.mark.filterwarnings("error:padding names")
def test_a_padded_key_may_be_absent_from_some_batches(shards):
    def sometimes(sample, rng):
        return spell(sample, rng) if sample["text"] == "word" else sample

    batches = loader(shards, max_items=1, transforms=[sometimes], padding={"labels": -100})
    assert {"labels" in batch for batch in batches} == {False, True}


@pytest.mark.parametrize(
    ("array", "kind", "message"),
    [
        (
            lambda audio: Fbank()(audio, RATE).T,
            ValueError,
            r"'extra' the shape \(80, \d+\) for 'utt.*Time must be the first",
        ),
        (lambda audio: np.ones((3, 1 if len(audio) % 32 else 5)), ValueError, "'extra' the shape"),
        (lambda audio: np.array(["a"]), TypeError, "'extra' as an array that cannot become a tensor.*'utt"),
    ],
)
def test_an_array_that_cannot_be_padded_is_named(shards, array, kind, message):
    with pytest.raises(kind, match=message):
        list(loader(shards, transforms=[lambda sample, rng: sample | {"extra": array(sample["audio"])}]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "fail"),
    [
        (FileNotFoundError, lambda: open("no such alignment")),  # noqa: SIM115
        (UnicodeDecodeError, b"\xff".decode),
        (KeyError, lambda: {}["speaker"]),
        (subprocess.CalledProcessError, lambda: subprocess.run("false", check=True)),
    ],
)
def test_any_error_in_a_transform_names_it_and_its_sample(shards, workers, kind, fail):
    def broken(sample, rng):
        fail()

    with pytest.raises(Exception if workers else kind) as caught:  # DataLoader cannot make every type again
        next(iter(loader(shards, workers, transforms=[broken])))
    told = "".join(traceback.format_exception(caught.value))
    assert kind.__name__ in told and "in the transform broken, on" in told and "('utt0" in told


def test_whispers_width_is_settled_when_the_dataset_is_made(tmp_path, recwarn):
    source = make_shards(tmp_path, [29, 27, 31, 3])
    whisper = {"max_duration": None, "batch_size": 2, "features": Mel.whisper(), "pad_to": 30}
    slow = [SpeedPerturb((0.9,))]
    with pytest.raises(ValueError, match=r"SpeedPerturb slows it to 0.9.*max_sample_duration=27$"):
        loader(source, **whisper, max_sample_duration=30, transforms=slow)
    for remedy in ({"max_sample_duration": 27, "transforms": slow}, {"crop": 30, "transforms": slow}):
        assert {batch["features"].shape[1] for batch in loader(source, **whisper, **remedy)} == {3000}
    loader(source, **whisper, max_sample_duration=30)
    assert not [warning for warning in recwarn if "Whisper" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"max_sample_duration=30$"):
        loader(source, **whisper)


def lengthen(steps):
    return lambda sample, rng: sample | {"audio": np.pad(sample["audio"], (steps, 0))}


@pytest.mark.parametrize("features", [None, Fbank()])
@pytest.mark.parametrize(
    "size",
    [{"max_duration": 3}, {"max_duration": None, "pack": 3 * RATE, "cost": "audio"}, {"max_duration": 3, "crop": 0.5}],
)
def test_headroom_lets_transforms_lengthen_samples_within_the_budget(shards, size, features):
    options = size | {"features": features, "load": ["audio"]}
    running = loader(shards, transforms=[SpeedPerturb(), lengthen(4000)], headroom=0.25, **options)
    for batch in [*running.worst_batches().values(), *running]:
        assert batch["audio"].numel() <= 3 * RATE and batch["audio_lens"].min() > 4000
        assert not features or batch["features_lens"].tolist() == [
            (n + 80) // 160 for n in batch["audio_lens"].tolist()
        ]
    with pytest.raises(ValueError, match=r"turned audio of shape.*headroom=SECONDS"):
        list(loader(shards, transforms=[lengthen(4001)], headroom=0.25, **options))


def test_headroom_counts_when_the_dataset_is_made(shards):
    with pytest.raises(streamload.DataError, match=r"headroom=0\.5.*max_sample_duration=0\.[67]"):
        loader(shards, max_duration=1.2, headroom=0.5)
    with pytest.raises(ValueError, match=r"too wide for Whisper.*29\.5 s"):
        loader(shards, max_duration=90, features=Mel.whisper(), pad_to=30, crop=30, headroom=0.5)


def test_a_transform_may_fill_the_width_of_its_batch(shards):
    def repeat(sample, rng):
        return sample | {"audio": np.resize(sample["audio"], RATE // 2)}

    for batch in loader(shards, crop=0.5, pad_to=0.5, transforms=[repeat], features=Fbank.kaldi()):
        assert set(batch["features_lens"].tolist()) == {48}


@pytest.mark.parametrize("size", [{"max_items": 1}, {"max_duration": None, "pack": 4 * RATE}, {"features": Fbank()}])
def test_a_transform_that_returns_none_drops_its_sample_and_moves_no_other(shards, size):
    def drop(sample, rng):
        return None if sample["text"] == "word" else sample

    def samples(batch):
        name = "features" if "features" in batch else "audio"
        rows = batch[name].split(batch["audio_lens"].tolist()) if "pack" in size else batch[name]
        return {id: row[:n].sum().item() for id, row, n in zip(batch["id"], rows, batch[f"{name}_lens"])}

    whole, before, after = (
        list(loader(shards, **size)),
        loader(shards, **size),
        loader(shards, transforms=[drop], **size),
    )
    next(iter(before))
    after.load_state_dict(before.state_dict())
    dropped = 0
    for planned, batch in zip(whole[1:], after, strict=True):
        kept = {id: value for (id, value), text in zip(samples(planned).items(), planned["text"]) if text != "word"}
        dropped += len(planned["id"]) - len(kept)
        assert samples(batch) == kept if kept else batch["filler"] and "word" not in batch["text"]
    assert after.stats()["dropped"] == dropped > 20


def test_a_transform_that_forgets_to_return_is_noticed(shards):
    with pytest.raises(streamload.DataError, match="check that transforms return their sample"):
        next(iter(loader(shards, transforms=[lambda sample, rng: None])))


def test_a_transform_may_drop_all_but_the_short_samples(shards):
    def drop_long(sample, rng):
        return sample if len(sample["audio"]) < 0.35 * RATE else None

    short = [sample["id"] for sample in streamload.ShardSet(shards) if sample["duration"] < 0.35]
    assert sorted(ids(loader(shards, max_duration=3, transforms=[drop_long]))) == sorted(short) != []
