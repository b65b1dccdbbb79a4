"""`verify`: reading a whole set to list its damage."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards.index import MICROS
from streamload.shards.jobs import run_jobs
from streamload.shards.shardset import ShardSet, checked, name_sample
from streamload.shards.survey import decode_payload
from streamload.storage.files import Storage
from streamload.storage.urls import redact


def verify(
    shards: str | os.PathLike[str],
    *,
    decode: bool = False,
    jobs: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> list[str]:
    """Check every CRC, and with `decode` every sample's decoding. Returns a line for each fault."""
    source = ShardSet(shards, Storage(storage_options))
    tasks = map(source.only, range(len(source)))
    results = run_jobs(
        partial(_check, decode), tasks, len(source), seconds=lambda r: r[1], jobs=jobs, progress=progress
    )
    return [fault for faults, _ in results for fault in faults]


def _check(decode: bool, source: ShardSet) -> tuple[list[str], float]:
    shard = source.shard(0)
    try:
        faults = list(_faults(source, decode))
    except FileNotFoundError:
        faults = [f"{redact(shard.tar)}: the file is missing, and with it {shard.samples} samples"]
    except DataError as error:
        faults = [str(error)]
    return faults, shard.micros / MICROS


def _faults(source: ShardSet, decode: bool) -> Iterator[str]:
    shard, rows = source.shard(0), source.rows(0)
    whole = True
    with contextlib.closing(source.storage.open(shard.tar)) as file:
        tar = _Walk(file)
        for number, (row, label) in enumerate(zip(rows, source.labels(0, rows))):
            try:
                for kind in ("audio", "features"):
                    if size := int(row[f"{kind}_size"]):
                        data = checked(tar.read(int(row[f"{kind}_offset"]), size), size, int(row[f"{kind}_crc"]), kind)
                        if decode:
                            decode_payload(source, row, kind, data)
                if label is None:
                    raise DataError(f"its labels in {redact(shard.index)} are damaged")
            except DataError as error:
                whole = False
                yield f"{name_sample(shard.tar, number, label)}: {error}"
        if whole and shard.tar_size is not None:
            tar.advance(shard.tar_size + 1)
            if (tar.size, tar.crc) != (shard.tar_size, shard.tar_crc):
                yield f"{redact(shard.tar)}: the samples are intact, but the tar is damaged between or after them"


class _Walk:
    """Reads ranges of a file, front to back where it can, and keeps the CRC of all that it has passed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc = 0

    def read(self, offset: int, size: int) -> bytes:
        if offset < self.size:  # rows that share a member
            self._file.seek(offset)
            data = self._file.read(size)
            self._file.seek(self.size)
            return data
        self.advance(offset)
        return self._take(size)

    def advance(self, offset: int) -> None:
        while self.size < offset and self._take(min(offset - self.size, 1 << 22)):
            pass

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        self.size, self.crc = self.size + len(data), crc32(data, self.crc)
        return data
