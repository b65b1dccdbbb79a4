"""Manifests with one JSON object a line, as NeMo and WeNet write them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from streamload.corpora.common.paths import Paths
from streamload.corpora.common.record import ReadOptions, Record
from streamload.corpora.common.rows import Rows, columns, unusable
from streamload.corpora.common.text import lines, parse_object
from streamload.errors import DataError
from streamload.storage.location import Location


def read_jsonl(
    source: Location, options: ReadOptions, *, segments: bool = True
) -> Iterator[Record]:
    rows = Rows(options, Paths(source.parent, options.audio_root), segments=segments)
    first = (row for _, row in islice(objects(source), 100) if isinstance(row, dict))
    rows.transcribed = any(columns(tuple(row), None, None, None).text for row in first)
    for where, row in objects(source):
        if isinstance(row, Record):
            yield row
        elif not row.get("_skipme"):
            yield rows.record(row, where)


def objects(path: Location) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    """Each line's place and object, or the record that says why it holds none."""
    name, first = str(path), True
    for number, line in lines(path):
        if line[0] != "{" and line.startswith(("#", "//")):
            continue
        if first and (line[0] == "[" or line == "{"):
            raise DataError(
                f"{name}:{number}: this is a JSON array or indented JSON, "
                "but a manifest has one object a line; "
                f"rewrite it with jq -c '{'.[]' if line[0] == '[' else '.'}'"
            )
        first, where = False, f"{name}:{number}"
        try:
            row: dict[str, Any] | Record = parse_object(line)
        except DataError as error:
            row = unusable("", where, error)
        yield where, row
