"""One consumer's batches: its stretch of a pool, cut into windows, each window cut into batches."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamload.sampling.batching import Budget, Cutter, leaving_order
from streamload.sampling.tape import Pool

_SAMPLED_BATCHES = 400


class Stretch(NamedTuple):
    round: int  # the epoch whose pool this lies in; an endless run goes through one after another
    low: Fraction
    high: Fraction


class Window(NamedTuple):
    stretch: Stretch
    batches: list[np.ndarray]  # in the order in which they leave
    dropped: int
    begun: bool = False  # whether some of its batches were delivered before a resume


class Stream:
    """Nothing carries over between windows, so any of them can be planned knowing only how many batches came before."""

    def __init__(
        self,
        pool: Callable[[int], Pool],
        rounds: Iterable[int],
        share: tuple[Fraction, Fraction],
        window_micros: float,
        budget: Budget,
        shuffle: bool,
        phase: float,
    ) -> None:
        self.share = share
        self._pool, self._budget, self._shuffle, self._phase = pool, budget, shuffle, phase
        self._unseen = self._stretches(rounds, window_micros)
        self._seen: list[Stretch] = []
        self._starts = [0]  # batches before each window that has been counted

    def count(self, limit: float = math.inf) -> int:
        """The number of batches, or `limit` if there are more."""
        while self._starts[-1] < limit and (stretch := self._stretch(len(self._starts) - 1)):
            self._starts.append(self._starts[-1] + self._cut(stretch)[0].count)
        return int(min(self._starts[-1], limit))

    def windows(self, skip: int = 0) -> Iterator[Window]:
        """The windows that are left after `skip` batches."""
        skip = self.count(skip)
        first = bisect_left(self._starts, skip)
        for number in itertools.count(first - (self._starts[first] > skip)):
            if not (stretch := self._stretch(number)):
                return
            cutter, dropped = self._cut(stretch)
            if number == len(self._starts) - 1:
                self._starts.append(self._starts[-1] + cutter.count)
            batches, before = cutter.batches(), self._starts[number]
            order = leaving_order(before, len(batches), self._phase)[max(skip - before, 0) :]
            yield Window(stretch, [batches[at] for at in order], dropped * (before >= skip), before < skip)

    def density(self) -> float:
        """Batches for the whole share, as the first windows let one expect."""
        self.count(_SAMPLED_BATCHES)
        windows = min(bisect_left(self._starts, _SAMPLED_BATCHES), len(self._starts) - 1)
        covered = sum(stretch.high - stretch.low for stretch in self._seen[:windows])
        return self._starts[windows] * float((self.share[1] - self.share[0]) / (covered or 1))

    def _cut(self, stretch: Stretch) -> tuple[Cutter, int]:
        items, dropped = self._pool(stretch.round).take(stretch.low, stretch.high)
        return Cutter(items, self._budget, self._shuffle), dropped

    def _stretch(self, number: int) -> Stretch | None:
        self._seen += itertools.islice(self._unseen, max(number + 1 - len(self._seen), 0))
        return self._seen[number] if number < len(self._seen) else None

    def _stretches(self, rounds: Iterable[int], window_micros: float) -> Iterator[Stretch]:
        low, high = self.share
        for number in rounds:
            count = math.ceil(self._pool(number).span(low, high) / Fraction(window_micros))
            for at in range(count):
                yield Stretch(number, low + (high - low) * at / count, low + (high - low) * (at + 1) / count)
