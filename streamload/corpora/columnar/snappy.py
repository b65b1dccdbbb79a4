"""Where the blocks of a Snappy stream lie, so that a part of it can be decompressed alone.

A stream is its length and then tags, each a literal or a copy of earlier output. Compressors take
each 64 KiB of input on its own, so no tag reaches across such a block. The format does not promise
that, so every block is decompressed alone to check it.
"""

from collections.abc import Iterator

from streamload.corpora.columnar.thrift import read_varint
from streamload.errors import require
from streamload.shards.format.file_table import Block, unwrap

BLOCK = 1 << 16
_SHORTEST_COPY, _SHORT_LITERAL = 4, 60  # the length of such a literal fits in its tag
_GUESSES = 16
_WHOLE_LITERAL = b"\xf4\xff\xff"  # the tag of a block that holds no copy
_MAX_PACKED = BLOCK + BLOCK // 4  # Snappy's bound is a sixth more


def decompress(stream: memoryview) -> memoryview:
    length, _ = read_varint(stream, 0)
    if length > 22 * len(stream):  # the densest tag makes 64 bytes of 3
        raise ValueError("a Snappy stream is too short for its length")
    # pyarrow's pool reuses its memory, and fresh memory costs as much as decompressing does.
    return memoryview(require("pyarrow", "parquet").decompress(stream, length, "snappy")).cast("B")


def blocks_of(stream: memoryview, plain: memoryview, offset: int) -> list[Block] | None:
    """The blocks of a stream that lies at `offset`, or None if they depend on each other."""
    blocks, start = [], read_varint(stream, 0)[1]
    for done in range(0, len(plain), BLOCK):
        block, following = plain[done:][:BLOCK], bytes(plain[done + BLOCK :][:_SHORT_LITERAL])
        tags = bytes(stream[start:][:_MAX_PACKED])
        for size in _possible_sizes(tags, following):
            if is_same(bytes(unwrap(tags[:size], len(block))), block):
                break
        else:
            return None
        blocks.append(Block(offset + start, size, len(block)))
        start += size
    return blocks


def is_same(data: bytes, view: memoryview) -> bool:
    """Much quicker than ==, which compares a view item by item."""
    return len(data) == len(view) and data.startswith(view)


def _possible_sizes(stream: bytes, following: bytes) -> Iterator[int]:
    """Quick guesses come first, since float WAV has some 13,000 tags in a block.

    The next block has nothing to copy from at first, so it opens with a literal of the `following`
    bytes. That literal's tag holds its length, or says that one or two more bytes do.
    """
    if not following:
        yield len(stream)
        return
    if stream.startswith(_WHOLE_LITERAL):  # as FLAC and MP3 mostly are
        yield len(_WHOLE_LITERAL) + BLOCK
    literal = 2
    for _ in range(_GUESSES):
        literal = stream.find(following[:_SHORTEST_COPY], literal + 1)
        if literal < 0:
            break
        for extra in (2, 1):
            has_tag = stream[literal - 1 - extra] == (_SHORT_LITERAL - 1 + extra) << 2
            if has_tag and stream.startswith(following, literal):
                yield literal - 1 - extra
        kind, length = stream[literal - 1] & 3, (stream[literal - 1] >> 2) + 1
        if (
            kind == 0
            and length >= _SHORTEST_COPY
            and stream.startswith(following[:length], literal)
        ):
            yield literal - 1
    yield _walk_tags(stream)


def _walk_tags(stream: bytes) -> int:
    """The size of the tags that make a block."""
    made = at = 0
    while made < BLOCK and at < len(stream):
        kind, number = stream[at] & 3, stream[at] >> 2
        if kind == 0:  # a literal, whose length follows the tag if it is above 60
            extra = max(number - 59, 0)
            if extra:
                number = int.from_bytes(stream[at + 1 : at + 1 + extra], "little")
            made, at = made + number + 1, at + extra + number + 2
        elif kind == 1:
            made, at = made + 4 + number % 8, at + 2
        else:
            made, at = made + number + 1, at + (3 if kind == 2 else 5)
    return at
