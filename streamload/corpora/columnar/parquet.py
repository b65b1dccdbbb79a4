"""The rows of a parquet file. Its embedded files are not read here."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import IO, Any

from streamload.corpora.columnar.files import no_range
from streamload.corpora.columnar.parquet_cells import leaf_of, obstacle
from streamload.corpora.columnar.table import Cell, Table, arrays_of, labels_of, members
from streamload.corpora.record import Blob, Record
from streamload.errors import require
from streamload.storage.location import Location

_BATCH = 4096


def parquet_records(
    stream: IO[bytes], path: Location, table_of: Callable[[Any], Table], in_place: bool
) -> Iterator[Record]:
    file = require("pyarrow.parquet", "parquet").ParquetFile(stream)
    table = table_of(file.schema_arrow)
    for group in range(file.num_row_groups):
        if not (count := file.metadata.row_group(group).num_rows):
            continue
        cells = {c: _cells(file, path, group, c, in_place) for c in table.embedded}
        arrays = {c: _arrays(file, group, c) for c in table.arrays}
        batches = file.iter_batches(_BATCH, [group], table.labels, use_threads=False)
        rows = chain.from_iterable(map(labels_of, batches)) if table.labels else repeat({}, count)
        for row, *values in zip(rows, *arrays.values(), *cells.values(), strict=True):
            row = row | dict(zip(arrays, values))
            yield table.record(row, dict(zip(cells, values[len(arrays) :])))


def _arrays(file: Any, group: int, column: str) -> Iterator[Any]:
    for batch in file.iter_batches(16, [group], [column], use_threads=False):
        yield from arrays_of(batch[0])


def _cells(file: Any, path: Location, group: int, column: str, in_place: bool) -> Iterator[Cell]:
    block, leaf = file.metadata.row_group(group), leaf_of(file.metadata, column)
    stats = None if leaf is None else block.column(leaf).statistics
    nulls = stats.null_count if stats is not None and stats.has_null_count else None
    is_empty = nulls == block.num_rows
    if in_place and leaf is not None and not is_empty and (cause := obstacle(block.column(leaf))):
        raise no_range(path, column, cause)

    def values(name: str, size: int) -> Iterator[Any]:
        for batch in file.iter_batches(size, [group], [name], use_threads=False):
            yield from batch[0].to_pylist()

    # The bytes are read only if the count of nulls and the paths do not show which rows have none.
    known: list[Any] = []
    if "path" in members(file.schema_arrow.field(column).type):
        known = list(values(f"{column}.path", _BATCH))
    rows: Any = known or repeat({}, block.num_rows)
    if known.count(None) != nulls:
        rows = values(column, 16)
    for index, value in enumerate(rows):
        is_struct = isinstance(value, dict)
        has_bytes = value is not None and not (is_struct and value.get("bytes", b"") is None)
        blob = Blob(path.url, "parquet", offset=index, column=column, block=group)
        yield Cell(blob if has_bytes else None, value.get("path") if is_struct else None)
