"""`index`: indexes for existing tars, which stay as they are."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.audio.decode import decode
from streamload.converting import output
from streamload.converting.jobs import run_jobs
from streamload.converting.output import Receipt, Skip, Summary
from streamload.corpora.common.record import ReadOptions
from streamload.corpora.common.tarlists import expand
from streamload.corpora.tars import scan
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.fields import AUDIO
from streamload.shards.index import Entry, Index, Payload
from streamload.shards.labels import Label, encode_label
from streamload.storage.location import Location, PathLike
from streamload.units import to_micros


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
        jobs: Processes to run. The default is one for each core.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.
    """
    folder = Location.of(out, storage_options)
    files = expand(tars, folder.remote, allow_shell=True)  # commands are refused below, never run
    options = ReadOptions(audio_column=audio_column, text_column=text_column, id_column=id_column)
    work = partial(_index_tar, folder, options, output.skips_errors(on_error))
    output.claim_for_indexes(folder, overwrite)
    results = run_jobs(
        work, enumerate(files), len(files), seconds=lambda r: output.seconds(r[0]), jobs=jobs, progress=progress
    )
    ids = np.concatenate([ids for _, ids in results])
    if repeats := len(ids) - len(np.unique(ids)):
        warnings.warn(f"{repeats} samples repeat the id of another; all are indexed", stacklevel=2)
    receipts = [receipt for receipt, _ in results]
    skips = [skip for receipt in receipts for skip in receipt.skips]
    output.complete(folder, receipts, skips, owns_tars=False)
    return Summary.of(receipts, len(skips))


def _index_tar(
    out: Location, options: ReadOptions, skipping: bool, task: tuple[int, Location]
) -> tuple[Receipt, np.ndarray]:
    number, tar = task
    if tar.is_pipe:
        raise DataError(f"{tar} cannot be read by range, so it cannot be indexed; give a path or URL")
    receipt, entries, labels, ids = Receipt(), [], [], []
    member, sound = None, None
    for record, data in scan(tar, options):
        if record.audio and record.audio[0].kind != "file":
            raise DataError(f"{tar} is compressed, so it cannot be indexed; unpack it, or use `convert`")
        try:
            if record.problem:
                raise DataError(record.problem)
            if sound is None or record.audio != member:
                member, sound = record.audio, None
                sound = decode(data)
            frames, channels = sound.samples.shape
            first, last = record.frame_range(frames, sound.rate)
            labels.append(encode_label(Label(record.id, record.text, record.meta)))
        except DataError as error:
            output.reject(receipt.skips, skipping, Skip(record.id, record.where, str(error)))
            continue
        blob, frames = record.audio[0], last - first
        audio = Payload(blob.offset, len(data), crc32(data), frames, first, sound.rate, channels)
        entries.append(Entry(to_micros(frames, sound.rate), len(record.text), {AUDIO: audio}))
        ids.append(digest(record.id))
    if entries:
        name = tar.url.removeprefix(out.url.rstrip("/") + "/")  # tars inside the set move with it
        receipt.write_index(out / output.shard_name(number, "idx"), Index.of(entries), labels, name)
    return receipt, np.array(ids, np.uint64)
