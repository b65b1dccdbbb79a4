"""Objects inside Kaldi archives. Each one's header gives its size, and none is unpickled."""

import io
import math
import struct
from collections.abc import Callable

import numpy as np

from streamload.audio.codecs.arrays import load_npy
from streamload.audio.codecs.headers import flac_info
from streamload.audio.codecs.truncation import FLAC_START
from streamload.errors import DataError, require

Read = Callable[[int, int], bytes]  # (offset from the object's start, size)
_VALUE_BYTES = {b"FM": 4, b"DM": 8, b"FV": 4, b"DV": 8, b"CM": 1, b"CM2": 2, b"CM3": 1}
_FLAC_METADATA = 1 << 18


def ark_audio(read: Read) -> tuple[bytes, bool]:
    """An encoded file, and whether the bytes end where it does."""
    head = read(0, 32)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        if not 36 <= size < 0x7FFFF000:
            raise DataError(
                "the WAV in the archive does not state its length; "
                "write the archive again with wav-copy"
            )
        return _exactly(read, 0, size + 8), True
    if head.startswith(b"AUDIO"):
        return _framed(read, head, len(b"AUDIO")), True
    if head.startswith(b"fLaC") and (info := flac_info(head)).frames:
        bits = info.frames * info.channels * (info.bits + 1)  # the most that its frames can fill
        data = read(0, bits // 7 + _FLAC_METADATA)
        next_entry = FLAC_START.search(data, 4)
        return data[: next_entry.start()] if next_entry else data, False
    raise _unexpected(head, "audio of a stated length")


def is_array(head: bytes) -> bool:
    return head.startswith((b"\0B", b"NPY"))


def ark_array(read: Read) -> np.ndarray:
    head = read(0, 32)
    if head.startswith(b"NPY"):
        return load_npy(_framed(read, head, len(b"NPY")))
    if head.startswith(b"\0B\4"):  # a vector of integers, each after a byte with its size
        data = _exactly(read, 7, 5 * int.from_bytes(head[3:7], "little"))
        return np.frombuffer(data, [("size", "u1"), ("value", "<i4")])["value"]
    token = head[2:].partition(b" ")[0]
    if not head.startswith(b"\0B") or token not in _VALUE_BYTES:
        raise _unexpected(head, "binary matrix or vector")
    is_compressed, is_vector = token.startswith(b"C"), token.endswith(b"V")
    shape = struct.Struct("<8xII" if is_compressed else "<xI" if is_vector else "<xIxI")
    at = len(token) + 3
    dimensions = shape.unpack_from(head.ljust(32), at)
    size = at + shape.size + math.prod(dimensions) * _VALUE_BYTES[token]
    if token == b"CM":  # each column has a header of its own
        size += 8 * dimensions[1]
    matio = require("kaldiio.matio", "kaldi")
    try:
        return matio.read_matrix_or_vector(io.BytesIO(_exactly(read, 0, size)))
    except AssertionError:
        raise DataError("the header of the matrix is damaged") from None


def _framed(read: Read, head: bytes, at: int) -> bytes:
    width = int.from_bytes(head[at : at + 1], "little")
    return _exactly(read, at + 1 + width, int.from_bytes(head[at + 1 : at + 1 + width], "little"))


def _exactly(read: Read, offset: int, size: int) -> bytes:
    data = read(offset, size)
    if len(data) < size:
        raise DataError(f"the archive is cut: {len(data)} of the object's {size} bytes are there")
    return data


def _unexpected(head: bytes, wanted: str) -> DataError:
    if head.startswith(b"PKL"):
        return DataError(
            "the archive holds a pickle (PKL), which could run code and is never loaded"
        )
    found = f"{head[:8]!r}" if head else "the end of the file"
    return DataError(
        f"the offset leads to {found}, not to any {wanted}; "
        "check that the .scp belongs to this archive"
    )
