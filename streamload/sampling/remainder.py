r"""What is left of an epoch when the layout changes, as a new line from 0 to 1.

Each old worker leaves the undelivered batches of the window that it was in, and the windows after
that. These pieces are laid end to end, and the new layout divides them like any other line:

    two old workers      |#####xx.......|######x.......|     # delivered
                               \________\     /_______/      x left of a window
    three new workers          |xx...|....x.|......|          . not yet opened
"""

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamload.sampling.budget import Budget
from streamload.sampling.epoch_order import ItemRange, PlacedItems, Taken, gather
from streamload.sampling.items import LENGTH, NO_ITEMS, ShardItems

# The remainders of so many old ranks are measured and divided exactly. Such sets of ranks are taken
# to have equal remainders, as they started equal and ran the same steps. A worker thus replans only
# a few old ranks, however many there were.
_RANKS_MEASURED = 8


class Piece(NamedTuple):
    line: ItemRange
    low: Fraction
    high: Fraction


class Undelivered:
    """The items that are left of a window, as a line of their own."""

    def __init__(self, batches: list[np.ndarray], budget: Budget) -> None:
        items = np.concatenate([NO_ITEMS, *batches])
        weights = budget.weigh(items, items[:, LENGTH])
        self._size, none_filtered = int(weights.sum()), np.empty(0, np.int64)
        self._placed = PlacedItems(ShardItems(items, weights, none_filtered), self._size)

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * self._size

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return self._placed.between(int(low * self._size), int(high * self._size))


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
