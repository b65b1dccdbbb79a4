"""Making one shard, or finding that an earlier run already did."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from streamload.converting.output.folder import check_still_claimed
from streamload.converting.output.receipts import Receipt, Skip, receipt_name, reject, shard_name
from streamload.converting.output.recordings import RecordingWriter
from streamload.converting.output.segments import SegmentTimes
from streamload.converting.samples.prepare import Recipe, prepare
from streamload.converting.samples.record_loader import RecordLoader
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.record import Record, decode_record
from streamload.errors import CorpusError, DataError
from streamload.hashing import digest
from streamload.shards.format import manifest
from streamload.shards.format.fields import StoredField, add_field
from streamload.shards.format.index import Index
from streamload.shards.format.labels import decode_label
from streamload.shards.writer import Encoded
from streamload.storage.location import Location


class _Prepared(NamedTuple):
    place: int  # among the shard's records
    record: Record
    samples: list[Encoded]


@dataclass(frozen=True)
class ShardTask:
    number: int
    lines: bytes
    recipe: Recipe
    fields: list[StoredField]  # the further ones, as every sample must have them
    spool: str
    out: Location
    skip: bool
    overwrite: bool
    earlier: Receipt | None  # from the last finished conversion into this folder
    layout: str  # the digest with which the folder was claimed
    label_check: UnusedLabelCheck
    after_left_out: list[int]  # the places of the records that the layout marked


def find_shard(task: ShardTask) -> Receipt | None:
    """The receipt of a shard that is in place and was made from the same input in the same way."""
    receipt = task.earlier
    with (file := task.out / receipt_name(task.number)).if_present():
        receipt = msgspec.json.decode(file.read(), type=Receipt | None)
    if receipt is None:
        return None
    if receipt.shard:
        sizes = [(task.out / name).size() for name in (receipt.shard.tar, receipt.shard.index)]
        if sizes != [receipt.shard.tar_size, receipt.index_size]:
            return None
    if receipt.inputs == _inputs(task):
        return None if receipt.skips and not task.skip else receipt
    if receipt is task.earlier and not task.overwrite:  # the shard may be the only copy left
        raise DataError(
            f"source files of {task.out / shard_name(task.number, 'tar')} have changed or gone "
            "since the set was finished; pass --overwrite to make such shards again from what is "
            "there now"
        )
    return None


def make_shard(task: ShardTask) -> tuple[Receipt, bool]:
    """The shard's receipt, and whether the shard had to be made."""
    if found := find_shard(task):
        return found, False
    receipt = Receipt(_inputs(task))
    receipt_file = task.out / receipt_name(task.number)
    tar, index_file = (task.out / shard_name(task.number, suffix) for suffix in ("tar", "idx"))
    with tar.create() as file:
        writer, records = RecordingWriter(file), _records(task)
        prepared = _in_final_order(records, task, receipt)
        if task.recipe.whole_recordings:
            writer.add_all(_marked(list(prepared), records, task))
        else:
            for sample in (sample for one in prepared for sample in one.samples):
                writer.add(sample)
        writer.finish()
        check_still_claimed(task.out, task.layout)
        # The tar replaces any old one as this block ends. Until the receipt follows, nothing may
        # vouch for either.
        (task.out / manifest.NAME).remove()
        receipt_file.write(b"null")
    if writer.entries:
        index = Index.of(writer.entries)
        if any(record.offset is not None for record in records):
            index.join_parts(list(map(decode_label, writer.labels)))
        receipt.write_index(
            index_file, index, writer.labels, writer.seek_tables, tar.name, writer.size, writer.crc
        )
    receipt_file.write(msgspec.json.encode(receipt))
    return receipt, True


def _records(task: ShardTask) -> list[Record]:
    return [decode_record(line) for line in task.lines.splitlines()]


