"""The table of files, by which a shard of format 3 needs no tar of its own.

    counts | a FILE for each file | a BLOCK for each Snappy block | the files' names

In such a shard, a payload's offset is an address: a file's number times 2**40, plus an offset in
that file. A file with Snappy blocks counts as what its listed blocks unwrap to, end to end:

    in the file   ...|-- 900 bytes --|- 700 bytes -|...      the blocks that hold some payload
    unwrapped        |----- 65,536 -----|----- 65,536 -----|
    a payload                     |-----------|              its size and CRC are of these bytes
"""

import os
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamload.errors import DataError, require
from streamload.storage.urls import redact, store_of, without_login

_OFFSET_BITS = 40
_MAX_FILES = 1 << 23
_LITERAL = b"\xf4\xff\xff"  # Snappy's tag for 64 KiB that follow as they are
_COUNTS = struct.Struct("<II")  # of files and of blocks
_FILE = np.dtype(
    [
        ("size", "<i8"),  # 0 if it is not known
        ("name_at", "<u4"),
        ("name_size", "<u4"),
        ("folder", "<u4"),  # its place among those that the manifest gives the shard
        ("snappy", "<u4"),  # 1 if addresses count in its blocks
    ]
)
_BLOCK = np.dtype([("address", "<i8"), ("offset", "<i8"), ("size", "<u4"), ("length", "<u4")])


class Block(NamedTuple):
    """A part of a Snappy stream that unwraps without the rest."""

    offset: int  # in the file
    size: int
    length: int  # once unwrapped


class Place(NamedTuple):
    """Where a payload starts."""

    url: str  # an absolute path or a URL
    offset: int = 0  # in the file or, if there are blocks, in what they unwrap to
    blocks: Sequence[Block] = ()  # those that hold the payload, which lie end to end
    file_size: int = 0  # if it is known


class FileTable:
    """A view of an encoded table, so that a file takes no Python object until it is read."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        files, blocks = _COUNTS.unpack_from(data)
        blocks_at = _COUNTS.size + files * _FILE.itemsize
        self._files = np.frombuffer(data, _FILE, files, _COUNTS.size)
        listed = np.frombuffer(data, _BLOCK, blocks, blocks_at)
        self._blocks = listed[list(Block._fields)]
        self._addresses = array("q", listed["address"].tolist())
        self._names_at = blocks_at + blocks * _BLOCK.itemsize

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return FileTable, (bytes(self.data),)

    def __len__(self) -> int:
        return len(self._files)

    def file(self, number: int) -> tuple[int, str, int]:
        """A file's folder, its name in that folder, and its size or 0."""
        size, name_at, name_size, folder, _ = self._files.item(number)
        at = self._names_at + name_at
        return folder, os.fsdecode(bytes(self.data[at : at + name_size])), size

    def files_in(self, folder: int) -> np.ndarray:
        return np.flatnonzero(self._files["folder"] == folder)

    def find(self, address: int, size: int) -> tuple[int, int, list[Block]]:
        """The number of the file that holds some bytes, and their `Place.offset` and blocks."""
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        if not self._addresses or not self._files.item(number)[-1]:  # it is not `snappy`
            return number, offset, []
        first = bisect_right(self._addresses, address) - 1
        found = self._blocks[first : bisect_left(self._addresses, address + size)].tolist()
        return number, address - self._addresses[first], list(map(Block._make, found))


