"""What is left of an epoch when the layout changes, as a pool that the new layout shares out like any other."""

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamload.sampling.items import LENGTH, NO_ITEMS, Table
from streamload.sampling.tape import Pool, Taken, gather, place

# The remainders of so many old ranks are measured and shared out exactly. Groups are taken to have equal remainders,
# as they started equal and ran the same steps. A worker thus replans a few old ranks, however many there were.
GROUP = 8


class Piece(NamedTuple):
    pool: Pool
    low: Fraction
    high: Fraction


class Leftover:
    """The pool of the items of a window that had not been delivered."""

    def __init__(self, batches: list[np.ndarray]) -> None:
        items = np.concatenate([NO_ITEMS, *batches])
        self._size = int(items[:, LENGTH].sum())
        self._placed = place(Table(items, items[:, LENGTH], np.empty(0, np.int64)), self._size)

    def span(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * self._size

    def take(self, low: Fraction, high: Fraction) -> Taken:
        first, last = self._placed.positions.searchsorted((int(low * self._size), int(high * self._size)))
        return Taken(self._placed.items[first:last], 0)


class Remainder:
    """The old ranks' unfinished pieces, end to end."""

    def __init__(self, ranks: int, pieces_of: Callable[[int], list[Piece]]) -> None:
        self._ranks, self._pieces_of = ranks, pieces_of
        self._groups: dict[int, list[tuple[Piece, Fraction, Fraction]]] = {}

    def span(self, low: Fraction, high: Fraction) -> Fraction:
        return sum((pool.span(a, b) for pool, a, b in self._within(low, high)), Fraction(0))

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return gather([pool.take(a, b) for pool, a, b in self._within(low, high)])

    def _within(self, low: Fraction, high: Fraction) -> Iterator[Piece]:
        for group in range(int(low * self._ranks / GROUP), math.ceil(high * self._ranks / GROUP)):
            for piece, begin, end in self._group(group):
                if begin < high and low < end:
                    scale = (piece.high - piece.low) / (end - begin)
                    a, b = (piece.low + (at - begin) * scale for at in (max(low, begin), min(high, end)))
                    yield Piece(piece.pool, a, b)

    def _group(self, group: int) -> list[tuple[Piece, Fraction, Fraction]]:
        """A group's pieces, each with its stretch of the new line."""
        if group not in self._groups:
            ranks = range(group * GROUP, min((group + 1) * GROUP, self._ranks))
            pieces = [piece for rank in ranks for piece in self._pieces_of(rank)]
            sizes = [math.ceil(pool.span(low, high)) for pool, low, high in pieces]
            scale = Fraction(len(ranks), self._ranks * max(sum(sizes), 1))
            edges = [Fraction(ranks[0], self._ranks) + at * scale for at in itertools.accumulate(sizes, initial=0)]
            self._groups[group] = [entry for entry in zip(pieces, edges, edges[1:]) if entry[1] < entry[2]]
        return self._groups[group]
