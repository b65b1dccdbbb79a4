r"""How a state of version 1 resumes on another layout. Its batches must never change.

Each old worker leaves the undelivered batches of the window that it was in, and the windows after
that. These pieces are laid end to end, and the new layout divides them like any other line.
Each line refers to the one before it, so the cost grows quickly with the number of changes.

    two old workers      |#####xx.......|######x.......|     # delivered
                               \________\     /_______/      x left of a window
    three new workers          |xx...|....x.|......|          . not yet opened
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from streamload.sampling.backlog import Undelivered
from streamload.sampling.epoch_order import ItemRange, SourceQuota, Taken, gather
from streamload.sampling.history import Stage
from streamload.sampling.items import SOURCE
from streamload.sampling.layout import PlanData
from streamload.sampling.plan import WHOLE, LinePlan, Lines
from streamload.sampling.windows import Window

_FRAMES_A_STAGE = 25  # on Python's stack
# The remainders of so many old ranks are measured and divided exactly. Such sets of ranks are taken
# to have equal remainders, as they started equal and ran the same steps. A worker thus replans only
# a few old ranks, however many there were.
_RANKS_MEASURED = 8


class Piece(NamedTuple):
    line: ItemRange
    low: Fraction
    high: Fraction


class Version1Plan(LinePlan):
    """The last of these stages, which all have one mix."""

    def __init__(self, data: PlanData, epoch: int, stages: Sequence[Stage]) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 500 + _FRAMES_A_STAGE * len(stages)))
        super().__init__(data, epoch, stages[-1])
        self._before = Version1Plan(data, epoch, stages[:-1]) if len(stages) > 1 else None
        self._current_window = cache(self._find_current_window)

    @cached_property
    def paces(self) -> list[float]:
        return self._before.paces if self.data.endless and self._before else super().paces

    def lines_of(self, quota: SourceQuota) -> Lines:
        group = next(at for at, quotas in enumerate(self.groups) if quota in quotas)
        return lambda epoch: _OneSource(self._line(group, epoch), quota, self.groups[group])

    def pieces_left_by(self, group: int, epoch: int, rank: int) -> list[Piece]:
        """What a rank had not delivered of an epoch's line when this stage ended."""
        pieces = []
        for worker in range(self.layout.workers):
            window = self._current_window(group, rank, worker)
            low, high = self.layout.share(rank, worker)
            if window is None or epoch < window.interval.epoch:
                continue
            if epoch == window.interval.epoch:
                low = window.interval.high if window.begun else window.interval.low
                items = np.concatenate([*window.batches, window.held])
                pieces.append(Piece(Undelivered(items, self.layout.budget), *WHOLE))
            pieces.append(Piece(self._line(group, epoch), low, high))
        return pieces

    def _make_line(self, group: int, epoch: int) -> ItemRange:
        if before := self._before:
            return Remainder(before.layout.ranks, partial(before.pieces_left_by, group, epoch))
        return super()._make_line(group, epoch)

    def _find_current_window(self, group: int, rank: int, worker: int) -> Window | None:
        """The window that a worker was in or about to open. Only a begun one keeps its batches."""
        window = next(self.windows(group, rank, worker), None)
        return window if window is None or window.begun else window._replace(batches=[])


class _OneSource(NamedTuple):
    """One source's items on a line that it shares with the rest of its batch group."""

    line: ItemRange
    quota: SourceQuota
    group: Sequence[SourceQuota]

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return self.line.weight(low, high) * self.quota.weight / sum(q.weight for q in self.group)

    def take(self, low: Fraction, high: Fraction) -> Taken:
        items, filtered = self.line.take(low, high)
        counts_filtered = self.quota is self.group[0]
        return Taken(items[items[:, SOURCE] == self.quota.number], filtered * counts_filtered)


class Remainder:
    """The pieces that `ranks` old ranks left, end to end."""

    def __init__(self, ranks: int, pieces_of: Callable[[int], list[Piece]]) -> None:
        self._ranks, self._pieces_of = ranks, pieces_of
        self._measured: dict[int, list[tuple[Piece, Fraction, Fraction]]] = {}

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return sum((line.weight(a, b) for line, a, b in self._within(low, high)), Fraction(0))

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return gather([line.take(a, b) for line, a, b in self._within(low, high)])

    def _within(self, low: Fraction, high: Fraction) -> Iterator[Piece]:
        """The parts of old lines that make up an interval of the new one."""
        first = int(low * self._ranks / _RANKS_MEASURED) * _RANKS_MEASURED
        for first_rank in range(first, math.ceil(high * self._ranks), _RANKS_MEASURED):
            for piece, begin, end in self._measure(first_rank):
                if begin < high and low < end:
                    scale = (piece.high - piece.low) / (end - begin)
                    a = piece.low + (max(low, begin) - begin) * scale
                    b = piece.low + (min(high, end) - begin) * scale
                    yield Piece(piece.line, a, b)

    def _measure(self, first_rank: int) -> list[tuple[Piece, Fraction, Fraction]]:
        """The pieces of a set of ranks, each with its interval of the new line."""
        if first_rank not in self._measured:
            ranks = range(first_rank, min(first_rank + _RANKS_MEASURED, self._ranks))
            pieces = [piece for rank in ranks for piece in self._pieces_of(rank)]
            sizes = [math.ceil(line.weight(low, high)) for line, low, high in pieces]
            start = Fraction(first_rank, self._ranks)
            scale = Fraction(len(ranks), self._ranks * max(sum(sizes), 1))
            edges = [start + at * scale for at in itertools.accumulate(sizes, initial=0)]
            spans = zip(pieces, edges, edges[1:])
            self._measured[first_rank] = [span for span in spans if span[1] < span[2]]
        return self._measured[first_rank]
