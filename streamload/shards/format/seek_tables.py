"""Seek tables, by which a stretch of a long member is read and checked without the rest of it.

A table divides a member into blocks. Each has a CRC of its own, and starts at a point from which
the member decodes. The tables of a shard follow the labels in its index.
"""

from typing import NamedTuple

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.seeking import seek_points
from streamload.errors import DataError
from streamload.shards.format.index import Payload

LONG_MEMBER = 1 << 20  # bytes; anything shorter is read whole, and its neighbours along with it
_BLOCK_BYTES = 1 << 15
_BLOCK = np.dtype([("offset", "<u4"), ("frame", "<i8"), ("crc", "<u4")])


class Excerpt(NamedTuple):
    """The part of a member that holds some frames."""

    head: bytes
    blocks: list[Payload]
    start: int  # the place of the first of those frames in the excerpt


class SeekTable(msgspec.Struct, frozen=True, array_like=True):
    size: int  # this and the CRC say which member it is for
    crc: int
    head: bytes
    lead: int
    blocks: bytes

    def excerpt(self, payload: Payload, start: int, frames: int) -> Excerpt:
        blocks = np.frombuffer(self.blocks, _BLOCK)
        # A lossy decoder also looks a little past the last frame that it gives.
        bounds = start - self.lead + 1, start + frames + 2 * self.lead
        first, stop = blocks["frame"].searchsorted(bounds).tolist()
        first = max(first - 1, 0)
        chosen = blocks[first : max(stop, first + 1) + 1].tolist()
        ends = [offset for offset, _, _ in chosen[1:]]
        if stop >= len(blocks):
            ends.append(self.size)
        pieces = [
            Payload(payload.offset + offset, end - offset, crc)
            for (offset, _, crc), end in zip(chosen, ends)
        ]
        return Excerpt(self.head, pieces, start - chosen[0][1])


SeekTables = dict[tuple[int, int], SeekTable]  # by the member's size and CRC


def make_table(data: bytes, payload: Payload) -> SeekTable | None:
    """The table of a member, if that is long and its format has points to start from."""
    found = seek_points(data, payload.rate, _BLOCK_BYTES) if len(data) >= LONG_MEMBER else None
    points = list(found.points) if found else []
    if not found or len(points) < 2 or points[0][1] > 0:
        return None
    ends = [offset for offset, _ in points[1:]] + [len(data)]
    view = memoryview(data)
    blocks = [
        (offset, frame, crc32(view[offset:end])) for (offset, frame), end in zip(points, ends)
    ]
    table = np.array(blocks, _BLOCK).tobytes()
    return SeekTable(payload.size, payload.crc, found.head, found.lead, table)


def add_table(tables: SeekTables, data: bytes, payload: Payload) -> None:
    key = payload.size, payload.crc
    if key not in tables and (table := make_table(data, payload)):
        tables[key] = table


def encode_tables(tables: SeekTables) -> bytes:
    if not tables:
        return b""
    packed = msgspec.msgpack.encode(list(tables.values()))
    return crc32(packed).to_bytes(4, "little") + packed


def decode_tables(data: bytes) -> SeekTables:
    if not data:
        return {}
    packed = memoryview(data)[4:]
    try:
        if crc32(packed) == int.from_bytes(data[:4], "little"):
            tables = msgspec.msgpack.decode(packed, type=list[SeekTable])
            if all(table.blocks and not len(table.blocks) % _BLOCK.itemsize for table in tables):
                return {(table.size, table.crc): table for table in tables}
    except msgspec.DecodeError:
        pass
    raise DataError("its seek tables are damaged")
