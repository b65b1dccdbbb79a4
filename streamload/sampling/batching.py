"""Cutting a window of items into batches, and choosing the order in which they leave."""

from collections.abc import Callable

import msgspec
import numpy as np

from streamload.hashing import uniform
from streamload.sampling.items import KEY, LENGTH, TOKENS
from streamload.shards.index import MICROS

_JITTER = 0.2  # how far an item may move in the sorted order, in batches,
_MIN_JITTER = 3.0  # and at least in places
_GOLDEN = 0.6180339887498949
_INDEX_BITS = 24


class Budget(msgspec.Struct, frozen=True, array_like=True):
    """The limits on one batch."""

    max_duration: float
    max_items: int | None = None
    max_tokens: int | None = None
    quadratic_duration: float | None = None

    @property
    def micros(self) -> int:
        return int(self.max_duration * MICROS + 1e-3)

    def capacity(self, length: np.ndarray) -> np.ndarray:
        """How many items a batch may hold when its longest has this length. Not rounded down."""
        cost = length * (1 + length / (self.quadratic_duration * MICROS)) if self.quadratic_duration else length
        return np.minimum(self.micros / np.maximum(cost, 1), self.max_items or np.inf)


class Cutter:
    """A window sorted from long to short, and the fewest batches that it can be cut into."""

    def __init__(self, items: np.ndarray, budget: Budget, shuffle: bool) -> None:
        order = _stable_order(items[:, KEY]) if shuffle else np.arange(len(items))
        order = order[_stable_order(items[:, LENGTH][order])][::-1]
        if shuffle:
            reach = np.clip(_JITTER * budget.capacity(items[:, LENGTH][order]), _MIN_JITTER, _JITTER * 256)
            moved = np.arange(len(order)) + reach * (items[:, KEY][order] & 0xFFFF) / 0x10000
            order = order[_stable_order((moved * 256).astype(np.int64))]
        self._items, self._order = items, order
        longest = np.maximum.accumulate(items[:, LENGTH][order][::-1])[::-1]  # from each place on
        self._capacity = budget.capacity(longest).item
        self._max_tokens = budget.max_tokens
        self._tokens = items[:, TOKENS][order]
        self.count = len(self._bounds(lambda _: 1.0)) - 1

    def batches(self) -> list[np.ndarray]:
        """`count` batches of even cost, longest first: the budget is lowered until no slack is left for a runt."""
        if not self.count:
            return []
        low, high = 0.0, 1.0
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (low, middle) if self._fits(middle, middle, 0) else (middle, high)
        # Batch sizes are whole numbers, so slack can remain. Give the higher budget to as few batches as need it.
        few, enough = -1, self.count
        while enough - few > 1:
            split = (few + enough) // 2
            few, enough = (few, split) if self._fits(low, high, split) else (split, enough)
        bounds = self._bounds(lambda batch: high if batch < enough else low)
        return np.split(self._items[self._order], bounds[1:-1])

    def _fits(self, low: float, high: float, split: int) -> bool:
        return self._bounds(lambda batch: high if batch < split else low, self.count)[-1] == len(self._order)

    def _bounds(self, share: Callable[[int], float], limit: int = 1 << 62) -> list[int]:
        """Fill each batch up to its share of the budget. No other cut needs fewer batches."""
        bounds, at, total = [0], 0, len(self._order)
        while at < total and len(bounds) <= limit:
            scale = share(len(bounds) - 1)
            size = int(self._capacity(at) * scale)
            if self._max_tokens:
                most = np.maximum.accumulate(self._tokens[at : at + size])
                size = int(np.searchsorted(most * np.arange(1, len(most) + 1), self._max_tokens * scale, "right"))
            at = min(at + max(size, 1), total)
            bounds.append(at)
        return bounds


def leaving_order(first: int, count: int, phase: float) -> np.ndarray:
    """Which of a window's `count` batches, sorted by length, leaves at each step from `first` on.

    Each step has a number in [0, 1) that all ranks share, and takes the batch at that quantile. Consecutive steps'
    numbers differ by the golden ratio, so any run of them covers the range evenly, and ranks meet batches of like
    length even where their windows start at different steps.
    """
    numbers = (phase + np.arange(first, first + count) * _GOLDEN) % 1
    return np.argsort(np.argsort(numbers, kind="stable"))


def worker_phase(worker: int, workers: int, *seed: int | str) -> float:
    """Where a worker's numbers start. A rank's workers are staggered, so their turns cover all lengths too."""
    return float(uniform(np.zeros(1), "order", *seed)[0]) + stagger(worker, workers)


def stagger(worker: int, workers: int) -> float:
    """Evenly spaced numbers between 0 and 1, far apart for workers whose turns are adjacent."""
    return (sum(other * _GOLDEN % 1 < worker * _GOLDEN % 1 for other in range(workers)) + 0.5) / workers


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2**39, several times faster than numpy's."""
    if len(keys) >> _INDEX_BITS:
        return np.argsort(keys, kind="stable")
    return np.sort(keys << _INDEX_BITS | np.arange(len(keys))) & (1 << _INDEX_BITS) - 1
