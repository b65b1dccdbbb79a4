"""Indexes for existing tars, one for each. The tars stay as they are."""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.arrays import NPY_MAGIC, load_lilcom, load_npy
from streamload.audio.codecs.decode import Sound, UnknownCodec, decode
from streamload.audio.codecs.ffmpeg import decode_natively
from streamload.audio.codecs.undecoded import check_all_decodes
from streamload.converting.output.folder import locked
from streamload.converting.output.receipts import Receipt, Skip, Summary, check_notes, reject
from streamload.converting.output.segments import SegmentTimes
from streamload.converting.output.tasks import Task, version_of
from streamload.converting.run import Run
from streamload.converting.samples.describe import describe, duration
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.options import Notes, ReadOptions
from streamload.corpora.record import Record, StoredFeatures
from streamload.corpora.registry import check_options
from streamload.corpora.tars.nemo import nemo_labels
from streamload.corpora.tars.reader import scan
from streamload.errors import DataError, NoRangeError
from streamload.hashing import digest
from streamload.shards.format.fields import AUDIO, FEATURES, StoredField, add_field
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.format.labels import encode_label
from streamload.shards.format.manifest import FeatureInfo
from streamload.shards.format.seek_tables import SeekTables, add_table
from streamload.shards.format.tar_paths import name_from
from streamload.shards.reader import SetReader
from streamload.storage.location import Location
from streamload.units import MICROS

_COMPRESSED = "is compressed, so no range of it holds a sample"


def index_tars(tars: list[Location], run: Run) -> Summary:
    options = run.options
    check_options(tars[0], "tar", options)
    for tar in tars:
        if tar.is_pipe:
            raise DataError(
                f"{tar} cannot be read by range, so it cannot be indexed; give a path or URL"
            )
        if tar.name.endswith("gz") and tar.read(0, 2) == b"\x1f\x8b":
            raise NoRangeError(f"{tar} {_COMPRESSED}")
    settings = repr([getattr(options, name) for name in options.given()] + options.given())
    layout = f"{digest(settings, *map(ascii, tars)):016x}"
    with locked(run.out, shared=bool(run.part)):
        claim = run.claim(layout)
        if run.overwrite and claim.receipts and not run.finish:
            run.forget_finished_shards(claim)
        made = run.make(
            lambda slot: _TarTask(slot, tars[slot.number], options), len(tars), layout, claim
        )
        for notes in (one.notes for one in made if one.notes):
            options.notes.add(notes)
        receipts = [one.receipt for one in made]
        fields = {field.name for receipt in receipts for field in receipt.fields}
        check_notes(options, {option.name for option in options.fields} if run.part else fields)
        if options.notes.unused_label:
            warnings.warn(options.notes.unused_label, stacklevel=3)
        shards = [receipt.shard for receipt in receipts if receipt.shard]
        if options.audio_column and shards and not any(shard.audio_bytes for shard in shards):
            raise DataError(
                f"--audio-column: no sample has {options.audio_column!r}; check the name"
            )
        summary = run.complete(made, layout)
    if not run.part:
        _warn_of_repeated_ids(run.out)
    return summary


def _warn_of_repeated_ids(out: Location) -> None:
    labels = (label for shard in SetReader(out).shards() for label in shard.whole_labels())
    ids = np.fromiter((digest(label.id) for label in labels), np.uint64)
    if repeats := len(ids) - len(np.unique(ids)):
        warnings.warn(f"{repeats} samples repeat the id of another; all are indexed", stacklevel=4)