def _in_final_order(
    records: list[Record], task: ShardTask, receipt: Receipt
) -> Iterable[_Prepared]:
    """Records that share a recording or container are encoded together, and then shuffled."""
    places, seed = range(len(records)), task.recipe.seed
    paths = [record.audio[0].path for record in records if record.audio and record.audio[0].path]
    if len(set(paths)) == len(paths):
        return _encode(records, places, task, receipt)
    if task.recipe.group_by:  # the layout's order is final
        as_they_lie = sorted(places, key=lambda place: _position(records[place]))
        return sorted(_encode(records, as_they_lie, task, receipt), key=lambda one: one.place)
    encoded = _encode(records, places, task, receipt)
    if seed is None:
        return encoded
    names: dict[object, str] = {}

    def rank(one: _Prepared) -> int:
        name = one.samples[0].id
        if one.record.offset is not None:
            name = one.record.recording or ""
        elif task.recipe.whole_recordings and one.record.audio:
            name = names.setdefault(one.record.audio[0], name)
        return digest(seed, name)

    return sorted(encoded, key=rank)


def _position(record: Record) -> tuple[object, ...]:
    if not record.audio:
        return ()
    blob = record.audio[0]
    block = blob.block if blob.kind == "parquet" else 0
    return blob.path, block, blob.offset, record.channels or (), record.effects, record.start


def _marked(prepared: list[_Prepared], records: list[Record], task: ShardTask) -> list[Encoded]:
    """The samples, of which those after a left-out segment say so."""
    marked = np.zeros(len(records), bool)
    if len(prepared) < len(records):
        kept, times = np.zeros(len(records), bool), SegmentTimes()
        kept[[one.place for one in prepared]] = True
        for record in records:
            times.add(record)
        marked = times.after_left_out(kept)
    marked[task.after_left_out] = True
    samples = []
    for place, _, (first, *parts) in prepared:
        if marked[place]:
            first = first._replace(entry=first.entry._replace(after_left_out=True))
        samples += [first, *parts]
    return samples


def _encode(
    records: list[Record], places: Iterable[int], task: ShardTask, receipt: Receipt
) -> Iterator[_Prepared]:
    has_speech, fields = False, {field.name: field for field in task.fields}
    with contextlib.closing(RecordLoader(task.out.remote, task.spool)) as loader:
        for place in places:
            record = records[place]
            try:
                samples, features = prepare(record, loader, task.recipe, task.label_check)
                for field in samples[0].fields or ():
                    add_field(fields, field)
            except CorpusError:
                raise
            except DataError as error:
                reject(receipt.skips, task.skip, Skip(record.id, record.where, str(error)))
                continue
            if record.audio or record.features:
                if has_speech:
                    _check_alike(receipt.features, features, record.where)
                has_speech, receipt.features = True, features
            receipt.fields = list(fields.values())
            yield _Prepared(place, record, samples)


def check_shards_alike(receipts: Iterable[Receipt]) -> None:
    """All shards that hold speech must have the same features, or none."""
    with_speech = [
        (receipt.features, receipt.shard.tar)
        for receipt in receipts
        if receipt.shard and (receipt.features or receipt.shard.audio_bytes)
    ]
    for info, tar in with_speech:
        _check_alike(with_speech[0][0], info, tar)


def _check_alike(
    first: manifest.FeatureInfo | None, other: manifest.FeatureInfo | None, where: str
) -> None:
    if first != other:
        raise DataError(
            f"{where}: the features ({other}) differ from those of other samples ({first}); "
            "pass --features fbank with --sample-rate to compute them all alike"
        )


def _inputs(task: ShardTask) -> str:
    """A hash of the recipe, the records, and the size and age of their local files."""
    state = hashlib.blake2b(repr(task.recipe).encode() + task.lines, digest_size=16)
    if task.after_left_out:
        state.update(repr(task.after_left_out).encode())
    for field in task.fields:
        state.update(msgspec.json.encode(field))
    blobs = (blob for record in _records(task) for blob in record.blobs())
    for path in dict.fromkeys(blob.path for blob in blobs):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            state.update(f"{path} {status.st_size} {status.st_mtime_ns}".encode())
    return state.hexdigest()
