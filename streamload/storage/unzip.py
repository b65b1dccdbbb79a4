"""Files that may be gzipped."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zlib_ng import gzip_ng, zlib_ng

from streamload.errors import DataError
from streamload.storage.location import Location

GZIP_ERRORS: tuple[Any, ...] = (EOFError, gzip_ng.BadGzipFile, zlib_ng.error)


@contextmanager
def unzipped(file: io.BufferedReader, location: Location) -> Iterator[Any]:
    """`file` itself, or what it holds if it is gzipped. Pipes have no suffix to tell that by."""
    try:
        yield gzip_ng.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except GZIP_ERRORS as error:
        raise DataError(
            f"{location}: the gzip stream is cut or damaged ({error}); copy the file again"
        ) from None
