import numpy as np
import pytest
import torch
from support.fields import RATES, SECONDS, assert_same, expected, unpadded
from support.sets import RATE, loader, signal

import streamload
from streamload import Array, Audio


def convert(folder, samples):
    streamload.convert(samples, folder, jobs=1)
    return folder


def sounds(folder, *arrays):
    return convert(folder, ({"audio": Audio(array, rate=RATE)} for array in arrays))


def test_every_field_reaches_a_transform_which_may_reshape_tokens(fielded):
    def check_and_flatten(sample, rng):
        arrays = {key: value for key, value in sample.items() if isinstance(value, np.ndarray)}
        assert len(arrays) == 7 and sample["sample_rates"] == RATES and sample["sample_rate"] == RATE
        assert set(sample["aligned"]) == {"audio", "clean", "other", "codes", "f0"}
        assert_same({key: value for key, value in arrays.items() if len(value)}, expected(sample["id"]))
        changed = {"codes": sample["codes"][:, 0] + 0.5, "voice": np.tile(sample["voice"], 3)}
        return sample | changed | {"flat": sample["codes"].ravel(), "clean": sample["clean"][:100]}

    batches = list(loader(fielded, 1, transforms=[check_and_flatten], padding={"flat": -100, "codes": -1}))
    assert not {"sample_rates", "aligned", "sample_rate"} & batches[0].keys()
    assert batches[0]["flat"].min() == -100 and batches[0]["codes"].min() == -1
    for name, fields in unpadded(batches).items():
        was = expected(name)
        changed = {"codes": was["codes"][:, 0] + 0.5, "voice": np.tile(was["voice"], 3), "flat": was["codes"].ravel()}
        assert_same(fields, was | changed | ({"clean": was["clean"][:100]} if "clean" in was else {}))


@pytest.mark.parametrize("name", ["other", "codes"])
def test_no_transform_may_lengthen_an_aligned_field(fielded, name):
    with pytest.raises(ValueError, match=f"turned {name} of shape"):
        list(loader(fielded, transforms=[lambda s, rng: s | {name: np.concatenate([s[name]] * 2)}]))
    with pytest.raises(ValueError, match=f"grew {name}"):
        list(loader(fielded, batch_transforms=[lambda b, rng: b | {name: torch.cat([b[name]] * 2, 1)}]))


def test_speed_changes_all_aligned_audio_and_the_turns_alike(tmp_path):
    def tone(rate):
        return Audio(0.3 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate), rate=rate)

    prompt = signal("prompt", 0.5)
    sample = {"audio": tone(16000), "target": tone(24000), "prompt": Audio(prompt, rate=RATE, aligned=False)}
    folder = convert(tmp_path, [sample | {"turns": [(0.2, 0.8, "ann")], "voice": Array([1, 2])}] * 20)
    speeds = set()
    for batch in loader(folder, transforms=[streamload.SpeedPerturb((0.8, 1.25))]):
        for row, turns in enumerate(batch["turns"]):
            speeds.add(speed := RATE / int(batch["audio_lens"][row]))
            assert batch["target_lens"][row] == 24000 / speed and turns == [(0.2 / speed, 0.8 / speed, "ann")]
            for name, rate in (("audio", 16000), ("target", 24000)):
                assert np.abs(np.fft.rfft(batch[name][row], 2 * rate)).argmax() / 2 == 1000 * speed
            assert np.array_equal(batch["prompt"][row], prompt)
    assert speeds == {0.8, 1.25}


@pytest.mark.parametrize("kind", ["noise", "reverb", "gain"])
def test_a_target_follows_when_its_mixture_is_rescaled(tmp_path, kind):
    clean = (0.95 * np.sin(np.arange(RATE) / 9)).astype(np.float32)
    pair = {name: Audio(clean, rate=RATE, aligned=name != "prompt") for name in ("audio", "clean", "prompt")}
    transform = {
        "noise": lambda: streamload.AddNoise(sounds(tmp_path / "bank", signal("noise", 2)), (0, 0), p=1),
        "reverb": lambda: streamload.Reverb(sounds(tmp_path / "bank", np.r_[1, np.zeros(12000), 0.9]), p=1),
        "gain": lambda: streamload.Gain((3, 9)),
    }[kind]()
    (fields,) = unpadded(loader(convert(tmp_path / "pair", [pair]), transforms=[transform])).values()
    scale = np.abs(fields["clean"]).max() / np.abs(clean).max()
    assert np.abs(fields["audio"]).max() == 1 and abs(scale - 1) > 0.04
    assert np.allclose(fields["clean"], scale * clean, atol=1e-6) and np.array_equal(fields["prompt"], clean)
    # Noise was added at 0 dB, and the other two keep the power of their input.
    signal_part = fields["audio"] - fields["clean"] if kind == "noise" else fields["audio"]
    assert np.mean(signal_part**2) == pytest.approx(np.mean(fields["clean"] ** 2), rel=1e-3)


def test_samples_without_audio_pass_through_the_built_in_transforms(fielded, tmp_path):
    bank = sounds(tmp_path, signal("noise", 0.1))
    transforms = [streamload.AddNoise(bank, p=1), streamload.Reverb(bank, p=1), streamload.Gain((-20, -20))]
    for name, fields in unpadded(loader(fielded, transforms=transforms)).items():
        assert fields.keys() == expected(name).keys() and np.array_equal(fields["codes"], expected(name)["codes"])
        assert np.allclose(fields["other"], expected(name)["other"] / 10)
    only_other = loader(fielded, load=["other"], transforms=[streamload.Gain(), streamload.SpeedPerturb()])
    assert unpadded(only_other).keys() == SECONDS.keys()


def test_multichannel_audio_works_in_every_built_in_transform(tmp_path):
    stereo = np.stack([signal("left", 1), signal("right", 1)])
    folder = sounds(tmp_path / "stereo", stereo)

    def result(*transforms, name="audio", **options):
        (batch,) = loader(folder, channel="all", transforms=transforms, **options)
        return batch[name][0].numpy()

    assert np.allclose(result(streamload.Gain((-20, -20))), stereo / 10)
    slowed = result(streamload.SpeedPerturb((0.5,)))
    (right,) = loader(folder, channel=1, transforms=[streamload.SpeedPerturb((0.5,))])
    assert slowed.shape == (2, 2 * RATE) and np.allclose(slowed[1], right["audio"][0], atol=1e-5)

    noise = np.stack([signal("a", 1), signal("b", 1) / 4])
    for number, bank in enumerate((noise, noise[:1])):
        added = result(streamload.AddNoise(sounds(tmp_path / f"noise{number}", bank), (10, 10), p=1)) - stereo
        wanted = np.broadcast_to(bank, stereo.shape)
        assert np.allclose(added, wanted * np.sqrt(np.mean(stereo**2) / np.mean(wanted**2) / 10), atol=1e-4)

    response = np.zeros((2, 50))
    response[0, 10] = response[1, 17] = 0.5  # the right microphone is 7 samples further away
    wet = result(streamload.Reverb(sounds(tmp_path / "room", response), p=1))
    assert np.allclose(wet, [stereo[0], np.pad(stereo[1], (7, 0))[:RATE]], atol=1e-3)

    options = {"name": "features", "features": streamload.Fbank()}
    masked = result(**options) != result(batch_transforms=[streamload.SpecAugment()], **options)
    assert masked.shape == (2, 100, 80) and masked.any() and np.array_equal(masked[0], masked[1])
    assert np.array_equal(masked[0], masked[0].all(0) | masked[0].all(1)[:, None])
