"""Opus by libopus and by libsndfile, against ffmpeg's reading of RFC 7845."""

import importlib.util
import io
import itertools
import struct
import subprocess
import tarfile

import numpy as np
import pytest
import scipy.signal
import soundfile
from support.sets import RATE, loader

import streamload
from streamload.audio.codecs import libopus
from streamload.audio.codecs.decode import decode, decode_into
from streamload.audio.codecs.encode import encode_audio
from streamload.audio.codecs.ffmpeg import decode_any
from streamload.audio.codecs.headers import ogg_page, seal_ogg_page
from streamload.audio.codecs.seeking import excerpt, seek_points
from streamload.shards.format.fields import AudioField


@pytest.fixture(params=["libopus", "libsndfile"])
def either(request, monkeypatch):
    if request.param == "libsndfile":
        monkeypatch.setattr(libopus, "library", lambda: None)
    else:
        assert libopus.library()


def speech(seconds, rate, channels):
    """A gliding voice with some hiss. Its length is no whole number of packets."""
    time = np.arange(round(seconds * rate) + 6 * 13)[:, None] / rate
    phase = 2 * np.pi * (150 * time + 10 * np.sin(3 * time + np.arange(channels)))
    voice = sum(np.sin(n * phase) / n for n in range(1, 12)) * (1.2 + np.sin(7 * time)) / 12
    return (voice + np.random.default_rng(0).normal(0, 0.002, voice.shape)).astype(np.float32)


def opus(seconds=3, rate=48000, channels=1, level=0.8):
    file = io.BytesIO()
    soundfile.write(file, speech(seconds, rate, channels), rate, "OPUS", format="OGG", compression_level=level)
    return file.getvalue()


def pages_of(data):
    pages, at = [], 0
    while page := ogg_page(data, at):
        pages.append(bytearray(data[at : page.end]))
        at = page.end
    return pages


def changed(data, pre_skip=None, gain=0, shifts=()):
    """With another header, or with the timestamps of the pages of audio moved by `shifts`, in turn."""
    pages = pages_of(data)
    if pre_skip is not None:
        struct.pack_into("<H", pages[0], 38, pre_skip)
    struct.pack_into("<h", pages[0], 44, gain)
    for page, shift in zip(pages[2:], itertools.cycle(shifts)):
        struct.pack_into("<q", page, 6, struct.unpack_from("<q", page, 6)[0] + shift)
    return b"".join(map(seal_ogg_page, pages))


def run(ffmpeg, *arguments, data=None):
    command = [ffmpeg, "-v", "error", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=60).stdout


def by_ffmpeg(ffmpeg, data):
    return np.frombuffer(
        run(ffmpeg, *["-c:a", "libopus", "-request_sample_fmt", "flt", "-i", "-", "-f", "f32le", "-"], data=data), "f"
    )


def stretch(data, start, frames, channels=1):
    decode_into(data, start, out := np.full((frames, channels), np.nan, np.float32))
    return out


def loaded(data, rate, channel="mix", start=0, speed=1):
    sound, field = decode(data), AudioField(name="audio", rate=rate, channel=channel)
    frames, channels = sound.samples.shape
    wanted = field.whole(start, frames - start, sound.rate * speed, channels)
    field.decode_into([data], wanted, out := np.empty(field.shape_of(wanted.length, channels), np.float32))
    return out


def decibels(values, original):
    return 10 * np.log10((original**2).sum() / ((values - original) ** 2).sum())


@pytest.mark.parametrize(
    "changes",
    [{}, {"pre_skip": 0}, {"pre_skip": 3841}, {"gain": -1500}, {"shifts": [360]}, {"shifts": [9, -20, 30]}],
    ids=str,
)
def test_pre_skip_end_trim_and_gain(either, ffmpeg, changes):
    data = changed(opus(channels=2), **changes)
    expected, whole = by_ffmpeg(ffmpeg, data).reshape(-1, 2), decode(data).samples
    jitter = np.ptp(changes.get("shifts", [0]))
    assert abs(len(whole) - len(expected)) <= jitter
    frames = min(len(whole), len(expected))
    assert np.abs(whole[:frames] - expected[:frames]).max() < 1e-4
    assert np.abs(stretch(data, 0, len(whole), 2) - whole).max() < 1e-5
    assert np.abs(stretch(data, 100_001, 9000, 2) - whole[100_001:109_001]).max() < 1e-2


