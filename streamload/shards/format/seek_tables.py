"""Seek tables, by which a stretch of a long member is read and checked without the rest of it.

A table divides a member into blocks. Each has a CRC of its own, and starts at a point from which
the member decodes. The tables of a shard follow the labels in its index.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.seeking import seek_points
from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, CORE_FIELDS
from streamload.shards.format.index import Index, Payload

LONG_MEMBER = 1 << 20  # bytes; anything shorter is read whole, and its neighbours along with it
LONG_RECORDING = 1 << 17  # the same for a listed file of which rows are only stretches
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

    def block_range(self, start: int, frames: int) -> tuple[int, int]:
        """The first block that some frames need, and the one after the last."""
        # A lossy decoder also looks a little past the last frame that it gives.
        bounds = start - self.lead + 1, start + frames + 2 * self.lead
        first, stop = np.frombuffer(self.blocks, _BLOCK)["frame"].searchsorted(bounds).tolist()
        first = max(first - 1, 0)
        return first, max(stop, first + 1)

    def saves_reading(self, payload: Payload) -> bool:
        """Whether a row needs only a part of its member."""
        if payload.start:
            return True
        return self.block_range(0, payload.frames)[1] * _BLOCK.itemsize < len(self.blocks)

    def excerpt(self, payload: Payload, start: int, frames: int) -> Excerpt:
        blocks = np.frombuffer(self.blocks, _BLOCK)
        first, stop = self.block_range(start, frames)
        chosen = blocks[first : stop + 1].tolist()
        ends = [offset for offset, _, _ in chosen[1:]]
        if stop >= len(blocks):
            ends.append(self.size)
        pieces = [
            Payload(payload.offset + offset, end - offset, crc)
            for (offset, _, crc), end in zip(chosen, ends)
        ]
        return Excerpt(self.head, pieces, start - chosen[0][1])


SeekTables = dict[tuple[int, int], SeekTable]  # by the member's size and CRC


def make_table(data: bytes, payload: Payload, is_stretch: bool = False) -> SeekTable | None:
    """The table of a member, if that is long and its format has points to start from."""
    is_long = len(data) >= (LONG_RECORDING if is_stretch else LONG_MEMBER)
    found = seek_points(data, payload.rate, _BLOCK_BYTES) if is_long else None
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


def add_table(tables: SeekTables, data: bytes, payload: Payload, is_stretch: bool = False) -> None:
    key = payload.size, payload.crc
    if key not in tables and (table := make_table(data, payload, is_stretch)):
        tables[key] = table


def needed_parts(tables: SeekTables, index: Index) -> SeekTables:
    """The tables without the blocks that neither a row nor a pause between two rows needs.

    The block after each needed run stays, since it tells where the run ends.
    """
    needed: dict[tuple[int, int], np.ndarray] = {}
    has_pause = index.same_recording & ~index.after_left_out
    for name in (*CORE_FIELDS, *index.further) if tables else ():
        first_before = stop_before = 0
        for row in range(len(index)):
            payload = index.payload(name, row)
            if table := tables.get(key := (payload.size, payload.crc)):
                first, stop = table.block_range(payload.start, payload.frames)
                if key not in needed:
                    needed[key] = np.zeros(len(table.blocks) // _BLOCK.itemsize, bool)
                needed[key][first : stop + 1] = True
                if name == AUDIO and has_pause[row]:
                    needed[key][min(first, first_before) : max(stop, stop_before)] = True
                first_before, stop_before = first, stop
    return {
        key: replace(tables[key], blocks=np.frombuffer(tables[key].blocks, _BLOCK)[kept].tobytes())
        for key, kept in needed.items()
    }


def join_tables(parts: Iterable[SeekTable]) -> SeekTables:
    """Several may be different parts of one member's table."""
    tables: SeekTables = {}
    for part in parts:
        if (known := tables.setdefault((part.size, part.crc), part)) != part:
            blocks = np.unique(np.frombuffer(known.blocks + part.blocks, _BLOCK))
            tables[part.size, part.crc] = replace(part, blocks=blocks.tobytes())
    return tables


def bytes_to_read(tables: SeekTables, index: Index, name: str) -> int:
    """The bytes of a field, without those parts of long members that lie far from every row."""
    needed = Counter[tuple[int, int]]()
    for row in range(len(index)):
        payload = index.payload(name, row)
        pieces = [payload]
        if (table := tables.get((payload.size, payload.crc))) and table.saves_reading(payload):
            pieces = table.excerpt(payload, payload.start, payload.frames).blocks
        needed[payload.offset, payload.size] += sum(piece.size for piece in pieces)
    return sum(min(count, size) for (_, size), count in needed.items())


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
