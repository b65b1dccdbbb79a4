"""From planned items to bytes: looking them up in their indexes, announcing and reading them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from streamload.audio.codecs.seeking import excerpt
from streamload.errors import DataError
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import stretch_of
from streamload.pipeline.sources.indexed.catalog import PROBES, OpenShard
from streamload.pipeline.spec import BatchSpec, SampleSpec, Stored
from streamload.sampling.order.items import FRAMES, KEY, ROW, SHARD, SOURCE, SPEED, START
from streamload.shards.format.fields import AUDIO, AudioField, Field, Stretch
from streamload.shards.format.index import LABELS, Index, Payload
from streamload.shards.format.labels import Label, decode_label
from streamload.shards.format.seek_tables import LONG_MEMBER, Excerpt
from streamload.shards.reader import REPAIR, ShardReader, name_sample, read_now
from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.ranges import SMALL_GAP, File, Ranges, Span
from streamload.storage.prefetch.read_ahead import ReadAhead
from streamload.units import MICROS

Shards = dict[tuple[int, int], OpenShard]  # by source and number

_LARGE_GAP = 1 << 20  # long labels, and members of foreign tars that are no field
_LEARNING_THREADS, _LEARNING_BYTES = 8, 128 << 20  # the most members that are read whole at once


class _Read(msgspec.Struct, gc=False):
    """One field of one row, or its labels."""

    row: int
    name: str
    payload: Payload
    excerpt: Excerpt | None = None  # if only a part of the payload is read

    @property
    def pieces(self) -> Sequence[Payload]:
        return self.excerpt.blocks if self.excerpt else (self.payload,)


class _Handle(msgspec.Struct, gc=False):
    shard: OpenShard
    reads: list[_Read]


class IndexedReads:
    """`source_names` has the name of each set of a mix, or a single None."""

    def __init__(self, options: Options, cap: float, source_names: Sequence[str | None]) -> None:
        self._sampling, self._fields = options.sampling, options.contents.fields
        self._source_names = source_names
        self._spans_rows = self._sampling.grid is None  # see `clock_of`
        folder, megabytes = options.reading.cache_dir, options.reading.cache_mb
        self._cache = DiskCache(folder, megabytes * 1e6) if folder else None
        self.ahead = ReadAhead(cap, self._cache)

    def announce(self, items: np.ndarray, shards: Shards) -> None:
        """Have these items read ahead. Each must then be read exactly once."""
        self._find_seek_tables(items, shards)
        for key, members in by_shard(items):
            reader, (index, *_), fault = shard = shards[key]
            if fault:
                continue
            rows = self._rows_reached(items[members], index)
            self.ahead.expect(_ranges(reader.index_file, index, [LABELS], rows), first=True)
            if any(len(self._long_cut_rows(field, index, rows)) for field in self._fields):
                self._announce_one_by_one(items[members], shard)
                continue
            loaded = [field.name for field in self._fields]
            for tar in (reader.tar, *reader.added):
                held = [name for name in reader.fields if reader.file_of(name) is tar]
                if names := [name for name in held if name in loaded]:
                    ranges = _ranges(tar, index, names, rows, holds_others=names != held)
                    if len(ranges.offsets):
                        self.ahead.expect(ranges)

    def _rows_reached(self, items: np.ndarray, index: Index) -> np.ndarray:
        """Each item's row, and the later ones that a chunk runs into, in order."""
        rows = items[:, ROW]
        if self._sampling.chunks and self._spans_rows:
            ends = np.cumsum(index.rows["frames"], dtype=np.int64)
            begins = ends[rows] - index.rows["frames"][rows] + items[:, START]
            last_rows = np.searchsorted(ends, begins + items[:, FRAMES])
            last_rows = np.where(index.rows["rate"][rows], last_rows, rows)
            rows = np.concatenate([np.arange(a, b + 1) for a, b in zip(rows, last_rows)])
        return np.sort(rows)

    def _long_cut_rows(self, field: Field, index: Index, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that may need only a part of a long member."""
        payloads = index.payloads(field.name)
        rows = rows[payloads["size"][rows] >= LONG_MEMBER]
        is_cut = self._sampling.cut_seconds and field.aligned
        return rows if is_cut else rows[payloads["start"][rows] > 0]

    def _find_seek_tables(self, items: np.ndarray, shards: Shards) -> None:
        """Read the tables that these items need, and make those that an index lacks."""
        wanted: dict[Span, tuple[ShardReader, str, Payload]] = {}
        for key, members in by_shard(items):
            reader, (index, *_), fault = shards[key]
            if fault:
                continue
            rows = self._rows_reached(items[members], index)
            for field in self._fields:
                for row in set(self._long_cut_rows(field, index, rows).tolist()):
                    payload = index.payload(field.name, row)
                    wanted[reader.span(field.name, payload)] = reader, field.name, payload
        if not wanted:
            return
        with ThreadPoolExecutor(PROBES) as pool:
            list(pool.map(ShardReader.seek_tables, {reader for reader, _, _ in wanted.values()}))
        if self._sampling.crop:  # which takes one piece of a member, so a table would save nothing
            return
        fitting = _LEARNING_BYTES // max(size for _, _, size in wanted)
        with ThreadPoolExecutor(min(max(fitting, 1), _LEARNING_THREADS)) as pool:
            list(pool.map(self._learn, *zip(*wanted.values())))

    def _learn(self, reader: ShardReader, name: str, payload: Payload) -> None:
        reader.learn_seek_table(name, payload, self._read_unannounced)

    def _read_unannounced(self, span: Span) -> bytes | None:
        file, offset, size = span
        if not self._cache or not file.location.is_remote:
            return read_now(span)
        try:
            return self._cache.read_many(*file, [(offset, size)])[0]
        except FileNotFoundError:
            return None

    def _announce_one_by_one(self, items: np.ndarray, shard: OpenShard) -> None:
        places: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for item in items.tolist():
            for read in self._sample(shard, item).handle.reads:
                if read.name != LABELS:
                    file = shard.reader.file_of(read.name)
                    places[file] += [(piece.offset, piece.size) for piece in read.pieces]
        for file, pairs in places.items():
            offsets, sizes = np.array(sorted(pairs), np.int64).T
            self.ahead.expect(Ranges(file, offsets, sizes))

    def spec(self, items: np.ndarray, shards: Shards) -> BatchSpec:
        samples = [self._sample(shards[item[SOURCE], item[SHARD]], item) for item in items.tolist()]
        return BatchSpec(self._fields, samples)

    def read(self, spec: BatchSpec) -> Iterator[Stored | DataError]:
        self.ahead.hurry(
            sample.handle.shard.reader.span(read.name, piece)
            for sample in spec.samples
            for read in sample.handle.reads
            for piece in read.pieces
        )
        for sample in spec.samples:
            yield sample.handle.shard.fault or self._read(sample.handle)

    def _sample(self, shard: OpenShard, item: list[int]) -> SampleSpec:
        tar = shard.reader.tar.location
        row = item[ROW]
        handle = _Handle(shard, [])
        if shard.fault:
            return SampleSpec(tar, row, handle, {})
        index, speed = shard.selection.rows, self._sampling.speeds[item[SPEED]]
        handle.reads.append(_Read(row, LABELS, index.payload(LABELS, row)))
        start, seconds = self._stored_time(item, index, speed)
        stretches, cut = {}, self._sampling.cut_seconds
        for field in self._fields:
            if not (payload := index.payload(field.name, row)).size:
                continue
            handle.reads.append(_Read(row, field.name, payload))
            if self._sampling.chunks and field.aligned and isinstance(field, AudioField):
                stretches[field.name] = self._chunk(field, payload, item, start, index, handle)
            else:
                stretches[field.name] = stretch_of(field, payload, start, cut, speed)
            if (cut and field.aligned) or payload.start:
                stretches[field.name] = _in_excerpts(field, stretches[field.name], handle)
        key = item[SOURCE], item[SHARD], row, item[KEY]
        source = self._source_names[item[SOURCE]]
        return SampleSpec(tar, row, handle, stretches, start, seconds, speed, key, source)

    def _stored_time(self, item: list[int], index: Index, speed: float) -> tuple[float, float]:
        """Where an item starts in its sample, and how long it lasts there, in seconds."""
        crop, grid = self._sampling.crop, self._sampling.grid
        rate = index.rows["rate"].item(item[ROW])
        if rate or self._sampling.chunks:
            start = item[START] / (rate or MICROS)
            seconds = item[FRAMES] / (rate or MICROS)
        else:  # the sample has no `audio`
            start, seconds = 0.0, index.rows["micros"].item(item[ROW]) / MICROS
        if crop:
            start, seconds = item[START] / MICROS, min(seconds, crop * speed)
        return round(start / grid) * grid if grid else start, seconds

    def _chunk(
        self,
        field: Field,
        first: Payload,
        item: list[int],
        since: float,
        index: Index,
        handle: _Handle,
    ) -> Stretch:
        """A chunk's stretch of audio. The later rows that it runs into are added to `handle`."""
        assert self._sampling.chunks and field.rate
        row, duration = item[ROW], self._sampling.chunks.duration
        start, frames = item[START], item[FRAMES]
        if field.name != AUDIO:  # the same time at this field's rate, as far as the field reaches
            audio_rate = index.rows["rate"].item(row) or MICROS
            seconds = duration if frames == round(duration * audio_rate) else frames / audio_rate
            start = min(round(since * first.rate), first.frames - 1)
            frames = max(1, min(round(seconds * first.rate), first.frames - start))
        parts = [(first.start + start, min(frames, first.frames - start))]
        while left := frames - sum(count for _, count in parts):
            row += 1
            for name in (LABELS, field.name):
                handle.reads.append(_Read(row, name, payload := index.payload(name, row)))
            parts.append((payload.start, min(left, payload.frames)))
        # Full chunks have one length, whatever the rounding at each stored rate.
        width = round(duration * field.rate)
        is_full = frames == round(duration * first.rate)
        length = width if is_full else min(int(field.length(frames, first.rate)), width)
        return Stretch(parts, first.rate, first.channels, length)

    def _read(self, handle: _Handle) -> Stored | DataError:
        reader, label, faults = handle.shard.reader, None, []
        payloads: dict[str, list[bytes]] = {}
        for read in handle.reads:
            pieces = []
            for piece in read.pieces:  # even after a fault, as all were announced
                try:
                    pieces.append(reader.read(read.name, piece, self.ahead.read))
                except DataError as error:
                    self.ahead.distrust(reader.span(read.name, piece))
                    where = name_sample(reader.tar.location, read.row, label)
                    faults.append(DataError(f"{where}: {error}; {REPAIR}"))
            if faults:
                continue
            if read.name == LABELS:
                label = _with_more_turns(label, decode_label(pieces[0]))
            else:
                data = excerpt(read.excerpt.head, pieces) if read.excerpt else pieces[0]
                payloads.setdefault(read.name, []).append(data)
        return faults[0] if faults or label is None else Stored(label, payloads)


def _in_excerpts(field: Field, stretch: Stretch, handle: _Handle) -> Stretch:
    """Narrow a field's reads to the blocks that hold a stretch, and count it from their start."""
    if not isinstance(field, AudioField) and not stretch.is_cut:
        return stretch
    reads, parts = (read for read in handle.reads if read.name == field.name), []
    for read, (start, frames) in zip(reads, stretch.parts):
        if table := handle.shard.reader.seek_table(read.payload):
            read.excerpt = table.excerpt(read.payload, start, frames)
        parts.append((read.excerpt.start if read.excerpt else start, frames))
    return msgspec.structs.replace(stretch, parts=parts)


def _ranges(
    file: File, index: Index, names: list[str], rows: np.ndarray, holds_others: bool = False
) -> Ranges:
    """The payloads of some fields of some rows.

    One request covers neighbouring rows with all that lies between them, unless that could be a
    field that is not loaded.
    """
    offsets, sizes = (
        np.array([index.payloads(name)[column][rows] for name in names], np.int64).ravel()
        for column in ("offset", "size")
    )
    present = sizes.nonzero()[0]
    order = present[offsets[present].argsort(kind="stable")]
    if holds_others:
        return Ranges(file, offsets[order], sizes[order])
    are_neighbours = np.diff(rows[order % len(rows)]) <= 1
    return Ranges(
        file, offsets[order], sizes[order], np.where(are_neighbours, _LARGE_GAP, SMALL_GAP)
    )


def _with_more_turns(label: Label | None, later: Label) -> Label:
    if label and label.turns is not None:
        label.turns += later.turns or []
    return label or later


def by_shard(items: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each (source, shard) among the items, with the places of its items."""
    keys = items[:, SOURCE] << 32 | items[:, SHARD]
    order = np.argsort(keys)
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(items) else ():
        yield (int(items[members[0], SOURCE]), int(items[members[0], SHARD])), members
