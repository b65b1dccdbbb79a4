"""Audio as it really comes, through `convert` and back out of the shard's bytes."""

import io
import struct
import subprocess
import tracemalloc

import kaldi_native_fbank as knf
import lhotse
import numpy as np
import pytest
import soundfile
from support.sets import RATE, loader, signal

import streamload
from streamload.audio.codecs.decode import decode, decode_into
from streamload.audio.codecs.ffmpeg import decode_any

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)


def through_shards(path, audio="copy", **options):
    streamload.convert(path.parent, path.parent / "shards", audio=audio, jobs=1)
    assert streamload.verify(path.parent / "shards", decode=True, jobs=1) == []
    (batch,) = loader(path.parent / "shards", max_duration=100, **options)
    return batch["audio"][0].numpy()


def wav_bytes(samples, subtype="PCM_16", container="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, RATE, subtype, format=container)
    return buffer.getvalue()


def transcode(ffmpeg, samples, *arguments):
    command = [ffmpeg, "-v", "error", "-i", "-", *map(str, arguments)]
    return subprocess.run(command, input=wav_bytes(samples), capture_output=True, check=True).stdout


@pytest.mark.parametrize("audio", ["copy", "flac", "wav"])
@pytest.mark.parametrize(
    ("name", "container", "subtype"),
    [
        *[("a.wav", "WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW")],
        ("a.wav", "WAVEX", "PCM_16"),
        ("a.flac", "FLAC", "PCM_24"),
        ("a.flac", "FLAC", "PCM_S8"),
        ("a.sph", "NIST", "PCM_16"),
        ("a.sph", "NIST", "ULAW"),
    ],
)
def test_depths_and_containers_keep_their_samples(tmp_path, audio, name, container, subtype):
    (tmp_path / name).write_bytes(wav_bytes(TONE, subtype, container))
    expected = soundfile.read(tmp_path / name, dtype="float32")[0]
    deeper_than_flac = subtype in ("PCM_32", "FLOAT") and audio == "flac"
    assert np.abs(through_shards(tmp_path / name, audio) - expected).max() <= deeper_than_flac * 2**-24


@pytest.mark.parametrize("audio", ["copy", "flac", "wav", "opus"])
def test_float_beyond_full_scale_keeps_its_level(tmp_path, audio):
    (tmp_path / "a.wav").write_bytes(wav_bytes(3 * TONE, "FLOAT"))
    assert np.array_equal(through_shards(tmp_path / "a.wav", audio), 3 * TONE)


@pytest.mark.parametrize("channels", [2, 8, 12])
def test_channels_are_kept(tmp_path, channels):
    samples = np.stack([signal(str(channel), 0.2) for channel in range(channels)], axis=1)
    (tmp_path / "a.wav").write_bytes(wav_bytes(samples))
    assert np.array_equal(through_shards(tmp_path / "a.wav", "flac", channel=channels - 1), samples[:, -1])


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_a_wav_with_dummy_sizes_has_its_true_length(tmp_path, size, subtype):
    data = bytearray(wav_bytes(signal("a", 1), subtype))
    for at in (4, data.index(b"data") + 4):
        data[at : at + 4] = struct.pack("<I", size)
    (tmp_path / "a.wav").write_bytes(data)
    assert np.array_equal(through_shards(tmp_path / "a.wav"), signal("a", 1))
    decode_into(bytes(data), 100, out := np.empty(RATE - 100, np.float32))  # as from a tar indexed in place
    assert np.array_equal(out, signal("a", 1)[100:])


def test_flac_of_unknown_length(tmp_path, ffmpeg, monkeypatch):
    data = transcode(ffmpeg, signal("a", 3), "-f", "flac", "-")
    assert data[22:26] == bytes(4)
    (tmp_path / "a.flac").write_bytes(data)
    assert np.array_equal(through_shards(tmp_path / "a.flac"), signal("a", 3))
    monkeypatch.setattr("streamload.audio.codecs.decode._KEEP_VALUES", 1000)  # long streams are counted first
    assert np.array_equal(decode(data).samples[:, 0], signal("a", 3))


def test_vbr_mp3_without_a_length_tag(tmp_path, ffmpeg):
    loud_then_quiet = np.concatenate([8 * signal("a", 2), np.tile(TONE, 14)])
    transcode(ffmpeg, loud_then_quiet, "-q:a", 4, "-write_xing", 0, tmp_path / "a.mp3")
    audio = through_shards(tmp_path / "a.mp3")
    assert len(audio) / RATE == pytest.approx(16, abs=0.15)
    assert audio[-4 * RATE : -RATE].std() == pytest.approx(TONE.std(), rel=0.06)


@pytest.mark.parametrize("name", ["a.m4a", "a.mp3", "a.opus", "a.ogg"])
def test_lossy_files_keep_length_and_level(tmp_path, ffmpeg, name):
    transcode(ffmpeg, TONE, tmp_path / name)
    audio = through_shards(tmp_path / name, sample_rate=RATE)
    assert len(audio) == pytest.approx(RATE, abs=1024) and audio.std() == pytest.approx(TONE.std(), rel=0.06)


def test_without_ffmpeg_the_error_says_so(tmp_path, ffmpeg, monkeypatch):
    transcode(ffmpeg, TONE, tmp_path / "a.m4a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(streamload.DataError, match=r"a\.m4a.*ffmpeg, which is not installed"):
        streamload.convert(tmp_path, tmp_path / "shards", jobs=1)


def test_ffmpeg_does_not_follow_a_playlist(tmp_path, ffmpeg):
    (tmp_path / "other.wav").write_bytes(wav_bytes(TONE))
    with pytest.raises(streamload.DataError, match="neither"):
        decode_any(f"ffconcat version 1.0\nfile '{tmp_path}/other.wav'\n".encode())


@pytest.mark.parametrize("audio", ["copy", "flac", "opus"])
def test_a_clip_of_5_ms(tmp_path, audio):
    (tmp_path / "a.wav").write_bytes(wav_bytes(TONE[:80]))
    assert len(through_shards(tmp_path / "a.wav", audio)) == 80
    (batch,) = loader(tmp_path / "shards", features=streamload.Fbank())
    assert batch["features"].shape == (1, 1, 80)


def test_a_damaged_or_cut_flac_is_refused():
    data = bytearray(wav_bytes(signal("a", 3), container="FLAC"))
    with pytest.raises(streamload.DataError, match="cut or damaged"):
        decode(bytes(data[:-5000]))
    data[len(data) // 2] ^= 0xFF
    with pytest.raises(streamload.DataError, match="cut or damaged"):
        decode(bytes(data))


def test_an_absurd_length_is_refused_in_little_memory():
    data = bytearray(wav_bytes(TONE, container="FLAC"))
    data[21] |= 0x0F
    tracemalloc.start()
    with pytest.raises(streamload.DataError, match="limit of 24 hours"):
        decode(bytes(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_real_files_match_libsndfile(samples):
    paths = [*samples.glob("formats/*"), *samples.glob("speech/*"), *samples.glob("meetings/*.wav")]
    assert len(paths) >= 15
    for path in paths:
        expected, rate = soundfile.read(path, dtype="float32", always_2d=True)
        sound = decode_any(path.read_bytes())
        assert sound.rate == rate and np.abs(sound.samples - expected).max() < 1e-4, path


def kaldi_fbank(audio, rate):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = 0, rate, 80
    online = knf.OnlineFbank(options)
    online.accept_waveform(rate, (audio * 32768).tolist())
    online.input_finished()
    return np.array([online.get_frame(at) for at in range(online.num_frames_ready)])


def assert_fbanks_agree(audio, rate):
    theirs = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=rate)).extract(audio, rate)
    assert np.abs(streamload.Fbank()(audio, rate) - theirs).max() < 2e-3
    assert np.abs(streamload.Fbank.kaldi()(audio, rate) - kaldi_fbank(audio, rate)).max() < 2e-3


@pytest.mark.parametrize(
    ("rate", "frames"), [(16000, 50_000), (16000, 400), (16000, 4079), (16000, 4080), (8000, 9001), (48000, 9999)]
)
def test_fbank_on_noise(rate, frames):
    assert_fbanks_agree(signal("a", frames / rate, rate) + np.float32(0.01), rate)


def test_fbank_on_real_speech(samples):
    paths = list(samples.glob("speech/*"))
    assert len(paths) == 4
    for path in paths:
        assert_fbanks_agree(*soundfile.read(path, dtype="float32"))
