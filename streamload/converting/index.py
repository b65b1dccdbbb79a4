"""`index`: indexes for existing tars, which stay as they are."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.arrays import NPY_MAGIC, load_lilcom, load_npy
from streamload.audio.codecs.decode import Sound, UnknownCodec, decode
from streamload.converting.jobs import run_jobs
from streamload.converting.output.folder import complete, locked, take_for_indexes
from streamload.converting.output.make_shard import check_shards_alike
from streamload.converting.output.receipts import (
    Receipt,
    Skip,
    Summary,
    check_notes,
    reject,
    shard_name,
    skips_errors,
)
from streamload.converting.samples.describe import describe, duration
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.options import Notes, ReadOptions
from streamload.corpora.parsing.further_fields import parse_field_options
from streamload.corpora.record import Record, StoredFeatures
from streamload.corpora.tars.patterns import expand
from streamload.corpora.tars.reader import scan
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.format.fields import AUDIO, FEATURES, StoredField, add_field
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.format.labels import encode_label
from streamload.shards.format.manifest import FeatureInfo
from streamload.shards.format.seek_tables import SeekTables, add_table
from streamload.shards.format.tar_paths import name_from
from streamload.storage.location import Location, PathLike


def index(
    tars: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    on_error: str = "stop",
    overwrite: bool = False,
    audio_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    fields: Sequence[str] = (),
    jobs: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> Summary:
    """Index WebDataset, WeNet or NeMo tars where they lie, to make a shard set of them.

    >>> index("old/train-{000..127}.tar", "shards/train")

    Each sample is decoded once to check it. Returns a summary, as `convert` does.

    Args:
        tars: Paths or URLs, a brace pattern, a folder, or a file that lists tars. They stay as
            they are, and must not be compressed.
        out: The folder for the indexes.
        on_error: "stop" at a bad sample, or "skip" it and list it in `out`/skipped.jsonl.
        overwrite: Replace a set of indexes that `out` already holds.
        audio_column, text_column, id_column: The suffixes or JSON keys of these, if unusual.
        fields: Further members to index, each as NAME[=SUFFIX][,rate=HZ][,dtype=TYPE][,unaligned].
        jobs: Processes to run. The default is one for each core.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.
    """
    folder = Location.of(out, storage_options)
    files = expand(tars, folder.remote, allow_shell=True)  # commands are refused below, never run
    options = ReadOptions(
        audio_column=audio_column,
        text_column=text_column,
        id_column=id_column,
        fields=parse_field_options(fields),
    )
    work = partial(_index_tar, folder, options, skips_errors(on_error))
    with locked(folder):
        take_for_indexes(folder, overwrite)
        results = run_jobs(
            work,
            enumerate(files),
            len(files),
            seconds=lambda result: result.receipt.seconds,
            jobs=jobs,
            progress=progress,
        )
        ids = np.concatenate([result.ids for result in results])
        if repeats := len(ids) - len(np.unique(ids)):
            warning = f"{repeats} samples repeat the id of another; all are indexed"
            warnings.warn(warning, stacklevel=2)
        if warning := next((result.warning for result in results if result.warning), ""):
            warnings.warn(warning, stacklevel=2)
        receipts = [result.receipt for result in results]
        for result in results:
            options.notes.add(result.notes)
        check_notes(options, {field.name for receipt in receipts for field in receipt.fields})
        made = [receipt.shard for receipt in receipts if receipt.shard]
        if audio_column and made and not any(shard.audio_bytes for shard in made):
            raise DataError(f"--audio-column: no sample has {audio_column!r}; check the name")
        check_shards_alike(receipts)
        skips = [skip for receipt in receipts for skip in receipt.skips]
        complete(folder, receipts, skips, owns_tars=False)
    return Summary.of(receipts, len(skips), unused=options.notes.left_out())


class _Indexed(NamedTuple):
    receipt: Receipt
    ids: np.ndarray  # their hashes
    notes: Notes
    warning: str  # about the first sample whose labels may mean only a part of its audio


def _index_tar(
    out: Location, options: ReadOptions, skipping: bool, task: tuple[int, Location]
) -> _Indexed:
    number, tar = task
    if tar.is_pipe:
        raise DataError(
            f"{tar} cannot be read by range, so it cannot be indexed; give a path or URL"
        )
    options = dataclasses.replace(options, notes=Notes(format="tar"))
    receipt, entries, labels, encoded = Receipt(), [], [], []
    fields: dict[str, StoredField] = {}
    tables: SeekTables = {}
    decode_once = lru_cache(maxsize=1)(decode)  # NeMo's rows may share a member
    check, warning = UnusedLabelCheck.of(options), ""
    for record, data in scan(tar, options):
        if any(blob.kind == "gzip" for blob in record.blobs()):
            raise DataError(
                f"{tar} is compressed, so it cannot be indexed; unpack it, or use `convert`"
            )
        try:
            if record.problem:
                raise DataError(record.problem)
            is_checked = record.audio and not warning
            if is_checked and (unused := check.find(record, decode_once(data[AUDIO]))):
                warning = (
                    f"{record.where}: {unused.cause}. An index takes each member whole; if that "
                    f"is wrong, use `convert`, and {unused.remedy}"
                )
            entry = _entry(record, data, fields, decode_once)
            if record.features:
                entry = _with_features(entry, record.features, data[FEATURES], receipt)
            label = record.label()
            encoded.append(encode_label(label))
        except DataError as error:
            cause = error.in_a_tar() if isinstance(error, UnknownCodec) else error
            reject(receipt.skips, skipping, Skip(record.id, record.where, str(cause)))
            continue
        for name, payload in entry.payloads.items():
            add_table(tables, data[name], payload)
        entries.append(entry)
        labels.append(label)
    if entries:
        index = Index.of(entries)
        index.join_parts(labels)
        receipt.fields = [field for field in fields.values() if field.name != AUDIO]
        file = out / shard_name(number, "idx")
        receipt.write_index(file, index, encoded, tables, name_from(out, tar))
    ids = np.array([digest(label.id) for label in labels], np.uint64)
    return _Indexed(receipt, ids, options.notes, warning)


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
            first, last = source.frame_range(payload.frames, payload.rate)
            payload = replace(payload, start=first, frames=last - first)
        found.append((loaded.field, payload))
    micros = duration(found)
    for field, _ in found:
        add_field(known, field)
    return Entry(micros, len(record.text), {field.name: payload for field, payload in found})
