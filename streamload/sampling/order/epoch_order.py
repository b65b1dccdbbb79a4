"""An epoch as a line from 0 to 1. Any interval of it gives its items, without a look at the rest.

A source's shards are shuffled and laid end to end, measured by weight. Pass after pass follows,
each in a new order, and every epoch takes its quota from there. The quota is cut into dozens of
stripes that are read side by side, so that a worker's buffer mixes many shards. With six shards in
the order D A F B E C, three stripes and two workers:

    stripe 0   | D D D D | A A A A |
    stripe 1   | F F F F | B B B B |       worker 0 reads D, F and E side by side
    stripe 2   | E E E E | C C C C |       worker 1 reads A, B and C
               0        1/2        1

The cuts need not fall between shards. An item belongs to the interval that holds its middle, so
intervals that tile the line give every item exactly once.

A source that is drawn more than once in an epoch has several passes in its quota. A worker then has
its share of each, one after the other, so that all finish a pass before they start the next.
"""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from streamload.hashing import digest, permutation
from streamload.sampling.order.items import KEY, NO_ITEMS, PASS, ShardItems

ShardPass = tuple[int, int]  # a shard's number, and the number of a pass over its source
Run = tuple[ShardPass, int, int]  # with two positions inside the shard
Share = tuple[Fraction, Fraction]
WHOLE = Fraction(0), Fraction(1)
_SEPARATE_PASSES = 8  # in an epoch; any further ones are shared out as one stretch


class Taken(NamedTuple):
    items: np.ndarray
    filtered: int  # samples that filters rejected in the same interval


def gather(parts: Sequence[Taken]) -> Taken:
    items = np.concatenate([NO_ITEMS, *(part.items for part in parts)])
    return Taken(items, sum(part.filtered for part in parts))


class PlacedItems:
    """A shard's items, spread over its weight, which may be only an estimate of theirs."""

    def __init__(self, shard: ShardItems, weight: int) -> None:
        edges = np.append(0, np.cumsum(shard.weights))
        scale = weight / max(int(edges[-1]), 1)
        self.items = shard.items
        self._middles, self._filtered = (
            np.minimum((positions * scale).astype(np.int64), weight - 1)
            for positions in ((edges[:-1] + edges[1:]) / 2, edges[shard.filtered])
        )

    def between(self, begin: int, end: int) -> Taken:
        first, last = self._middles.searchsorted((begin, end))
        before, after = self._filtered.searchsorted((begin, end)) if len(self._filtered) else (0, 0)
        return Taken(self.items[first:last], int(after - before))


class WeightedShards(Protocol):
    """What the planner asks of a shard set."""

    @property
    def weights(self) -> np.ndarray:
        """Each shard's weight, as `budget.py` defines it. It is at least 1."""

    def placed(self, wanted: Sequence[ShardPass]) -> dict[ShardPass, PlacedItems]: ...

    def whole_passes(self, passes: range) -> Taken:
        """All items of these passes: pass by pass, and within each, shard by shard."""


class SourceQuota(NamedTuple):
    """One source's part in every epoch."""

    shards: WeightedShards
    number: int  # of the source, in its mix
    weight: int  # in an epoch
    bytes_per_weight: float
    items_per_weight: float
    start: int = 0  # where epoch 0 begins in the source's passes; a change of the mix moves it

    @property
    def pass_size(self) -> int:
        return int(self.shards.weights.sum())


class ItemRange(Protocol):
    """Items laid out on the line from 0 to 1."""

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        """The weight of an interval."""

    def take(self, low: Fraction, high: Fraction) -> Taken: ...


class SourceLine(ItemRange, Protocol):
    """A line with the items of one source."""

    def passes(self) -> list[tuple[Fraction, int]]:
        """Where each pass over the source starts on this line, and its number."""


class EpochOrder:
    """Sources' lines side by side. Every interval holds them in the ratio of their quotas."""

    def __init__(self, sources: Sequence["SourceOrder"]) -> None:
        self._sources = sources

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * sum(source.size for source in self._sources)

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return gather([part for source in self._sources for part in source.parts(low, high)])


