"""The objects in a JSON file: one on each line, or inside a document that is read as a stream."""

import codecs
import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Literal

import ijson

from streamload.corpora.options import USE_AN_ITERABLE, NamedColumns
from streamload.corpora.parsing.columns import columns
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import lines, parse_object
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location
from streamload.storage.unzip import unzipped

_NONE_NAMED = NamedColumns()
Shape = Literal["lines", "array", "indented", "keyed", "audios"]

_MAX_ENTRY_BYTES = 4 * MAX_LINE_BYTES  # a recording with all its segments, indented
_SHAPE_WITHIN = 100_000  # parsing events


def shape_of(path: Location, named: NamedColumns) -> Shape:
    """SpeechBrain's {id: row, ...} is "keyed", and GigaSpeech's shape is "audios"."""
    if not _starts_like_a_document(path):
        return "lines"
    with contextlib.suppress(DataError):  # a document may be one line of any length
        head = (line for _, line in lines(path) if not line.startswith(("#", "//")))
        first = next(head, "")
        with contextlib.suppress(DataError):
            if not _is_nested(parse_object(first), named):
                return "lines"
        if first[:1] == "{" and next(head, "")[:1] == "{":
            return "lines"
    with contextlib.closing(_stream(path, partial(ijson.parse, multiple_values=True))) as events:
        return _shape_of_document(path, events, named)


def _starts_like_a_document(path: Location) -> bool:
    with path.open() as file, unzipped(file, path) as raw:
        head = raw.read(1024)
    text = head.decode(json.detect_encoding(head), "replace")
    return text.lstrip("\ufeff \t\r\n").startswith(("[", "{"))


def _is_nested(row: dict[str, Any], named: NamedColumns) -> bool:
    holds_rows = all(isinstance(value, dict) for value in row.values())
    is_nested = isinstance(row.get("audios"), list) or (bool(row) and holds_rows)
    return is_nested and not columns(tuple(row), named).audio


def _shape_of_document(path: Location, events: Iterator[Any], named: NamedColumns) -> Shape:
    for number, (prefix, event, value) in enumerate(itertools.islice(events, _SHAPE_WITHIN)):
        if number == 0 and event == "start_array":
            return "array"
        if not prefix and event == "map_key" and columns((value,), named).audio:
            return "indented"
        if prefix == "audios" and event == "start_array":
            return "audios"
        if number == 2 and event == "start_map":
            return "keyed"
    raise DataError(
        f"{path}: this JSON is neither rows with an audio field, one a line or in an array, nor "
        f"GigaSpeech's or SpeechBrain's; {USE_AN_ITERABLE}"
    )


def objects(
    path: Location, named: NamedColumns = _NONE_NAMED
) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    """Each row's place and object, or the record that says why it holds none."""
    shape = shape_of(path, named)
    if shape == "lines":
        name = str(path)
        for number, line in lines(path):
            if line[0] == "{" or not line.startswith(("#", "//")):
                where = f"{name}:{number}"
                try:
                    yield where, parse_object(line)
                except DataError as error:
                    yield where, unusable("", where, error)
        return
    for number, row in enumerate(_stream(path, _ENTRIES[shape]), 1):
        where = f"{path}: entry {number}"
        if shape == "keyed" and isinstance(row[1], dict):
            row = {"id": row[0]} | row[1]
        if not isinstance(row, dict):
            row = unusable("", where, f"{row!r:.40} is no JSON object")
        yield where, row


_items = partial(ijson.items, use_float=True, multiple_values=True)
_ENTRIES = {
    "array": partial(_items, prefix="item"),
    "indented": partial(_items, prefix=""),
    "audios": partial(_items, prefix="audios.item"),
    "keyed": partial(ijson.kvitems, prefix="", use_float=True),
}


def _stream(path: Location, parse: Callable[[Any], Iterator[Any]]) -> Any:
    """What an ijson parser yields from the file. Memory holds one entry at a time."""
    with path.open() as file, unzipped(file, path) as raw:
        text = _Utf8(raw, path)
        try:
            for entry in parse(text):
                text.since_entry = 0
                yield entry
        except (ijson.JSONError, UnicodeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise DataError(f"{path}: this is not valid JSON in UTF-8 ({cause}); mend it") from None


class _Utf8:
    """A text file as the UTF-8 that ijson reads, up to a limit for one entry."""

    def __init__(self, file: Any, path: Location) -> None:
        reader: IO[str] = codecs.getreader(json.detect_encoding(file.peek(4)[:4]))(file)  # type: ignore[assignment]
        self._reader, self._path, self.since_entry = reader, path, 0

    def read(self, size: int) -> bytes:
        self.since_entry += size
        if self.since_entry > _MAX_ENTRY_BYTES:
            limit = _MAX_ENTRY_BYTES >> 20
            raise DataError(f"{self._path}: an entry is longer than the limit of {limit} MB")
        return self._reader.read(size // 4).encode() if size else b""
