"""Small corpora for the readers' tests."""

import io
import json
import tarfile

import numpy as np
import soundfile

from streamload.converting.samples.record_loader import RecordLoader
from streamload.corpora.options import ReadOptions
from streamload.corpora.registry import read_corpus
from streamload.storage.remote.client import Remote

RATE = 16000


def noise(seed, seconds=0.1, channels=1):
    """(frames, channels) on the 16-bit grid, so that lossless files give it back exactly."""
    values = np.random.default_rng(seed).integers(-8000, 8000, (round(seconds * RATE), channels))
    return (values / 32768).astype(np.float32)


def encoded(samples, format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, (samples * 32768).astype(np.int16), RATE, format=format)
    return file.getvalue()


def put(path, content):
    """Write text, bytes, samples, or a list of rows as JSONL."""
    if isinstance(content, np.ndarray):
        content = encoded(content, path.suffix[1:].upper())
    elif isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pack(path, members, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def read(source, **options):
    return list(read_corpus(str(source), ReadOptions(**options), Remote()))


def sound(record):
    assert record.problem is None
    opener = RecordLoader(Remote())
    try:
        return opener.sound(record.audio_source())
    finally:
        opener.close()


def features(record):
    assert record.problem is None
    return RecordLoader(Remote()).features(record.features)


def holds(record, samples):
    return np.array_equal(sound(record).samples, samples)
