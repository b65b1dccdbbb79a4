"""The compiled mel kernel, against the numpy reference."""

import dataclasses
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.sets import RATE, ROOT

from streamload import Fbank, Mel
from streamload.audio.features import filterbank

INSTALLED = filterbank.IMPLEMENTATION
PRESETS = [Fbank(), Fbank.kaldi(), Mel.whisper(), Mel.whisper(128), Mel.vocos(), Mel.hifigan(), Mel.bigvgan()]


@pytest.fixture(params=["avx2", "baseline"])
def kernel(request, monkeypatch):
    if INSTALLED not in ("avx2", request.param):
        pytest.skip(f"the fastest implementation here is {INSTALLED}")
    monkeypatch.setattr(filterbank, "IMPLEMENTATION", request.param)


def reference(extractor, audio, rate):
    with pytest.MonkeyPatch.context() as patch:
        extractor(audio, rate)  # so that the tables, which are kept, are made for the kernel too
        patch.setattr(filterbank, "IMPLEMENTATION", "numpy")
        return extractor(audio, rate)


def noise(count, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, count).astype(np.float32)


def rate_of(extractor):
    return getattr(extractor, "sample_rate", RATE)


def random_fbank(rng):
    rate, length = int(rng.choice([4000, 8000, 11025, 16000, 22050, 44100, 48000])), rng.uniform(0.002, 0.05)
    return rate, Fbank(
        num_mel_bins=rng.integers(1, 130),
        frame_length=length,
        frame_shift=length * rng.uniform(0.2, 1),
        low_freq=rng.uniform(0, 300),
        high_freq=rng.uniform(-500, 0),
        snip_edges=rng.integers(2),
        scale=rng.choice([1, 32768]),
        dither=rng.choice([0, 0.01]),
        window=str(rng.choice(["povey", "hamming"])),
    )