@pytest.mark.parametrize(
    ("stored", "channels", "level"), [(48000, 1, 0.92), (48000, 2, 0.7), (24000, 2, 0.95), (16000, 1, 0.9)]
)
def test_the_shortcuts_are_no_further_from_the_original(stored, channels, level, monkeypatch):
    data, original = opus(1, stored, channels, level), speech(1, stored, channels)
    cases = [
        (8000, "mix", 0),
        (16000, "mix", 0),
        (16000, "mix", 601),
        (16000, 0, 602),
        (16000, "all", 0),
        (22050, "mix", 0),
    ]
    fast = [loaded(data, *case) for case in cases], loaded(data, RATE, speed=0.9)
    monkeypatch.setattr(libopus, "library", lambda: None)
    for values, (rate, channel, start) in zip(fast[0], cases):
        slow, truth = loaded(data, rate, channel, start), scipy.signal.resample_poly(original[start:], rate, stored).T
        truth = {"mix": truth.mean(0), 0: truth[0], "all": truth}[channel][..., : slow.shape[-1]]
        assert values.shape == slow.shape and decibels(values, truth) > decibels(slow, truth) - 0.1 > 3
    assert decibels(fast[1], loaded(data, RATE, speed=0.9)) > 40


@pytest.mark.parametrize(
    ("start", "most", "reduction"), [(600, 3, 3), (602, 3, 2), (601, 3, 1), (0, 2.7, 2), (0, 6, 3), (0, 0.5, 1)]
)
def test_the_rate_is_as_low_as_the_start_allows(start, most, reduction):
    samples, found = libopus.decode_opus(opus(1, channels=2), start, 6000, most, wants_mono=True)
    assert (found, samples.shape) == (reduction, (6000 // reduction, 1))


def test_more_than_two_channels_go_to_libsndfile():
    data = opus(1, 16000, 3)
    assert libopus.decode_opus(data, 0, 100) is None
    assert np.array_equal(loaded(data, RATE, "all"), soundfile.read(io.BytesIO(data), dtype="float32")[0].T)


def test_the_library_is_pyavs_or_the_systems(monkeypatch):
    assert "av.libs" in libopus.library()._name
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    found = libopus.library.__wrapped__()
    assert found is None or found._name == "libopus.so.0"


@pytest.mark.parametrize("shifts", [(), (9, -20, 30)])
def test_damage_is_an_error(either, shifts):
    pages = pages_of(data := changed(opus(6, 16000), shifts=shifts))
    frames, flipped = len(decode(data).samples), bytearray(data)
    flipped[len(data) // 2] ^= 1
    for damaged in (bytes(flipped), b"".join(pages[:4] + pages[5:]), b"".join(pages[:-2])):
        with pytest.raises(streamload.DataError):
            stretch(damaged, 0, frames)


def test_changed_bytes_decode_or_are_an_error():
    """Each page is sealed again, so that the changes reach the parser and the decoder."""
    rng, data = np.random.default_rng(0), opus(1.2, 8000, level=1)
    outcomes = set()
    for _ in range(400):
        pages = pages_of(data)
        page = pages[rng.integers(len(pages))]
        for at in rng.integers(4, min(len(page), rng.choice([30, 90, 10_000])), size=rng.integers(1, 4)):
            page[at] = rng.choice([0, 255, rng.integers(256)])
        try:
            outcomes.add(np.isfinite(stretch(b"".join(map(seal_ogg_page, pages)), 5000, 4000)).all())
        except streamload.DataError:
            outcomes.add("error")
    assert outcomes == {True, "error"}


def test_a_length_that_counted_the_pre_skip_still_loads(either):
    """libsndfile gives this length for the file as it is, and so released indexes have it."""
    pages = pages_of(changed(opus(2), shifts=[400]))
    struct.pack_into("<q", pages[-1], 6, 400 + 96_480 + 40)  # no end trim, and late
    data = b"".join(map(seal_ogg_page, pages))
    frames = soundfile.info(io.BytesIO(data)).frames
    assert frames == len(decode(data).samples) + 40
    assert np.abs(stretch(data, 0, frames) - np.pad(decode(data).samples, [(0, 40), (0, 0)])).max() < 1e-5


@pytest.mark.parametrize(
    ("source", "codec", "flags"),
    [("a.mkv", "aac", "-ar 16000"), ("a.flv", "aac", "-ar 48000"), ("a.webm", "libopus", "-c copy")],
)
def test_uneven_timestamps_from_ffmpeg(either, ffmpeg, tmp_path, source, codec, flags):
    soundfile.write(tmp_path / "a.wav", speech(6, 44100, 1), 44100)
    run(ffmpeg, "-i", tmp_path / "a.wav", "-c:a", codec, tmp_path / source)
    data = run(ffmpeg, "-i", tmp_path / source, *flags.split(), "-f", "opus", "-")
    whole = decode(data)
    assert whole.original == ("opus", data)
    assert len(whole.samples) / whole.rate == pytest.approx(len(by_ffmpeg(ffmpeg, data)) / 48000, abs=0.002)
    head, lead, points = seek_points(data, whole.rate, 1)
    points = list(points)
    assert len(points) >= 5
    for (offset, frame), (end, _) in zip(points, points[2:]):
        part = stretch(excerpt(head, [data[offset:end]]), lead, whole.rate)
        assert np.abs(part - whole.samples[frame + lead :][: whole.rate]).max() < 1e-2


@pytest.mark.parametrize(
    ("clock", "suffix"), [("100*gte(N,100)", "opus"), ("-30*eq(N,100)", "flac"), ("3000*gte(N,100)", "flac")]
)
def test_webm_with_a_clock_that_jumps(ffmpeg, tmp_path, clock, suffix):
    """The jumps are in milliseconds, as from a browser under load. The audio is right, whether it is copied or not."""
    soundfile.write(tmp_path / "a.wav", original := speech(4, 48000, 1), 48000)
    jumps = "setts=ts=TS+" + clock.replace(",", r"\,")
    run(ffmpeg, "-i", tmp_path / "a.wav", "-c:a", "libopus", tmp_path / "even.webm")
    run(ffmpeg, "-i", tmp_path / "even.webm", "-c", "copy", "-bsf:a", jumps, tmp_path / "a.webm")
    stored = encode_audio(decode_any((tmp_path / "a.webm").read_bytes()), "copy")
    assert decibels(stretch(stored[1], 0, len(original)), original) > 15
    assert decibels(stretch(stored[1], 150_000, 9000), original[150_000:159_000]) > 15
    assert (stored[0], len(decode(stored[1]).samples)) == (suffix, len(original))


@pytest.mark.parametrize("rate", [16000, 48000])
def test_opus_is_copied_out_of_webm(ffmpeg, tmp_path, rate):
    soundfile.write(tmp_path / "a.wav", original := speech(2, 48000, 1), 48000)
    run(ffmpeg, "-i", tmp_path / "a.wav", "-ar", rate, "-c:a", "libopus", webm := tmp_path / "a.webm")
    for name in ("one", "two"):
        streamload.convert([{"id": "a", "audio": webm}], tmp_path / name, jobs=1)
    tar = tmp_path / "one/shard-000000.tar"
    assert tar.read_bytes() == (tmp_path / "two" / tar.name).read_bytes()
    with tarfile.open(tar) as members:
        (size,) = [member.size for member in members if member.name.endswith(".opus")]
    assert size < webm.stat().st_size
    (batch,) = loader(tmp_path / "one")
    assert batch["audio"].shape == (1, len(original)) and decibels(batch["audio"].numpy(), original.T) > 15
