"""A worker's view of indexed shards: plan a window, have it read ahead, hand out its batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.job import Counters, Job, Report
from streamload.pipeline.options import Options
from streamload.pipeline.selection.items import set_lengths_and_costs
from streamload.pipeline.sources.indexed.run_sources import MOST_OPEN, RunSources
from streamload.pipeline.sources.indexed.set_items import PROBES, SetItems
from streamload.pipeline.sources.indexed.specs import OpenShards, SpecMaker, by_shard
from streamload.pipeline.spec import BatchSpec
from streamload.sampling.batching.worst import worst_batches
from streamload.sampling.order.items import LENGTH, NO_ITEMS, ROW, SHARD, SOURCE, SPEED
from streamload.sampling.order.windows import Window, shared_in_turn
from streamload.sampling.plan import Plan
from streamload.sampling.resume.replay import replay
from streamload.shards.fetcher import Fetcher, StoredSample
from streamload.shards.reader import spread
from streamload.storage.prefetch.scattered import READS_AHEAD


class IndexedFeed:
    """A `Feed`."""

    def __init__(
        self, sources: RunSources, options: Options, job: Job, worker: int, counters: Counters
    ) -> None:
        self._options, self._job, self._worker, self._counters = options, job, worker, counters
        self._sources = sources
        filter_hash = self._checked_filter_hash()
        self._plan, next_origin = replay(
            job.planner, job.history, job.epoch, job.stages, job.rank, sources.data_of
        )
        self.report, self.findings = Report(filter_hash, next_origin), sources.indexes.findings
        sampling, contents, reading = options
        self._fetcher = Fetcher(
            contents.fields,
            cut_fields={f.name for f in contents.fields if f.aligned and sampling.cut_seconds},
            cuts_repeatedly=not sampling.crop,
            ahead_bytes=self._plan.window.read_ahead,
            cache_dir=reading.cache_dir,
            cache_mb=reading.cache_mb,
        )
        self._specs = SpecMaker(options, self._fetcher, sources.names)
        self._shards: dict[int, OpenShards] = {}  # of each batch group's current window

    def _checked_filter_hash(self) -> int | None:
        """The hash of what the user's functions answer. A resume must get the saved one."""
        job, sources = self._job, self._sources
        mixes = job.history.mixes(job.stages)[1:]
        mixes_so_far = mixes if job.stages[-1].steps else mixes[:-1]
        if job.is_resume and job.filter_hash not in (None, sources.filter_hash(mixes_so_far)):
            raise DataError(
                "keep, count_tokens or cost answers differently than when the loader state was "
                "saved, and the rest of the epoch cannot be told; restore the function or any "
                "damaged labels, or leave the state out and start the epoch afresh"
            )
        return sources.filter_hash(mixes)

    def plan(self) -> Plan:
        return self._plan

    def close(self) -> None:
        self._fetcher.close()

    def specs(self) -> Iterator[BatchSpec]:
        plan, rank = self._plan, self._job.rank
        worker = plan.worker_after_resume(rank, self._worker)
        schedule = plan.schedule(rank)
        windows = [plan.windows(group, rank, worker) for group in range(len(plan.groups))]
        self._sources.indexes.is_replanning = False
        # A planned worker may stand for all of a rank's real ones; see `planned_layout`.
        sharing = self._job.stages[-1].layout.workers // plan.layout.workers
        first_turn = schedule.turns_taken[worker] + self._worker % sharing
        if sharing > 1:
            windows = [shared_in_turn(windows[0], self._worker, sharing)]
        batches = list(itertools.starmap(self._read_ahead, enumerate(windows)))
        steps = schedule.steps(worker, batches)
        for turn, (group, items) in zip(itertools.count(first_turn, sharing), steps):
            items = NO_ITEMS if items is None else items
            spec = self._specs.spec(items, self._shards.get(group) or self._open(items))
            self._counters.lap("plan")
            yield spec._replace(group=group, key=(len(self._job.stages), worker, turn))
            self._fetcher.start()
        for rest in batches:  # a group's last windows may have no batches, yet samples to count
            next(rest, None)

    def read(self, spec: BatchSpec) -> Iterator[StoredSample | DataError]:
        requests = [sample.request for sample in spec.samples]
        fetched = self._fetcher.fetch([one for one in requests if not isinstance(one, DataError)])
        return (one if isinstance(one, DataError) else next(fetched) for one in requests)

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        source = self._sources[self._plan.groups[group][0].number]
        for number in np.argsort(-source.weights, kind="stable").tolist():
            items = source.placed([(number, 0)])[number, 0].items
            longer_half = items[np.argsort(items[:, LENGTH], kind="stable")][len(items) // 2 :]
            for item in spread(longer_half, 8):
                yield self._specs.spec(item[None], self._announce(item[None]))

    def worst_specs(self) -> dict[str, BatchSpec]:
        sources = [self._sources[quota.number] for quota in self._plan.data.quotas]
        items = np.concatenate([NO_ITEMS, *(i for one in sources for i in self._extremes(one))])
        if not len(items):
            raise DataError("the filters leave no samples in the shards that hold the extremes")
        if len(self._options.sampling.speeds) > 1:
            self._set_extreme_speeds(items)
        batches = worst_batches(items, self._options.sampling.budget)
        return {name: self._specs.spec(b, self._announce(b)) for name, b in batches.items()}

    def _read_ahead(self, group: int, windows: Iterator[Window]) -> Iterator[np.ndarray]:
        """The windows' batches. The next window is announced once this one's first batch is out."""
        announced = ((window, self._announce_window(group, window)) for window in windows)
        ahead = next(announced, None)
        while ahead:
            window, self._shards[group] = ahead
            self._counters["filtered"] += window.filtered
            self._counters["dropped"] += window.dropped
            batches = self._foreseen(window.batches)
            yield from itertools.islice(batches, 1)
            ahead = next(announced, None)
            yield from batches

    def _foreseen(self, batches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """With each batch, the fetcher learns what follows it."""
        for number, batch in enumerate(batches, 1):
            following = (later[:READS_AHEAD] for later in batches[number : number + READS_AHEAD])
            specs = (self._specs.spec(items, self._open(items)) for items in following)
            requests = (sample.request for spec in specs for sample in spec.samples)
            self._fetcher.foresee(one for one in requests if not isinstance(one, DataError))
            yield batch

    def _announce_window(self, group: int, window: Window) -> OpenShards:
        """Its shards, to hold while it is in use, unless very many windows are in use at once."""
        shards = self._announce(np.concatenate([NO_ITEMS, *window.batches]))
        location = self._sources[self._plan.groups[group][0].number].shards.location
        return shards if len(self._plan.groups) <= MOST_OPEN or location.is_remote else {}

    def _announce(self, items: np.ndarray) -> OpenShards:
        shards = self._open(items)
        self._specs.announce(items, shards)
        return shards

    def _open(self, items: np.ndarray) -> OpenShards:
        shards: OpenShards = {}
        for source in np.unique(items[:, SOURCE]).tolist():
            numbers = np.unique(items[items[:, SOURCE] == source, SHARD]).tolist()
            opened = self._sources[source].open(numbers)
            shards |= {(source, number): shard for number, shard in opened.items()}
        return shards

    def _extremes(self, source: SetItems) -> list[np.ndarray]:
        """The items of the shards that the manifest shows to hold the extremes."""
        totals, live = source.shards.totals, np.flatnonzero(source.weights > 1)
        live = live if len(live) else np.arange(len(totals))
        if len(live) > PROBES:
            durations, density = totals["quantiles"], totals["samples"] / totals["weight"]
            scores = -durations[:, -1], durations[:, 0], -density, -totals["max_characters"]
            in_a_window = int(self._plan.window.weight / source.weights[live].mean()) + 1
            each = max(PROBES // 4, in_a_window)
            live = np.unique([live[np.argsort(s[live], kind="stable")[:each]] for s in scores])
        return [shard.items for shard in source.placed([(n, 0) for n in live.tolist()]).values()]

    def _set_extreme_speeds(self, items: np.ndarray) -> None:
        """Any epoch may slow the longest items down and speed all others up."""
        sampling, shards = self._options.sampling, self._open(items)
        stored = np.empty(len(items), np.int64)
        for key, members in by_shard(items):
            stored[members] = shards[key].selection.index.weights[items[members, ROW]]
        size = len(worst_batches(items, sampling.budget)["longest"])
        in_longest_batch = stored >= np.sort(stored)[-size - 1 :].min()
        slowest = np.argmin(sampling.speeds)
        fastest = np.argmax(sampling.speeds)
        items[:, SPEED] = np.where(in_longest_batch, slowest, fastest)
        for key, members in by_shard(items):
            shard, changed = shards[key], items[members]
            set_lengths_and_costs(changed, shard.selection, self._options, shard.reader.name_sample)
            items[members] = changed
