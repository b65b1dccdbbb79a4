"""The bytes that a `Blob` points to."""

import io
import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from typing import Any

from zlib_ng.zlib_ng import crc32

from streamload.corpora.record import Blob, Inline
from streamload.errors import DataError, StorageError, require
from streamload.limits import MAX_MEMBER_BYTES
from streamload.shards.format.file_table import unwrap
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote
from streamload.storage.remote.pin import Pin, Replaced
from streamload.storage.unzip import GZIP_ERRORS, unzipped

_PIECE = 16 << 20


class Fetcher:
    """Keeps the last gzip stream or parquet row group open. Its errors leave out the path."""

    def __init__(self, remote: Remote, spool: str) -> None:
        self._remote, self._spool = remote, spool
        self._files = ExitStack()
        self._key: tuple[Any, ...] | None = None
        self._held: Any = None

    def close(self) -> None:
        self._key = self._held = None
        self._files.close()

    def read(self, blob: Blob) -> bytes:
        data = self.read_part(blob, 0, blob.size)
        if blob.size is not None and len(data) < blob.size:
            present = f"{len(data)} of {blob.size} bytes"
            raise DataError(f"the file is cut: {present} are there at offset {blob.offset}")
        if blob.kind == "checked" and blob.column:
            length, skip, size = map(int, blob.column.split())
            data = bytes(unwrap(data, length)[skip : skip + size])
        if blob.kind == "checked" and crc32(data) != blob.block:
            raise DataError("the sample's CRC is wrong, so the shard is damaged; restore it")
        if not data:
            is_command = blob.kind == "command"
            raise DataError("the command wrote nothing" if is_command else "the file is empty")
        return data

    def read_part(self, blob: Blob, skip: int, size: int | None) -> bytes:
        """Up to `size` bytes, from `skip` bytes into the blob."""
        _check_size(size or 0)
        if isinstance(blob, Inline):
            return blob.data[skip:][:size]
        file = Location(blob.path or self._spool, self._remote)
        try:
            if blob.kind == "command":
                return _run(blob.path)
            if blob.kind == "parquet":
                return self._from_parquet(file, blob)
            if blob.kind == "gzip":
                return self._from_gzip(file, blob.offset + skip, size)
            return _from_file(file, blob.offset + skip, size)
        except (StorageError, DataError):
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                "the file does not exist; check the path, or --audio-root for a relative one"
            ) from None
        except GZIP_ERRORS as error:
            self.close()
            raise DataError(f"the gzip stream is cut or damaged ({error})") from None
        except (OSError, ValueError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"the file cannot be read: {cause}") from None

    def _from_gzip(self, file: Location, offset: int, size: int | None) -> bytes:
        if self._key != (file,):
            self._held = self._files.enter_context(unzipped(self._open(file), file))
            self._key = (file,)
        self._held.seek(offset)
        return self._held.read(size)

    def _from_parquet(self, file: Location, blob: Blob) -> bytes:
        key = blob.path, blob.column, blob.block
        if self._key != key:
            table = require("pyarrow.parquet", "parquet").ParquetFile(self._open(file))
            size = table.metadata.row_group(blob.block).total_byte_size
            _check_size(size, "the parquet row group")
            self._held = table.read_row_group(blob.block, [blob.column], use_threads=False)[0]
            self._key = key
        cell = self._held[blob.offset]
        if str(getattr(cell.type, "value_type", "")) in ("int8", "uint8") and cell.is_valid:
            return cell.values.to_numpy().tobytes()
        value = cell.as_py()
        value = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(value, bytes):
            raise DataError(
                f"the column {blob.column!r} does not hold one encoded file a row; "
                "set --audio-column"
            )
        return value

    def _open(self, file: Location) -> io.BufferedReader:
        self.close()
        return self._files.enter_context(file.open())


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