def list_files(
    places: Sequence[Place], fields: Sequence[str]
) -> tuple[list[str], FileTable, list[int]]:
    """The folders that these places lie in, their table, and the address of each.

    `fields` says what lies at each. The table has only names within the folders, so it is the same
    wherever they lie.
    """
    held: dict[tuple[str, bool], set[Block]] = {}  # a file may have plain and Snappy parts
    for place in places:
        held.setdefault((place.url, bool(place.blocks)), set()).update(place.blocks)
    if len(held) > _MAX_FILES or any(place.offset >> _OFFSET_BITS for place in places):
        raise DataError("a shard lists at most 8 million files of up to 1 TiB; use `convert`")
    sizes = {place.url: place.file_size for place in places}
    folders, named = _folders({place.url: field for place, field in zip(places, fields)})

    files, names, starts = [], bytearray(), {}
    block_addresses: dict[tuple[str, Block], int] = {}
    for number, ((url, is_snappy), blocks) in enumerate(held.items()):
        folder, name = named[url]
        files.append((sizes[url], len(names), len(name), folder, is_snappy))
        names += name
        starts[url, is_snappy] = address = number << _OFFSET_BITS
        for block in sorted(blocks):
            block_addresses[url, block] = address
            address += block.length
    listed = [(address, *block) for (_, block), address in block_addresses.items()]
    arrays = np.array(files, _FILE).tobytes() + np.array(listed, _BLOCK).tobytes()
    addresses = [
        offset + (block_addresses[url, blocks[0]] if blocks else starts[url, False])
        for url, offset, blocks, _ in places
    ]
    return folders, FileTable(_COUNTS.pack(len(files), len(listed)) + arrays + names), addresses


def _folders(fields: dict[str, str]) -> tuple[list[str], dict[str, tuple[int, bytes]]]:
    """Folders, which end in a slash, and for each URL the number of its folder and its name there.

    Files that may move apart get different folders: those of each field and store, and a set's own.
    """
    groups = defaultdict[tuple[str, str, bool], dict[str, str]](dict)
    for url, field in fields.items():
        store, stored = ("", url) if url.startswith("/") else (store_of(url), redact(url))
        is_of_a_set = os.path.basename(stored).startswith("shard-")
        groups[field, store, is_of_a_set][url] = stored
    folders, named = [], dict[str, tuple[int, bytes]]()
    for number, urls in enumerate(groups.values()):
        start = os.path.commonprefix([*urls.values()])  # noqa: RUF071, as commonpath spoils URLs
        folders.append(folder := start[: start.rfind("/") + 1])
        named |= {url: (number, os.fsencode(stored[len(folder) :])) for url, stored in urls.items()}
    return folders, named


def check_storable(url: str) -> None:
    """A query may be a signature, which must not be stored, or may tell files apart."""
    if not url.startswith("/") and redact(url) != without_login(url):
        raise DataError(
            f"the address of {redact(url)} has a query, which may be a credential and so is never "
            "stored; give credentials in storage_options, or copy the audio with `convert`"
        )


def unwrap_value(data: bytes, blocks: Sequence[Block], skip: int, size: int) -> bytes:
    """`size` bytes from `skip` on, of what these blocks unwrap to. `data` has them end to end."""
    view, parts = memoryview(data), []
    for block in blocks:
        stored = view[block.offset - blocks[0].offset :][: block.size]
        # Most blocks of audio do not compress.
        is_literal = block.length == 1 << 16 and stored[: len(_LITERAL)] == _LITERAL
        values = stored[len(_LITERAL) :] if is_literal else unwrap(stored, block.length)
        parts.append(values[skip:][:size])
        skip, size = max(skip - block.length, 0), size - len(parts[-1])
    return b"".join(parts)


def unwrap(data: bytes | memoryview, length: int) -> memoryview:
    """What consecutive Snappy blocks hold. It is empty if they do not unwrap to that length."""
    cramjam = require("cramjam", "parquet")
    preamble, rest = bytearray(), length  # a stream starts with its length, seven bits at a time
    while rest > 127:
        preamble.append(rest & 127 | 128)
        rest >>= 7
    preamble.append(rest)
    values = np.empty(length, np.uint8)
    try:
        cramjam.snappy.decompress_raw_into(bytes(preamble) + data, values)
    except cramjam.DecompressionError:
        return memoryview(b"")
    return values.data
