"""A worker's view of indexed shards: plan a window, have it read ahead, hand out its batches."""

import itertools
from collections.abc import Iterator

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.job import Job, Tally
from streamload.pipeline.options import Options
from streamload.pipeline.selection.items import measure
from streamload.pipeline.sources.indexed.catalog import PROBES, Catalog, OpenShard
from streamload.pipeline.sources.indexed.plan_data import MOST_OPEN, Catalogs
from streamload.pipeline.sources.indexed.reads import IndexedReads, Shards, by_shard
from streamload.pipeline.spec import BatchSpec, Stored
from streamload.sampling.batching.worst import worst_batches
from streamload.sampling.order.items import LENGTH, NO_ITEMS, ROW, SHARD, SOURCE, SPEED
from streamload.sampling.order.windows import Window, dealt
from streamload.sampling.plan import Plan
from streamload.sampling.resume.history import MixSettings
from streamload.sampling.resume.replay import replay
from streamload.shards.reader import spread


class IndexedFeed:
    """A `Feed`."""

    def __init__(
        self, catalogs: Catalogs, options: Options, job: Job, worker: int, tally: Tally
    ) -> None:
        self._options, self._job, self._worker, self._tally = options, job, worker, tally
        self._catalogs = catalogs
        mixes = job.history.mixes(job.stages)[1:]
        if job.is_resume and job.filter_hash is not None:
            self._check_filters(mixes if job.stages[-1].steps else mixes[:-1])
        self.filter_hash = catalogs.filter_hash(mixes)
        self._plan, self.next_origin = replay(
            job.history, job.epoch, job.stages, job.rank, catalogs.data_of
        )
        self._reads = IndexedReads(options, self._plan.window.read_ahead, catalogs.names)
        self._shards: dict[int, Shards] = {}  # of each batch group's current window

    def _check_filters(self, mixes_so_far: list[MixSettings]) -> None:
        if self._job.filter_hash == self._catalogs.filter_hash(mixes_so_far):
            return
        cause, remedy = "keep, count_tokens or cost answers differently", "the function"
        for sample in filter(None, (catalog.damaged_label for catalog in self._catalogs.values())):
            cause, remedy = f"{sample} has damaged labels, so the filters answer differently", "it"
        raise DataError(
            f"{cause} than when the loader state was saved, and the rest of the epoch cannot be "
            f"told; restore {remedy}, or leave the state out and start the epoch afresh"
        )

    def plan(self) -> Plan:
        return self._plan

    def close(self) -> None:
        self._reads.ahead.close()

    def specs(self) -> Iterator[BatchSpec]:
        plan, rank = self._plan, self._job.rank
        worker = plan.worker_after_resume(rank, self._worker)
        schedule = plan.schedule(rank)
        windows = [plan.windows(group, rank, worker) for group in range(len(plan.groups))]
        self._catalogs.end_replanning()
        # A planned worker may stand for all of a rank's real ones; see `planned_layout`.
        sharing = self._job.stages[-1].layout.workers // plan.layout.workers
        first_turn = schedule.turns_taken[worker] + self._worker % sharing
        if sharing > 1:
            windows = [dealt(windows[0], self._worker, sharing)]
        batches = list(itertools.starmap(self._read_ahead, enumerate(windows)))
        steps = schedule.steps(worker, batches)
        for turn, (group, items) in zip(itertools.count(first_turn, sharing), steps):
            items = NO_ITEMS if items is None else items
            spec = self._reads.spec(items, self._shards.get(group) or self._open(items))
            self._tally.lap("plan")
            yield spec._replace(group=group, key=(len(self._job.stages), worker, turn))
            self._reads.ahead.start()
        for rest in batches:  # a group's last windows may have no batches, yet samples to count
            next(rest, None)

    def read(self, spec: BatchSpec) -> Iterator[Stored | DataError]:
        return self._reads.read(spec)

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        catalog = self._catalogs[self._plan.groups[group][0].number]
        for number in np.argsort(-catalog.weights, kind="stable").tolist():
            items = catalog.placed([(number, 0)])[number, 0].items
            longer_half = items[np.argsort(items[:, LENGTH], kind="stable")][len(items) // 2 :]
            for item in spread(longer_half, 8):
                yield self._reads.spec(item[None], self._announce(item[None]))

    def worst_specs(self) -> dict[str, BatchSpec]:
        catalogs = [self._catalogs[quota.number] for quota in self._plan.data.quotas]
        items = np.concatenate([NO_ITEMS, *(i for c in catalogs for i in self._extremes(c))])
        if not len(items):
            raise DataError("the filters leave no samples in the shards that hold the extremes")
        if len(self._options.sampling.speeds) > 1:
            self._set_extreme_speeds(items)
        batches = worst_batches(items, self._options.sampling.budget)
        return {name: self._reads.spec(b, self._announce(b)) for name, b in batches.items()}

    def _read_ahead(self, group: int, windows: Iterator[Window]) -> Iterator[np.ndarray]:
        """The windows' batches. The next window is announced once this one's first batch is out."""
        announced = ((window, self._announce_window(group, window)) for window in windows)
        ahead = next(announced, None)
        while ahead:
            window, self._shards[group] = ahead
            self._tally["filtered"] += window.filtered
            self._tally["dropped"] += window.dropped
            yield from window.batches[:1]
            ahead = next(announced, None)
            yield from window.batches[1:]

    def _announce_window(self, group: int, window: Window) -> Shards:
        """Its shards, to hold while it is in use, unless very many windows are in use at once."""
        shards = self._announce(np.concatenate([NO_ITEMS, *window.batches]))
        source = self._catalogs[self._plan.groups[group][0].number].shards
        return shards if len(self._plan.groups) <= MOST_OPEN or source.location.is_remote else {}

    def _announce(self, items: np.ndarray) -> Shards:
        shards = self._open(items)
        self._reads.announce(items, shards)
        return shards

    def _open(self, items: np.ndarray) -> Shards:
        shards: dict[tuple[int, int], OpenShard] = {}
        for source in np.unique(items[:, SOURCE]).tolist():
            catalog = self._catalogs[source]
            numbers = np.unique(items[items[:, SOURCE] == source, SHARD]).tolist()
            shards |= {(source, number): shard for number, shard in catalog.open(numbers).items()}
        return shards

    def _extremes(self, catalog: Catalog) -> list[np.ndarray]:
        """The items of the shards that the manifest shows to hold the extremes."""
        totals, live = catalog.shards.totals, np.flatnonzero(catalog.weights > 1)
        live = live if len(live) else np.arange(len(totals))
        if len(live) > PROBES:
            durations, density = totals["quantiles"], totals["samples"] / totals["weight"]
            scores = -durations[:, -1], durations[:, 0], -density, -totals["max_characters"]
            in_a_window = int(self._plan.window.weight / catalog.weights[live].mean()) + 1
            each = max(PROBES // 4, in_a_window)
            live = np.unique([live[np.argsort(s[live], kind="stable")[:each]] for s in scores])
        return [shard.items for shard in catalog.placed([(n, 0) for n in live.tolist()]).values()]

    def _set_extreme_speeds(self, items: np.ndarray) -> None:
        """Any epoch may slow the longest items down and speed all others up."""
        sampling, shards = self._options.sampling, self._open(items)
        stored = np.empty(len(items), np.int64)
        for key, members in by_shard(items):
            stored[members] = shards[key].selection.rows.weights[items[members, ROW]]
        size = len(worst_batches(items, sampling.budget)["longest"])
        in_longest_batch = stored >= np.sort(stored)[-size - 1 :].min()
        slowest = np.argmin(sampling.speeds)
        fastest = np.argmax(sampling.speeds)
        items[:, SPEED] = np.where(in_longest_batch, slowest, fastest)
        for key, members in by_shard(items):
            (reader, selection, _), changed = shards[key], items[members]
            measure(changed, selection, self._options, reader.name_sample)
            items[members] = changed
