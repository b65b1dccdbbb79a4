"""Cutting a window of items into batches.

The window is sorted from long to short, with a little jitter so that neighbours change between
epochs. It is cut into the fewest batches that the budget allows, and these are then evened out.
With a budget of 12 s, where a batch costs its size times its longest item:

    seconds       6  5 | 3  3  3  3 | 3         filled to the brim: 12, 12, and a runt of 3
    evened out    6  5 | 3  3  3 | 3  3         as many batches: 12, 9 and 6
"""

from collections.abc import Callable

import msgspec
import numpy as np

from streamload.sampling.items import KEY, LENGTH, TOKENS
from streamload.units import MICROS

_JITTER = 0.2  # how far an item may move in the sorted order, in batches,
_MIN_JITTER = 3.0  # and at least in places
_INDEX_BITS = 24


class Budget(msgspec.Struct, frozen=True, array_like=True):
    """The limits on one batch. States save them as an array, so they keep their order."""

    max_duration: float
    max_items: int | None = None
    max_tokens: int | None = None
    quadratic_duration: float | None = None

    @property
    def micros(self) -> int:
        return int(self.max_duration * MICROS + 1e-3)

    def capacity(self, length: np.ndarray) -> np.ndarray:
        """How many items a batch may hold when its longest has this length. Not rounded down."""
        cost = (
            length * (1 + length / (self.quadratic_duration * MICROS))
            if self.quadratic_duration
            else length
        )
        return np.minimum(self.micros / np.maximum(cost, 1), self.max_items or np.inf)


class Batcher:
    """Sorts a window. `count` is quick, and is all that a resume needs of earlier windows."""

    def __init__(self, items: np.ndarray, budget: Budget, shuffle: bool) -> None:
        lengths, keys = items[:, LENGTH], items[:, KEY]
        order = _stable_order(keys) if shuffle else np.arange(len(items))  # this breaks the ties
        order = order[_stable_order(lengths[order])][::-1]
        if shuffle:
            reach = np.clip(_JITTER * budget.capacity(lengths[order]), _MIN_JITTER, _JITTER * 256)
            moved = np.arange(len(order)) + reach * (keys[order] & 0xFFFF) / 0x10000
            order = order[_stable_order((moved * 256).astype(np.int64))]
        self._items, self._order = items, order
        longest = np.maximum.accumulate(lengths[order][::-1])[::-1]  # from each place on
        self._capacity = budget.capacity(longest).item
        self._max_tokens = budget.max_tokens
        self._tokens = items[:, TOKENS][order]
        self.count = len(self._bounds(lambda _: 1.0)) - 1

    def batches(self) -> list[np.ndarray]:
        """`count` batches of even cost, longest first."""
        if not self.count:
            return []
        # Find the least share of the budget, `high`, with which `count` batches hold everything.
        low, high = 0.0, 1.0
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (low, middle) if self._fits(middle, middle, 0) else (middle, high)
        # Batch sizes are whole numbers, so slack can remain. Give the higher budget to as few
        # batches as need it.
        few, enough = -1, self.count
        while enough - few > 1:
            split = (few + enough) // 2
            few, enough = (few, split) if self._fits(low, high, split) else (split, enough)
        bounds = self._bounds(lambda batch: high if batch < enough else low)
        return np.split(self._items[self._order], bounds[1:-1])

    def _fits(self, low: float, high: float, split: int) -> bool:
        return self._bounds(lambda batch: high if batch < split else low, self.count)[-1] == len(
            self._order
        )

    def _bounds(self, share: Callable[[int], float], limit: int = 1 << 62) -> list[int]:
        """Fill each batch up to its share of the budget. No other cut needs fewer batches."""
        bounds, at, total = [0], 0, len(self._order)
        while at < total and len(bounds) <= limit:
            scale = share(len(bounds) - 1)
            size = int(self._capacity(at) * scale)
            if self._max_tokens:
                most = np.maximum.accumulate(self._tokens[at : at + size])
                size = int(
                    np.searchsorted(
                        most * np.arange(1, len(most) + 1), self._max_tokens * scale, "right"
                    )
                )
            at = min(at + max(size, 1), total)
            bounds.append(at)
        return bounds


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2**39, several times faster than numpy's."""
    if len(keys) >> _INDEX_BITS:
        return np.argsort(keys, kind="stable")
    return np.sort(keys << _INDEX_BITS | np.arange(len(keys))) & (1 << _INDEX_BITS) - 1
