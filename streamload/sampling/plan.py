"""The plan of one stage: the batches of each worker of each rank.

An epoch's first stage divides the epoch's line equally among all workers. On 2 ranks with 2 workers
each:

    rank 0, worker 0    rank 0, worker 1    rank 1, worker 0    rank 1, worker 1
    0 to 1/4            1/4 to 1/2          1/2 to 3/4          3/4 to 1

In a later stage, each worker has a backlog of each source instead. Every worker makes its own
`Plan`, and only the parts that it asks for are computed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from streamload.sampling.batching.ordering import Ordering
from streamload.sampling.layout import Layout, PlanData, WindowSize, planned_layout
from streamload.sampling.order.epoch_order import (
    WHOLE,
    EpochOrder,
    ItemRange,
    Share,
    SourceLine,
    SourceOrder,
    SourceQuota,
    Taken,
    gather,
)
from streamload.sampling.order.items import SOURCE
from streamload.sampling.order.step_order import worker_phase
from streamload.sampling.order.windows import Window, WorkerWindows
from streamload.sampling.resume.history import Stage
from streamload.sampling.resume.leftovers import (
    Backlog,
    Backlogs,
    LaterEpochs,
    unopened_ranges,
    window_range,
)
from streamload.sampling.schedule import BySourceSchedule, MixedSchedule, Step

Lines = Callable[[int], ItemRange]  # by epoch
_MOST_CUTS = 4  # in an epoch; more would make the windows too small to sort well


class Plan:
    """Its two kinds differ in where a worker's items come from."""

    def __init__(self, data: PlanData, epoch: int, stage: Stage) -> None:
        self.data, self.epoch, self._stage = data, epoch, stage
        self.layout, self.groups = stage.layout, data.batch_groups
        self.window = WindowSize(data, self.layout)
        self.schedule = cache(self._make_schedule)
        self._worker_windows = cache(self._make_worker_windows)

    def worker_after_resume(self, rank: int, worker: int) -> int:
        """A new DataLoader starts at its worker 0, which must carry on for the one that is due."""
        return (worker + self.schedule(rank).due) % self.layout.workers

    def windows(self, group: int, rank: int, worker: int) -> Iterator[Window]:
        """What is still to come of a batch group."""
        delivered = self.schedule(rank).delivered(group, worker)
        return self._worker_windows(group, rank, worker).after(delivered)

    def all_steps(self, rank: int) -> Iterator[Step]:
        """A rank's remaining steps, in the order of delivery."""
        workers = []
        for at in range(self.layout.workers):
            worker = self.worker_after_resume(rank, at)
            groups = [self.windows(group, rank, worker) for group in range(len(self.groups))]
            batches = [(b for window in windows for b in window.batches) for windows in groups]
            workers.append(self.schedule(rank).steps(worker, batches))
        return (step for turn in itertools.zip_longest(*workers) for step in turn if step)

    def left_by(self, rank: int, worker: int) -> Backlogs:
        """What a worker had not delivered when this stage ended."""
        left = {}
        for group, quotas in enumerate(self.groups):
            if (window := next(self.windows(group, rank, worker), None)) is None:
                continue
            epoch, low, high = window.interval
            items = np.concatenate([*(window.batches if window.begun else ()), window.held])
            for quota in quotas:
                rest = self._rest(quota, rank, worker, epoch, low)
                source_pass = min((p.priority.source_pass for p in rest.between(0, 1)), default=0)
                if window.begun:
                    rest = self._rest(quota, rank, worker, epoch, high)
                own = items[items[:, SOURCE] == quota.number]
                opened = window_range(own, self.layout.budget, source_pass)
                left[quota.number] = Backlog([opened, *rest.ranges], rest.later)
        return left

    def forget(self) -> None:
        """Free what was planned. A plan refers to itself, so dropping it would not do that soon."""
        self.schedule.cache_clear()
        self._worker_windows.cache_clear()

    def stripes(self, quota: SourceQuota) -> int:
        needs_mixing = self.data.seed is not None or self.layout.budget.group_size
        return self.window.stripes(quota) if needs_mixing else 1

    def lines_of(self, quota: SourceQuota) -> Callable[[int, Share], SourceLine]:
        """One source's line for any share of any epoch."""
        return lru_cache(2)(partial(SourceOrder, quota, self.stripes(quota), self.data.seed))

    @cached_property
    def paces(self) -> list[float]:
        return self.expected_paces()

    def expected_paces(self, most_windows: float = math.inf) -> list[float]:
        """Each group's expected number of batches. All ranks ask the same worker, so they agree."""
        firsts = (self._worker_windows(group, 0, 0) for group in range(len(self.groups)))
        return [max(windows.expected_count(most_windows), 0.5) for windows in firsts]

    def _share(self, group: int, rank: int, worker: int) -> tuple[Lines, Share]:
        """The lines that a worker reads, and its interval of each."""
        raise NotImplementedError

    def _rest(
        self, quota: SourceQuota, rank: int, worker: int, epoch: int, low: Fraction
    ) -> Backlog:
        """What a worker has of a source from a place on its lines."""
        raise NotImplementedError

    def _pass_ends(self, quota: SourceQuota, rank: int, worker: int, epoch: int) -> list[Fraction]:
        """Places on a worker's line where a pass over a source ends, and its window should too."""
        raise NotImplementedError

    def _cuts(self, group: int, rank: int, worker: int, epoch: int) -> list[Fraction]:
        """A window that held two passes would give some samples again before the others."""
        cuts = {cut for q in self.groups[group] for cut in self._pass_ends(q, rank, worker, epoch)}
        return sorted(cuts) if len(cuts) <= _MOST_CUTS else []

    def _make_schedule(self, rank: int) -> MixedSchedule | BySourceSchedule:
        if self.data.by_source:
            return BySourceSchedule(self._stage, rank, self._worker_windows, self.paces)
        return MixedSchedule(self._stage, rank, self._worker_windows, self.data.endless)

    def _make_worker_windows(self, group: int, rank: int, worker: int) -> WorkerWindows:
        (lines, share), seed = self._share(group, rank, worker), self.data.seed
        salt = () if seed is None else (seed, self.epoch)
        return WorkerWindows(
            lines,
            partial(self._cuts, group, rank, worker),
            epoch=self.epoch,
            endless=self.data.endless,
            share=share,
            window_weight=self.window.weight_of(self.groups[group]),
            budget=self.layout.budget,
            ordering=Ordering(
                shuffle=seed is not None,
                reach=self.window.reach(self.groups[group]),
                is_old=self.data.has_old_ordering,
            ),
            phase=worker_phase(worker, self.layout.workers, group, *salt),
        )


