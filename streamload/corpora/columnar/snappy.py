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


def decompress(stream: bytes) -> bytes:
    length, _ = read_varint(stream, 0)
    if length > 22 * len(stream):  # the densest tag makes 64 bytes of 3
        raise ValueError("a Snappy stream is too short for its length")
    return require("pyarrow", "parquet").decompress(stream, length, "snappy", asbytes=True)


def blocks_of(stream: bytes, plain: bytes, offset: int) -> list[Block] | None:
    """The blocks of a stream that lies at `offset`, or None if they depend on each other."""
    blocks, start = [], read_varint(stream, 0)[1]
    for done in range(0, len(plain), BLOCK):
        block = plain[done : done + BLOCK]
        ends = _possible_ends(stream, start, plain[done + BLOCK : done + BLOCK + _SHORT_LITERAL])
        for end in ends:
            if unwrap(stream[start:end], len(block)) == block:
                break
        else:
            return None
        blocks.append(Block(offset + start, end - start, len(block)))
        start = end
    return blocks


def _possible_ends(stream: bytes, start: int, following: bytes) -> Iterator[int]:
    """Quick guesses come first, since float WAV has some 13,000 tags in a block.

    The next block has nothing to copy from at first, so it opens with a literal of the `following`
    bytes. That literal's tag holds its length, or says that one or two more bytes do.
    """
    if not following:
        yield len(stream)
        return
    literal = start + 2
    for _ in range(_GUESSES):
        literal = stream.find(following[:_SHORTEST_COPY], literal + 1, start + 2 * BLOCK)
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
    yield _walk_tags(stream, start)


def _walk_tags(stream: bytes, at: int) -> int:
    """The position after the tags that make a block."""
    made = 0
    while made < BLOCK:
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
