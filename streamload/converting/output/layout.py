"""Deciding which records go into which shard, before any audio is decoded.

Records wait in a temporary file, and only a few numbers for each stay in memory.
"""

import hashlib
import math
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import IO

import msgspec
import numpy as np

from streamload.converting.output.record_order import PIECE_BYTES, first_of, runs_of, shuffled
from streamload.converting.output.segments import SegmentTimes
from streamload.converting.output.sizing import estimate_bytes, recording_bytes
from streamload.converting.samples.prepare import Recipe
from streamload.converting.samples.spool import Spool
from streamload.corpora.options import Notes, ReadOptions
from streamload.corpora.parsing.times import SAY_HOW_TO_CUT
from streamload.corpora.record import FieldSource, Record, decode_record
from streamload.errors import DataError
from streamload.storage.location import Location

_EXAMPLES = 9  # of each field, which show what it usually is
_FEW_DUPLICATES = 4
# What memory holds of each record. The hash of the id decides the order, so it must never change.
# The other hashes are only compared with each other, and Python's own will do.
_ROW = np.dtype(
    {
        "names": ["id", "recording", "group", "text", "duration", "line_bytes"],
        "formats": ["<u8", "i8", "i8", "i8", "f4", "u4"],
    }
)
_pack_row = struct.Struct("8sqqqfI").pack
_new_id_hash = hashlib.blake2b(digest_size=8).copy


