r"""How a run that began with a state of version 1 is planned. Its batches must never change.

After a change of layout, each old worker leaves the undelivered batches of the window that it was
in, and the windows after that. These parts are laid end to end, and the new layout divides them
like any other line. Each line refers to the one before it, so many changes are costly.

    two old workers      |#####xx.......|######x.......|     # delivered
                               \________\     /_______/      x left of a window
    three new workers          |xx...|....x.|......|          . not yet opened
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np

from streamload.sampling.layout import Layout, PlanData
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
from streamload.sampling.order.windows import Window
from streamload.sampling.plan import FreshPlan, Lines, Plan, Planner, Version2Planner
from streamload.sampling.resume.history import Count, Stage
from streamload.sampling.resume.leftovers import Backlog, Undelivered

_FRAMES_A_STAGE = 25  # on Python's stack
# The remainders of so many old ranks are measured and divided exactly. Such sets of ranks are taken
# to have equal remainders, as they started equal and ran the same steps. A worker thus replans only
# a few old ranks, however many there were.
_RANKS_MEASURED = 8


class Version1Planner(Version2Planner, frozen=True, tag="version 1"):
    """It plans as version 1 did until the mix changes, and never lets workers share windows."""

    # The first so many stages of this epoch divide what is left as described above. Later ones
    # divide backlogs, which stay cheap however often the layout changes.
    epoch: Count
    stages: Annotated[int, msgspec.Meta(ge=0, le=256)]
    keeps_damaged_labels: ClassVar[bool] = True

    def layout(self, data: PlanData, real: Layout) -> Layout:
        return real

    def first_plan(self, data: PlanData, epoch: int, stage: Stage, is_steered: bool) -> Plan:
        return FreshPlan(data, epoch, stage) if is_steered else Version1Plan(data, epoch, [stage])

    def next_plan(self, before: Plan, stage: Stage, is_steered: bool) -> Plan | None:
        if is_steered or not isinstance(before, Version1Plan):
            return None
        if before.epoch != self.epoch or len(before.stages) >= self.stages:
            return None
        return Version1Plan(before.data, before.epoch, [*before.stages, stage])

    def saved_after(self, stages: int) -> Planner:
        return Version1Planner(self.epoch, min(self.stages, stages))


AnyPlanner = Planner | Version2Planner | Version1Planner


class Part(NamedTuple):
    line: ItemRange
    low: Fraction
    high: Fraction


class Version1Plan(FreshPlan):
    """The last of these stages. All workers divide one line, on which passes lie end to end."""

    def __init__(self, data: PlanData, epoch: int, stages: Sequence[Stage]) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 500 + _FRAMES_A_STAGE * len(stages)))
        super().__init__(data, epoch, stages[-1])
        self.stages = stages
        self._before = Version1Plan(data, epoch, stages[:-1]) if len(stages) > 1 else None
        self._line = lru_cache(maxsize=2 * len(self.groups))(self._make_line)
        self._current_window = cache(self._find_current_window)

    @cached_property
    def paces(self) -> list[float]:
        return self._before.paces if self.data.endless and self._before else super().paces

    def lines_of(self, quota: SourceQuota) -> Callable[[int, Share], SourceLine]:
        group = next(at for at, quotas in enumerate(self.groups) if quota in quotas)

        def line(epoch: int, share: Share) -> SourceLine:
            if self._before:
                return _OneSource(self._line(group, epoch), quota, self.groups[group], epoch, share)
            return _OneSource(self._order(quota, epoch), quota, [quota], epoch, share)

        return line

    def parts_left_by(self, group: int, epoch: int, rank: int) -> list[Part]:
        """What a rank had not delivered of an epoch's line when this stage ended."""
        parts = []
        for worker in range(self.layout.workers):
            window = self._current_window(group, rank, worker)
            low, high = self.layout.share(rank, worker)
            if window is None or epoch < window.interval.epoch:
                continue
            if epoch == window.interval.epoch:
                low = window.interval.high if window.begun else window.interval.low
                items = np.concatenate([*window.batches, window.held])
                parts.append(Part(Undelivered(items, self.layout.budget), *WHOLE))
            parts.append(Part(self._line(group, epoch), low, high))
        return parts

    def _make_line(self, group: int, epoch: int) -> ItemRange:
        if before := self._before:
            return Remainder(before.layout.ranks, partial(before.parts_left_by, group, epoch))
        return EpochOrder([self._order(quota, epoch) for quota in self.groups[group]])

    def _order(self, quota: SourceQuota, epoch: int) -> SourceOrder:
        return SourceOrder(quota, self.stripes(quota), self.data.seed, epoch)

    def _share(self, group: int, rank: int, worker: int) -> tuple[Lines, Share]:
        return partial(self._line, group), self.layout.share(rank, worker)

    def _pass_ends(self, quota: SourceQuota, rank: int, worker: int, epoch: int) -> list[Fraction]:
        return []

    def _rest(
        self, quota: SourceQuota, rank: int, worker: int, epoch: int, low: Fraction
    ) -> Backlog:
        begin, end = self.layout.share(rank, worker)
        return super()._rest(quota, rank, worker, epoch, (low - begin) / (end - begin))

    def _find_current_window(self, group: int, rank: int, worker: int) -> Window | None:
        """The window that a worker was in or about to open. Only a begun one keeps its batches."""
        window = next(self.windows(group, rank, worker), None)
        return window if window is None or window.begun else window._replace(batches=[])


