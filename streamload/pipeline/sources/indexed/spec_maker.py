"""From planned items to the stretches of their fields that must be fetched and decoded."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from streamload.errors import DataError
from streamload.pipeline.options import Options
from streamload.pipeline.selection.joined_items import row_lens, rows_before
from streamload.pipeline.selection.lengths import stretch_of
from streamload.pipeline.sources.indexed.run_sources import RunSources
from streamload.pipeline.sources.indexed.set_items import OpenShard
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.sampling.order.items import (
    FIRST_MEMBER,
    FRAMES,
    KEY,
    MEMBERS,
    NO_ITEMS,
    PASS,
    ROW,
    SHARD,
    SOURCE,
    SPEED,
    START,
)
from streamload.shards.fetcher import Expected, Fetcher, SampleRequest
from streamload.shards.format.fields import ABSENT, AUDIO, AudioField, Field, Stretch
from streamload.shards.format.index import Index
from streamload.shards.reader import REPAIR
from streamload.units import MICROS

OpenShards = dict[tuple[int, int], OpenShard]  # by source and number


class SpecMaker:
    def __init__(self, options: Options, fetcher: Fetcher, sources: RunSources) -> None:
        self._options, self._sampling, self._fields = (
            options,
            options.sampling,
            options.contents.fields,
        )
        self._fetcher, self._sources = fetcher, sources

    def open(self, items: np.ndarray) -> OpenShards:
        shards: OpenShards = {}
        for source in np.unique(items[:, SOURCE]).tolist():
            numbers = np.unique(items[items[:, SOURCE] == source, SHARD]).tolist()
            opened = self._sources[source].open(numbers)
            shards |= {(source, number): shard for number, shard in opened.items()}
        return shards

    def samples_of_groups(self, items: np.ndarray) -> np.ndarray:
        """Under `group_size`, the planner's items are groups, and a batch's are their members."""
        if not self._sampling.budget.group_size:
            return items
        shards = self.open(items)
        members = (members_of(shards[item[SOURCE], item[SHARD]], item) for item in items.tolist())
        return np.concatenate([NO_ITEMS, *members])

    def foresee(self, batches: Iterable[np.ndarray]) -> None:
        """Hint at the batches that follow the next. They are looked at only on slow storage."""
        specs = (
            self.spec(items, self.open(items)) for items in map(self.samples_of_groups, batches)
        )
        requests = (one for spec in specs for sample in spec.samples for one in sample.requests)
        self._fetcher.foresee(one for one in requests if not isinstance(one, DataError))

    def announce(self, items: np.ndarray) -> OpenShards:
        """Have these items read ahead, and give their shards. Each must then be read once."""
        shards, expected = self.open(items), []
        for key, places in by_shard(items):
            shard, own = shards[key], items[places]
            if self._sampling.concat and not self._sampling.group_by:
                expected.append(self._expect_segments(shard, own))
                continue
            if self._sampling.concat:
                own = np.concatenate([members_of(shard, item) for item in own.tolist()])
            if shard.skipped:
                own = own[[row not in shard.skipped for row in own[:, ROW].tolist()]]
            if len(own):
                expected.append(self._expect(shard, own))
        self._fetcher.announce([one for one in expected if len(one.rows)])
        return shards

    def spec(self, items: np.ndarray, shards: OpenShards) -> BatchSpec:
        make = self._row if self._sampling.concat else self._sample
        samples = [make(shards[item[SOURCE], item[SHARD]], item) for item in items.tolist()]
        return BatchSpec.of(self._fields, samples, self._sampling.budget)

    def _expect_segments(self, shard: OpenShard, items: np.ndarray) -> Expected:
        rows: list[int] = []
        for item in items.tolist():
            rows += [*self._rows_before(shard, item), *members_of(shard, item)[:, ROW].tolist()]
        rows = sorted(row for row in rows if row not in shard.skipped)
        requests = (one for item in items for one in self._row(shard, item.tolist()).requests)
        readable = (request for request in requests if not isinstance(request, DataError))
        return Expected(shard.reader, np.array(rows, np.int64), readable, is_partial=True)

    def _expect(self, shard: OpenShard, items: np.ndarray) -> Expected:
        """The rows are each item's own, and the later ones that a chunk runs into."""
        rows, stored = items[:, ROW], shard.reader.index.rows
        if self._sampling.chunks and self._sampling.grid is None:  # see `clock_of`
            ends = np.cumsum(stored["frames"], dtype=np.int64)
            begins = ends[rows] - stored["frames"][rows] + items[:, START]
            last_rows = np.searchsorted(ends, begins + items[:, FRAMES])
            last_rows = np.where(stored["rate"][rows], last_rows, rows)
            rows = np.concatenate([np.arange(a, b + 1) for a, b in zip(rows, last_rows)])
        requests = (self._sample(shard, item.tolist()).request for item in items)
        return Expected(shard.reader, np.sort(rows), requests)

    def _sample(
        self, shard: OpenShard, item: list[int], replaced: Mapping[str, Stretch | None] = {}
    ) -> SampleSpec:
        """`replaced` has stretches in place of the item's own, or None to read no such field."""
        index, row, speed = shard.selection.index, item[ROW], self._sampling.speeds[item[SPEED]]
        start, seconds = self._stored_time(item, index, speed)
        stretches, cut = {}, self._sampling.cut_seconds
        for field in self._fields:
            if field.name in replaced:
                stretch = replaced[field.name]
            elif not (payload := index.payload(field.name, row)).size:
                continue
            elif self._sampling.chunks and field.aligned and isinstance(field, AudioField):
                stretch = self._chunk(field, item, start, index)
            else:
                stretch = stretch_of(field, payload, start, cut, speed)
            if stretch:
                stretches[field.name] = stretch
        request = self._request(shard, row, stretches)
        return SampleSpec(
            request=request,
            stretches={} if isinstance(request, DataError) else request.stretches,
            start=start,
            seconds=seconds,
            speed=speed,
            key=(item[SOURCE], item[SHARD], row, item[KEY]),
            source=self._sources.names[item[SOURCE]],
            offset=item[START] if self._sampling.concat else 0,
        )

    def _request(
        self, shard: OpenShard, row: int, stretches: dict[str, Stretch]
    ) -> SampleRequest | DataError:
        if row in shard.skipped:
            fault = f"its index was found damaged in this epoch; {REPAIR}"
            return DataError(f"{shard.reader}, sample {row}: {fault}")
        return self._fetcher.request(shard.reader, row, stretches)

    def _row(self, shard: OpenShard, item: list[int]) -> SampleSpec:
        """Several samples in one row. The first reads any audio that runs through them all."""
        index, table = shard.selection.index, members_of(shard, item)
        first, *others = table.tolist()
        through = self._through_pauses(index, table[:, ROW].tolist(), item[SPEED])
        members = [self._sample(shard, first, through)]
        members += [self._sample(shard, other, dict.fromkeys(through)) for other in others]
        stretches = {}
        for name, lens in row_lens(table, np.zeros(1, np.int64), index, self._options).items():
            if length := lens.item():
                channels = max(member.stretches.get(name, ABSENT).channels for member in members)
                stretches[name] = Stretch(parts=(), rate=0, channels=channels, length=length)
        return replace(
            members[0],
            request=None,
            stretches=stretches,
            seconds=max(one.offset / MICROS * one.speed + one.seconds for one in members),
            members=tuple(members),
            before=tuple(self._request(shard, row, {}) for row in self._rows_before(shard, item)),
        )

    def _through_pauses(self, index: Index, rows: list[int], speed: int) -> dict[str, Stretch]:
        """For each field whose rows are segments of one recording, the stretch over them all."""
        stretches: dict[str, Stretch] = {}
        for field in self._fields:
            if self._sampling.group_by or not (field.aligned and isinstance(field, AudioField)):
                continue
            first, *others = payloads = [index.payload(field.name, row) for row in rows]
            is_one_file = all((one.size, one.crc) == (first.size, first.crc) for one in others)
            if first.size and is_one_file and others and others[-1].start > first.start:
                frames = max(one.start + one.frames for one in payloads) - first.start
                rate = first.rate * self._sampling.speeds[speed]
                stretches[field.name] = field.whole(first.start, frames, rate, first.channels)
        return stretches

    def _rows_before(self, shard: OpenShard, item: list[int]) -> range:
        if self._sampling.group_by or not self._sampling.concat:
            return range(0)
        return rows_before(shard.selection, item[ROW], self._sampling.concat)

    def _stored_time(self, item: list[int], index: Index, speed: float) -> tuple[float, float]:
        """Where an item starts in its sample, and how long it lasts there, in seconds."""
        crop, grid = self._sampling.crop, self._sampling.grid
        rate = index.rows["rate"].item(item[ROW])
        if rate or self._sampling.chunks:
            start = item[START] / (rate or MICROS) if self._sampling.chunks else 0.0
            seconds = item[FRAMES] / (rate or MICROS)
        else:  # the sample has no `audio`
            start, seconds = 0.0, index.rows["micros"].item(item[ROW]) / MICROS
        if crop:
            start, seconds = item[START] / MICROS, min(seconds, crop * speed)
        return round(start / grid) * grid if grid else start, seconds

    def _chunk(self, field: Field, item: list[int], since: float, index: Index) -> Stretch:
        """A chunk's stretch of audio, with a part for each row that it runs into."""
        assert self._sampling.chunks and field.rate
        row, duration = item[ROW], self._sampling.chunks.duration
        first, start, frames = index.payload(field.name, row), item[START], item[FRAMES]
        if field.name != AUDIO:  # the same time at this field's rate, as far as the field reaches
            audio_rate = index.rows["rate"].item(row) or MICROS
            seconds = duration if frames == round(duration * audio_rate) else frames / audio_rate
            start = min(round(since * first.rate), first.frames - 1)
            frames = max(1, min(round(seconds * first.rate), first.frames - start))
        parts = [(first.start + start, min(frames, first.frames - start))]
        while left := frames - sum(count for _, count in parts):
            row += 1
            payload = index.payload(field.name, row)
            parts.append((payload.start, min(left, payload.frames)))
        # Full chunks have one length, whatever the rounding at each stored rate.
        width = round(duration * field.rate)
        is_full = frames == round(duration * first.rate)
        length = width if is_full else min(int(field.length(frames, first.rate)), width)
        return Stretch(parts, first.rate, first.channels, length)


def members_of(shard: OpenShard, item: list[int]) -> np.ndarray:
    """The samples that were joined in an item."""
    return shard.items_in_pass(item[PASS]).members[item[FIRST_MEMBER] :][: item[MEMBERS]]


def by_shard(items: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each (source, shard) among the items, with the places of its items."""
    if not len(items):
        return
    keys = items[:, SOURCE] << 32 | items[:, SHARD]
    order = np.argsort(keys)
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield (int(items[members[0], SOURCE]), int(items[members[0], SHARD])), members
