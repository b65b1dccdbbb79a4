"""A worker's batches in the order in which it makes them, with their bytes announced ahead.

A stream is the batches of one planned worker. A real worker has one stream, or a part of one that
it shares with others. With virtual ranks, it may have several.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamload.pipeline.job import Counters, Job
from streamload.pipeline.sources.indexed.run_sources import MOST_OPEN, RunSources
from streamload.pipeline.sources.indexed.spec_maker import OpenShards, SpecMaker
from streamload.sampling.dealing import Dealing
from streamload.sampling.order.items import NO_ITEMS
from streamload.sampling.order.windows import Window, shared_in_turn
from streamload.sampling.plan import Plan
from streamload.storage.prefetch.scattered import READS_AHEAD


class Due(NamedTuple):
    """One of a worker's batches."""

    step: int  # counted from the job's place
    rank: int  # of the plan
    key: tuple[int, ...]
    group: int
    items: np.ndarray
    shards: OpenShards  # which hold those items


class Streams:
    def __init__(
        self,
        plan: Plan,
        job: Job,
        sources: RunSources,
        specs: SpecMaker,
        counters: Counters,
        most_held: float,
    ) -> None:
        self._plan, self._job, self._sources = plan, job, sources
        self._specs, self._counters, self._most_held = specs, counters, most_held

    def batches(self, worker: int) -> Iterator[Due]:
        """Those of a real worker. The batches from before the job's place are replanned at once."""
        if self._job.dealing:
            return self._dealt_batches(self._job.dealing, worker)
        rank = self._job.rank
        # A planned worker may stand for all of a rank's real ones; see `planned_layout`.
        sharing = self._job.stages[-1].layout.workers // self._plan.layout.workers
        planned = self._plan.worker_after_resume(rank, worker)
        return self._stream(rank, planned, first=worker % sharing, every=sharing, streams=1)

    def _dealt_batches(self, dealing: Dealing, worker: int) -> Iterator[Due]:
        """With virtual ranks. A stream that has ended gives fillers while others go on."""
        ranks, turns = self._job.planned_ranks, dealing.turns_of(worker)
        streams = [
            self._stream(ranks[stream], 0, first, every, streams=len(turns))
            for stream, first, every in turns
        ]

        def in_turn() -> Iterator[Due]:
            turn = worker
            for due in heapq.merge(*streams, key=lambda due: (due.step, due.rank)):
                own_turn = due.step * dealing.per_step + due.rank - ranks.start
                for _ in range(turn, own_turn, dealing.workers):
                    yield due._replace(group=0, items=NO_ITEMS)
                turn = own_turn + dealing.workers
                yield due

        return in_turn()

    def _stream(
        self, rank: int, worker: int, first: int, every: int, streams: int
    ) -> Iterator[Due]:
        """Every `every`th of a planned worker's batches, from the `first` on.

        The real worker has so many `streams`, which share its buffer.
        """
        plan, schedule = self._plan, self._plan.schedule(rank)
        windows = [plan.windows(group, rank, worker) for group in range(len(plan.groups))]
        held: dict[int, OpenShards] = {}  # the shards of each batch group's current window
        # With one source to a batch, a window cannot tell which of its batches are whose.
        reads_ahead = every == 1 or len(windows) == 1
        if reads_ahead:
            portions = plan.window.portions(streams, every, self._most_held)
            if portions > 1 and not self._may_be_remote():  # the page cache holds what is local
                portions = 1
            own = [
                self._in_portions(shared_in_turn(one, first, every), portions) for one in windows
            ]
            batches = [
                self._read_ahead(group, one, held, streams == 1) for group, one in enumerate(own)
            ]
            steps = schedule.steps(worker, batches)
        else:
            batches = [self._counted(one, is_counting=first == 0) for one in windows]
            steps = itertools.islice(schedule.steps(worker, batches), first, None, every)

        def due() -> Iterator[Due]:
            for step, (group, planned) in zip(itertools.count(first, every), steps):
                items = NO_ITEMS if planned is None else self._specs.samples_of_groups(planned)
                if reads_ahead:
                    shards = held.get(group) or self._specs.open(items)
                else:
                    shards = self._specs.announce(items)
                key = len(self._job.stages), worker, schedule.turns_taken[worker] + step
                yield Due(step, rank, key, group, items, shards)
            for rest in batches:  # a group's last windows may have no batches, yet samples to count
                next(rest, None)

        return due()

    def _may_be_remote(self) -> bool:
        return any(self._sources[quota.number].may_be_remote for quota in self._plan.data.quotas)

    def _read_ahead(
        self, group: int, windows: Iterator[Window], held: dict[int, OpenShards], is_alone: bool
    ) -> Iterator[np.ndarray]:
        """The windows' batches. The next window is announced once this one's first batch is out."""
        announced = ((window, self._announce_window(group, window)) for window in windows)
        ahead = next(announced, None)
        while ahead:
            window, held[group] = ahead
            self._counters.add(filtered=window.filtered, dropped=window.dropped)
            batches = self._foreseen(window.batches) if is_alone else iter(window.batches)
            yield from itertools.islice(batches, 1)
            ahead = next(announced, None)
            yield from batches

    def _foreseen(self, batches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """With each batch, the fetcher learns what follows it."""
        for number, batch in enumerate(batches, 1):
            following = (later[:READS_AHEAD] for later in batches[number : number + READS_AHEAD])
            self._specs.foresee(following)
            yield batch

    def _counted(self, windows: Iterator[Window], is_counting: bool) -> Iterator[np.ndarray]:
        for window in windows:
            if is_counting:
                self._counters.add(filtered=window.filtered, dropped=window.dropped)
            yield from window.batches

    def _in_portions(self, windows: Iterator[Window], portions: int) -> Iterator[Window]:
        """Only a part of each window is read ahead, whose samples lie scattered over it."""
        for window in windows:
            if portions == 1 or len(window.batches) <= 1:
                yield window
                continue
            shards = self._specs.open(np.concatenate(window.batches))  # so that each is read once
            size = -(-len(window.batches) // portions)
            for at in range(0, len(window.batches), size):
                portion = window._replace(batches=window.batches[at : at + size])
                yield portion._replace(filtered=0, dropped=0) if at else portion
            del shards

    def _announce_window(self, group: int, window: Window) -> OpenShards:
        """Its shards, to hold while it is in use, unless very many windows are in use at once."""
        items = np.concatenate([NO_ITEMS, *window.batches])
        shards = self._specs.announce(self._specs.samples_of_groups(items))
        location = self._sources[self._plan.groups[group][0].number].shards.location
        return shards if len(self._plan.groups) <= MOST_OPEN or location.is_remote else {}
