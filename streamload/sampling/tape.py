"""An epoch as a line from 0 to 1, any stretch of which can be turned into items without looking at the rest.

A source is an endless tape: its shards end to end in a shuffled order, then again in another. Each epoch takes the
next length of tape. That length is folded into lanes, which run side by side:

    lane 0  |--------====--------------------|
    lane 1  |--------====--------------------|     ==== is one window: a run of neighbouring
    lane 2  |--------====--------------------|          samples from each of many shards
            0       consumer 1 ->            1

An item belongs to the stretch that holds its middle, so stretches that tile the line share out every item once.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from streamload.hashing import digest, permutation
from streamload.sampling.items import NO_ITEMS, Table


class Placed(NamedTuple):
    """A table with its items' and rejected samples' positions inside the shard."""

    items: np.ndarray
    positions: np.ndarray
    dropped: np.ndarray


def place(table: Table, weight: int) -> Placed:
    """Spread the items over a shard's weight, which may be only an estimate of their audio time."""
    edges = np.append(0, np.cumsum(table.audio))
    scale = weight / max(int(edges[-1]), 1)
    middles, dropped = (edges[:-1] + edges[1:]) / 2, edges[table.dropped]
    return Placed(table.items, *(np.minimum((at * scale).astype(np.int64), weight - 1) for at in (middles, dropped)))


class Source(Protocol):
    @property
    def weights(self) -> np.ndarray:
        """Each shard's length on the tape, in microseconds and at least 1."""

    def placed(self, wanted: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Placed]:
        """The items of each (shard, pass)."""


class Taken(NamedTuple):
    items: np.ndarray
    dropped: int  # samples that filters rejected in the same stretch


def gather(parts: Sequence[Taken]) -> Taken:
    return Taken(np.concatenate([NO_ITEMS, *(part.items for part in parts)]), sum(part.dropped for part in parts))


class Pool(Protocol):
    """Items laid out on the line from 0 to 1."""

    def span(self, low: Fraction, high: Fraction) -> Fraction:
        """Microseconds of audio in a stretch."""

    def take(self, low: Fraction, high: Fraction) -> Taken: ...


class Strand(NamedTuple):
    """One source's part in every epoch."""

    source: Source
    number: int
    size: int  # microseconds in one pass: the sum of the weights
    length: int  # microseconds of tape per epoch
    lanes: int


class Tape:
    """The pool of one whole epoch. Every stretch of it holds the strands in the proportion of their lengths."""

    def __init__(self, strands: Sequence[Strand], epoch: int, seed: int | None) -> None:
        self._strands, self._epoch, self._seed = strands, epoch, seed
        self._orders: dict[int, tuple[int, np.ndarray, np.ndarray]] = {}

    def span(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * sum(strand.length for strand in self._strands)

    def take(self, low: Fraction, high: Fraction) -> Taken:
        parts = []
        for strand in self._strands:
            runs = list(self._runs(strand, int(low * strand.length), int(high * strand.length)))
            tables = strand.source.placed(list(dict.fromkeys(key for key, _, _ in runs)))
            for key, begin, end in runs:
                table = tables[key]
                first, last = table.positions.searchsorted((begin, end))
                before, after = table.dropped.searchsorted((begin, end)) if len(table.dropped) else (0, 0)
                parts.append(Taken(table.items[first:last], int(after - before)))
        return gather(parts)

    def _runs(self, strand: Strand, begin: int, end: int) -> Iterator[tuple[tuple[int, int], int, int]]:
        """((shard, pass), from, to) for microseconds `begin` to `end` of the strand's epoch."""
        start = self._epoch * strand.length
        size = strand.size
        for lap in range((start + begin) // size, -(-(start + end) // size)):
            order, edges = self._shard_order(strand, lap)
            # This epoch's part of the pass, and the stretch wanted of that part.
            first, last = max(start - lap * size, 0), min(start + strand.length - lap * size, size)
            low, high = (min(max(start + at - lap * size, first), last) - first for at in (begin, end))
            for left, right in self._lanes(strand, lap, first, last - first, low, high):
                at = int(edges.searchsorted(left, "right")) - 1
                while at < len(order) and (edge := edges.item(at)) < right:
                    yield (order.item(at), lap), left - edge, right - edge
                    at += 1

    def _shard_order(self, strand: Strand, lap: int) -> tuple[np.ndarray, np.ndarray]:
        """The shards of one pass in their order, and the edges between them."""
        if self._orders.get(strand.number, (-1,))[0] != lap:
            count, seed = len(strand.source.weights), self._seed
            order = np.arange(count) if seed is None else permutation(count, "shards", seed, strand.number, lap)
            self._orders[strand.number] = lap, order, np.append(0, np.cumsum(strand.source.weights[order]))
        return self._orders[strand.number][1:]

    def _lanes(self, strand: Strand, lap: int, first: int, size: int, low: int, high: int) -> Iterator[tuple[int, int]]:
        for lane in range(strand.lanes):
            begin = size * lane // strand.lanes
            width = size * (lane + 1) // strand.lanes - begin
            left, right = low * width // size, high * width // size
            if left == right:
                continue
            # Each lane is a ring that starts at a random place, so that lanes meet differently in each epoch.
            turn = 0 if self._seed is None else digest("lane", self._seed, strand.number, lap, first, lane) % width
            origin = first + begin
            for shift in (turn, turn - width):
                if (a := max(left + shift, 0)) < (b := min(right + shift, width)):
                    yield origin + a, origin + b
