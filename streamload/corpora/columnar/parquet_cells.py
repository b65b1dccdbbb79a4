"""The files that are embedded in parquet: their bytes, and the range that holds each."""

import io
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from zlib_ng.zlib_ng import crc32

from streamload.corpora.columnar.files import no_range, reporting_damage
from streamload.corpora.columnar.parquet_footer import Chunk, OpenParquet
from streamload.corpora.columnar.parquet_pages import NoRange, Stored, stored_values
from streamload.corpora.columnar.snappy import is_same
from streamload.corpora.columnar.table_rows import file_in, no_files
from streamload.corpora.record import Blob
from streamload.errors import DataError
from streamload.limits import MAX_MEMBER_BYTES
from streamload.shards.format.file_table import Place
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote

_NOWHERE = Place("")


class ParquetCells:
    """Holds one row group. Its bytes are read once, if its rows are asked for in order."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._files = remote, ExitStack()
        self._path, self._group = "", 0
        self._columns: dict[tuple[str, bool], _Column] = {}

    def close(self) -> None:
        self._path, self._columns = "", {}
        self._files.close()

    def read(self, blob: Blob) -> bytes:
        return self._cell(blob, with_place=False)[0]

    def locate(self, blob: Blob) -> tuple[bytes, Place]:
        """The value as pyarrow reads it, and a range that is checked to hold just those bytes."""
        return self._cell(blob, with_place=True)

    def _cell(self, blob: Blob, with_place: bool) -> tuple[bytes, Place]:
        path, key = Location(blob.path, self._remote), (blob.column, with_place)
        with reporting_damage(path, "parquet"):
            if self._path != blob.path:
                self.close()
                self._file = OpenParquet(path, self._files.enter_context(path.open(buffered=False)))
                self._path = blob.path
            if self._group != blob.block:
                self._group, self._columns = blob.block, {}
            # A column that fails is not put back, since it cannot go on.
            column = self._columns.pop(key, None)
            try:
                column = column or _Column(self._file, blob, with_place)
                value, place = column.cell(blob.offset)
            except NoRange as cause:
                raise no_range(path, blob.column, cause) from None
        self._columns[key] = column
        if not value:
            raise DataError(f"{path}: the value in {blob.column!r} is empty")
        return value, place


class _Column:
    """One column of one row group. Its stored bytes are in memory, and few of its values."""

    def __init__(self, file: OpenParquet, blob: Blob, with_place: bool) -> None:
        self._file, self._group, self._with_place, self._row = file, blob.block, with_place, -1
        if (leaf := file.leaf_of(blob.column)) is None:
            raise no_files(file.path, blob.column)
        self._leaf = file.metadata.schema.column(leaf)
        self._chunk = chunk = file.chunks[blob.block][leaf]
        if with_place and chunk.obstacle:
            raise NoRange(chunk.obstacle)
        if max(chunk.size, chunk.plain_size) > MAX_MEMBER_BYTES:
            raise DataError(
                f"{file.path}: the parquet row group is larger than the limit of "
                f"{MAX_MEMBER_BYTES:,} bytes; split it"
            )
        self._stored = _Preloaded(file, chunk)
        self._rewind()

    def cell(self, row: int) -> tuple[bytes, Place]:
        if row < self._row:
            self._rewind()
        if row > self._row:
            cell = next(islice(self._cells, row - self._row - 1, None), None)
            if cell is None:
                raise ValueError("a row group has too few rows")
            self._row, self._last = row, cell
        return self._last

    def _rewind(self) -> None:
        # The generators do not refer to this object, so that dropping it frees its bytes at once.
        values = _values(self._file, self._stored, self._group, self._leaf.path)
        self._row = -1
        self._cells: Iterator[tuple[bytes, Place]] = ((value, _NOWHERE) for value in values)
        if self._with_place:
            stored = stored_values(
                self._stored.data,
                Place(self._file.path.url, self._chunk.offset, file_size=self._file.size),
                is_snappy=self._chunk.is_snappy,
                is_nullable=self._leaf.max_definition_level > 0,
            )
            self._cells = _with_places(values, stored)


def _values(file: OpenParquet, stored: "_Preloaded", group: int, leaf: str) -> Iterator[bytes]:
    table = file.reader(stored, pre_buffer=False)
    for batch in table.iter_batches(16, [group], [leaf], use_threads=False):
        yield from (file_in(cell, file.path, leaf) for cell in batch[0])


def _with_places(
    values: Iterator[bytes], stored: Iterator[Stored]
) -> Iterator[tuple[bytes, Place]]:
    """Give each row's value the place of a stored value with the very same bytes.

    So neither the nulls nor the dictionary's numbers need to be read. Rows "a b a c" may be stored
    as a dictionary "a b" and a plain page "c": each is the next plain value, or an entry.
    """
    dictionary: dict[int, list[Stored]] = {}  # by their CRCs
    upcoming = next(stored, None)
    while upcoming and upcoming.in_dictionary:
        dictionary.setdefault(crc32(upcoming.value), []).append(upcoming)
        upcoming = next(stored, None)
    for value in values:
        if not value:
            yield value, _NOWHERE
        elif upcoming and is_same(value, upcoming.value):
            yield value, upcoming.place
            upcoming = next(stored, None)
        else:
            entries = dictionary.get(crc32(value), [])
            entry = next((entry for entry in entries if is_same(value, entry.value)), None)
            if entry is None:
                raise ValueError("a value is in none of its pages")
            yield value, entry.place


class _Preloaded(io.RawIOBase):
    """One column chunk as a file, so that pyarrow and the search for ranges share one read."""

    def __init__(self, file: OpenParquet, chunk: Chunk) -> None:
        self._start, self._size, self._at = chunk.offset, file.size, 0
        if not 0 <= chunk.offset <= chunk.offset + chunk.size <= file.size:
            raise ValueError("a column lies outside the file")
        file.stream.seek(chunk.offset)
        self.data = memoryview(file.stream.read(chunk.size))

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        skip, self._at = self._at - self._start, self._at + size
        return self.data[skip : skip + size]
