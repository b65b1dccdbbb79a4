"""The values that the pages of a parquet column of bytes store, and where in the file each lies.

A column chunk is a row of pages, each behind a header. A dictionary page and a plain data page both
hold values one after another, each behind its length. Other data pages only number the entries of
the dictionary.
"""

from collections.abc import Iterator
from typing import NamedTuple

from streamload.corpora.columnar import snappy
from streamload.corpora.columnar.snappy import BLOCK
from streamload.corpora.columnar.thrift import read_struct
from streamload.shards.format.file_table import Place

# The numbers of parquet.thrift: kinds of page, an encoding, and the fields of a page's header.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN = 0
_KIND, _SIZE = 1, 3
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_COUNT, _ENCODING = 1, 2
_V2_ENCODING, _V2_LEVELS_SIZE, _V2_IS_COMPRESSED = 4, 5, 7
_MAX_HEADER = 16 << 20  # as in pyarrow


class Stored(NamedTuple):
    value: memoryview
    place: Place
    in_dictionary: bool


class NoRange(Exception):
    """The values are sound, but are stored in a way that no range of the file gives one."""


def stored_values(
    chunk: memoryview, at: Place, *, is_snappy: bool, is_nullable: bool
) -> Iterator[Stored]:
    """The values, apart from empty ones, in the order of the `chunk` that lies `at` a place."""
    end = 0
    while end < len(chunk):
        header, start = read_struct(chunk[: end + _MAX_HEADER], end)
        kind, end = header[_KIND], start + header[_SIZE]
        if not start <= end <= len(chunk):
            raise ValueError("a page does not fit its column")
        if kind not in _DETAILS:
            continue
        details, is_packed = header[_DETAILS[kind]], is_snappy
        encoding = details[_V2_ENCODING if kind == _DATA_V2 else _ENCODING]
        if kind != _DICTIONARY and encoding != _PLAIN:
            continue
        # The levels that mark nulls come first. Version 2 leaves them uncompressed.
        if kind == _DATA_V2:
            start += max(details[_V2_LEVELS_SIZE], 0)
            is_packed = is_snappy and details.get(_V2_IS_COMPRESSED, True)
        if start < end:
            has_levels = kind == _DATA and is_nullable
            page, page_at = chunk[start:end], at._replace(offset=at.offset + start)
            for value, place in _in_page(page, page_at, details[_COUNT], is_packed, has_levels):
                yield Stored(value, place, in_dictionary=kind == _DICTIONARY)


def _in_page(
    page: memoryview, at: Place, count: int, is_packed: bool, has_levels: bool
) -> Iterator[tuple[memoryview, Place]]:
    plain = snappy.decompress(page) if is_packed else page
    blocks = snappy.blocks_of(page, plain, at.offset) if is_packed else []
    if blocks is None:
        raise NoRange("its Snappy blocks refer to each other")
    end = 4 + int.from_bytes(plain[:4], "little") if has_levels else 0
    for _ in range(count):  # which includes the nulls
        start = end + 4
        end = start + int.from_bytes(plain[end:start], "little")
        if end > len(plain):
            return
        if start == end:
            continue
        offset = start % BLOCK if is_packed else at.offset + start
        holding = tuple(blocks[start // BLOCK : (end - 1) // BLOCK + 1])
        yield plain[start:end], at._replace(offset=offset, blocks=holding)
