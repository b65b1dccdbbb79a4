"""Text files as people save them: gzipped or not, UTF-8, UTF-16 or UTF-32, with any line ending."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import msgspec
from zlib_ng import gzip_ng, zlib_ng

from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.files import Storage
from streamload.storage.urls import redact

GZIP_ERRORS: tuple[Any, ...] = (EOFError, gzip_ng.BadGzipFile, zlib_ng.error)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_RESAVE = "save the file as UTF-8 (for example with iconv -f cp1252 -t utf-8)"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_decode_json = msgspec.json.Decoder().decode


def open_file(path: str, storage: Storage) -> IO[bytes]:
    try:
        file = storage.open(path)
        peek(file)  # a remote file shows only now that it is missing
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(f"{redact(path)} does not exist") from None
    except (IsADirectoryError, PermissionError) as error:
        raise DataError(f"{redact(path)} cannot be read: {error.strerror}") from None
    return file


def peek(file: Any) -> bytes:
    return file.peek(4)[:4]


def is_gzip(file: IO[bytes]) -> bool:
    return peek(file).startswith(b"\x1f\x8b")


@contextmanager
def gunzipped(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """`file` itself, or what it holds if it is gzipped."""
    try:
        yield cast(IO[bytes], gzip_ng.GzipFile(fileobj=file, mode="rb")) if is_gzip(file) else file
    except GZIP_ERRORS as error:
        raise DataError(f"{name}: the gzip stream is cut or damaged ({error}); copy the file again") from None


def lines(path: str, storage: Storage, *, exact: bool = False) -> Iterator[tuple[int, str]]:
    """(number, line), stripped and without blank lines; or, if `exact`, every line with its newline."""
    name, number = redact(path), 0
    with open_file(path, storage) as file, gunzipped(file, name) as stream:
        read = io.TextIOWrapper(stream, _encoding(peek(stream)), "surrogateescape").readline
        try:
            while line := read(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise DataError(
                        f"{name}:{number}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MB; "
                        "a manifest has one sample a line"
                    )
                if not line.isascii() or "\0" in line:
                    if odd := _NOT_TEXT.search(line):
                        cause = "it holds a NUL byte; remove it, or " if odd[0] == "\0" else ""
                        raise DataError(f"{name}:{number}: this is not UTF-8 text; {cause}{_RESAVE}")
                    line = line.lstrip("\ufeff")  # on any line: files are joined with cat
                if exact or (line := line.strip()):
                    yield number, line
        except UnicodeError:
            raise DataError(f"{name}: the text is damaged after line {number}; {_RESAVE}") from None


def decode_text(data: bytes) -> str:
    """A transcript that fills a file or tar member."""
    try:
        return data.decode(_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n").strip()
    except UnicodeError:
        raise DataError(f"the transcript is not UTF-8 text; {_RESAVE}") from None


def parse_object(text: str) -> dict[str, Any]:
    """One JSON object. NaN and Infinity, which Python writes though JSON has neither, become None."""
    try:
        try:
            value = _decode_json(text)
        except msgspec.DecodeError:
            value = _decode_json(msgspec.json.encode(json.loads(text, strict=False)))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise DataError(f"this is not valid JSON ({cause}); mend or remove it") from None
    if type(value) is not dict:
        raise DataError(f"a JSON object was expected, not {text[:40]!r}; mend or remove it")
    return value


def seconds(value: Any, name: str) -> float:
    """A time, from a number or a string. A decimal comma passes unless it could mark thousands."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value := value.strip()):
        if _MAYBE_THOUSANDS.fullmatch(value):
            raise DataError(f"the comma in the {name} {value!r} could mark decimals or thousands; write a point")
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(f"the {name} {value!r:.40} is not a number; give it in seconds, such as 1.25")


def check_span(start: float, end: float | None) -> None:
    if start < 0 or (end is not None and end <= start):
        raise DataError(f"the segment runs from {start:g} s to {'the end' if end is None else f'{end:g} s'}; mend it")


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in head[:4]]
    if zeros in ([False, True] * 2, [True, False] * 2):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8"
