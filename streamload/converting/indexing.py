"""`index` and `relabel`: new indexes over tars that stay as they are."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.audio.decode import decode
from streamload.converting import output
from streamload.converting.output import Receipt, Skip, Summary
from streamload.corpora import tars as foreign
from streamload.corpora.opener import frame_range
from streamload.corpora.record import ReadOptions
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.index import Label, encode_label, make_rows, pack_index, to_micros
from streamload.shards.jobs import run_jobs
from streamload.shards.manifest import describe
from streamload.shards.shardset import REPAIR, ShardSet, name_sample
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, join, redact

PathLike = str | os.PathLike[str]


def index(
    tars: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    on_error: str = "stop",
    overwrite: bool = False,
    audio_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    jobs: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> Summary:
    """Index WebDataset, WeNet or NeMo tars where they lie, so that `ShardDataset(out)` has every guarantee."""
    folder, storage = absolute(out), Storage(storage_options)
    named = os.fspath(tars) if isinstance(tars, str | os.PathLike) else [os.fspath(tar) for tar in tars]
    urls = foreign.expand(named, storage, allow_shell=True)  # commands are refused below, never run
    options = ReadOptions(audio_column=audio_column, text_column=text_column, id_column=id_column)
    work = partial(_index_tar, folder, storage, options, output.skips_errors(on_error))
    output.claim_for_indexes(folder, storage, overwrite)
    results = run_jobs(
        work, enumerate(urls), len(urls), seconds=lambda r: output.seconds(r[0]), jobs=jobs, progress=progress
    )
    ids = np.concatenate([ids for _, ids in results])
    if repeats := len(ids) - len(np.unique(ids)):
        warnings.warn(f"{repeats} samples repeat the id of another; all are indexed", stacklevel=2)
    receipts = [receipt for receipt, _ in results]
    skips = [skip for receipt in receipts for skip in receipt.skips]
    output.complete(folder, storage, receipts, skips, owns_tars=False)
    return Summary.of(receipts, len(skips))


def _index_tar(
    out: str, storage: Storage, options: ReadOptions, skipping: bool, task: tuple[int, str]
) -> tuple[Receipt, np.ndarray]:
    number, tar = task
    if tar.startswith("pipe:"):
        raise DataError(f"{redact(tar)} cannot be read by range, so it cannot be indexed; give a path or URL")
    receipt, rows, labels, ids = Receipt(), [], [], []
    member, sound = None, None
    for record, data in foreign.scan(tar, options, storage):
        if record.audio and record.audio[0].kind != "file":
            raise DataError(f"{redact(tar)} is compressed, so it cannot be indexed; unpack it, or use `convert`")
        try:
            if record.problem:
                raise DataError(record.problem)
            if sound is None or record.audio != member:
                member, sound = record.audio, None
                sound = decode(data)
            frames, channels = sound.samples.shape
            first, last = frame_range(record, frames, sound.rate)
            labels.append(encode_label(Label(record.id, record.text, record.meta)))
        except DataError as error:
            output.reject(receipt.skips, skipping, Skip(record.id, record.where, str(error)))
            continue
        place = {"audio_offset": record.audio[0].offset, "audio_size": len(data), "audio_crc": crc32(data)}
        shape = {"start": first, "frames": last - first, "rate": sound.rate, "channels": channels}
        rows.append(place | shape | {"micros": to_micros(last - first, sound.rate), "characters": len(record.text)})
        ids.append(digest(record.id))
    if rows:
        name, packed = output.shard_name(number, "idx"), pack_index(make_rows(rows), labels)
        storage.write(join(out, name), packed.data)
        receipt.note(describe(tar.removeprefix(out.rstrip("/") + "/"), name, packed, None, None), packed)
    return receipt, np.array(ids, np.uint64)


def relabel(
    shards: PathLike,
    out: PathLike,
    edit: Callable[[dict[str, Any]], dict[str, Any] | None],
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Summary:
    """Write a set that shares the tars of `shards`, with other labels or fewer samples.

    `edit` gets each sample's `id`, `text`, `meta` and `duration`. It returns them, changed or not, or None to drop it.
    """
    folder, storage = absolute(out), Storage(storage_options)
    source = ShardSet(shards, storage)
    if folder.rstrip("/") == source.location.rstrip("/"):
        raise DataError(f"{redact(folder)} is the set being read; write the new indexes to another folder")
    output.claim_for_indexes(folder, storage, overwrite)
    receipts = []
    for number in range(len(source)):
        shard, rows = source.shard(number), source.rows(number).copy()
        kept, labels = np.zeros(len(rows), bool), []
        for row, label in enumerate(source.labels(number, rows)):
            if label is None:
                raise DataError(f"{name_sample(shard.tar, row, None)}: its labels are damaged; {REPAIR}")
            if (edited := edit(label.view(int(rows["micros"][row])))) is None:
                continue
            try:
                if unknown := edited.keys() - {"id", "text", "meta", "duration"}:
                    raise ValueError(f"{', '.join(sorted(unknown))} would be lost; put other fields in meta")
                label = msgspec.convert(msgspec.structs.asdict(label) | edited, Label)
                labels.append(encode_label(label))
            except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
                raise DataError(f"{name_sample(shard.tar, row, label)}: edit gave unusable labels: {error}") from None
            kept[row], rows["characters"][row] = True, len(label.text)
        if labels:
            rows["follows"][1:] &= kept[:-1]
            name, packed = output.shard_name(number, "idx"), pack_index(rows[kept], labels)
            storage.write(join(folder, name), packed.data)
            receipts.append(Receipt(features=source.features))
            receipts[-1].note(describe(shard.tar, name, packed, shard.tar_size, shard.tar_crc), packed)
    output.complete(folder, storage, receipts, [], owns_tars=False)
    return Summary.of(receipts, 0)