class FreshPlan(Plan):
    """Each worker has an equal share of every source's quota."""

    def _share(self, group: int, rank: int, worker: int) -> tuple[Lines, Share]:
        quotas = self.groups[group]
        seed = self.data.seed
        share = self.layout.share(rank, worker)

        @lru_cache(2)
        def line(epoch: int) -> ItemRange:
            return EpochOrder([SourceOrder(q, self.stripes(q), seed, epoch, share) for q in quotas])

        return line, WHOLE

    def _pass_ends(self, quota: SourceQuota, rank: int, worker: int, epoch: int) -> list[Fraction]:
        if quota.weight <= quota.pass_size:  # little of two passes can meet, so windows stay large
            return []
        return [start for start, _ in SourceOrder(quota, 1, None, epoch).passes()[1:]]

    def _rest(
        self, quota: SourceQuota, rank: int, worker: int, epoch: int, low: Fraction
    ) -> Backlog:
        lines, share = self.lines_of(quota), self.layout.share(rank, worker)
        later = LaterEpochs(lines, quota.weight, epoch + 1, *share) if self.data.endless else None
        return Backlog(unopened_ranges(lines(epoch, share), low), later)


class Planner(msgspec.Struct, frozen=True, tag="current"):
    """The choices that differ between state versions. A run keeps the planner it began with."""

    # Whether a sample whose labels the filters cannot read is planned as kept on any number of
    # ranks, though a process that could read them would come to another plan.
    keeps_damaged_labels: ClassVar[bool] = False
    has_old_ordering: ClassVar[bool] = False  # see `Ordering`

    def layout(self, data: PlanData, real: Layout) -> Layout:
        """The layout that a stage is planned for."""
        return planned_layout(data, real)

    def first_plan(self, data: PlanData, epoch: int, stage: Stage, is_steered: bool) -> Plan:
        """The plan of an epoch's first stage."""
        return FreshPlan(data, epoch, stage)

    def next_plan(self, before: Plan, stage: Stage, is_steered: bool) -> Plan | None:
        """The plan of a later stage, or None if that divides backlogs in the usual way."""
        return None

    def saved_after(self, stages: int) -> "Planner":
        """This planner, as it is saved in a state that lists so many stages."""
        return self


