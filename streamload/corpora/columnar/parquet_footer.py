"""A parquet file's footer. pyarrow reads it too, but aborts if asked about a damaged chunk."""

import io
from typing import IO, Any, NamedTuple

from streamload.corpora.columnar.thrift import read_struct
from streamload.errors import require
from streamload.storage.location import Location

_MAX_BYTES = 256 << 20
# The numbers of parquet.thrift.
_ROW_GROUPS, _COLUMNS, _COLUMN_METADATA = 4, 1, 3
_TYPE, _ENCODINGS, _CODEC, _PLAIN_SIZE, _STORED_SIZE = 1, 2, 4, 6, 7
_DATA_AT, _DICTIONARY_AT, _STATISTICS, _NULL_COUNT = 9, 11, 12, 3
_CODECS = dict(enumerate(("none", "snappy", "gzip", "lzo", "brotli", "lz4", "zstd", "lz4")))
_BYTE_ARRAY, _DELTA_ENCODINGS = 6, {6, 7}


class Chunk(NamedTuple):
    """What the footer says of one leaf column in one row group."""

    offset: int
    size: int
    plain_size: int
    nulls: int | None
    is_snappy: bool
    obstacle: str | None  # why its values have no ranges


class OpenParquet:
    def __init__(self, path: Location, stream: IO[bytes]) -> None:
        self.path, self.stream, self.size = path, stream, stream.seek(0, io.SEEK_END)
        stream.seek(max(self.size - 8, 0))
        tail = stream.read(8)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != b"PAR1" or length > min(self.size - 8, _MAX_BYTES):
            raise ValueError("it does not end in a footer")
        stream.seek(self.size - 8 - length)
        footer = stream.read(length)
        self._parquet = require("pyarrow.parquet", "parquet")
        self.metadata = self._parquet.read_metadata(io.BytesIO(footer + tail))
        self.chunks = [  # for each row group and leaf
            [_chunk(column[_COLUMN_METADATA]) for column in group[_COLUMNS]]
            for group in read_struct(footer, 0)[0][_ROW_GROUPS]
        ]

    def reader(self, stream: Any, **options: Any) -> Any:
        return self._parquet.ParquetFile(stream, metadata=self.metadata, **options)

    def leaf_of(self, column: str) -> int | None:
        """The number of the leaf column that holds the bytes of `column`."""
        for number, leaf in enumerate(self.metadata.schema):
            is_list = leaf.max_repetition_level and leaf.path.rsplit(".", 2)[0] == column
            if is_list or leaf.path in (column, f"{column}.bytes"):
                return number
        return None


def _chunk(fields: dict[int, Any]) -> Chunk:
    codec, obstacle = _CODECS[fields[_CODEC]], None
    if fields[_TYPE] != _BYTE_ARRAY:
        obstacle = "its values are stored as numbers or at a fixed size"
    elif codec not in ("none", "snappy"):
        obstacle = f"its pages are compressed with {codec}"
    elif _DELTA_ENCODINGS.intersection(fields[_ENCODINGS]):
        obstacle = "its values have a delta encoding"
    return Chunk(
        offset=min(filter(None, (fields.get(_DICTIONARY_AT), fields[_DATA_AT])), default=0),
        size=fields[_STORED_SIZE],
        plain_size=fields[_PLAIN_SIZE],
        nulls=fields.get(_STATISTICS, {}).get(_NULL_COUNT),
        is_snappy=codec == "snappy",
        obstacle=obstacle,
    )
