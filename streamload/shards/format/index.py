"""The index beside each tar. It says where every field lies and how long it is.

    header | a ROW for each sample | a PAYLOAD for each sample, for each further field | labels

The seek tables of any long members follow the labels. In version 3, a table of files comes
before the labels, and there is no tar.

Batches are planned on all that precedes the labels. An index with no further fields has version 1.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, CORE_FIELDS, FEATURES
from streamload.shards.format.file_table import FileTable, Place, list_files
from streamload.shards.format.labels import Label
from streamload.storage.prefetch.ranges import SMALL_GAP
from streamload.units import MICROS, to_micros

MAGIC = b"SLIX"
LABELS = "<labels>"  # not a field, but found and checked like one
UNTIMED_STEP = 10_000  # microseconds; see `Index.weights`
_HEADER = struct.Struct("<4sIQ")  # magic, version, rows

ROW = np.dtype(
    [
        ("micros", "<i8"),  # duration in microseconds, rounded up; 0 without an aligned field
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
        ("follows", "<u2"),  # the sum of those of these flags that hold:
    ]
)
_CONTINUES = 1  # the audio continues that of the row before
_AFTER_LEFT_OUT = 2  # see `Index.after_left_out`


class Payload(msgspec.Struct, frozen=True, gc=False):
    """Where one field of one sample lies, and what it decodes to."""

    offset: int = 0
    size: int = 0  # 0 if the sample does not have the field
    crc: int = 0
    frames: int = 0
    start: int = 0  # the sample's first frame in an audio member, which rows may share
    rate: int = 0
    channels: int = 0


_PARTS = Payload.__struct_fields__
PAYLOAD = np.dtype([(name, "<i8" if name == "offset" else "<u4") for name in _PARTS])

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
    after_left_out: bool = False


class Index:
    """The rows of one shard, and the payloads of its further fields."""

    def __init__(
        self, rows: np.ndarray, further: dict[str, np.ndarray], files: FileTable | None = None
    ) -> None:
        self.rows, self.further, self.files = rows, further, files
        self._payloads = dict(further)

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Index":
        def table(name: str) -> np.ndarray:
            payloads = (entry.payloads.get(name) or Payload() for entry in entries)
            return np.array(list(map(msgspec.structs.astuple, payloads)), PAYLOAD)

        rows = np.zeros(len(entries), ROW)
        for column in ("micros", "characters", "follows"):
            rows[column] = [getattr(entry, column) for entry in entries]
        rows["follows"][[entry.after_left_out for entry in entries]] |= _AFTER_LEFT_OUT
        for name in CORE_FIELDS:
            payloads = table(name)
            for column, part in zip(_COLUMNS[name], _PARTS):
                rows[column] = payloads[part]
        names = {name for entry in entries for name in entry.payloads} - set(CORE_FIELDS)
        return cls(rows, {name: table(name) for name in sorted(names)})

    @classmethod
    def joined(cls, parts: Sequence["Index"]) -> "Index":
        """The rows of several. What lay between two of them is unknown."""
        rows = np.concatenate([part.rows for part in parts])
        rows["follows"][np.cumsum([len(part) for part in parts])[:-1]] = _AFTER_LEFT_OUT
        names = sorted({name for part in parts for name in part.further})
        return cls(rows, {n: np.concatenate([part.payloads(n) for part in parts]) for n in names})

    def __len__(self) -> int:
        return len(self.rows)

    def payloads(self, name: str) -> np.ndarray:
        """A field's `PAYLOAD` for every row. All are empty if the shard does not have the field."""
        if name not in self._payloads:
            table = np.zeros(len(self), PAYLOAD)
            for column, part in zip(_COLUMNS.get(name, ()), _PARTS):
                table[part] = self.rows[column]
            self._payloads[name] = table
        return self._payloads[name]

    def payload(self, name: str, row: int) -> Payload:
        return Payload(*self.payloads(name).item(row))

    def has(self, name: str) -> np.ndarray:
        """For every row, whether it has a field."""
        return self.payloads(name)["size"] > 0

    def entry(self, row: int) -> Entry:
        payloads = {name: self.payload(name, row) for name in (*CORE_FIELDS, *self.further)}
        micros, characters, flags = self.rows[["micros", "characters", "follows"]].item(row)
        return Entry(
            micros,
            characters,
            payloads,
            follows=bool(flags & _CONTINUES),
            after_left_out=bool(flags & _AFTER_LEFT_OUT),
        )

    @property
    def continues(self) -> np.ndarray:
        """For every row, whether its audio continues that of the row before without a gap."""
        return self.rows["follows"] & _CONTINUES > 0

    @property
    def same_recording(self) -> np.ndarray:
        """For every row, whether its audio is of the same stored file as that of the row before."""
        offsets, is_same = self.rows["audio_offset"], np.zeros(len(self), bool)
        repeats = np.flatnonzero(offsets[1:] == offsets[:-1]) + 1
        sizes = self.rows["audio_size"]
        is_same[repeats] = (sizes[repeats] > 0) & (sizes[repeats - 1] > 0)
        return is_same

    @property
    def after_left_out(self) -> np.ndarray:
        """For every row, whether the pause between it and the row before may hold speech.

        That is so if the set lacks a segment that lay between the two, or overlapped either.
        """
        return self.rows["follows"] & _AFTER_LEFT_OUT > 0

    @property
    def lies_in_runs(self) -> bool:
        """Whether most rows' audio lies just behind that of the row before, as in parquet."""
        gaps = np.diff(self.rows["audio_offset"]) - self.rows["audio_size"][:-1]
        return bool(np.count_nonzero((gaps >= 0) & (gaps <= SMALL_GAP)) > len(self) / 2)

    def mark_left_out(self, left_out: np.ndarray) -> None:
        """Set `after_left_out`, given the `PAYLOAD` of the audio of rows that the set lacks."""
        own, rows = self.payloads(AUDIO), np.flatnonzero(self.same_recording)
        if not len(rows):
            return
        # All recordings are laid on one line, far enough apart that their segments cannot meet.
        both = np.concatenate([own, left_out])
        begins = (np.unique(both["offset"], return_inverse=True)[1] << 33) + both["start"]
        ends = begins + both["frames"]
        pair_begins = np.minimum(begins[rows - 1], begins[rows])
        pair_ends = np.maximum(ends[rows - 1], ends[rows])
        begun = np.sort(begins[len(own) :]).searchsorted(pair_ends)
        ended = np.sort(ends[len(own) :]).searchsorted(pair_begins, "right")
        self.rows["follows"][rows[begun > ended]] |= _AFTER_LEFT_OUT

    def part_rows(self) -> None:
        """Let no row continue the one before."""
        self.rows["follows"] &= _AFTER_LEFT_OUT

    def join_parts(self, labels: Sequence[Label]) -> None:
        """Mark each row whose audio continues that of the row before, in one named recording."""
        rows = self.rows
        if any(payloads["rate"].any() for payloads in self.further.values()):
            return  # a chunk runs on in `audio` alone
        for row, (before, label) in enumerate(pairwise(labels), 1):
            if label.recording and label.recording == before.recording:
                gap = label.offset - before.offset - rows["micros"][row - 1] / MICROS
                is_alike = all(rows[of][row] == rows[of][row - 1] for of in ("rate", "channels"))
                joined = _CONTINUES if is_alike and abs(gap) < 1e-3 else 0
                rows["follows"][row] = rows["follows"][row] & _AFTER_LEFT_OUT | joined

    @cached_property
    def weights(self) -> np.ndarray:
        """The microseconds that each sample counts for, in balancing and batching.

        That is its duration. A sample that has none, such as text with its tokens, counts as its
        longest field: audio by its time, and 10 ms for each step of an array or character of text.
        """
        if (micros := self.rows["micros"]).all():
            return micros
        longest = np.maximum(self.rows["characters"].astype(np.int64), 1) * UNTIMED_STEP
        for payloads in map(self.payloads, (FEATURES, *self.further)):
            frames, rates = payloads["frames"].astype(np.int64), payloads["rate"]
            as_audio = to_micros(frames, np.maximum(rates, 1))
            longest = np.maximum(longest, np.where(rates, as_audio, frames * UNTIMED_STEP))
        return np.where(micros, micros, longest)

    def select(self, rows: np.ndarray) -> "Index":
        """These rows, in rising order, as the index of a set that lacks the others."""
        further = {name: table[rows] for name, table in self.further.items()}
        chosen = Index(self.rows[rows], further, self.files)
        chosen.rows["follows"][np.diff(rows, prepend=-1) > 1] = _AFTER_LEFT_OUT
        if chosen.same_recording.any():
            chosen.mark_left_out(np.delete(self.payloads(AUDIO), rows))
        return chosen

    def in_place(self, places: Sequence[Mapping[str, Place]]) -> tuple["Index", list[str]]:
        """This index over other files, given each row's places by field, and the files' folders."""
        keys = [(row, name) for row, own in enumerate(places) for name in own]
        in_order = [places[row][name] for row, name in keys]
        folders, files, addresses = list_files(in_order, [name for _, name in keys])
        rows = self.rows.copy()
        further = {name: table.copy() for name, table in self.further.items()}
        offsets = {name: table["offset"] for name, table in further.items()}
        offsets |= {name: rows[_COLUMNS[name][0]] for name in CORE_FIELDS}
        for (row, name), address in zip(keys, addresses):
            offsets[name][row] = address
        return Index(rows, further, files), folders

    def encode(self, labels: Sequence[bytes]) -> tuple[bytes, int]:
        """The file with these encoded labels, and the CRC of all that comes before them."""
        rows, files = self.rows.copy(), self.files.data if self.files else b""
        sizes = np.array([len(label) for label in labels], np.int64)
        labels_at = head_size(len(rows), len(self.further)) + len(files)
        rows["label_size"] = sizes
        rows["label_offset"] = labels_at + np.cumsum(sizes) - sizes
        rows["label_crc"] = [crc32(label) for label in labels]
        rows["follows"][~self.same_recording] &= _CONTINUES
        tables = [table.tobytes() for table in (rows, *self.further.values())]
        head = b"".join([_header(len(rows), len(self.further), len(files)), *tables, files])
        return head + b"".join(labels), crc32(head)

    @classmethod
    def decode(
        cls, head: bytes, count: int, further: Sequence[str], crc: int, file_table: int = 0
    ) -> "Index":
        """Parse all that precedes the labels, if it is what the manifest says."""
        files_at = head_size(count, len(further))
        is_whole = len(head) == files_at + file_table and crc32(head) == crc
        if not is_whole or not head.startswith(_header(count, len(further), file_table)):
            raise DataError("is damaged, or is not the one that the manifest lists")
        tables = {
            name: np.frombuffer(head, PAYLOAD, count, head_size(count, before))
            for before, name in enumerate(further)
        }
        files = FileTable(memoryview(head)[files_at:]) if file_table else None
        return cls(np.frombuffer(head, ROW, count, _HEADER.size), tables, files)


def head_size(count: int, further_fields: int) -> int:
    """The bytes before the table of files or, if there is none, before the labels."""
    return _HEADER.size + count * (ROW.itemsize + further_fields * PAYLOAD.itemsize)


def _header(count: int, further_fields: int, file_table: int) -> bytes:
    if file_table:
        return _HEADER.pack(MAGIC, 3, count)
    return _HEADER.pack(MAGIC, 2 if further_fields else 1, count)