def random_mel(rng):
    size = int(rng.choice([2, 4, 6, 10, 18, 50, 64, 320, 400, 401, 448, 512, 600, 800, 1024, 1920, 2048]))
    mel = Mel(
        sample_rate=rng.choice([8000, 16000, 24000]),
        fft_size=size,
        hop_length=rng.integers(size // 8 + 1, size + 1),
        window_length=rng.choice([0, rng.integers(size // 2 + 1, size + 1)]),
        num_mel_bins=rng.integers(1, 130),
        low_freq=rng.choice([0, 60]),
        mel_scale=str(rng.choice(["slaney", "htk"])),
        center=rng.integers(2),
        power=rng.integers(1, 3),
        epsilon=rng.choice([0, 1e-9, 1e-3]),
        floor=rng.choice([1e-10, 1e-5, 0.1]),
        whisper_scaling=rng.integers(4) == 0,
    )
    return mel.sample_rate, mel


def powers(extractor, features):
    """Features of any setting, back on the scale of the samples' power."""
    if isinstance(extractor, Fbank):
        return np.exp(features, dtype=float) / extractor.scale**2
    logarithms = (features - 1) * np.log(1e4) if extractor.whisper_scaling else features
    return np.exp(logarithms * 2 / extractor.power, dtype=float)


@pytest.mark.parametrize("draw", [random_fbank, random_mel])
def test_random_settings_and_lengths(kernel, draw):
    rng = np.random.default_rng(0)
    for _ in range(150):
        rate, extractor = draw(rng)
        for count in (1, 2, *np.geomspace(3, 20_000, 200)[rng.integers(200, size=5)].astype(int)):
            audio = noise(count, count)
            ours, expected = extractor(audio, rate), reference(extractor, audio, rate)
            assert ours.shape == expected.shape
            # Rounding is relative to a frame's strongest bin, so the logarithm of a nearly empty one may differ.
            # One sample makes a constant frame, in which all bins may be empty.
            ours, expected = powers(extractor, ours), powers(extractor, expected)
            allowed = 1e-4 * expected + 1e-7 * expected.max(axis=1, keepdims=True) + 1e-8
            assert (np.abs(ours - expected) <= allowed).all(), (extractor, rate, count)


@pytest.mark.parametrize("extractor", [*PRESETS, Mel(fft_size=512), Mel(fft_size=1920, hop_length=480)])
def test_presets_need_no_numpy(kernel, extractor, monkeypatch):
    audio, rate = noise(30_000), rate_of(extractor)
    expected = reference(extractor, audio, rate)
    monkeypatch.delattr(filterbank.Filterbank, "_compute_with_numpy")
    assert np.abs(extractor(audio, rate) - expected).max() < 1e-3


def test_bits_depend_on_neither_lane_nor_thread(kernel):
    fbank, audio = Fbank.kaldi(), noise(5 * RATE)
    whole = fbank(audio, RATE)
    with ThreadPoolExecutor(4) as pool:
        for skipped, part in enumerate(pool.map(lambda frames: fbank(audio[160 * frames :], RATE), range(40))):
            assert np.array_equal(part, whole[skipped:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_bad_sample_shows_in_its_frames_only(kernel, value):
    fbank, audio = Fbank(frame_length=0.0251), noise(8000)
    for at in range(3000, 3160, 3):
        spoiled = np.where(np.arange(8000) == at, np.float32(value), audio)
        ours, expected = (np.isfinite(f).all(axis=1) for f in (fbank(spoiled, RATE), reference(fbank, spoiled, RATE)))
        assert np.array_equal(ours, expected) and not ours.all()


def test_any_layout_of_samples_and_rows(kernel):
    fbank, audio = Fbank(num_mel_bins=23), noise(3000)
    expected = fbank(audio, RATE)
    unaligned = np.frombuffer(b"." + audio.tobytes(), np.float32, offset=1)
    for samples in (audio.astype(float), audio.repeat(2)[::2], unaligned):
        assert np.array_equal(fbank(samples, RATE), expected)
    rows = np.zeros((21, 23), np.float32)
    fbank.compute_into(rows[1:-1], audio, RATE)
    assert np.array_equal(rows[1:-1], expected) and not rows[[0, -1]].any()
    for out in (np.zeros((19, 30), np.float32)[:, :23], np.zeros((19, 23))):
        fbank.compute_into(out, audio, RATE)
        assert np.abs(out - expected).max() < 1e-3
    with pytest.raises(ValueError, match="frames of 23 values"):
        fbank.compute_into(np.zeros((19, 24), np.float32), audio, RATE)
    with pytest.raises(ValueError, match="too few"):
        Fbank.kaldi(23).compute_into(rows, audio, RATE)


@pytest.mark.parametrize("repeats_ends", [True, False])
def test_edges_are_numpys_padding(repeats_ends):
    for count, before, after in np.ndindex(6, 8, 8):
        audio = noise(count + 1)
        left, right = filterbank.mirrored_edges(audio, before, after, repeats_ends)
        expected = np.pad(audio, (before, after), "symmetric" if repeats_ends else "reflect")
        assert np.array_equal(np.concatenate([left, audio, right]), expected)


@pytest.mark.parametrize("changes", [{}, {"hop_length": 400}, {"center": False}, {"power": 1, "epsilon": 1e-3}])
def test_padding_with_silence_is_computing_it(changes):
    mel = dataclasses.replace(Mel.whisper(), **changes)
    for count in (0, 1, 2, *range(195, 8000, 97), 7800, 7999, 8000):
        audio, out = noise(count), np.full((mel.num_frames(8000, RATE), 80), np.nan, np.float32)
        mel.compute_padded_into(out, audio, 8000)
        assert np.abs(out - mel(np.pad(audio, (0, 8000 - count)), RATE)).max() < 1e-5, count


@pytest.mark.parametrize(("name", "content"), [("mel_kernel.so", "no library"), ("mel_kernel.py", "VERSION = 0")])
def test_an_unusable_or_older_build_is_ignored(tmp_path, name, content):
    shutil.copytree(ROOT / "streamload", tmp_path / "streamload", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "streamload/audio/features" / name).write_text(content)
    code = "import streamload as s; print(s.Fbank()([0.0] * 1600, 16000).shape, end=' ')"
    code += "; print(s.audio.features.filterbank.IMPLEMENTATION)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=60) == b"(10, 80) numpy\n"
