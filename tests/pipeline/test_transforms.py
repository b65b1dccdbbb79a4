import random

import numpy as np
import pytest
import soundfile
import torch
from support.sets import RATE, imprint, lengths, loader, make_shards, signal

import streamload

SECONDS = {f"utt{number:04d}": seconds for number, seconds in enumerate(lengths(200))}


def pairs(batches):
    """Each delivered sample beside its original."""
    for batch in batches:
        for name, row, length in zip(batch["id"], batch["audio"].numpy(), batch["audio_lens"].tolist()):
            yield row[:length], signal(name, SECONDS[name])


def decibels(signal, reference):
    return 10 * np.log10(np.mean(signal**2) / np.mean(reference**2))


def shards_of(folder, rate=RATE, **files):
    for name, samples in files.items():
        soundfile.write(folder / f"{name}.wav", samples, rate, "FLOAT")
    streamload.convert(folder, folder / "shards", jobs=1)
    return folder / "shards"


def test_speed_changes_length_and_pitch(tmp_path):
    tone = 0.3 * np.sin(2 * np.pi * 1000 * np.arange(RATE) / RATE)
    tones, factors = shards_of(tmp_path, **{f"t{n}": tone for n in range(60)}), {}
    running = loader(tones, transforms=[streamload.SpeedPerturb((0.9, 1.0, 1.1))])
    for epoch in range(2):
        for batch in running:
            for name, row, length in zip(batch["id"], batch["audio"].numpy(), batch["audio_lens"].tolist()):
                factor = factors[epoch, name] = {17778: 0.9, 16000: 1.0, 14545: 1.1}[length]
                assert np.abs(np.fft.rfft(row[:length], RATE * 2)).argmax() / 2 == 1000 * factor
        assert running.stats()["padding"] < 0.03
    assert len(set(factors.values())) == 3 and sum(factors[0, f"t{n}"] != factors[1, f"t{n}"] for n in range(60)) > 25


def test_gain(shards):
    gains = [decibels(*pair) for pair in pairs(loader(shards, transforms=[streamload.Gain((-6, 3))]))]
    assert -6.001 < min(gains) < -5.5 and 2.5 < max(gains) < 3.001
    assert all(np.abs(got).max() == 1 for got, _ in pairs(loader(shards, transforms=[streamload.Gain((60, 60))])))


def test_noise_has_the_snr_and_the_pitch_of_its_set(shards, tmp_path):
    hum = np.sin(2 * np.pi * 500 * np.arange(16000) / 8000)
    noise = streamload.AddNoise(shards_of(tmp_path, 8000, long=0.5 * hum, short=0.01 * hum[:800]), (12, 12), p=0.7)
    added = [
        (got - clean, clean) for got, clean in pairs(loader(shards, 2, transforms=[noise])) if (got != clean).any()
    ]
    assert 115 < len(added) < 165
    for difference, clean in added:
        assert decibels(clean, difference) == pytest.approx(12, abs=0.01)
        assert np.abs(np.fft.rfft(difference, RATE)).argmax() == pytest.approx(500, abs=3)


def test_reverb_adds_the_echo_without_a_delay(shards, tmp_path):
    response = np.zeros(1000)
    response[[200, 600]] = 0.8, 0.4
    for got, clean in pairs(loader(shards, transforms=[streamload.Reverb(shards_of(tmp_path, room=response), p=1)])):
        expected = clean + 0.5 * np.pad(clean, (400, 0))[: len(clean)]
        assert np.abs(got - expected * 10 ** (decibels(clean, expected) / 20)).max() < 1e-5


def test_specaugment_masks_bands_and_stretches_within_their_limits(shards):
    masks = streamload.SpecAugment(freq_masks=2, freq_width=10, time_masks=2, time_width=8, max_time_share=0.2)
    plain = loader(shards, 1, features=streamload.Fbank())
    bands, stretches = [], []
    for batch, clean in zip(loader(shards, 1, features=streamload.Fbank(), batch_transforms=[masks]), plain):
        for got, original, length in zip(batch["features"], clean["features"], batch["features_lens"]):
            changed = (got != original)[:length]
            assert torch.equal(got[length:], original[length:]) and len(got[:length][changed].unique()) <= 1
            assert torch.equal(changed, changed.all(0) | changed.all(1)[:, None])
            bands.append(int(changed.all(0).sum()))
            stretches.append(int(changed.all(1).sum()) / int(length))
    assert 15 < max(bands) <= 20 and np.mean(bands) > 7 and 0.15 < max(stretches) <= 0.2


