"""One worker's batches: its share of an epoch's line, cut into equal windows and then into batches.

At most part of one batch carries over between windows. A resume only counts the batches of earlier
windows, which needs no audio. To resume after 13 batches:

    window        0    1    2
    batches       9    8    9        window 0 is counted and passed over,
    before it     0    9    17       and window 1 goes on without its first 4
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamload.errors import DataError
from streamload.sampling.batching.batchers import Batcher, FillerBatcher, LastBatcher, batcher_for
from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.ordering import Ordering
from streamload.sampling.order.epoch_order import ItemRange
from streamload.sampling.order.items import NO_ITEMS
from streamload.sampling.order.step_order import leaving_order

_SAMPLED_BATCHES = 400
# In an endless run, a worker's share of a source may be empty for good. After so many empty windows
# in a row, each further one gives a filler, so that the other ranks are not kept waiting.
_EMPTY_WINDOWS = 256


class Interval(NamedTuple):
    epoch: int  # whose line it lies on; an endless run goes through one after another
    low: Fraction
    high: Fraction


class Window(NamedTuple):
    interval: Interval
    batches: list[np.ndarray]  # in the order in which they leave
    filtered: int
    begun: bool  # whether some of its batches were delivered before a resume
    # Items that earlier windows carried into this one or, once it has begun, that it carries on.
    held: np.ndarray
    dropped: int  # samples, by `drop_last` or since they fill no group


class WorkerWindows:
    """Windows are planned when they are asked for, and only their batch counts are kept."""

    def __init__(
        self,
        line_of: Callable[[int], ItemRange],
        cuts_of: Callable[[int], list[Fraction]],
        epoch: int,
        endless: bool,
        share: tuple[Fraction, Fraction],
        window_weight: float,
        budget: Budget,
        ordering: Ordering,
        phase: float,
    ) -> None:
        """The two functions give an epoch's line, and places on it where a window must end."""
        self.share, self._cuts_of = share, cuts_of
        self._line_of, self._budget, self._ordering, self._phase = line_of, budget, ordering, phase
        self._endless, self._empty_windows, self._unfilled_windows = endless, 0, 0
        self._coming = self._cut_share(
            itertools.count(epoch) if endless else [epoch], window_weight
        )
        self._filled: set[int] = set()  # the windows that give a filler
        self._intervals: list[Interval] = []
        self._batches_before = [0]  # each window that has been counted, and the one after those
        self._carried = [NO_ITEMS]  # into each of them

    def count(self, limit: float = math.inf) -> int:
        """The number of batches, or `limit` if there are more."""
        before = self._batches_before
        while before[-1] < limit and self._interval(len(before) - 1):
            self._batcher(len(before) - 1)
        return int(min(before[-1], limit))

    def after(self, skip: int) -> Iterator[Window]:
        """The windows that are left after `skip` batches. Those before are counted at once."""
        skip, before = self.count(skip), self._batches_before
        first = bisect_left(before, skip)
        is_within_window = before[first] > skip
        return self._windows(first - 1 if is_within_window else first, skip)

    def _windows(self, first: int, skip: int) -> Iterator[Window]:
        before = self._batches_before
        for number in itertools.count(first):
            if not (interval := self._interval(number)):
                return
            batcher, filtered = self._batcher(number)
            batches, done = batcher.batches(), max(skip - before[number], 0)
            order = leaving_order(before[number], len(batches), self._phase)[done:]
            yield Window(
                interval,
                [batches[at] for at in order],
                filtered=0 if done else filtered,
                begun=done > 0,
                held=batcher.over if done else self._carried[number],
                dropped=0 if done else batcher.dropped,
            )

    def expected_count(self, most_windows: float = math.inf) -> float:
        """Batches in one epoch's share, as its first windows let one expect."""
        before, windows = self._batches_before, 0
        while before[windows] < _SAMPLED_BATCHES and windows < most_windows:
            if not self._interval(windows):
                break
            if windows == len(before) - 1:
                self._batcher(windows)
            windows += 1
        covered = sum(interval.high - interval.low for interval in self._intervals[:windows])
        return before[windows] * float((self.share[1] - self.share[0]) / (covered or 1))

    def _batcher(self, number: int) -> tuple[Batcher, int]:
        """Plan a window, and note its count. The second value is its filtered samples."""
        (epoch, low, high), carried = self._intervals[number], self._carried[number]
        batcher: Batcher = LastBatcher(carried, self._budget)
        items, filtered = NO_ITEMS, 0
        if low < high:
            items, filtered = self._line_of(epoch).take(low, high)
            batcher = batcher_for(items, carried, self._budget, self._ordering)
        is_new = number == len(self._batches_before) - 1
        if is_new and self._endless:
            self._empty_windows = 0 if len(items) else self._empty_windows + 1
            if self._empty_windows > _EMPTY_WINDOWS:
                self._filled.add(number)
            if self._budget.group_size and len(items):
                self._check_groups_fill_batches(batcher)
        if number in self._filled:
            batcher = FillerBatcher(carried)
        if is_new:
            self._batches_before.append(self._batches_before[-1] + batcher.count)
            self._carried.append(batcher.over.copy())
        return batcher, filtered

    def _check_groups_fill_batches(self, batcher: Batcher) -> None:
        """An endless run would otherwise look for its next batch for ever."""
        self._unfilled_windows = 0 if batcher.count else self._unfilled_windows + 1
        if self._unfilled_windows > _EMPTY_WINDOWS:
            raise DataError(
                f"too few values of group_by fill a group of {self._budget.group_size} for a batch "
                f"of {self._budget.batch_size}; lower batch_size"
            )

    def _interval(self, number: int) -> Interval | None:
        missing = max(number + 1 - len(self._intervals), 0)
        self._intervals += itertools.islice(self._coming, missing)
        return self._intervals[number] if number < len(self._intervals) else None

    def _cut_share(self, epochs: Iterable[int], window_weight: float) -> Iterator[Interval]:
        start, end = self.share
        for epoch in epochs:
            for low, high in itertools.pairwise([start, *self._cuts_of(epoch), end]):
                count = math.ceil(self._line_of(epoch).weight(low, high) / Fraction(window_weight))
                for at in range(count):
                    width = (high - low) / count
                    yield Interval(epoch, low + at * width, low + (at + 1) * width)
        yield Interval(epoch, end, end)  # an empty window, for what is over at the end


def shared_in_turn(windows: Iterable[Window], first: int, every: int) -> Iterator[Window]:
    """Windows that several workers share, with one's batches: every `every`th from `first` on."""
    is_counting = first == 0
    for window in windows:
        own = window._replace(batches=window.batches[first::every])
        yield own if is_counting else own._replace(filtered=0, dropped=0)
        first = (first - len(window.batches)) % every
