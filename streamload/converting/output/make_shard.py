"""Making one shard from its records: a tar with its index, or an index over the corpus's files."""

import contextlib
import hashlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from streamload.converting.output.receipts import Receipt, Skip, reject
from streamload.converting.output.record_order import PIECE_BYTES
from streamload.converting.output.segmented_tars import RecordingWriter
from streamload.converting.output.segments import SegmentTimes
from streamload.converting.output.tasks import Task, version_of
from streamload.converting.samples.prepare import Recipe, WaitingFields, prepare
from streamload.converting.samples.record_loader import RecordLoader
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.record import Record, decode_record
from streamload.errors import CorpusError, DataError, NoRangeError
from streamload.hashing import digest
from streamload.shards.format import manifest
from streamload.shards.format.fields import AUDIO, StoredField, add_field
from streamload.shards.format.index import Index
from streamload.shards.format.labels import decode_label
from streamload.shards.writer import Encoded, TarWriter
from streamload.units import MICROS


class _Prepared(NamedTuple):
    place: int  # among the shard's records
    record: Record
    samples: list[Encoded]


@dataclass(frozen=True)
class ShardTask(Task):
    lines: bytes
    after_left_out: list[int]  # the places of the records that the layout marked
    recipe: Recipe
    fields: list[StoredField]  # the further ones, as every sample must have them
    spool: str
    label_check: UnusedLabelCheck
    waiting: WaitingFields

    @cached_property
    def records(self) -> list[Record]:
        return [decode_record(line) for line in self.lines.splitlines()]

    def hash_inputs(self) -> str:
        """The recipe, the records, and their local files, or all files if they stay in use."""
        state = hashlib.blake2b(repr(self.recipe).encode() + self.lines, digest_size=16)
        if self.after_left_out:
            state.update(repr(self.after_left_out).encode())
        for field in self.fields:
            state.update(msgspec.json.encode(field))
        paths = dict.fromkeys(blob.path for record in self.records for blob in record.blobs())
        for file in map(self.slot.out.at, paths):
            if self.recipe.in_place or not file.is_remote:
                state.update(version_of(file).encode())
        return state.hexdigest()

    def write(self, receipt: Receipt) -> None:
        prepared = _in_final_order(self.records, self, receipt)
        if self.recipe.in_place:
            self._write_in_place(_marked(list(prepared), self.records, self), receipt)
        else:
            self._write_tar(prepared, receipt)

    def _write_tar(self, prepared: Iterable[_Prepared], receipt: Receipt) -> None:
        with (tar := self.slot.file("tar")).create() as file:
            writer = RecordingWriter(file)
            if self.recipe.whole_recordings:
                writer.add_all(_marked(list(prepared), self.records, self))
            else:
                for sample in (sample for one in prepared for sample in one.samples):
                    writer.add(sample)
            writer.finish()
            self.slot.begin_replacing()  # which the tar does as this block ends
        if writer.entries:
            self._write_index(writer, tar.name, receipt)

    def _write_index(self, writer: TarWriter, tar: str, receipt: Receipt) -> None:
        file, index, tables = self.slot.file("idx"), self._index(writer), writer.seek_tables
        receipt.write_index(file, index, writer.labels, tables, tar, writer.size, writer.crc)

    def _write_in_place(self, samples: list[Encoded], receipt: Receipt) -> None:
        """An array that no range of a file holds is copied, with all the rest of its field."""
        self.slot.begin_replacing()
        if not samples:
            return
        copied = {name for one in samples for name in one.members if name not in one.places}
        arrays = self.slot.file("arrays")
        with arrays.create() if copied else io.BytesIO() as file:
            writer = TarWriter(file)
            for sample in samples:
                members = {name: own for name, own in sample.members.items() if name in copied}
                writer.add_unless_empty(sample._replace(members=members))
            writer.finish()
        places = [{n: p for n, p in one.places.items() if n not in copied} for one in samples]
        if not any(places):
            self._write_index(writer, arrays.name, receipt)
            return
        tables = {(table.size, table.crc): table for one in samples for table in one.seek_tables}
        index_file, index = self.slot.file("idx"), self._index(writer)
        tables |= writer.seek_tables
        receipt.write_index_in_place(index_file, index, writer.labels, places, tables)
        if copied and receipt.shard:
            added = manifest.AddedTar(arrays.name, writer.size, writer.crc, sorted(copied))
            receipt.shard.added = [added]

    def _index(self, writer: TarWriter) -> Index:
        index = Index.of(writer.entries)
        if any(record.offset is not None for record in self.records):
            index.join_parts(list(map(decode_label, writer.labels)))
        return index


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
        elif place := one.samples[0].places.get(AUDIO):
            offset = place.blocks[0].offset if place.blocks else place.offset
            name = names.setdefault((place.url, offset // PIECE_BYTES), name)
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
    loader = RecordLoader(task.slot.out.remote, task.spool, locates=task.recipe.in_place)
    with contextlib.closing(loader):
        for place in places:
            record = records[place]
            try:
                samples, features = prepare(
                    record, loader, task.recipe, task.label_check, task.waiting
                )
                for field in samples[0].fields or ():
                    add_field(fields, field)
            except NoRangeError as error:
                raise NoRangeError(
                    f"{record.where}: the sample cannot be indexed: {error}"
                ) from None
            except CorpusError:
                raise
            except DataError as error:
                reject(receipt.skips, task.slot.skip, Skip(record.id, record.where, str(error)))
                continue
            if record.audio or record.features:
                if has_speech:
                    _check_alike(receipt.features, features, record.where)
                has_speech, receipt.features = True, features
            receipt.fields = list(fields.values())
            seconds = sum(sample.entry.micros for sample in samples) / MICROS
            receipt.findings.add(record, seconds, loader.about_file)
            receipt.findings.add_arrays(samples[0].fields or (), samples[0].entry.payloads)
            yield _Prepared(place, record, samples)


def check_shards_alike(receipts: Iterable[Receipt]) -> None:
    """All shards that hold speech must have the same features, or none."""
    with_speech = [
        (receipt.features, receipt.shard.tar or receipt.shard.index)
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
