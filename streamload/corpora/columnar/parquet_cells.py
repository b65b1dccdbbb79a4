"""The files that are embedded in parquet: their bytes, and the range that holds each."""

import io
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from streamload.corpora.columnar.files import no_range, reporting_damage
from streamload.corpora.columnar.parquet_pages import NoRange, Stored, stored_values
from streamload.corpora.columnar.table import file_in, no_files
from streamload.corpora.record import Blob
from streamload.errors import DataError, require
from streamload.limits import MAX_MEMBER_BYTES
from streamload.shards.format.file_table import Place
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote

_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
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
                self._file = self._files.enter_context(path.open(buffered=False))
                self._size = self._file.seek(0, io.SEEK_END)
                self._metadata = require("pyarrow.parquet", "parquet").read_metadata(self._file)
                self._path = blob.path
            if self._group != blob.block:
                self._group, self._columns = blob.block, {}
            # A column that fails is not put back, since it cannot go on.
            column = self._columns.pop(key, None)
            try:
                column = column or _Column(self._file, self._size, self._metadata, blob, with_place)
                value, place = column.cell(blob.offset)
            except NoRange as cause:
                raise no_range(path, blob.column, cause) from None
        self._columns[key] = column
        if not value:
            raise DataError(f"{path}: the value in {blob.column!r} is empty")
        return value, place


def leaf_of(metadata: Any, column: str) -> int | None:
    """The number of the leaf column that holds the bytes of `column`."""
    for number, leaf in enumerate(metadata.schema):
        is_list = leaf.max_repetition_level and leaf.path.rsplit(".", 2)[0] == column
        if is_list or leaf.path in (column, f"{column}.bytes"):
            return number
    return None


def obstacle(chunk: Any) -> str | None:
    """Why the values of a column chunk have no ranges, as far as its metadata tells."""
    if chunk.physical_type != "BYTE_ARRAY":
        return "its values are stored as numbers or at a fixed size"
    if chunk.compression not in ("UNCOMPRESSED", "SNAPPY"):
        return f"its pages are compressed with {chunk.compression.lower()}"
    if others := sorted(set(chunk.encodings) - _ENCODINGS):
        return f"its values have the encoding {others[0]}"
    return None


class _Column:
    """One column of one row group. Its stored bytes are in memory, and few of its values."""

    def __init__(self, file: Any, size: int, metadata: Any, blob: Blob, with_place: bool) -> None:
        self._path = Location(blob.path)
        if (leaf := leaf_of(metadata, blob.column)) is None:
            raise no_files(self._path, blob.column)
        self._metadata, self._group, self._with_place = metadata, blob.block, with_place
        self._leaf = metadata.schema.column(leaf)
        self._chunk = chunk = metadata.row_group(blob.block).column(leaf)
        if with_place and (cause := obstacle(chunk)):
            raise NoRange(cause)
        if max(chunk.total_uncompressed_size, chunk.total_compressed_size) > MAX_MEMBER_BYTES:
            raise DataError(
                f"{self._path}: the parquet row group is larger than the limit of "
                f"{MAX_MEMBER_BYTES:,} bytes; split it"
            )
        starts = (chunk.dictionary_page_offset, chunk.data_page_offset)
        self._at = Place(blob.path, min(filter(None, starts)), file_size=size)
        self._file = _Preloaded(file, self._at, chunk.total_compressed_size)
        self._row = -1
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
        values = _values(self._file, self._path, self._metadata, self._group, self._leaf.path)
        self._row = -1
        self._cells: Iterator[tuple[bytes, Place]] = ((value, _NOWHERE) for value in values)
        if self._with_place:
            stored = stored_values(
                self._file.data,
                self._at,
                is_snappy=self._chunk.compression == "SNAPPY",
                is_nullable=self._leaf.max_definition_level > 0,
            )
            self._cells = _with_places(values, stored)


def _values(file: Any, path: Location, metadata: Any, group: int, leaf: str) -> Iterator[bytes]:
    table = require("pyarrow.parquet", "parquet").ParquetFile(
        file, metadata=metadata, pre_buffer=False
    )
    for batch in table.iter_batches(16, [group], [leaf], use_threads=False):
        yield from (file_in(cell, path, leaf) for cell in batch[0])


def _with_places(
    values: Iterator[bytes], stored: Iterator[Stored]
) -> Iterator[tuple[bytes, Place]]:
    """Give each row's value the place of a stored value with the very same bytes.

    So neither the nulls nor the dictionary's numbers need to be read. Rows "a b a c" may be stored
    as a dictionary "a b" and a plain page "c": each is the next plain value, or an entry.
    """
    dictionary: dict[bytes, Place] = {}
    upcoming = next(stored, None)
    while upcoming and upcoming.in_dictionary:
        dictionary[upcoming.value] = upcoming.place
        upcoming = next(stored, None)
    for value in values:
        if not value:
            yield value, _NOWHERE
        elif upcoming and upcoming.value == value:
            yield value, upcoming.place
            upcoming = next(stored, None)
        elif place := dictionary.get(value):
            yield value, place
        else:
            raise ValueError("a value is in none of its pages")


class _Preloaded(io.RawIOBase):
    """One column chunk as a file, so that pyarrow and the search for ranges share one read."""

    def __init__(self, file: Any, at: Place, size: int) -> None:
        self._start, self._size, self._at = at.offset, at.file_size, 0
        if not 0 <= at.offset <= at.offset + size <= at.file_size:
            raise ValueError("a column lies outside the file")
        file.seek(at.offset)
        self.data = file.read(size)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        skip, self._at = self._at - self._start, self._at + size
        return memoryview(self.data)[skip : skip + size]
