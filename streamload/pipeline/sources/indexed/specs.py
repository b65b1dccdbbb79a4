"""From planned items to the stretches of their fields that must be fetched and decoded."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import stretch_of
from streamload.pipeline.sources.indexed.set_items import OpenShard
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.sampling.order.items import FRAMES, KEY, ROW, SHARD, SOURCE, SPEED, START
from streamload.shards.fetcher import Expected, Fetcher
from streamload.shards.format.fields import AUDIO, AudioField, Field, Stretch
from streamload.shards.format.index import Index
from streamload.shards.reader import REPAIR
from streamload.units import MICROS

OpenShards = dict[tuple[int, int], OpenShard]  # by source and number


class SpecMaker:
    """`source_names` has the name of each set of a mix, or a single None."""

    def __init__(
        self, options: Options, fetcher: Fetcher, source_names: Sequence[str | None]
    ) -> None:
        self._sampling, self._fields = options.sampling, options.contents.fields
        self._fetcher, self._source_names = fetcher, source_names

    def announce(self, items: np.ndarray, shards: OpenShards) -> None:
        """Have these items read ahead. Each must then be read exactly once."""
        expected = []
        for key, members in by_shard(items):
            shard, own = shards[key], items[members]
            if shard.skipped:
                own = own[[row not in shard.skipped for row in own[:, ROW].tolist()]]
            if len(own):
                expected.append(self._expect(shard, own))
        self._fetcher.announce(expected)

    def spec(self, items: np.ndarray, shards: OpenShards) -> BatchSpec:
        samples = [self._sample(shards[item[SOURCE], item[SHARD]], item) for item in items.tolist()]
        return BatchSpec.of(self._fields, samples, self._sampling.budget)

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

    def _sample(self, shard: OpenShard, item: list[int]) -> SampleSpec:
        reader, row = shard.reader, item[ROW]
        if row in shard.skipped:
            fault = f"{reader}, sample {row}: its index was found damaged in this epoch; {REPAIR}"
            return SampleSpec(request=DataError(fault), stretches={})
        index, speed = reader.index, self._sampling.speeds[item[SPEED]]
        start, seconds = self._stored_time(item, index, speed)
        stretches, cut = {}, self._sampling.cut_seconds
        for field in self._fields:
            if not (payload := index.payload(field.name, row)).size:
                continue
            if self._sampling.chunks and field.aligned and isinstance(field, AudioField):
                stretches[field.name] = self._chunk(field, item, start, index)
            else:
                stretches[field.name] = stretch_of(field, payload, start, cut, speed)
        request = self._fetcher.request(reader, row, stretches)
        return SampleSpec(
            request=request,
            stretches=request.stretches,
            start=start,
            seconds=seconds,
            speed=speed,
            key=(item[SOURCE], item[SHARD], row, item[KEY]),
            source=self._source_names[item[SOURCE]],
        )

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


def by_shard(items: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each (source, shard) among the items, with the places of its items."""
    if not len(items):
        return
    keys = items[:, SOURCE] << 32 | items[:, SHARD]
    order = np.argsort(keys)
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield (int(items[members[0], SOURCE]), int(items[members[0], SHARD])), members
