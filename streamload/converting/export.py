"""Samples of a shard set as ordinary files, with a manifest that lists them."""

from collections.abc import Iterable
from typing import Any

import msgspec

from streamload.audio.codecs.arrays import save_npy
from streamload.audio.codecs.decode import Sound, decode, depth_of
from streamload.audio.codecs.encode import encode_audio
from streamload.corpora.parsing.columns import fold, is_time_like
from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, AudioField
from streamload.shards.reader import FieldRead
from streamload.shards.survey import Sample
from streamload.shards.writer import safe_key
from streamload.storage.location import Location

MANIFEST = "manifest.jsonl"
_AUDIO_COLUMN = "audio_filepath"


def export_samples(samples: Iterable[Sample], out: Location) -> int:
    """Write each field to KEY.suffix or KEY.field.suffix, and return the number of samples."""
    if out.names():
        raise DataError(f"{out} is not empty; choose another folder")
    keys: set[str] = set()
    with (out / MANIFEST).create() as manifest:
        for sample in samples:
            key = safe_key(sample.label.id)
            if key.startswith("-"):  # commands would take such a name for an option
                key = f"_{key}"
            while key.lower() in keys:  # some file systems ignore case, and indexed ids may repeat
                key += f"-{len(keys)}"
            keys.add(key.lower())
            manifest.write(msgspec.json.encode(_write_files(sample, key, out)) + b"\n")
    return len(keys)


def _write_files(sample: Sample, key: str, out: Location) -> dict[str, Any]:
    row = sample.labels()
    if "offset" in row:  # in a manifest, that name would cut the file
        row["recording_offset"] = row.pop("offset")
    for name in sample.fields():
        if isinstance(sample.shard.fields[name], AudioField):
            suffix, data = encode_audio(sound_of(sample, name), "copy")
        else:
            suffix, data = "npy", save_npy(sample.load(name))
        file = out / (f"{key}.{suffix}" if name == AUDIO else f"{key}.{name}.{suffix}")
        file.write(data)
        row[_AUDIO_COLUMN if name == AUDIO else _free_column(name, "field_", row)] = file.name
    for name, value in row.pop("meta").items():
        name = f"meta_{name}" if is_time_like(name) else name  # a time would cut the file
        row[_free_column(name, "meta_", row)] = value
    return row


def _free_column(name: str, prefix: str, row: dict[str, Any]) -> str:
    """A name that the row lacks, and that `convert` does not take for the audio."""
    while name in row or fold(name) == fold(_AUDIO_COLUMN):
        name = prefix + name
    return name


def sound_of(sample: Sample, name: str) -> Sound:
    """An audio field at its stored depth, with its own bytes if it is a whole member."""
    payload = sample.shard.index.payload(name, sample.row)
    try:
        if table := sample.shard.is_stretch(payload) and sample.shard.seek_table(payload):
            excerpt = table.excerpt(payload, payload.start, 1)
            start = sample.shard.read_pieces(FieldRead(sample.row, name, payload, excerpt))
            values = sample.shard.decode(sample.shard.as_stored(name, sample.row), sample.row)
            return Sound(values.T, payload.rate, depth_of(start))
        sound = decode(sample.shard.read(name, payload))
    except DataError as error:
        raise DataError(f"{sample.shard.name_sample(sample.row)}: {error}") from None
    if len(sound.samples) == payload.frames:
        return sound
    return Sound(sound.samples[payload.start :][: payload.frames], sound.rate, sound.bits)