class ShardLayout:
    """The records of each shard. It depends on the corpus, the recipe and the shard size alone."""

    def __init__(
        self,
        records: Iterable[Record],
        recipe: Recipe,
        shard_bytes: float | None,
        lines: IO[bytes],
        spool: Spool,
        reject: Callable[[Record, str], None],
        options: ReadOptions,
    ) -> None:
        self._lines, self._recipe = lines, recipe
        self.examples: dict[str, list[FieldSource]] = defaultdict(list)
        rows, in_place = bytearray(), recipe.in_place
        values, times = _GroupValues(recipe.group_by), SegmentTimes()
        if recipe.whole_recordings:
            options.notes.on_left_out = times.leave_out
        digest = hashlib.blake2b(repr((recipe, shard_bytes)).encode(), digest_size=16)
        for record in records:  # there are millions, so each call in this loop counts
            if record.problem:
                reject(record, record.problem)
                options.notes.leave_out(record)
                continue
            if record.fields or (record.audio and not record.audio[0].path):
                spool.take_in(record)
            try:
                line = record.encode()
            except UnicodeError:
                problem = "its path or labels are not valid Unicode"
                reject(record, f"{problem}; rename the file or mend the text")
                options.notes.leave_out(record)
                continue
            if record.fields:
                self._note_fields(record)
            lines.write(line)
            digest.update(line)
            rows += _row(record, len(line), in_place)
            if recipe.whole_recordings:
                times.add(record)
            if recipe.group_by:
                values.add(record)
        lines.flush()
        table = np.frombuffer(rows, _ROW)
        names, recordings, groups = table["id"], table["recording"], table["group"]
        self._offsets = np.append(0, np.cumsum(table["line_bytes"], dtype=np.int64))

        if options.notes.format not in ("", "streamload") and not options.start_column:
            self._check_one_text_a_file(recordings, table["text"])
        kept = np.ones(len(names), bool)
        kept[self._duplicates(names, reject)] = False
        order = shuffled(groups, names, recipe.seed)
        self._order = order[kept[order]]
        if not len(self._order):
            raise DataError("the corpus holds no usable samples")
        # A shard never ends between records that agree in this.
        together = groups if in_place else recordings
        if recipe.whole_recordings:
            self._order = times.in_time(self._order)
        in_recordings = self._order
        if recipe.group_by:
            values.check(options.notes)
            together = self._arrange_in_runs(np.asarray(values.hashes), together, names)
        sizes = self._sizes(table["duration"], recordings, spool.path)
        if recipe.in_place and options.notes.format in ("parquet", "arrow"):
            shard_bytes = shard_bytes or _bytes_for_many_row_groups(sizes.sum())
        self._bounds = _shard_bounds(sizes, together[self._order], shard_bytes)
        if recipe.group_by and recipe.copies_recordings:
            self._regroup_each_shard(np.asarray(values.hashes), names)
        self._after_left_out = np.zeros(len(names), bool)
        if recipe.whole_recordings:
            self._after_left_out = times.after_left_out(kept)
            self._after_left_out |= times.parted(in_recordings, self._order)
            digest.update(self._after_left_out.tobytes())
        digest.update(repr(self._bounds).encode())  # they move when probed files change or go
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def lines(self, shard: int) -> bytes:
        """A shard's records as JSON lines."""
        return b"".join(map(self._line, self._numbers(shard).tolist()))

    def after_left_out(self, shard: int) -> list[int]:
        """Those of a shard's records, by their places in it, whose pause may hold speech."""
        return np.flatnonzero(self._after_left_out[self._numbers(shard)]).tolist()

    def _numbers(self, shard: int) -> np.ndarray:
        return self._order[self._bounds[shard] : self._bounds[shard + 1]]

    def _arrange_in_runs(
        self, values: np.ndarray, recordings: np.ndarray, names: np.ndarray
    ) -> np.ndarray:
        """Returns each record's run. A recording that is copied goes with its first segment."""
        order, runs = self._order, np.zeros(len(values), np.int64)
        if self._recipe.copies_recordings:
            first = first_of(recordings[order])
            runs[order] = runs_of(values[order][first])[first]
        else:
            runs[order] = runs_of(values[order])
        self._order = order[shuffled(runs[order], names[order], self._run_seed)]
        return runs

    def _regroup_each_shard(self, values: np.ndarray, names: np.ndarray) -> None:
        for numbers in map(self._numbers, range(len(self))):
            numbers[:] = numbers[shuffled(runs_of(values[numbers]), names[numbers], self._run_seed)]

    @property
    def _run_seed(self) -> int | None:
        """The recipe's own would leave the runs in the order of their first records."""
        return None if self._recipe.seed is None else self._recipe.seed + 1

    def _sizes(self, durations: np.ndarray, recordings: np.ndarray, spool: str) -> np.ndarray:
        def record_at(at: int) -> Record:
            return decode_record(self._line(self._order[at]))

        sizes = estimate_bytes(durations[self._order], record_at, self._recipe, spool)
        if self._recipe.copies_recordings:
            return recording_bytes(sizes, recordings[self._order], record_at)
        return sizes

    def _line(self, number: int) -> bytes:
        start, end = self._offsets[number : number + 2].tolist()
        return os.pread(self._lines.fileno(), end - start, start)

    def _duplicates(self, names: np.ndarray, reject: Callable[[Record, str], None]) -> list[int]:
        ordered = np.sort(names)
        seen: dict[str, str] = {}
        repeats = []
        suspects = np.flatnonzero(np.isin(names, ordered[1:][ordered[1:] == ordered[:-1]]))
        for number in suspects.tolist():
            record = decode_record(self._line(number))
            if record.id in seen:
                problem = (
                    f"duplicate id, first used at {seen[record.id]}; give each sample its own id, "
                    "or name a column that does with --id-column (none makes ids from file names)"
                )
                if len(suspects) > max(_FEW_DUPLICATES, len(names) / 2):  # too many to skip
                    raise DataError(f"{record.where} ({record.id!r}): {problem}")
                reject(record, problem)
                repeats.append(number)
            seen.setdefault(record.id, record.where)
        return repeats

    def _check_one_text_a_file(self, recordings: np.ndarray, texts: np.ndarray) -> None:
        """Rows that give one whole file different texts are segments whose times were missed."""
        rows = np.flatnonzero(texts)
        rows = rows[np.argsort(recordings[rows], kind="stable")]
        clashes = np.flatnonzero((np.diff(recordings[rows]) == 0) & (np.diff(texts[rows]) != 0))
        if len(clashes):
            first = clashes[rows[clashes].argmin()]
            one, other = (decode_record(self._line(row)) for row in rows[first : first + 2])
            raise DataError(
                f"{one.where} and {other.where} give different texts to the whole of "
                f"{Location(one.audio[0].path)}; {SAY_HOW_TO_CUT}"
            )

    def _note_fields(self, record: Record) -> None:
        for name, source in record.fields.items():
            if len(self.examples[name]) < _EXAMPLES:
                self.examples[name].append(source)


