"""Manifests with one JSON object a line, as NeMo and WeNet write them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from streamload.corpora.paths import Paths, folder_of
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.rows import Rows, columns, unusable
from streamload.corpora.text import lines, parse_object
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import redact


def read_jsonl(source: str, options: ReadOptions, storage: Storage, *, segments: bool = True) -> Iterator[Record]:
    rows = Rows(options, Paths(folder_of(source), options.audio_root), segments=segments)
    first = (row for _, row in islice(objects(source, storage), 100) if isinstance(row, dict))
    rows.transcribed = any(columns(tuple(row), None, None, None).text for row in first)
    for where, row in objects(source, storage):
        if isinstance(row, Record):
            yield row
        elif not row.get("_skipme"):
            yield rows.record(row, where)


def objects(path: str, storage: Storage) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    """Each line's place and object, or the record that says why it holds none."""
    name, first = redact(path), True
    for number, line in lines(path, storage):
        if line[0] != "{" and line.startswith(("#", "//")):
            continue
        if first and (line[0] == "[" or line == "{"):
            raise DataError(
                f"{name}:{number}: this is a JSON array or indented JSON, but a manifest has one object a line; "
                f"rewrite it with jq -c '{'.[]' if line[0] == '[' else '.'}'"
            )
        first, where = False, f"{name}:{number}"
        try:
            row: dict[str, Any] | Record = parse_object(line)
        except DataError as error:
            row = unusable("", where, error)
        yield where, row