class SourceOrder:
    """One source's part of an epoch, or a share of that, as a line. Positions are weights."""

    def __init__(
        self, quota: SourceQuota, stripes: int, seed: int | None, epoch: int, share: Share = WHOLE
    ) -> None:
        self._quota, self._stripes, self._seed, self._share = quota, stripes, seed, share
        self._start, self._pass_size = quota.start + epoch * quota.weight, quota.pass_size
        self.size = (share[1] - share[0]) * quota.weight
        second = self._pass_size - self._start % self._pass_size
        self._pass_starts = [0, *range(second, quota.weight, self._pass_size)[:_SEPARATE_PASSES]]
        self._ordered_pass: int | None = None

    def weight(self, low: Fraction, high: Fraction) -> Fraction:
        return (high - low) * self.size

    def passes(self) -> list[tuple[Fraction, int]]:
        starts = enumerate(self._pass_starts, self._start // self._pass_size)
        return [(Fraction(start, self._quota.weight), number) for number, start in starts]

    def take(self, low: Fraction, high: Fraction) -> Taken:
        return gather(self.parts(low, high))

    def parts(self, low: Fraction, high: Fraction) -> list[Taken]:
        runs = [run for stretch in self._stretches(low, high) for run in self._contents(*stretch)]
        wanted = dict.fromkeys(run[0] for run in runs if not isinstance(run, Taken))
        shards = self._quota.shards.placed(list(wanted))
        return [run if isinstance(run, Taken) else shards[run[0]].between(*run[1:]) for run in runs]

    def _contents(self, begin: int, end: int) -> list[Run | Taken]:
        """A window may hold thousands of passes over a tiny source, so these are taken at once.

        Their items are then not in the order of the stripes. That changes no batch, since a
        shuffled window is first sorted by KEY, unless two items of a pass have the same.
        """
        size, start = self._pass_size, self._start
        whole = range(-(-(start + begin) // size), (start + end) // size)
        if len(whole) > 1:
            taken = self._quota.shards.whole_passes(whole)
            keys = np.sort(taken.items[:, PASS] << 32 ^ taken.items[:, KEY])
            if np.diff(keys).all():
                before = self._runs(begin, whole.start * size - start)
                return [*before, taken, *self._runs(whole.stop * size - start, end)]
        return list(self._runs(begin, end))

    def _stretches(self, low: Fraction, high: Fraction) -> Iterator[tuple[int, int]]:
        """Where an interval of this line lies in the quota: within the share of each pass."""
        weight, (share_low, share_high) = self._quota.weight, self._share
        starts = [0] if self._share == WHOLE else self._pass_starts
        for first, last in itertools.pairwise([*starts, weight]):
            begin, end = max(low * weight, first), min(high * weight, last)
            if begin < end:
                start, scale = first + share_low * (last - first), share_high - share_low
                yield int(start + (begin - first) * scale), int(start + (end - first) * scale)

    def _runs(self, begin: int, end: int) -> Iterator[Run]:
        """The shards that an interval of the quota touches, each with the positions inside it."""
        size = self._pass_size
        for source_pass in range((self._start + begin) // size, -(-(self._start + end) // size)):
            order, edges = self._shard_order(source_pass)
            # The epoch has `first` to `last` of this pass. Of that, `low` to `high` is wanted.
            start = self._start - source_pass * size
            first, last = max(start, 0), min(start + self._quota.weight, size)
            low, high = (min(max(start + at, first), last) - first for at in (begin, end))
            for left, right in self._in_stripes(source_pass, first, last - first, low, high):
                at = int(edges.searchsorted(left, "right")) - 1
                while at < len(order) and (edge := edges.item(at)) < right:
                    yield (order.item(at), source_pass), left - edge, right - edge
                    at += 1

    def _shard_order(self, source_pass: int) -> tuple[np.ndarray, np.ndarray]:
        """The shards of one pass in their order, and the edges between them."""
        if self._ordered_pass != source_pass:
            weights, number = self._quota.shards.weights, self._quota.number
            order = np.arange(len(weights))
            if self._seed is not None:
                order = permutation(len(weights), "shards", self._seed, number, source_pass)
            self._ordered_pass = source_pass
            self._order = order, np.append(0, np.cumsum(weights[order]))
        return self._order

    def _in_stripes(
        self, source_pass: int, first: int, size: int, low: int, high: int
    ) -> Iterator[tuple[int, int]]:
        """Cut the weight `size` from `first` into stripes, and give the same share of each."""
        for stripe in range(self._stripes):
            begin = size * stripe // self._stripes
            width = size * (stripe + 1) // self._stripes - begin
            left, right = low * width // size, high * width // size
            if left == right:
                continue
            # A stripe is a ring with a random start, so stripes meet differently in each epoch.
            turn = 0
            if self._seed is not None:
                salt = "lane", self._seed, self._quota.number, source_pass, first, stripe
                turn = digest(*salt) % width
            for shift in (turn, turn - width):
                if (a := max(left + shift, 0)) < (b := min(right + shift, width)):
                    yield first + begin + a, first + begin + b
