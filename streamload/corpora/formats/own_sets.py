"""A finished shard set as a corpus. Its indexes are read, since they hold the current labels."""

from collections.abc import Iterator

from msgspec.structs import replace

from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.record import Blob, FieldSource, Record, StoredFeatures
from streamload.shards.format import manifest
from streamload.shards.format.fields import AUDIO, FEATURES, AudioField
from streamload.shards.format.index import Payload
from streamload.shards.format.labels import Label
from streamload.shards.reader import REPAIR, SetReader, ShardReader
from streamload.storage.location import Location


def is_own_set(source: Location) -> bool:
    file = source if source.name == manifest.NAME else source / manifest.NAME
    return (file == source or not source.suffix or source.is_folder()) and manifest.is_ours(file)


def read_own_set(source: Location, options: ReadOptions) -> Iterator[Record]:
    shards = SetReader(source)
    for shard in shards.shards():
        after_left_out = shard.index.after_left_out
        for row, label in enumerate(shard.labels()):
            where = f"{shard}, sample {row}"
            if label is None:
                yield unusable("", where, f"its labels are damaged; {REPAIR}")
                continue
            record = _record(shard, row, record_of(label, where), shards.features)
            if after_left_out[row]:
                options.notes.leave_out(replace(record, end=record.start))
            yield record


def record_of(label: Label, where: str) -> Record:
    """A record with a stored sample's labels. If that is part of a recording, it stays one part."""
    record = Record(label.id, where, text=label.text, meta=label.meta, turns=label.turns)
    if label.recording:
        record.recording, record.offset = label.recording, label.offset
    return record


def _blob(shard: ShardReader, name: str, payload: Payload) -> Blob:
    extent = shard.extent(name, [payload])
    file, offset, size = extent.span
    blocks = " ".join(f"{block.size}:{block.length}" for block in extent.blocks)
    snappy = blocks and f"{extent.skip} {payload.size} {blocks}"
    return Blob(file.location.url, "checked", offset, size, column=snappy, block=payload.crc)


def _record(
    shard: ShardReader, row: int, record: Record, features: manifest.FeatureInfo | None
) -> Record:
    for name, field in shard.fields.items():
        if not (payload := shard.index.payload(name, row)).size:
            continue
        blob = _blob(shard, name, payload)
        start, end = payload.start, payload.start + payload.frames
        if name == AUDIO:
            record.audio, record.start, record.end, record.in_samples = (blob,), start, end, True
            record.stated_duration = payload.frames / payload.rate
        elif name == FEATURES and features:
            record.features = StoredFeatures(blob, "own", features.frame_shift, features.settings)
        elif isinstance(field, AudioField):
            whole = FieldSource((blob,), "audio", aligned=field.aligned)
            record.fields[name] = replace(whole, start=start, end=end, in_samples=True)
        else:
            record.fields[name] = FieldSource((blob,), "array", rate=field.rate, dtype=field.dtype)
    return record
