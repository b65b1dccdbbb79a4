"""Corpora of long recordings with segments, and what the sets made of them hold."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from streamload import ShardSet
from streamload.shards.reader import SetReader
from streamload.storage.location import Location
from support.formats import encoded, put
from support.sets import RATE, signal

_SUBTYPES = {"opus": ("OGG", "OPUS"), "ogg": ("OGG", "VORBIS"), "mp3": ("MP3", None)}


def write_recording(path, seconds):
    container, subtype = _SUBTYPES.get(path.suffix[1:], (None, "PCM_16"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", RATE, 1, subtype, format=container) as file:
        for block in np.array_split(signal(path.stem, seconds), int(seconds) + 1):
            file.write(block)
    return path


def segment_rows(folder, suffix="flac", recordings=3, segments=6, speakers=1):
    """Rows for segments of 0.7 s that start each second, in no order. Ids such as r0-03 tell their times."""
    rows = []
    for name in (f"r{number}" for number in range(recordings)):
        write_recording(folder / f"{name}.{suffix}", segments)
        for at in range(segments):
            labels = {"id": f"{name}-{at:02d}", "text": f"text {at}", "speaker": f"{name}/{at % speakers}"}
            rows.append(labels | {"audio_filepath": f"{name}.{suffix}", "offset": at, "duration": 0.7})
    return [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]


def shards_of(folder):
    return list(SetReader(Location.of(folder)).shards())


def rows_where(folder, flag):
    """The ids of the rows for which a property of the index holds."""
    flagged = (zip(shard.labels(), getattr(shard.index, flag)) for shard in shards_of(folder))
    return sorted(label.id for rows in flagged for label, holds in rows if holds)


def assert_same_samples(one, other, tolerance=0.0):
    one, other = ShardSet(one), ShardSet(other)
    assert one.fields == other.fields and len(one) == len(other) > 0
    for name in (sample["id"] for sample in other):
        ours, theirs = one[name], other[name]
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            if isinstance(value, np.ndarray):
                assert ours[key].dtype == value.dtype and ours[key].shape == value.shape
                assert np.allclose(ours[key], value, rtol=0, atol=tolerance), (name, key)
            else:
                assert ours[key] == value, (name, key)


def corpus_of_kind(kind, folder, durations, per_speaker=5):
    """Samples in speaker order, as "files", as "segments" of a recording for each speaker, or in "parquet"."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, recordings = [], {}
    for number, seconds in enumerate(durations):
        name, speaker = f"{kind}{number:04d}", f"s{number // per_speaker}"
        row, samples = {"id": name, "text": "word " * (1 + number % 7), "speaker": speaker}, signal(name, seconds)
        if kind == "segments":
            parts = recordings.setdefault(speaker, [])
            row |= {"wav": f"{speaker}.flac", "offset": sum(map(len, parts)) / RATE, "duration": seconds}
            parts += [samples, np.zeros(800, np.float32)]
        elif kind == "files":
            row["wav"] = put(folder / f"{name}.flac", samples).name
        else:
            row["audio"] = {"bytes": encoded(samples), "path": name}
        rows.append(row)
    for speaker, parts in recordings.items():
        put(folder / f"{speaker}.flac", np.concatenate(parts))
    if kind != "parquet":
        return put(folder / "m.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet", row_group_size=2 * per_speaker)
    return folder / "train.parquet"
