r"""What workers have left of one source, and how other workers divide it.

A worker leaves the undelivered items of the window that it was in, and the part of its share that
it has not opened. These ranges are served by priority: pass by pass over the source, and within a
pass, opened windows first. New workers get an equal part of each priority:

    two old workers      |#####xx.......|######xxxx....|      # delivered
                                                              x left of a window
    three new workers    |xx....|xx....|xx...|                . not yet opened

Ranges refer to the first lines directly, so a backlog is no deeper after many changes than after
one. In an endless run, the ranges are followed by the same share of every later epoch.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.epoch_order import (
    WHOLE,
    ItemRange,
    PlacedItems,
    Share,
    SourceLine,
    Taken,
)
from streamload.sampling.order.items import LENGTH, ShardItems


class Priority(NamedTuple):
    source_pass: int
    is_unopened: bool  # within a pass, what is left of windows comes first


class Undelivered:
    """The items that are left of a window, as a line of their own."""

    def __init__(self, items: np.ndarray, budget: Budget) -> None:
        weights = budget.weigh(items, items[:, LENGTH])
        self._size, none_filtered = int(weights.sum()), np.empty(0, np.int64)
        self._placed = PlacedItems(ShardItems(items, weights, none_filtered), self._size)

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * self._size

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return self._placed.between(int(low * self._size), int(high * self._size))


class LineSpan(NamedTuple):
    """An interval of a line, measured in whole units so that cuts need no ever finer fractions."""

    line: ItemRange
    low: Fraction
    high: Fraction
    size: int


class PendingRange(NamedTuple):
    priority: Priority
    span: LineSpan
    begin: int  # in the span's units
    end: int

    def take(self) -> Taken:
        line, low, high, size = self.span
        unit = (high - low) / size
        return line.take(low + self.begin * unit, low + self.end * unit)


def window_range(items: np.ndarray, budget: Budget, source_pass: int) -> PendingRange:
    line = Undelivered(items, budget)
    span = LineSpan(line, *WHOLE, int(line.weight(*WHOLE)))
    return PendingRange(Priority(source_pass, is_unopened=False), span, 0, span.size)


def unopened_ranges(
    line: SourceLine, low: Fraction = WHOLE[0], size: int = 0
) -> list[PendingRange]:
    """A line from `low` on, with a range for each pass. It is measured, unless `size` is given."""
    span = LineSpan(line, low, WHOLE[1], size or math.ceil(line.weight(low, WHOLE[1])))
    if not span.size:
        return []
    starts, numbers = zip(*line.passes())
    edges = [int(max(start - low, 0) / (1 - low) * span.size) for start in starts] + [span.size]
    return [
        PendingRange(Priority(number, is_unopened=True), span, begin, end)
        for number, begin, end in zip(numbers, edges, edges[1:])
        if begin < end
    ]


class LaterEpochs(NamedTuple):
    """The share from `low` to `high` of every epoch, from the epoch `first` on."""

    line_of: Callable[[int, Share], SourceLine]
    weight: int  # of a whole epoch
    first: int
    low: Fraction
    high: Fraction

    @property
    def size(self) -> int:
        """Of one epoch."""
        return math.ceil((self.high - self.low) * self.weight)

    def between(self, begin: int, end: int) -> list[PendingRange]:
        if begin >= end:
            return []
        size, ranges = self.size, []
        for nth in range(begin // size, -(-end // size)):
            line = self.line_of(self.first + nth, (self.low, self.high))
            epoch = Backlog(unopened_ranges(line, size=size))
            ranges += epoch.between(max(begin - nth * size, 0), min(end - nth * size, size))
        return ranges


class Backlog:
    """Ranges end to end, by priority. Positions are weights."""

    def __init__(
        self, ranges: Iterable[PendingRange] = (), later: LaterEpochs | None = None
    ) -> None:
        self.ranges = sorted((p for p in ranges if p.begin < p.end), key=attrgetter("priority"))
        self._edges = list(itertools.accumulate((p.end - p.begin for p in self.ranges), initial=0))
        self.size, self.later = self._edges[-1], later

    def between(self, begin: int, end: int) -> list[PendingRange]:
        ranges = []
        for at in range(bisect_right(self._edges, begin) - 1, len(self.ranges)):
            pending, left, right = self.ranges[at], self._edges[at], self._edges[at + 1]
            if left >= end:
                break
            first = pending.begin + max(begin - left, 0)
            last = pending.end - max(right - end, 0)
            ranges.append(PendingRange(pending.priority, pending.span, first, last))
        if self.later and end > self.size:
            ranges += self.later.between(max(begin - self.size, 0), end - self.size)
        return ranges

    def after(self, position: int) -> "Backlog":
        """What is left once all before `position` has been taken."""
        if not self.later or position <= self.size:
            return Backlog(self.between(position, self.size), self.later)
        begun = -(-(position - self.size) // self.later.size)  # of the later epochs
        ranges = self.between(position, self.size + begun * self.later.size)
        return Backlog(ranges, self.later._replace(first=self.later.first + begun))

    def part(self, low: Fraction, high: Fraction) -> "Backlog":
        """The same interval of each priority, and of the later epochs."""
        ranges, begin = [], 0
        for _, alike in itertools.groupby(self.ranges, attrgetter("priority")):
            size = sum(pending.end - pending.begin for pending in alike)
            ranges += self.between(begin + int(low * size), begin + int(high * size))
            begin += size
        if later := self.later:
            width = later.high - later.low
            later = later._replace(low=later.low + low * width, high=later.low + high * width)
        return Backlog(ranges, later)


def joined(neighbours: Sequence[Backlog]) -> Backlog:
    """One backlog for adjacent shares. Its later epochs are those that none has begun."""
    ranges = [pending for backlog in neighbours for pending in backlog.ranges]
    if not (all_later := [backlog.later for backlog in neighbours if backlog.later]):
        return Backlog(ranges)
    first = max(later.first for later in all_later)
    for later in all_later:
        ranges += later.between(0, (first - later.first) * later.size)
    return Backlog(ranges, all_later[0]._replace(first=first, high=all_later[-1].high))


Backlogs = dict[int, Backlog]  # by source


def rank_sets(ranks: int, low: Fraction, high: Fraction) -> list[range]:
    """The sets of old ranks whose leftovers make up an interval of the new line.

    A few ranks form one set, so that what they left is divided exactly. Among many, each is a set
    of its own, and all are taken to have left equally much: they started with equal shares and ran
    the same steps. A new worker then replans only the old ranks beside it.
    """
    if ranks <= 8:
        return [range(ranks)]
    return [range(rank, rank + 1) for rank in range(int(low * ranks), math.ceil(high * ranks))]


class Leftovers:
    """What some sets of a stage's ranks left. All sets together would fill the line from 0 to 1."""

    def __init__(self, ranks: int, left_by: dict[range, list[Backlogs]]) -> None:
        """`left_by` has the backlogs of each worker of each set, in the order of their shares."""
        self._ranks, self._sets = ranks, dict[range, Backlogs]()
        for members, workers in left_by.items():
            sources = {source for backlogs in workers for source in backlogs}
            self._sets[members] = {
                source: joined([backlogs[source] for backlogs in workers if source in backlogs])
                for source in sources
            }
        self.sources = {source for backlogs in self._sets.values() for source in backlogs}

    def expected_size(self, source: int) -> int:
        """Of all that is left of a source. Every rank measures the first set, so all agree."""
        members, *others = rank_sets(self._ranks, *WHOLE)
        size = self._sets[members].get(source, Backlog()).size
        # It is never 0 where other ranks might have some, or theirs would never be drawn.
        return max(size * self._ranks, 1) if others else size

    def share(
        self,
        source: int,
        low: Fraction,
        high: Fraction,
        within: Share | None = None,
    ) -> Backlog:
        """A new worker's share, from `low` to `high`, of what is left of a source.

        With `within=(0, 1/4)`, only the first quarter of what each set left is shared out.
        """
        parts = []
        for members in rank_sets(self._ranks, low, high):
            backlog = self._sets[members].get(source, Backlog())
            if within:
                backlog = Backlog(backlog.between(*(int(at * backlog.size) for at in within)))
            begin, end = ((at * self._ranks - members.start) / len(members) for at in (low, high))
            parts.append(backlog.part(max(begin, Fraction(0)), min(end, Fraction(1))))
        return joined(parts)
