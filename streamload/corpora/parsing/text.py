"""Text files as people save them: gzipped or not, UTF-8, UTF-16 or UTF-32, with any line ending."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from streamload.corpora.options import USE_AN_ITERABLE
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location
from streamload.storage.unzip import unzipped

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_RESAVE = "save the file as UTF-8 (for example with iconv -f cp1252 -t utf-8)"
_SAMPLE_SPAN = re.compile(r"0 +[1-9]\d{3,} +(?=\D)")
_TIME_SPAN = re.compile(r"(\d+\.\d+)\s+(\d+\.\d+)\s+(?=\D)")
_TIMED_LINES = re.compile(r"([\d.]+[ \t]+[\d.]+[ \t]+\S.*(\n|$)){2}")
_CUES_OR_FESTIVAL_LABELS = re.compile(r":\d\d[.,]\d+ --> \d+:\d\d|^#\n\d+\.\d+\s+\d+\s+\S")
_TIMED_LABELS = f"the transcript is a list of timed labels, which is not read; {USE_AN_ITERABLE}"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
# Python writes NaN and Infinity, though JSON has neither. They become None.
_decode_json = json.JSONDecoder(parse_constant=lambda _: None, strict=False).decode
_decode_strictly = msgspec.json.Decoder(dict).decode


def lines(path: Location, *, exact: bool = False) -> Iterator[tuple[int, str]]:
    """(number, line), stripped and without blank lines. If `exact`, each line as it is."""
    number = 0
    with path.open() as file, unzipped(file, path) as stream:
        # Bad bytes are let through as surrogates, so that the error below can name their line.
        encoding = json.detect_encoding(stream.peek(4)[:4])
        read = io.TextIOWrapper(stream, encoding, "surrogateescape").readline
        try:
            while line := read(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise DataError(
                        f"{path}:{number}: the line is longer than the limit of "
                        f"{MAX_LINE_BYTES >> 20} MB; a manifest has one sample a line"
                    )
                if not line.isascii() or "\0" in line:
                    _check_is_text(line, path, number)
                    line = line.lstrip("\ufeff")  # on any line: files are joined with cat
                if exact or (line := line.strip()):
                    yield number, line
        except UnicodeError:
            raise DataError(f"{path}: the text is damaged after line {number}; {_RESAVE}") from None


def _check_is_text(line: str, path: Location, number: int) -> None:
    if odd := _NOT_TEXT.search(line):
        cause = "it holds a NUL byte; remove it, or " if odd[0] == "\0" else ""
        raise DataError(f"{path}:{number}: this is not UTF-8 text; {cause}{_RESAVE}")


def share(test: Callable[[str], object], texts: Sequence[str]) -> float:
    """The share of the texts that pass the test, or 0 if there are none."""
    return len(list(filter(test, texts))) / max(len(texts), 1)


def decode_text(data: bytes) -> str:
    """A transcript that fills a file or tar member."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise DataError(f"the transcript is not UTF-8 text; {_RESAVE}") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").strip()


def read_transcript(path: Location) -> str:
    """A file with one transcript, on one line or several."""
    text = "\n".join(line for _, line in lines(path))
    if _CUES_OR_FESTIVAL_LABELS.search(text):
        raise DataError(_TIMED_LABELS)
    return without_span(text).replace("\n", " ")


def without_span(text: str) -> str:
    """A transcript without the span of samples that TIMIT puts before its sentence."""
    if _TIMED_LINES.match(text):
        raise DataError(_TIMED_LABELS)
    if found := _SAMPLE_SPAN.match(text):
        return text[found.end() :]
    if (found := _TIME_SPAN.match(text)) and float(found[1]) < float(found[2]):
        raise DataError(
            f"the transcript starts with what may be times, {found[0].strip()!r}, "
            f"which are not read there; {USE_AN_ITERABLE}"
        )
    return text


def parse_object(text: str) -> dict[str, Any]:
    try:
        return _decode_strictly(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # Python's own decoder is slower, but it takes more and names the place of a fault
    try:
        value = _decode_json(text)
        if "\\u" in text:  # an escape may spell half of a surrogate pair, which is not text
            msgspec.json.encode(value)
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}, column {error.colno}"
        raise DataError(f"this is not valid JSON ({cause}); mend or remove it") from None
    if type(value) is not dict:
        raise DataError(f"a JSON object was expected, not {text[:40]!r}; mend or remove it")
    return value


def parse_seconds(value: Any, name: str, decimal_comma: bool = False) -> float:
    """A time, from a number or a string.

    A comma that could also mark thousands, as in 1,250, passes only with `decimal_comma`.
    """
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value := value.strip()):
        if _MAYBE_THOUSANDS.fullmatch(value) and not decimal_comma:
            raise DataError(
                f"the comma in the {name} {value!r} could mark decimals or thousands; write a point"
            )
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(f"the {name} {value!r:.40} is not a number; give it in seconds, such as 1.25")


def check_span(start: float, end: float | None) -> None:
    if start < 0 or (end is not None and end <= start):
        until = "the end" if end is None else f"{end:g} s"
        raise DataError(f"the segment runs from {start:g} s to {until}; mend it")
