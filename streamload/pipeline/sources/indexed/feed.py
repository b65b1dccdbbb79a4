"""A worker's view of indexed shards: plan a window, have it read ahead, hand out its batches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.job import Counters, Job, Report
from streamload.pipeline.options import Options
from streamload.pipeline.selection.items import set_lengths_and_costs
from streamload.pipeline.sources.indexed.run_sources import RunSources
from streamload.pipeline.sources.indexed.set_items import PROBES, SetItems
from streamload.pipeline.sources.indexed.spec_maker import SpecMaker, by_shard
from streamload.pipeline.sources.indexed.streams import Streams
from streamload.pipeline.sources.node_memory import memory_warning
from streamload.pipeline.spec import BatchSpec
from streamload.sampling.batching.worst import worst_batches
from streamload.sampling.order.items import LENGTH, NO_ITEMS, ROW, SPEED
from streamload.sampling.plan import Plan
from streamload.sampling.resume.replay import replay
from streamload.shards.fetcher import Fetcher, StoredSample
from streamload.shards.reader import spread
from streamload.units import MICROS

_BATCHES_HELD = 3  # by a worker, at the least
_JOINED_SAMPLES, _MOST_PASSES = 200_000, 64  # from which the worst rows of `concat` are taken


class IndexedFeed:
    """A `Feed`."""

    def __init__(
        self, sources: RunSources, options: Options, job: Job, worker: int, counters: Counters
    ) -> None:
        self._options, self._job, self._worker, self._counters = options, job, worker, counters
        self._sources = sources
        filter_hash = self._checked_filter_hash()
        self._plan, next_origin = replay(
            job.planner, job.history, job.epoch, job.stages, job.planned_ranks, sources.data_of
        )
        sampling, contents, reading = options
        streams = len(job.dealing.turns_of(worker)) if job.dealing else 1
        self._most_held = reading.most_held(job.workers, sampling.buffer_mb)
        held_bytes = self._plan.window.read_ahead(streams, self._most_held)
        warning = self._memory_warning(held_bytes) if worker == 0 and job.want == "batches" else ""
        self.report = Report(filter_hash, next_origin, warning=warning)
        self.findings = sources.indexes.findings
        self._fetcher = Fetcher(
            contents.fields,
            cut_fields={f.name for f in contents.fields if f.aligned and sampling.cut_seconds},
            cuts_repeatedly=not sampling.crop,
            ahead_bytes=self._plan.window.read_ahead(streams),
            held_bytes=held_bytes,
            cache_dir=reading.cache_dir,
            cache_mb=reading.cache_mb,
        )
        self._specs = SpecMaker(options, self._fetcher, sources)

    def _memory_warning(self, held_bytes: float) -> str:
        """A worker holds no more than its share of the remote sources, and each sample once."""
        job, data, (sampling, contents, _) = self._job, self._plan.data, self._options
        epoch = sum(quota.weight for quota in data.quotas)
        drawn = held_bytes / self._plan.window.bytes_per_weight  # a weight, like `epoch`
        if not data.endless:
            drawn = min(drawn, epoch / (job.ranks * job.workers))
        remote_bytes = sum(
            min(drawn * quota.weight / epoch, quota.pass_size) * quota.bytes_per_weight
            for quota in data.quotas
            if self._sources[quota.number].may_be_remote
        )
        seconds = 0.0  # in a worker's batches, where the budget tells
        if sampling.budget.filled_by == "max_duration":
            seconds = min(_BATCHES_HELD * sampling.budget.weight, drawn) / MICROS
        return memory_warning(job, remote_bytes, contents.batch_bytes(seconds))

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
        streams = Streams(
            self._plan, self._job, self._sources, self._specs, self._counters, self._most_held
        )
        batches = streams.batches(self._worker)
        self._sources.indexes.is_replanning = False
        for due in batches:
            spec = self._specs.spec(due.items, due.shards)
            self._counters.lap("plan")
            yield spec._replace(group=due.group, key=due.key, virtual_rank=due.rank)
            self._fetcher.after_batch()

    def read(self, requests: Sequence[Any]) -> Iterator[StoredSample | DataError]:
        fetched = self._fetcher.fetch([one for one in requests if not isinstance(one, DataError)])
        return (one if isinstance(one, DataError) else next(fetched) for one in requests)

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        source = self._sources[self._plan.groups[group][0].number]
        for number in np.argsort(-source.weights, kind="stable").tolist():
            items = self._specs.samples_of_groups(source.placed([(number, 0)])[number, 0].items)
            longer_half = items[np.argsort(items[:, LENGTH], kind="stable")][len(items) // 2 :]
            # A transform may drop just the long ones.
            for item in (*spread(longer_half, 8), *spread(items, 24)):
                yield self._specs.spec(item[None], self._specs.announce(item[None]))

    def worst_specs(self) -> dict[str, BatchSpec]:
        sources = [self._sources[quota.number] for quota in self._plan.data.quotas]
        items = np.concatenate([NO_ITEMS, *(i for one in sources for i in self._extremes(one))])
        if not len(items):
            raise DataError("the filters leave no samples in the shards that hold the extremes")
        items = self._specs.samples_of_groups(items)
        if len(self._options.sampling.speeds) > 1 and not self._options.sampling.concat:
            self._set_extreme_speeds(items)
        batches = worst_batches(items, self._options.sampling.budget)
        return {name: self._specs.spec(b, self._specs.announce(b)) for name, b in batches.items()}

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
        passes = 1
        if self._options.sampling.concat:  # each pass joins other rows
            passes = int(np.clip(_JOINED_SAMPLES // totals["samples"][live].sum(), 1, _MOST_PASSES))
        wanted = list(itertools.product(live.tolist(), range(passes)))
        return [shard.items for shard in source.placed(wanted).values()]

    def _set_extreme_speeds(self, items: np.ndarray) -> None:
        """Any epoch may slow the longest items down and speed all others up."""
        sampling, shards = self._options.sampling, self._specs.open(items)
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
