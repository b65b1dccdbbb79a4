"""The index beside each tar: a header, one fixed-size row per sample, then the samples' labels as JSON lines."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES

VERSION = 1
MICROS = 1_000_000
_HEADER = struct.Struct("<4sIQ")  # magic, version, rows
MAGIC = b"SLIX"

ROW = np.dtype(
    [
        ("micros", "<i8"),  # duration in microseconds, rounded up
        ("audio_offset", "<i8"),
        ("features_offset", "<i8"),
        ("label_offset", "<i8"),  # in the index file; the other two are in the tar
        ("audio_size", "<u4"),
        ("features_size", "<u4"),
        ("label_size", "<u4"),
        ("audio_crc", "<u4"),
        ("features_crc", "<u4"),
        ("label_crc", "<u4"),
        ("start", "<u4"),  # the sample's first frame in its audio member, which rows may share
        ("frames", "<u4"),
        ("rate", "<u4"),
        ("feature_frames", "<u4"),
        ("characters", "<u4"),
        ("channels", "<u2"),
        ("follows", "<u2"),  # 1 if the audio continues that of the row before: a long recording is stored in parts
    ]
)


class Label(msgspec.Struct, omit_defaults=True):
    id: str
    text: str
    meta: dict[str, Any]
    recording: str | None = None  # these three describe a part of a recording with speaker turns
    offset: float = 0.0
    turns: list[tuple[float, float, str]] | None = None  # those that touch the part, in seconds of the recording

    def view(self, micros: int) -> dict[str, Any]:
        """What a user's filter or edit sees."""
        return {"id": self.id, "text": self.text, "meta": self.meta, "duration": micros / MICROS}


decode_label = msgspec.json.Decoder(Label).decode


def encode_label(label: Label) -> bytes:
    try:
        data = msgspec.json.encode(label) + b"\n"
    except (TypeError, UnicodeError) as error:
        raise DataError(f"the labels cannot be stored as JSON: {error}") from None
    if len(data) > MAX_LINE_BYTES:
        raise DataError(f"the labels take more than the limit of {MAX_LINE_BYTES >> 20} MB")
    return data


class Packed(NamedTuple):
    rows: np.ndarray
    data: bytes  # the whole file
    crc: int  # of the header and the rows


def make_rows(fields: Sequence[dict[str, int]]) -> np.ndarray:
    rows = np.zeros(len(fields), ROW)
    for name in ROW.names or ():
        rows[name] = [row.get(name, 0) for row in fields]
    return rows


def pack_index(rows: np.ndarray, labels: Sequence[bytes]) -> Packed:
    """An index file for these rows and their encoded labels."""
    rows = rows.copy()
    sizes = np.array([len(label) for label in labels], np.int64)
    rows["label_size"] = sizes
    rows["label_offset"] = rows_end(len(rows)) + np.cumsum(sizes) - sizes
    rows["label_crc"] = [crc32(label) for label in labels]
    head = _HEADER.pack(MAGIC, VERSION, len(rows)) + rows.tobytes()
    return Packed(rows, head + b"".join(labels), crc32(head))


def rows_end(count: int) -> int:
    return _HEADER.size + count * ROW.itemsize


def unpack_rows(head: bytes, count: int, crc: int) -> np.ndarray:
    """The rows in the first `rows_end(count)` bytes of an index, checked against what the manifest says."""
    if head[: _HEADER.size] != _HEADER.pack(MAGIC, VERSION, count) or crc32(head) != crc:
        raise DataError("is damaged, or is not the one that the manifest lists")
    return np.frombuffer(head, ROW, count, _HEADER.size)


def to_micros(frames: Any, rate: Any) -> Any:
    return -(-frames * MICROS // rate)