CURRENT_PLANNER = Planner()


class Version2Planner(Planner, frozen=True, tag="version 2"):
    has_old_ordering: ClassVar[bool] = True


class BacklogPlan(Plan):
    """Each worker has a backlog of each source, and goes through them side by side.

    The stage's first epoch takes all their ranges, and in an endless run each later one takes an
    epoch of what follows. Once such a run is steered, its backlogs no longer have the right ratio.
    With `by_quota`, every epoch then takes the worker's share of each source's quota.
    """

    def __init__(
        self,
        data: PlanData,
        epoch: int,
        stage: Stage,
        backlogs_of: Callable[[Plan, Fraction, Fraction], Backlogs],
        by_quota: bool = False,
    ) -> None:
        super().__init__(data, epoch, stage)
        self._backlogs_of, self._by_quota = backlogs_of, by_quota
        self._backlogs: dict[tuple[int, int], Backlogs] = {}

    def forget(self) -> None:
        super().forget()
        self._backlogs, self._backlogs_of = {}, lambda *_: {}

    def left_by(self, rank: int, worker: int) -> Backlogs:
        active = {quota.number for quota in self.data.quotas}
        resting = {s: held for s, held in self._held_by(rank, worker).items() if s not in active}
        return resting | super().left_by(rank, worker)

    def _share(self, group: int, rank: int, worker: int) -> tuple[Lines, Share]:
        def line(epoch: int) -> ItemRange:
            return _BacklogLine(
                [self._epoch_part(q, rank, worker, epoch) for q in self.groups[group]]
            )

        return line, WHOLE

    def _rest(
        self, quota: SourceQuota, rank: int, worker: int, epoch: int, low: Fraction
    ) -> Backlog:
        part = self._epoch_part(quota, rank, worker, epoch)
        return part.backlog.after(part.position(low))

    def _pass_ends(self, quota: SourceQuota, rank: int, worker: int, epoch: int) -> list[Fraction]:
        return list(self._epoch_part(quota, rank, worker, epoch).pass_ends())

    def _held_by(self, rank: int, worker: int) -> Backlogs:
        if (rank, worker) not in self._backlogs:
            self._backlogs[rank, worker] = self._backlogs_of(self, *self.layout.share(rank, worker))
        return self._backlogs[rank, worker]

    def _epoch_part(self, quota: SourceQuota, rank: int, worker: int, epoch: int) -> "_EpochPart":
        backlog, nth = self._held_by(rank, worker)[quota.number], epoch - self.epoch
        if self._by_quota:
            weight = Fraction(quota.weight, self.layout.ranks * self.layout.workers)
            return _EpochPart(backlog, nth * weight, weight)
        if nth and backlog.later:
            return _EpochPart(
                backlog, backlog.size + (nth - 1) * backlog.later.size, backlog.later.size
            )
        return _EpochPart(backlog, 0, backlog.size)


class _EpochPart(NamedTuple):
    """The part of a backlog that goes to one epoch."""

    backlog: Backlog
    start: Fraction | int
    weight: Fraction | int

    def position(self, share: Fraction) -> int:
        return int(self.start + share * self.weight)

    def pass_ends(self) -> Iterator[Fraction]:
        at, end = map(self.position, WHOLE)
        for pending, following in itertools.pairwise(self.backlog.between(at, end)):
            at += pending.end - pending.begin
            if pending.priority.source_pass != following.priority.source_pass:
                yield Fraction(at - self.start) / self.weight


class _BacklogLine(NamedTuple):
    sources: Sequence[_EpochPart]

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * sum(source.weight for source in self.sources)

    def take(self, low: Fraction, high: Fraction) -> Taken:
        parts = (s.backlog.between(s.position(low), s.position(high)) for s in self.sources)
        return gather([pending.take() for ranges in parts for pending in ranges])
