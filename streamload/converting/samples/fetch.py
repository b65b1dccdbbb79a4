"""The bytes that a `Blob` points to."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from streamload.corpora.columnar.parquet_cells import ParquetCells
from streamload.corpora.record import Blob, Inline
from streamload.errors import DataError, StorageError
from streamload.limits import MAX_MEMBER_BYTES
from streamload.shards.format.file_table import Block, Place, unwrap_value
from streamload.shards.reader import MOVED
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote
from streamload.storage.remote.pin import Pin, Replaced
from streamload.storage.unzip import GZIP_ERRORS, unzipped

_PIECE = 16 << 20


class Fetched(NamedTuple):
    data: bytes
    place: Place | None = None  # if the bytes are a range of a file


class Fetcher:
    """Keeps the last gzip stream or parquet row group open. Its errors leave out the path.

    One that `locates` keeps what it read `last`, with its place.
    """

    def __init__(self, remote: Remote, spool: str, locates: bool = False) -> None:
        self._remote, self._spool, self._locates = remote, spool, locates
        self._files, self._cells = ExitStack(), ParquetCells(remote)
        self._gzip: tuple[Location, Any] | None = None
        self.last = Fetched(b"")

    def close(self) -> None:
        self._gzip = None
        self._files.close()
        self._cells.close()

    def read(self, blob: Blob) -> bytes:
        data = self.read_part(blob, 0, blob.size)
        if blob.size is not None and len(data) < blob.size:
            present = f"{len(data)} of {blob.size} bytes"
            raise DataError(f"the file is cut: {present} are there at offset {blob.offset}")
        if blob.kind == "checked" and blob.column:
            data = self._keep(_unwrapped(data, blob))
        if blob.kind == "checked" and crc32(data) != blob.block:
            raise DataError(
                "the sample's CRC is wrong, so the file is damaged or has changed; restore it"
            )
        if not data:
            is_command = blob.kind == "command"
            raise DataError("the command wrote nothing" if is_command else "the file is empty")
        return data

    def read_part(self, blob: Blob, skip: int, size: int | None) -> bytes:
        """Up to `size` bytes, from `skip` bytes into the blob."""
        _check_size(size or 0)
        return self._keep(self._fetch(blob, skip, size))

    def _keep(self, fetched: Fetched) -> bytes:
        if self._locates:
            self.last = fetched
        return fetched.data

    def _fetch(self, blob: Blob, skip: int, size: int | None) -> Fetched:
        if isinstance(blob, Inline):
            return Fetched(blob.data[skip:][:size])
        file, offset = Location(blob.path or self._spool, self._remote), blob.offset + skip
        try:
            if blob.kind == "command":
                return Fetched(_run(blob.path))
            if blob.kind == "parquet" and self._locates:
                return Fetched(*self._cells.locate(blob))
            if blob.kind == "parquet":
                return Fetched(self._cells.read(blob))
            if blob.kind == "gzip":
                return Fetched(self._from_gzip(file, offset, size))
            data = _from_file(file, offset, size)
            place = Place(blob.path, offset, file_size=offset + len(data) if size is None else 0)
            return Fetched(data, place if blob.path else None)
        except (StorageError, DataError):
            raise
        except (FileNotFoundError, NotADirectoryError):
            of_a_corpus = "check the path, or name the folder with the files as --audio-root"
            remedy = MOVED if blob.kind == "checked" else of_a_corpus
            raise DataError(f"the file does not exist; {remedy}") from None
        except GZIP_ERRORS as error:
            self.close()
            raise DataError(f"the gzip stream is cut or damaged ({error})") from None
        except (OSError, ValueError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"the file cannot be read: {cause}") from None

    def _from_gzip(self, file: Location, offset: int, size: int | None) -> bytes:
        if not self._gzip or self._gzip[0] != file:
            self.close()
            zipped = self._files.enter_context(file.open())
            self._gzip = file, self._files.enter_context(unzipped(zipped, file))
        self._gzip[1].seek(offset)
        return self._gzip[1].read(size)


def _unwrapped(data: bytes, blob: Blob) -> Fetched:
    """A set's payload in Snappy blocks. Its blob's column reads SKIP SIZE STORED:LENGTH ..."""
    skip, size, *listed = blob.column.split()
    blocks, offset = [], blob.offset
    for stored, length in (map(int, block.split(":")) for block in listed):
        blocks.append(Block(offset, stored, length))
        offset += stored
    value = unwrap_value(data, blocks, int(skip), int(size))
    return Fetched(value, Place(blob.path, int(skip), blocks))


def _from_file(file: Location, offset: int, size: int | None) -> bytes:
    if not file.is_remote:
        if not os.path.isfile(file.url) and file.exists():
            raise DataError("this is a folder or a device, not a file")
        present = max(0, os.path.getsize(file.url) - offset)
        size = present if size is None else min(size, present)
        _check_size(size)
    elif size is None:
        return _whole_remote_file(file, offset)
    return file.read(offset, size)


def _whole_remote_file(file: Location, offset: int) -> bytes:
    """One version of a file, whose size a web server need not tell."""
    pin, start = Pin(), None
    with suppress(Replaced):
        start = file.remote.read(file.url, offset, _PIECE, pin=pin)
        if len(start) < _PIECE:
            return start
    if file.read(offset + MAX_MEMBER_BYTES, 1):
        _check_size(MAX_MEMBER_BYTES + 1)
    if start and (pin.etag or pin.last_modified):  # by which the rest is known to belong to it
        with suppress(Replaced):
            return start + file.remote.read(file.url, offset + _PIECE, None, pin=pin)
    return file.read(offset)


def _check_size(size: int, what: str = "the data") -> None:
    if size > MAX_MEMBER_BYTES:
        raise DataError(f"{what} is larger than the limit of {MAX_MEMBER_BYTES:,} bytes; split it")


def _run(command: str) -> bytes:
    """A command's output, by way of a file, so that an endless one does not fill memory."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        shell = ["bash", "-o", "pipefail", "-c"] if os.path.exists("/bin/bash") else ["sh", "-c"]
        with subprocess.Popen(
            [*shell, command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            assert process.stdout
            while piece := process.stdout.read(1 << 20):
                output.write(piece)
                _check_size(output.tell(), "the command's output")
        # 141 means that an earlier stage had more to give than a later one wanted.
        if process.returncode not in (0, 141):
            log.seek(max(0, log.seek(0, os.SEEK_END) - 300))
            said = " ".join(log.read().decode(errors="replace").split())
            raise DataError(
                f"the command ended with status {process.returncode}: {said or 'no message'}"
            )
        output.seek(0)
        return output.read()
