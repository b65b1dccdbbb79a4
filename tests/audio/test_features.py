"""`Mel`, dither and stand-ins, against their owners' computations."""

import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
import soxr
import torch
from support.sets import RATE, imprint, lengths, loader, make_shards, signal
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank

import streamload
from streamload import Fbank, Mel, SpecAugment

SECONDS = {f"utt{number:04d}": seconds for number, seconds in enumerate(lengths(200))}


def magnitude_mel(audio, rate, bins, high, scale, center, epsilon, floor):
    """The vocoders' recipe in torch, with transformers' copy of librosa's and torchaudio's filters."""
    filters = mel_filter_bank(513, bins, 0, high, rate, "slaney" if scale == "slaney" else None, scale)
    wave, window = torch.from_numpy(audio)[None], torch.hann_window(1024)
    if not center:
        wave = torch.nn.functional.pad(wave, (384, 384), "reflect")
    spectrum = torch.stft(wave[0], 1024, 256, window=window, center=center, return_complex=True)
    magnitude = (spectrum.abs() ** 2 + epsilon).sqrt()
    return (magnitude.T @ torch.from_numpy(filters).float()).clamp(floor).log().numpy()


def whispers(audio, bins, padding):
    return WhisperFeatureExtractor(bins)(audio, sampling_rate=RATE, padding=padding).input_features[0].T


OWNERS = {
    "whisper": (Mel.whisper(), lambda audio: whispers(audio, 80, "longest")),
    "whisper 128": (Mel.whisper(128), lambda audio: whispers(audio, 128, "longest")),
    "vocos": (Mel.vocos(), lambda audio: magnitude_mel(audio, 24000, 100, 12000, "htk", True, 0, 1e-7)),
    "hifigan": (Mel.hifigan(), lambda audio: magnitude_mel(audio, 22050, 80, 8000, "slaney", False, 1e-9, 1e-5)),
    "bigvgan": (Mel.bigvgan(), lambda audio: magnitude_mel(audio, 24000, 100, 12000, "slaney", False, 1e-9, 1e-5)),
}


def assert_close(ours, theirs, tolerance=1e-3):
    assert ours.shape == theirs.shape and np.abs(ours - theirs).max() < tolerance


@pytest.mark.parametrize("name", OWNERS)
def test_presets_on_noise_of_awkward_lengths(name):
    mel, owner = OWNERS[name]
    for count in (1024, 1279, 1280, 1281, 70_000):
        audio = signal(name, count / mel.sample_rate, mel.sample_rate)
        assert_close(mel(audio, mel.sample_rate), owner(audio))
    for count in (0, 1, 2, 159, 160, 300):  # shorter than the owners take
        features = mel(np.ones(count, np.float32), mel.sample_rate)
        assert len(features) == mel.num_frames(count, mel.sample_rate) and np.isfinite(features).all()


@pytest.mark.parametrize("name", OWNERS)
def test_presets_on_real_speech(samples, name):
    mel, owner = OWNERS[name]
    for path in sorted((samples / "speech").glob("*.*"))[:2]:
        audio = soxr.resample(*soundfile.read(path, dtype="float32"), mel.sample_rate)
        audio = np.round(audio * 32768) / np.float32(32768)  # as a file at that rate would hold it
        ours, theirs = mel(audio, mel.sample_rate), owner(audio)
        # These were recorded at 16 kHz. Bins above 8 kHz are all but empty, so float32's rounding shows there.
        filled = 85 if mel.sample_rate == 24000 else None
        assert_close(ours[:, :filled], theirs[:, :filled])
        assert_close(ours, theirs, 5e-3)


def test_whisper_padded_to_30_s_is_transformers_padding_included(tmp_path):
    seconds = [0.004, 0.3, 7.77, 29.97, 29.995, 30]
    options = {"max_duration": None, "batch_size": 6, "features": Mel.whisper(), "pad_to": 30}
    (batch,) = loader(make_shards(tmp_path, seconds), **options)
    for name, features, length in zip(batch["id"], batch["features"].numpy(), batch["features_lens"]):
        audio = signal(name, seconds[int(name[3:])])
        assert_close(features, whispers(audio, 80, "max_length"), 1e-4)
        assert length == len(audio) // 160


def test_a_mel_brings_its_rate_to_datasets_and_to_convert(tmp_path):
    stored = make_shards(tmp_path, [0.5, 0.7], features="vocos", feature_codec="float16")
    (read,), (computed,) = loader(stored), loader(stored, features=Mel.vocos())
    assert read["features_lens"].tolist() == computed["features_lens"].tolist() == [66, 47]
    assert_close(read["features"].numpy(), computed["features"].numpy(), 0.01)
    assert streamload.ShardSet(stored)["utt0000"]["sample_rate"] == RATE
    with pytest.raises(ValueError, match="24000 Hz"):
        loader(stored, features=Mel.vocos(), sample_rate=16000)
    with pytest.raises(ValueError, match="16000 Hz, not 8000"):
        Mel.whisper()(np.zeros(800), 8000)


