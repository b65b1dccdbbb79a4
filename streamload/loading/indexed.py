"""The feed of indexed shards: plan a window on the indexes, have it read ahead, hand out its batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamload.audio.resample import resampled_length
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.loading.catalog import PROBES, Catalog, OpenShard, planning_data
from streamload.loading.clips import Clip, Order, Part
from streamload.loading.mix import Mix
from streamload.loading.options import Options
from streamload.loading.state import Job
from streamload.loading.stats import Tally
from streamload.sampling.items import FRAMES, KEY, LENGTH, NO_ITEMS, ROW, SHARD, SOURCE, SPEED, START
from streamload.sampling.plan import Plan
from streamload.sampling.stream import Window
from streamload.sampling.worst import worst_batches
from streamload.shards import index
from streamload.shards.shardset import REPAIR, ShardSet, checked, name_sample, spread
from streamload.storage.cache import DiskCache
from streamload.storage.readahead import ReadAhead, Span
from streamload.storage.urls import redact

Shards = dict[tuple[int, int], OpenShard]  # by source and number
_Row = tuple[Span, int, Span, int, int, int]  # the labels with their CRC, the payload with its CRC, start, frames
_AT = {name: at for at, name in enumerate(index.ROW.names or ())}


class IndexedFeed:
    def __init__(
        self, sets: Sequence[ShardSet], mix: Mix | None, options: Options, job: Job, worker: int, tally: Tally
    ) -> None:
        self._options, self._job, self._worker, self._tally = options, job, worker, tally
        self._names = [redact(name) for name in mix._locations] if mix else [None]
        replanning = any(stage.steps for stage in job.stages)
        self._catalogs = [Catalog(shards, number, options, replanning) for number, shards in enumerate(sets)]
        self._kind = "audio" if options.shaping.rate else "features"
        self._payload = [_AT[f"{self._kind}_{field}"] for field in ("offset", "size", "crc")]
        self.plan = Plan(planning_data(self._catalogs, mix, options), job.epoch, job.stages)
        self.verdicts = (
            digest(*(catalog.verdicts for catalog in self._catalogs)) >> 32 if options.needs_labels else None
        )
        if replanning and job.verdicts != self.verdicts:
            raise DataError(
                "keep or count_tokens answers differently than when the loader state was saved, so the rest of the "
                "epoch cannot be told; restore the function, or leave the state out and start the epoch afresh"
            )
        cache = DiskCache(options.cache_dir, options.cache_mb * 1e6, options.storage) if options.cache_dir else None
        self._reader = ReadAhead(options.storage, self.plan.buffer_bytes, cache)
        self._shards: dict[int, Shards] = {}  # of each track's current window

    def close(self) -> None:
        self._reader.close()

    def orders(self) -> Iterator[Order]:
        plan, rank = self.plan, self._job.rank
        worker = plan.worker_after_resume(rank, self._worker)
        tracks = [self._batches(track, plan.windows(track, rank, worker)) for track in range(len(plan.tracks))]
        for turn, (track, items) in enumerate(plan.steps(rank, worker, tracks), plan.delivered(rank, worker)):
            order = self._order(NO_ITEMS, {}) if items is None else self._order(items, self._shards[track])
            yield order._replace(track=track, number=(len(self._job.stages), worker, turn))
            self._reader.start()

    def spares(self, track: int) -> Iterator[Order]:
        catalog = self._catalogs[self.plan.tracks[track][0]]
        for number in np.argsort(-catalog.weights, kind="stable").tolist():
            items = catalog.placed([(number, 0)])[number, 0].items
            typical = items[np.argsort(items[:, LENGTH], kind="stable")][len(items) // 2 :]
            for item in spread(typical, 8):
                yield self._order(item[None], self._announce(item[None]))

    def worst(self) -> dict[str, Order]:
        """Built from the shards that the manifest shows to hold the extremes."""
        shaping, pools = self._options.shaping, [NO_ITEMS]
        for catalog in self._catalogs:
            totals, live = catalog.shards.totals, np.flatnonzero(catalog.weights > 1)
            live = live if len(live) else np.arange(len(totals))
            ends, density = totals["quantiles"], totals["samples"] / totals["micros"]
            scores = (-ends[:, -1], ends[:, 0], -density, -totals["max_characters"])
            each = max(PROBES // 4, int(self.plan.window_micros / catalog.weights[live].mean()) + 1)  # a window's worth
            best = [live[np.argsort(score[live], kind="stable")[:each]] for score in scores]
            numbers = (live if len(live) <= PROBES else np.unique(np.concatenate(best))).tolist()
            pools += [table.items for table in catalog.placed([(number, 0) for number in numbers]).values()]
        items = np.concatenate(pools)
        if not len(items):
            raise DataError("the filters leave no samples in the shards that hold the extremes")
        if len(shaping.speeds) > 1:
            items = self._at_extreme_speeds(items)
        batches = worst_batches(items, self._options.budget)
        return {name: self._order(batch, self._announce(batch)) for name, batch in batches.items()}

    def _at_extreme_speeds(self, items: np.ndarray) -> np.ndarray:
        """Any epoch may slow the longest items down and speed all others up."""
        shaping, shards = self._options.shaping, self._open(items)
        speeds = np.array(shaping.speeds)
        rates = np.empty(len(items))
        for key, members in _by_shard(items):
            rates[members] = shards[key].rows["rate"][items[members, ROW]]
        seconds = items[:, FRAMES] / rates
        slow = seconds >= np.sort(seconds)[-int(self._options.budget.max_duration / seconds.max()) :].min()
        items[:, SPEED] = np.where(slow, speeds.argmin(), speeds.argmax())
        items[:, LENGTH] = shaping.length(items[:, FRAMES], rates * speeds[items[:, SPEED]])
        return items

    def _batches(self, track: int, windows: Iterator[Window]) -> Iterator[np.ndarray]:
        """The next window is planned and announced as soon as the first batch of this one is out."""
        announced = ((window, self._announce(np.concatenate([NO_ITEMS, *window.batches]))) for window in windows)
        ahead = next(announced, None)
        while ahead:
            window, self._shards[track] = ahead
            self._tally["filtered"] += window.dropped
            yield from window.batches[:1]
            ahead = next(announced, None)
            yield from window.batches[1:]

    def _open(self, items: np.ndarray) -> Shards:
        return {
            (source, number): shard
            for source, catalog in enumerate(self._catalogs)
            for number, shard in catalog.open(np.unique(items[items[:, SOURCE] == source, SHARD]).tolist()).items()
        }

    def _announce(self, items: np.ndarray) -> Shards:
        shards = self._open(items)
        for key, members in _by_shard(items):
            shard = shards[key]
            if shard.fault:
                continue
            numbers = items[members, ROW]
            if self._options.shaping.chunks:  # a chunk needs every part that it reaches
                ends = np.cumsum(shard.rows["frames"], dtype=np.int64)
                reach = ends[numbers] - shard.rows["frames"][numbers] + items[members, START] + items[members, FRAMES]
                numbers = np.concatenate([np.arange(a, b + 1) for a, b in zip(numbers, np.searchsorted(ends, reach))])
            numbers = np.sort(numbers)
            for file, kind in ((shard.idx, "label"), (shard.tar, self._kind)):
                offsets, sizes = shard.rows[f"{kind}_offset"][numbers], shard.rows[f"{kind}_size"][numbers]
                self._reader.expect(file, numbers, offsets, sizes, first=kind == "label")
        return shards

    def _order(self, items: np.ndarray, shards: Shards) -> Order:
        shaping = self._options.shaping
        listed = items.tolist()
        owners = [shards[item[SOURCE], item[SHARD]] for item in listed]
        heads = [shard.rows.item(item[ROW]) for shard, item in zip(owners, listed)]
        parts = [self._parts(*entry) for entry in zip(owners, listed, heads)]
        if shaping.rate:
            played = np.array([head[_AT["rate"]] for head in heads]) * np.array(shaping.speeds)[items[:, SPEED]]
            lengths = resampled_length(items[:, FRAMES], played, shaping.rate)
            if shaping.chunks:  # one width, whatever the rounding at each stored rate
                width, full = round(shaping.chunks.duration * shaping.rate), np.rint(shaping.chunks.duration * played)
                lengths = np.where(items[:, FRAMES] == full, width, np.minimum(lengths, width))
        else:
            lengths = np.array([head[_AT["feature_frames"]] for head in heads], np.int64)

        def clips() -> Iterator[Clip | DataError]:
            self._reader.hurry(span for rows in parts for row in rows for span in (row[0], row[2]))
            yield from map(self._clip, owners, listed, heads, parts)

        return Order(lengths, shaping.rate or 0, clips())

    def _parts(self, shard: OpenShard, item: list[int], row: tuple[int, ...]) -> list[_Row]:
        parts: list[_Row] = []
        number, start, left = item[ROW], item[START], item[FRAMES]
        offset, size, crc = self._payload
        while not shard.fault:
            frames = min(left, row[_AT["frames"]] - start)
            label = shard.idx, row[_AT["label_offset"]], row[_AT["label_size"]]
            payload = shard.tar, row[offset], row[size]
            parts.append((label, row[_AT["label_crc"]], payload, row[crc], row[_AT["start"]] + start, frames))
            number, start, left = number + 1, 0, left - frames
            if not left:
                break
            row = shard.rows.item(number)
        return parts

    def _clip(self, shard: OpenShard, item: list[int], head: tuple[int, ...], rows: list[_Row]) -> Clip | DataError:
        if shard.fault:
            return shard.fault
        read = [(self._reader.read(row[0]), self._reader.read(row[2])) for row in rows]  # each announced read is made
        label, parts = None, []
        try:
            for (line, data), (labels, label_crc, payload, crc, start, frames) in zip(read, rows):
                more = index.decode_label(checked(line, labels[2], label_crc, "labels"))
                if label is None:
                    label = more
                elif label.turns is not None:
                    label.turns += more.turns or []
                parts.append(Part(checked(data, payload[2], crc, self._kind), start, frames))
        except DataError as error:
            self._reader.distrust(labels)
            self._reader.distrust(payload)
            return DataError(f"{name_sample(shard.tar.url, item[ROW] + len(parts), label)}: {error}; {REPAIR}")
        assert label
        frames = item[FRAMES] if self._kind == "audio" else head[_AT["feature_frames"]]
        shape = frames, head[_AT["rate"]], head[_AT["channels"]], self._options.shaping.speeds[item[SPEED]]
        key = item[SOURCE], item[SHARD], item[ROW], item[KEY]
        return Clip(label, parts, *shape, item[START], key, self._names[item[SOURCE]], shard.tar.url, item[ROW])


def _by_shard(items: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    keys = items[:, SOURCE] << 32 | items[:, SHARD]
    order = np.argsort(keys)
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(items) else ():
        yield (int(items[members[0], SOURCE]), int(items[members[0], SHARD])), members
