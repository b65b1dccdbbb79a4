r"""What workers have left of one source, and how other workers divide it.

A worker leaves the undelivered items of the window that it was in, and the part of its share that
it has not opened. These pieces lie in layers, two for each pass over the source, which are served
in order. New workers get an equal part of each layer:

    two old workers      |#####xx.......|######xxxx....|      # delivered
                                                              x left of a window
    three new workers    |xx....|xx....|xx...|                . not yet opened

Pieces refer to the first lines directly, so a backlog is no deeper after many changes than after
one. In an endless run, the pieces are followed by a tail: the same share of every later epoch.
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


class Layer(NamedTuple):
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


class Piece(NamedTuple):
    layer: Layer
    span: LineSpan
    begin: int  # in the span's units
    end: int

    def take(self) -> Taken:
        line, low, high, size = self.span
        unit = (high - low) / size
        return line.take(low + self.begin * unit, low + self.end * unit)


def opened_piece(items: np.ndarray, budget: Budget, source_pass: int) -> Piece:
    line = Undelivered(items, budget)
    span = LineSpan(line, *WHOLE, int(line.weight(*WHOLE)))
    return Piece(Layer(source_pass, False), span, 0, span.size)


def unopened_pieces(line: SourceLine, low: Fraction = WHOLE[0], size: int = 0) -> list[Piece]:
    """A line from `low` on, with a piece for each pass. It is measured, unless `size` is given."""
    span = LineSpan(line, low, WHOLE[1], size or math.ceil(line.weight(low, WHOLE[1])))
    if not span.size:
        return []
    starts, numbers = zip(*line.passes())
    edges = [int(max(start - low, 0) / (1 - low) * span.size) for start in starts] + [span.size]
    return [
        Piece(Layer(n, True), span, a, b) for n, a, b in zip(numbers, edges, edges[1:]) if a < b
    ]


class Tail(NamedTuple):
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

    def between(self, begin: int, end: int) -> list[Piece]:
        size, pieces = self.size, []
        for nth in range(begin // size, -(-end // size)) if begin < end else ():
            line = self.line_of(self.first + nth, (self.low, self.high))
            epoch = Backlog(unopened_pieces(line, size=size))
            pieces += epoch.between(max(begin - nth * size, 0), min(end - nth * size, size))
        return pieces


class Backlog:
    """Pieces end to end, layer after layer. Positions are weights."""

    def __init__(self, pieces: Iterable[Piece] = (), tail: Tail | None = None) -> None:
        self.pieces = sorted((p for p in pieces if p.begin < p.end), key=attrgetter("layer"))
        self._edges = list(itertools.accumulate((p.end - p.begin for p in self.pieces), initial=0))
        self.size, self.tail = self._edges[-1], tail

    def between(self, begin: int, end: int) -> list[Piece]:
        pieces = []
        for at in range(bisect_right(self._edges, begin) - 1, len(self.pieces)):
            piece, left, right = self.pieces[at], self._edges[at], self._edges[at + 1]
            if left >= end:
                break
            first = piece.begin + max(begin - left, 0)
            last = piece.end - max(right - end, 0)
            pieces.append(Piece(piece.layer, piece.span, first, last))
        if self.tail and end > self.size:
            pieces += self.tail.between(max(begin - self.size, 0), end - self.size)
        return pieces

    def after(self, position: int) -> "Backlog":
        """What is left once all before `position` has been taken."""
        if not self.tail or position <= self.size:
            return Backlog(self.between(position, self.size), self.tail)
        begun = -(-(position - self.size) // self.tail.size)  # epochs of the tail
        pieces = self.between(position, self.size + begun * self.tail.size)
        return Backlog(pieces, self.tail._replace(first=self.tail.first + begun))

    def part(self, low: Fraction, high: Fraction) -> "Backlog":
        """The same interval of each layer, and of the tail."""
        pieces, begin = [], 0
        for _, layer in itertools.groupby(self.pieces, attrgetter("layer")):
            size = sum(piece.end - piece.begin for piece in layer)
            pieces += self.between(begin + int(low * size), begin + int(high * size))
            begin += size
        if tail := self.tail:
            width = tail.high - tail.low
            tail = tail._replace(low=tail.low + low * width, high=tail.low + high * width)
        return Backlog(pieces, tail)


def joined(neighbours: Sequence[Backlog]) -> Backlog:
    """One backlog for adjacent shares. Its tail starts at the first epoch that none has begun."""
    pieces = [piece for backlog in neighbours for piece in backlog.pieces]
    if not (tails := [backlog.tail for backlog in neighbours if backlog.tail]):
        return Backlog(pieces)
    first = max(tail.first for tail in tails)
    for tail in tails:
        pieces += tail.between(0, (first - tail.first) * tail.size)
    return Backlog(pieces, tails[0]._replace(first=first, high=tails[-1].high))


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