def test_specaugment_changes_the_share_p_of_the_samples(shards):
    plain = loader(shards, features=streamload.Fbank(), min_sample_duration=0.5)
    for p, low, high in ((0, 0, 0), (0.7, 0.55, 0.85)):
        masks = [streamload.SpecAugment(p=p)]
        masked = loader(shards, features=streamload.Fbank(), min_sample_duration=0.5, batch_transforms=masks)
        changed = [(a["features"] != b["features"]).flatten(1).any(1) for a, b in zip(masked, plain)]
        assert low <= torch.cat(changed).float().mean() <= high
    with pytest.raises(ValueError, match="probability"):
        streamload.SpecAugment(p=90)


def _draw(value, rng):
    return value | {"draw": (int(rng.integers(1 << 60)), random.getrandbits(60), int(torch.randint(1 << 60, ())))}


def test_generators_differ_by_sample_batch_rank_and_epoch(shards):
    for hook, per_batch in (("transforms", list), ("batch_transforms", lambda draw: [draw])):
        ranks = [loader(shards, 2, rank=rank, world_size=2, **{hook: [_draw]}) for rank in range(2)]
        draws = [draw for _ in range(2) for rank in ranks for batch in rank for draw in per_batch(batch["draw"])]
        assert len(draws) > 20 and len({number for draw in draws for number in draw}) == 3 * len(draws)
        assert list(map(imprint, loader(shards, 2, **{hook: [_draw]}))) == list(
            map(imprint, loader(shards, 2, **{hook: [_draw]}))
        )


def test_hooks_may_shorten_audio_and_add_arrays(shards):
    def crop(sample, rng):
        assert sample["sample_rate"] == RATE
        return sample | {"audio": sample["audio"][100:1100], "bytes": np.array(list(sample["text"].encode()))}

    def extend(batch, rng):
        return batch | {"half": batch["audio"].bfloat16(), "wide": batch["audio"].repeat(1, 30)}

    for batch in loader(shards, 1, transforms=[crop], batch_transforms=[extend]):
        assert all(np.array_equal(got, clean[100:1100]) for got, clean in pairs([batch]))
        assert [bytes(row[:n].tolist()).decode() for row, n in zip(batch["bytes"], batch["bytes_lens"])] == batch[
            "text"
        ]
        assert torch.equal(batch["half"], batch["audio"].bfloat16()) and torch.equal(
            batch["wide"][:, -1000:], batch["audio"]
        )


def test_a_hook_may_keep_an_earlier_batch(shards):
    kept = []

    def remember(batch, rng):
        kept.append((batch["audio"], batch["audio"].clone()))
        assert all(torch.equal(*pair) for pair in kept)
        return batch

    assert all(np.array_equal(*pair) for pair in pairs(loader(shards, 1, max_duration=3, batch_transforms=[remember])))


def test_misuse_is_explained(shards):
    with pytest.raises(ValueError, match=r"sample \d+.*only SpeedPerturb may lengthen"):
        list(loader(shards, transforms=[lambda sample, rng: sample | {"audio": np.tile(sample["audio"], 2)}]))
    with pytest.raises(TypeError, match="must return its dict"):
        list(loader(shards, transforms=[lambda sample, rng: sample["audio"]]))
    with pytest.raises(TypeError, match="batch_transforms"):
        list(loader(shards, transforms=[streamload.SpecAugment()]))
    with pytest.raises(TypeError, match="`transforms`"):
        list(loader(shards, batch_transforms=[streamload.Gain()]))


def test_transforms_of_audio_choose_the_audio_of_a_set_with_both(tmp_path):
    assert "audio" in next(iter(loader(make_shards(tmp_path, [0.5], features="fbank"), transforms=[streamload.Gain()])))


def test_resampled_audio_stays_within_full_scale(tmp_path):
    square = shards_of(tmp_path, square=0.99 * np.sign(np.sin(np.arange(RATE) / 20)))
    (batch,) = loader(square, transforms=iter([streamload.SpeedPerturb((0.9,))]))
    assert batch["audio"].shape == (1, 17778) and batch["audio"].abs().max() == 1


def test_a_batch_transform_cannot_break_the_budget(shards):
    with pytest.raises(ValueError, match="past max_duration"):
        list(loader(shards, batch_transforms=[lambda batch, rng: batch | {"audio": batch["audio"].repeat(1, 2)}]))