class _OneSource(NamedTuple):
    """One source's items in a share of a line that holds its whole batch group."""

    line: ItemRange
    quota: SourceQuota
    group: Sequence[SourceQuota]
    epoch: int
    share: Share

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        of_group = self.line.weight(*self._on_line(low, high))
        return of_group * self.quota.weight / sum(quota.weight for quota in self.group)

    def passes(self) -> list[tuple[Fraction, int]]:
        start = self.quota.start + self.epoch * self.quota.weight
        return [(Fraction(0), start // self.quota.pass_size)]

    def take(self, low: Fraction, high: Fraction) -> Taken:
        items, filtered = self.line.take(*self._on_line(low, high))
        own = items[items[:, SOURCE] == self.quota.number]
        return Taken(own, filtered if self.quota is self.group[0] else 0)  # to count them once

    def _on_line(self, low: Fraction, high: Fraction) -> Share:
        begin, end = self.share
        return begin + low * (end - begin), begin + high * (end - begin)


class Remainder:
    """The parts that `ranks` old ranks left, end to end."""

    def __init__(self, ranks: int, parts_of: Callable[[int], list[Part]]) -> None:
        self._ranks, self._parts_of = ranks, parts_of
        self._measured: dict[int, list[tuple[Part, Fraction, Fraction]]] = {}

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return sum((line.weight(a, b) for line, a, b in self._within(low, high)), Fraction(0))

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return gather([line.take(a, b) for line, a, b in self._within(low, high)])

    def _within(self, low: Fraction, high: Fraction) -> Iterator[Part]:
        """The parts of old lines that make up an interval of the new one."""
        first = int(low * self._ranks / _RANKS_MEASURED) * _RANKS_MEASURED
        for first_rank in range(first, math.ceil(high * self._ranks), _RANKS_MEASURED):
            for part, begin, end in self._measure(first_rank):
                if begin < high and low < end:
                    scale = (part.high - part.low) / (end - begin)
                    a = part.low + (max(low, begin) - begin) * scale
                    b = part.low + (min(high, end) - begin) * scale
                    yield Part(part.line, a, b)

    def _measure(self, first_rank: int) -> list[tuple[Part, Fraction, Fraction]]:
        """The parts of a set of ranks, each with its interval of the new line."""
        if first_rank not in self._measured:
            ranks = range(first_rank, min(first_rank + _RANKS_MEASURED, self._ranks))
            parts = [part for rank in ranks for part in self._parts_of(rank)]
            sizes = [math.ceil(line.weight(low, high)) for line, low, high in parts]
            start = Fraction(first_rank, self._ranks)
            scale = Fraction(len(ranks), self._ranks * max(sum(sizes), 1))
            edges = [start + at * scale for at in itertools.accumulate(sizes, initial=0)]
            spans = zip(parts, edges, edges[1:])
            self._measured[first_rank] = [span for span in spans if span[1] < span[2]]
        return self._measured[first_rank]
