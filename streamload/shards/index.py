"""The index beside each tar: a header, a fixed-size row for each sample, then the samples' labels.

The rows say where every field lies and how long it is, so batches are planned on them alone.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards.fields import AUDIO, FEATURES

VERSION = 1
MAGIC = b"SLIX"
LABELS = "labels"  # not a field, but found and checked like one
_HEADER = struct.Struct("<4sIQ")  # magic, version, rows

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
        ("start", "<u4"),
        ("frames", "<u4"),
        ("rate", "<u4"),
        ("feature_frames", "<u4"),
        ("characters", "<u4"),
        ("channels", "<u2"),
        ("follows", "<u2"),  # 1 if the audio continues that of the row before
    ]
)


class Payload(NamedTuple):
    """Where one field of one sample lies, and what it decodes to."""

    offset: int = 0
    size: int = 0  # 0 if the sample does not have the field
    crc: int = 0
    frames: int = 0
    start: int = 0  # the sample's first frame in an audio member, which rows may share
    rate: int = 0
    channels: int = 0


PAYLOAD = np.dtype([(name, "<i8" if name == "offset" else "<u4") for name in Payload._fields])

# The columns of ROW that hold each one's payloads, in the order of `Payload`.
_COLUMNS = {
    AUDIO: ("audio_offset", "audio_size", "audio_crc", "frames", "start", "rate", "channels"),
    FEATURES: ("features_offset", "features_size", "features_crc", "feature_frames"),
    LABELS: ("label_offset", "label_size", "label_crc"),
}


class Entry(NamedTuple):
    """One sample, for making an index."""

    micros: int
    characters: int
    payloads: dict[str, Payload]
    follows: bool = False


class Index:
    """The rows of one shard."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self._payloads: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Index":
        rows = np.zeros(len(entries), ROW)
        for name in ("micros", "characters", "follows"):
            rows[name] = [getattr(entry, name) for entry in entries]
        for name, columns in _COLUMNS.items():
            table = np.array([entry.payloads.get(name, Payload()) for entry in entries], PAYLOAD)
            for column, part in zip(columns, Payload._fields):
                rows[column] = table[part]
        return cls(rows)

    def __len__(self) -> int:
        return len(self.rows)

    def payloads(self, name: str) -> np.ndarray:
        """A field's `PAYLOAD` for every row."""
        if name not in self._payloads:
            table = np.zeros(len(self), PAYLOAD)
            for column, part in zip(_COLUMNS[name], Payload._fields):
                table[part] = self.rows[column]
            self._payloads[name] = table
        return self._payloads[name]

    def payload(self, name: str, row: int) -> Payload:
        return Payload._make(self.payloads(name).item(row))

    def select(self, rows: np.ndarray) -> "Index":
        return Index(self.rows[rows])

    def encode(self, labels: Sequence[bytes]) -> tuple[bytes, int]:
        """The file for these rows and their encoded labels, and the CRC of all before the labels."""
        rows = self.rows.copy()
        sizes = np.array([len(label) for label in labels], np.int64)
        rows["label_size"] = sizes
        rows["label_offset"] = head_size(len(rows)) + np.cumsum(sizes) - sizes
        rows["label_crc"] = [crc32(label) for label in labels]
        head = _HEADER.pack(MAGIC, VERSION, len(rows)) + rows.tobytes()
        return head + b"".join(labels), crc32(head)

    @classmethod
    def decode(cls, head: bytes, count: int, crc: int) -> "Index":
        """Parse the first `head_size(count)` bytes of a file, if they are what the manifest says."""
        if head[: _HEADER.size] != _HEADER.pack(MAGIC, VERSION, count) or crc32(head) != crc:
            raise DataError("is damaged, or is not the one that the manifest lists")
        return cls(np.frombuffer(head, ROW, count, _HEADER.size))


def head_size(count: int) -> int:
    return _HEADER.size + count * ROW.itemsize