class _GroupValues:
    """A hash of each record's value of the label `group_by`."""

    def __init__(self, label: str | None) -> None:
        self._label, self.hashes = label or "", array("q")
        self._lacking, self._first_lacking = 0, ""
        self._others: dict[str, None] = {}

    def add(self, record: Record) -> None:
        """Records that lack the label stay with their recording."""
        if (value := record.meta.get(self._label)) not in (None, ""):
            self.hashes.append(hash(msgspec.json.encode(value)))
            return
        self.hashes.append(_origin(record, in_place=False)[0])
        if not self._lacking:
            self._first_lacking, self._others = record.where, dict.fromkeys(record.meta)
        self._lacking += 1

    def check(self, notes: Notes) -> None:
        if self._lacking == len(self.hashes):
            raise DataError(
                f"--group-by: no sample has the label {self._label!r} in its meta; "
                f"the first has {', '.join(self._others) or 'no labels'}"
            )
        if self._lacking:
            notes.warnings.add(
                f"{self._lacking:,} samples lack the label {self._label!r}, so they are in no "
                f"group; the first is at {self._first_lacking}"
            )


def _row(record: Record, line_bytes: int, in_place: bool) -> bytes:
    """A `_ROW`. Its text is 0 unless the record takes a whole file."""
    id = _new_id_hash()
    id.update(record.id.encode())
    recording, group = _origin(record, in_place)
    if record.end is None or record.in_samples:
        duration = record.stated_duration or 0.0
    else:
        duration = record.end - record.start
    is_cut = record.start or record.end is not None or record.channels or record.effects
    text = hash(record.text) if record.audio and not is_cut else 0
    return _pack_row(id.digest(), recording, group, text, duration, line_bytes)


def _origin(record: Record, in_place: bool) -> tuple[int, int]:
    """Hashes of what a record is decoded from, and of the unit that is best read as a whole."""
    if record.offset is not None:  # the parts of a recording stay together
        return hash(record.recording), hash(record.recording)
    if not (blobs := record.audio or next((f.blobs for f in record.fields.values()), ())):
        return hash(record.id), hash(record.id)
    blob = blobs[0]
    recording = hash(blob)
    if blob.kind in ("gzip", "parquet", "arrow"):
        return recording, hash((blob.path, blob.block))
    if in_place and blob.path:
        return recording, hash((blob.path, blob.offset // PIECE_BYTES))
    return recording, recording


def _usual_bytes(total: float) -> float:
    """Enough shards to keep many cores busy, and few enough files for any file system."""
    return min(max(total / 256, 32e6), 512e6)


def _bytes_for_many_row_groups(total: float) -> float:
    """Pieces are shuffled within a shard, and a row group often holds only one speaker."""
    return max(_usual_bytes(total), min(total / 16, 512e6))


def _shard_bounds(sizes: np.ndarray, together: np.ndarray, shard_bytes: float | None) -> list[int]:
    total = np.cumsum(sizes)
    shard_bytes = shard_bytes or _usual_bytes(total[-1])
    count = min(math.ceil(total[-1] / shard_bytes), len(sizes))
    wanted = np.searchsorted(total, total[-1] * np.arange(1, count) / count) + 1
    # A shard never ends inside a recording or a run.
    allowed = np.append(np.flatnonzero(together[1:] != together[:-1]) + 1, len(sizes))
    return sorted({0, len(sizes), *allowed[np.searchsorted(allowed, wanted)].tolist()})
