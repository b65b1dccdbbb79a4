"""The rows of an Arrow file or stream, as `save_to_disk` writes it.

A record batch is stored as its buffers lie in memory, and pyarrow copies none of them. So the
address at which pyarrow finds an embedded file tells its range, and the file need not be read.
"""

import contextlib
import io
import mmap
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

import numpy as np

from streamload.corpora.columnar.files import no_range
from streamload.corpora.columnar.table_rows import (
    BATCH,
    Cell,
    Table,
    arrays_of,
    file_in,
    labels_of,
    members,
)
from streamload.corpora.record import Blob, Inline, Record
from streamload.errors import require
from streamload.storage.location import Location

_HEAD = 1 << 16  # enough for the metadata in front of a record batch
_OFFSET_TYPES = {"binary": np.int32, "large_binary": np.int64}


def arrow_records(
    stream: IO[bytes], path: Location, table_of: Callable[[Any], Table], in_place: bool
) -> Iterator[Record]:
    file = _SkimmedFile(stream)
    schema, batches = _open(file)
    table = table_of(schema)
    _, batches = _open(file, skims=_can_skim(file, schema, batches))
    for number, batch in enumerate(batches):
        files = (_data_buffer(_bytes_of(column)) for column in batch.columns)
        file.complete(skipped=[buffer for buffer in files if buffer])
        batch.validate(full=True)
        cells = {c: _cells(batch[c], c, file, path, number, in_place) for c in table.embedded}
        arrays = {c: arrays_of(batch[c]) for c in table.arrays}
        parts = (batch[at : at + BATCH].select(table.labels) for at in range(0, len(batch), BATCH))
        labels = chain.from_iterable(map(labels_of, parts))
        for row, *values in zip(labels, *arrays.values(), *cells.values(), strict=True):
            row |= zip(arrays, values)
            yield table.record(row, dict(zip(cells, values[len(arrays) :])))


def _open(file: "_SkimmedFile", skims: bool = False) -> tuple[Any, Iterator[Any]]:
    ipc = require("pyarrow.ipc", "parquet")
    file.skims = False
    file.seek(0)
    is_stream = bytes(file.read(6)) != b"ARROW1"
    file.seek(0)
    reader = (ipc.open_stream if is_stream else ipc.open_file)(
        file, options=ipc.IpcReadOptions(use_threads=False)
    )
    file.skims, count = skims, 0 if is_stream else reader.num_record_batches

    def batches() -> Iterator[Any]:
        for batch in reader if is_stream else map(reader.get_batch, range(count)):
            batch.validate()  # or pyarrow aborts on a wrong length
            if batch.num_rows:
                yield batch
        if is_stream and not file.is_after_end_mark:
            raise ValueError("its writer did not finish it")

    return reader.schema, batches()


def _can_skim(file: "_SkimmedFile", schema: Any, batches: Iterator[Any]) -> bool:
    """Not if pyarrow needs the bytes at once, as it does to decompress or for a dictionary."""
    file.skims = True
    if not any("dictionary<" in str(field.type) for field in schema):
        with contextlib.suppress(require("pyarrow", "parquet").ArrowException, OSError, ValueError):
            buffers = (buffer for column in next(batches, []) for buffer in column.buffers())
            return all(file.offset_of(buffer) is not None for buffer in buffers if buffer)
    return False


def _bytes_of(column: Any) -> Any:
    return column.field("bytes") if "bytes" in members(column.type) else column


def _data_buffer(values: Any) -> Any:
    return values.buffers()[2] if str(values.type) in _OFFSET_TYPES else None


def _cells(
    column: Any, name: str, file: "_SkimmedFile", path: Location, batch: int, in_place: bool
) -> Iterator[Cell]:
    values, data = _bytes_of(column), _data_buffer(_bytes_of(column))
    has_paths = "path" in members(column.type)
    paths = column.field("path").to_pylist() if has_paths else [None] * len(column)
    if (start := file.offset_of(data) if data else None) is not None:
        offsets = np.frombuffer(
            values.buffers()[1], _OFFSET_TYPES[str(values.type)], len(values) + 1
        ).tolist()
    is_null = zip(column.is_null().to_pylist(), values.is_null().to_pylist())
    for row, (lacks_cell, lacks_bytes) in enumerate(is_null):
        if lacks_cell or lacks_bytes:
            yield Cell(None, None if lacks_cell else paths[row])
            continue
        if start is not None:
            size = offsets[row + 1] - offsets[row]
            blob = Blob(path.url, "arrow", start + offsets[row], size, column=name, block=batch)
        elif (value := file_in(values[row], path, name)) and in_place:
            cause = "it is compressed" if data else f"its type is {values.type}"
            raise no_range(path, name, cause)
        else:
            blob = Inline("", data=value)
        yield Cell(blob, paths[row])


class _SkimmedFile(io.RawIOBase):
    """While it `skims`, a long read gives blank memory after its head, until `complete`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self.skims = file, file.seek(0, io.SEEK_END), False
        self._start, self._data, self._filled = 0, np.zeros(0, np.uint8), 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> Any:
        self._start = self._file.tell()
        size = max(0, min(size, self._size - self._start))
        if self.skims and size > _HEAD:
            self._data, self._filled = np.frombuffer(mmap.mmap(-1, size), np.uint8), _HEAD
            self._fill(0, _HEAD)
            self._file.seek(self._start + size)
        else:
            self._data, self._filled = np.frombuffer(self._file.read(size), np.uint8), size
        return self._data.data

    @property
    def is_after_end_mark(self) -> bool:
        return self._data.tobytes() == bytes(4)

    def offset_of(self, buffer: Any) -> int | None:
        """Where in the file one of pyarrow's buffers lies, if it is a part of the last read."""
        skip = buffer.address - self._data.ctypes.data
        return self._start + skip if 0 <= skip <= len(self._data) - buffer.size else None

    def complete(self, skipped: list[Any]) -> None:
        """Fill in the last read, apart from the `skipped` buffers."""
        if not self.skims:
            return
        holes = []
        for buffer in skipped:
            if (offset := self.offset_of(buffer)) is None:
                raise ValueError("only some of its record batches are compressed")
            holes.append((offset - self._start, buffer.size))
        done = self._filled
        for start, size in [*sorted(holes), (len(self._data), 0)]:
            self._fill(done, start)
            done = max(done, start + size)
        self._file.seek(self._start + len(self._data))

    def _fill(self, start: int, stop: int) -> None:
        if start < stop:
            self._file.seek(self._start + start)
            self._data[start:stop] = np.frombuffer(self._file.read(stop - start), np.uint8)
