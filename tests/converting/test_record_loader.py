import subprocess

import numpy as np
import pytest
from support.formats import holds, noise, put, sound

from streamload.converting.samples import record_loader
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.limits import MAX_MEMBER_BYTES
from streamload.storage.remote.client import Remote


def record(*paths, **fields):
    return Record("u", "here", tuple(Blob(str(path)) for path in paths), **fields)


def test_only_an_untouched_file_keeps_its_bytes(tmp_path):
    path = put(tmp_path / "a.flac", noise(0, 1, 2))
    for whole in ({}, {"end": 1.0, "channels": (0, 1)}, {"end": 1.4}):
        assert sound(record(path, **whole)).original == ("flac", path.read_bytes())
    for part in ({"end": 0.9}, {"start": 0.1}, {"channels": (1, 0)}, {"effects": (("volume", 0.5),)}):
        assert sound(record(path, **part)).original is None


def test_segments_beyond_the_audio(tmp_path):
    path = put(tmp_path / "a.wav", noise(0, 1))
    assert holds(record(path, start=0.5, end=1.5), noise(0, 1)[8000:])
    for fields, message in [
        ({"end": 1.51}, "lasts 1 s"),
        ({"start": 1.0}, "nothing"),
        ({"channels": (1,)}, "channel 1"),
    ]:
        with pytest.raises(DataError, match=rf"a\.wav: .*{message}"):
            sound(record(path, **fields))


def test_files_stack_as_channels(tmp_path):
    paths = [put(tmp_path / f"{n}.wav", noise(n, seconds)) for n, seconds in enumerate([0.1, 0.1, 1])]
    assert holds(record(*paths[:2]), np.hstack([noise(0), noise(1)]))
    with pytest.raises(DataError, match="differ in rate or length"):
        sound(record(*paths))


def test_loud_audio_is_marked_as_float(tmp_path):
    loud = sound(record(put(tmp_path / "a.wav", noise(0)), effects=(("volume", 8.0),)))
    assert loud.bits == 32 and np.array_equal(loud.samples, noise(0) * 8)


def test_segments_share_one_decoding_and_one_resampling(tmp_path, monkeypatch):
    calls = []
    for name in ("decode_any", "resample"):
        real = getattr(record_loader, name)
        monkeypatch.setattr(record_loader, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    path, shared = put(tmp_path / "a.wav", noise(0, 1, 2)), record_loader.RecordLoader(Remote())
    for n in range(4):
        part = record(path, start=n / 10, end=n / 10 + 0.1, channels=(n % 2,), effects=(("speed", 0.9),))
        assert shared.sound(part.audio_source()).samples.shape == (1600, 1)
    assert calls == ["decode_any", "resample"]


def test_missing_empty_and_oversized_files(tmp_path):
    put(tmp_path / "empty.wav", b"")
    (tmp_path / "folder.wav").mkdir()
    with open(tmp_path / "huge.wav", "wb") as file:
        file.truncate(MAX_MEMBER_BYTES + 1)
    for name, message in {"gone": "not exist", "empty": "empty", "folder": "folder", "huge": "limit"}.items():
        with pytest.raises(DataError, match=rf"{name}\.wav: .*{message}"):
            sound(record(tmp_path / f"{name}.wav"))


def test_m4a_goes_through_ffmpeg(tmp_path, ffmpeg):
    wav, m4a = put(tmp_path / "a.wav", noise(0)), tmp_path / "a.m4a"
    subprocess.run([ffmpeg, "-v", "error", "-i", wav, "-c:a", "alac", m4a], check=True)
    assert holds(record(m4a), noise(0))