def kaldis(audio, dither):
    options = knf.FbankOptions()
    options.mel_opts.num_bins, options.frame_opts.dither, options.frame_opts.window_type = 80, dither, "hamming"
    online = knf.OnlineFbank(options)
    online.accept_waveform(RATE, (audio * 32768).tolist())
    online.input_finished()
    return np.array([online.get_frame(at) for at in range(online.num_frames_ready)])


def test_the_hamming_window_and_dither_are_kaldis():
    audio, silence = signal("a", 1) + np.float32(0.01), np.zeros(20 * RATE, np.float32)
    assert_close(Fbank.kaldi(window="hamming")(audio, RATE), kaldis(audio, 0), 2e-3)
    dithered = Fbank.kaldi(dither=2, window="hamming")(silence, RATE)
    assert_close(dithered.mean(axis=0), kaldis(silence, 2).mean(axis=0), 0.25)


def test_dither_is_seeded(shards, tmp_path):
    def epoch(number, dither):
        running = loader(shards, shuffle=False, features=Fbank.kaldi(dither=dither))
        running.set_epoch(number)
        return imprint(next(iter(running)))

    assert epoch(0, 1) == epoch(0, 1) and len({epoch(0, 1)[1], epoch(1, 1)[1], epoch(0, 0)[1]}) == 3
    twice = [make_shards(tmp_path / name, [0.2], features=Fbank.kaldi(dither=500)) for name in "ab"]
    assert np.array_equal(*(streamload.ShardSet(folder)["utt0000"]["features"] for folder in twice))


class Energy:
    """A stand-in that takes plain numbers only."""

    def __init__(self, spare=0):
        self.spare = spare

    def num_frames(self, samples, rate):
        return max(int(samples) // 320, 0) + self.spare

    def __call__(self, samples, rate):
        frames = samples[: len(samples) // 320 * 320].reshape(-1, 320)
        return torch.from_numpy(np.stack([frames.max(axis=1), frames.std(axis=1)], axis=1))


def test_any_object_may_stand_in(shards, tmp_path):
    for batch in loader(shards, 1, features=Energy(), max_duration=3):
        assert batch["features"][..., 0].numel() <= 150
        for name, rows, length in zip(batch["id"], batch["features"], batch["features_lens"]):
            assert torch.equal(rows[:length], Energy()(signal(name, SECONDS[name]), RATE))
    stored = make_shards(tmp_path, [0.5], features=Energy())
    assert streamload.ShardSet(stored).fields["features"]["rate"] == 50
    assert streamload.convert(tmp_path / "corpus/manifest.jsonl", stored, features=Energy(), shard_size=0.5).reused
    with pytest.raises(ValueError, match=r"Energy.*shape \(50, 2\).*51 rows"):
        list(loader(shards, features=Energy(1)))
    with pytest.raises(TypeError, match="num_frames"):
        loader(shards, features=len)


def test_time_warping_moves_one_frame_and_spares_short_samples_and_padding():
    ramp = torch.arange(300.0)[None, :, None].repeat(2, 1, 4)
    warp, shifts = SpecAugment(freq_masks=0, time_masks=0, time_warp=20), []
    for seed in range(30):
        batch = warp({"features": ramp.clone(), "features_lens": torch.tensor([250, 41])}, np.random.default_rng(seed))
        moved = batch["features"] - ramp
        assert not moved[1].any() and not moved[0, 250:].any() and (batch["features"][0].diff(dim=0) >= -0.2).all()
        shifts.append(moved[0, moved[0, :, 0].abs().argmax(), 0].item())
    assert -21 < min(shifts) < -10 and 10 < max(shifts) < 21


def test_feature_stats(shards, tmp_path):
    frames = np.concatenate([Fbank()(signal(name, seconds), RATE) for name, seconds in SECONDS.items()], dtype=float)
    stats = streamload.feature_stats(shards, features=Fbank())
    assert stats.frames == len(frames)
    assert np.allclose(stats.mean, frames.mean(axis=0)) and np.allclose(stats.variance, frames.var(axis=0))
    stored = streamload.feature_stats(make_shards(tmp_path, lengths(20), features="fbank"), num_workers=0)
    assert_close(stored.mean, frames[: stored.frames].mean(axis=0), 2e-3)
    with pytest.raises(streamload.DataError, match="features=Fbank"):
        streamload.feature_stats(shards)