@dataclasses.dataclass(frozen=True)
class _TarTask(Task):
    tar: Location
    options: ReadOptions

    def hash_inputs(self) -> str:
        inputs = ascii((self.slot.layout, version_of(self.tar), nemo_labels(self.tar)))
        return hashlib.blake2b(inputs.encode(), digest_size=16).hexdigest()

    def write(self, receipt: Receipt) -> Notes:
        times = SegmentTimes()
        notes = Notes(format="tar", on_left_out=times.leave_out)
        options = dataclasses.replace(self.options, notes=notes)
        entries, labels, encoded = [], [], []
        fields: dict[str, StoredField] = {}
        tables: SeekTables = {}
        decode_once = lru_cache(maxsize=1)(decode)  # NeMo's rows may share a member
        check_once = lru_cache(maxsize=1)(check_all_decodes)
        check = UnusedLabelCheck.of(options)
        for record, data in scan(self.tar, options):
            if any(blob.kind == "gzip" for blob in record.blobs()):
                raise NoRangeError(f"{self.tar} {_COMPRESSED}")
            try:
                if record.problem:
                    raise DataError(record.problem)
                about_files = {name: check_once(member) for name, member in data.items()}
                is_checked = record.audio and not notes.unused_label
                if is_checked and (unused := check.find(record, decode_once(data[AUDIO]))):
                    notes.unused_label = (
                        f"{record.where}: {unused.cause}. An index takes each member whole; if "
                        f"that is wrong, use `convert`, and {unused.remedy}"
                    )
                entry = _entry(record, data, fields, decode_once)
                if record.features:
                    entry = _with_features(entry, record.features, data[FEATURES], receipt)
                label = record.label()
                encoded.append(encode_label(label))
            except DataError as error:
                self._reject(record, data, error, receipt)
                times.leave_out(record)
                continue
            times.add(record)
            receipt.findings.add(record, entry.micros / MICROS, about_files.get(AUDIO, ""))
            own = [fields[name] for name in record.fields if name in entry.payloads]
            receipt.findings.add_arrays(own, entry.payloads)
            for name, payload in entry.payloads.items():
                add_table(tables, data[name], payload)
            entries.append(entry)
            labels.append(label)
        self.slot.begin_replacing()
        if entries:
            marked = times.after_left_out(np.ones(len(entries), bool))
            index = Index.of([one._replace(after_left_out=m) for one, m in zip(entries, marked)])
            index.join_parts(labels)
            receipt.fields = [field for field in fields.values() if field.name != AUDIO]
            tar = name_from(self.slot.out, self.tar)
            receipt.write_index(self.slot.file("idx"), index, encoded, tables, tar)
        return dataclasses.replace(notes, on_left_out=None)

    def _reject(
        self, record: Record, data: dict[str, bytes], error: DataError, receipt: Receipt
    ) -> None:
        if isinstance(error, NoRangeError):
            raise error
        if isinstance(error, UnknownCodec):
            error = error.in_a_tar()
            if not self.slot.skip and _ffmpeg_decodes(data.get(AUDIO, b"")):
                raise NoRangeError(f"{record.where}: {error}")
        reject(receipt.skips, self.slot.skip, Skip(record.id, record.where, str(error)))


def _ffmpeg_decodes(data: bytes) -> bool:
    try:
        decode_natively(data)
    except DataError as error:
        return isinstance(error, NoRangeError)
    return False


def _with_features(entry: Entry, stored: StoredFeatures, data: bytes, receipt: Receipt) -> Entry:
    """The features in one of streamload's own tars."""
    frames, dim = (load_npy if data.startswith(NPY_MAGIC) else load_lilcom)(data).shape
    receipt.features = FeatureInfo(dim, stored.frame_shift, stored.settings)
    payload = Payload(offset=stored.blob.offset, size=len(data), crc=crc32(data), frames=frames)
    if AUDIO not in entry.payloads:
        entry = entry._replace(micros=duration([(receipt.features.field(), payload)]))
    return entry._replace(payloads=entry.payloads | {FEATURES: payload})


def _entry(
    record: Record,
    data: dict[str, bytes],
    known: dict[str, StoredField],
    decode: Callable[[bytes], Sound],
) -> Entry:
    """Decode each of a sample's members, to learn its length and that it is sound."""
    found: list[tuple[StoredField, Payload]] = []
    audio = {AUDIO: record.audio_source()} if record.audio else {}
    for name, source in (audio | record.fields).items():
        if name not in data:
            raise DataError(
                f"the field {name!r} is no member of the tar, so only `convert` can store it"
            )
        member, offset = data[name], source.blobs[0].offset
        value = load_npy(member) if source.kind == "array" else decode(member)
        if not (loaded := describe(name, source, value)):
            continue
        payload = replace(loaded.payload, offset=offset, size=len(member), crc=crc32(member))
        if isinstance(loaded.value, Sound):
            if source.channels not in (None, tuple(range(payload.channels))):
                raise NoRangeError(f"{record.where} has other channels than the sample's")
            first, last = source.frame_range(payload.frames, payload.rate)
            payload = replace(payload, start=first, frames=last - first)
        found.append((loaded.field, payload))
    micros = duration(found)
    for field, _ in found:
        add_field(known, field)
    return Entry(micros, len(record.text), {field.name: payload for field, payload in found})
