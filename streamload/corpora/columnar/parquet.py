"""The rows of a parquet file. Its embedded files are not read here."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import IO, Any

from streamload.corpora.columnar.files import no_range
from streamload.corpora.columnar.parquet_footer import OpenParquet
from streamload.corpora.columnar.table_rows import BATCH, Cell, Table, arrays_of, labels_of, members
from streamload.corpora.record import Blob, Record
from streamload.storage.location import Location


def parquet_records(
    stream: IO[bytes], path: Location, table_of: Callable[[Any], Table], in_place: bool
) -> Iterator[Record]:
    opened = OpenParquet(path, stream)
    file = opened.reader(stream)
    table = table_of(file.schema_arrow)
    leaves = {column: opened.leaf_of(column) for column in table.embedded}
    for group, chunks in enumerate(opened.chunks):
        if not (count := file.metadata.row_group(group).num_rows):
            continue
        cells = {}
        for column, leaf in leaves.items():
            nulls = None if leaf is None else chunks[leaf].nulls
            if in_place and leaf is not None and nulls != count and chunks[leaf].obstacle:
                raise no_range(path, column, chunks[leaf].obstacle)
            cells[column] = _cells(file, path, group, column, nulls)
        arrays = {c: _arrays(file, group, c) for c in table.arrays}
        batches = file.iter_batches(BATCH, [group], table.labels, use_threads=False)
        rows = chain.from_iterable(map(labels_of, batches)) if table.labels else repeat({}, count)
        for row, *values in zip(rows, *arrays.values(), *cells.values(), strict=True):
            row = row | dict(zip(arrays, values))
            yield table.record(row, dict(zip(cells, values[len(arrays) :])))


def _arrays(file: Any, group: int, column: str) -> Iterator[Any]:
    for batch in file.iter_batches(16, [group], [column], use_threads=False):
        yield from arrays_of(batch[0])


def _cells(file: Any, path: Location, group: int, column: str, nulls: int | None) -> Iterator[Cell]:
    def values(name: str, size: int) -> Iterator[Any]:
        for batch in file.iter_batches(size, [group], [name], use_threads=False):
            yield from batch[0].to_pylist()

    # The bytes are read only if the count of nulls and the paths do not show which rows have none.
    known: list[Any] = []
    if "path" in members(file.schema_arrow.field(column).type):
        known = list(values(f"{column}.path", BATCH))
    rows: Any = known or repeat({}, file.metadata.row_group(group).num_rows)
    if known.count(None) != nulls:
        rows = values(column, 16)
    for index, value in enumerate(rows):
        is_struct = isinstance(value, dict)
        has_bytes = value is not None and not (is_struct and value.get("bytes", b"") is None)
        blob = Blob(path.url, "parquet", offset=index, column=column, block=group)
        yield Cell(blob if has_bytes else None, value.get("path") if is_struct else None)
