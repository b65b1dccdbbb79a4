"""Cutting a window of items into batches.

The window is sorted from long to short, with a little jitter so that neighbours change between
epochs. It is cut into the fewest batches that the budget allows, and these are then evened out.
With a budget of 12 s, where a batch costs its size times its longest item:

    seconds       6  5 | 3  3  3  3 | 3         filled to the brim: 12, 12, and a runt of 3
    evened out    6  5 | 3  3  3 | 3  3         as many batches: 12, 9 and 6

Under `batch_size` or `pack`, a window rarely comes out even. What is over is carried into the next
window, so that only a worker's very last batch can be short. With `batch_size=4`:

    new items     10     11     10
    carried in     0      2      1
    batches       4 4   4 4 4   4 4     and at the end one of 3, unless `drop_last` is set
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.packed import Packer
from streamload.sampling.order.items import KEY, LENGTH, NO_ITEMS, TOKENS

_JITTER = 0.2  # how far an item may move in the sorted order, in batches,
_MIN_JITTER = 3.0  # and at least in places
_INDEX_BITS = 24


class Batcher(Protocol):
    """A window's batches. A resume needs no more of earlier windows than `count` and `over`."""

    count: int
    over: np.ndarray  # the items that are in no batch

    def batches(self) -> list[np.ndarray]: ...


def batcher_for(items: np.ndarray, carried: np.ndarray, budget: Budget, shuffle: bool) -> Batcher:
    """`carried` is what was over in the window before. It is served first."""
    if not budget.pack and not budget.batch_size:
        return DurationBatcher(items, budget, shuffle)
    queue = np.concatenate([carried, items[_stable_order(items[:, KEY])]])
    return Packer(queue, budget) if budget.pack else SizeBatcher(queue, budget, shuffle)


class LastBatcher:
    """Ends a worker's share with what was over, if anything, as one short batch."""

    def __init__(self, carried: np.ndarray, budget: Budget) -> None:
        self._items = carried
        self.count = 1 if len(carried) and not budget.drop_last else 0
        self.over = carried if budget.drop_last else NO_ITEMS

    def batches(self) -> list[np.ndarray]:
        return [self._items] * self.count


class FillerBatcher:
    """One batch without items, for which the worker sends a filler."""

    count = 1

    def __init__(self, carried: np.ndarray) -> None:
        self.over = carried

    def batches(self) -> list[np.ndarray]:
        return [NO_ITEMS]


class SizeBatcher:
    """Batches of exactly `batch_size` items, longest first."""

    def __init__(self, queue: np.ndarray, budget: Budget, shuffle: bool) -> None:
        assert budget.batch_size
        self._budget, self._shuffle = budget, shuffle
        self.count = len(queue) // budget.batch_size
        self._items, self.over = np.split(queue, [self.count * budget.batch_size])

    def batches(self) -> list[np.ndarray]:
        order = _long_to_short(self._items, self._budget, self._shuffle)
        return np.split(self._items[order], self.count) if self.count else []


class DurationBatcher:
    """Padded batches that fill `max_duration`."""

    over = NO_ITEMS

    def __init__(self, items: np.ndarray, budget: Budget, shuffle: bool) -> None:
        self._items, self._order = items, _long_to_short(items, budget, shuffle)
        lengths = items[:, LENGTH][self._order]
        longest = np.maximum.accumulate(lengths[::-1])[::-1]  # from each place on
        self._capacity = budget.capacity(longest).item
        self._max_tokens = budget.max_tokens
        self._tokens = items[:, TOKENS][self._order]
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
        """Whether `count` batches hold everything, if the first `split` have the higher share."""
        bounds = self._bounds(lambda batch: high if batch < split else low, self.count)
        return bounds[-1] == len(self._order)

    def _bounds(self, share: Callable[[int], float], limit: int = 1 << 62) -> list[int]:
        """Fill each batch up to its share of the budget. No other cut needs fewer batches."""
        bounds, at, total = [0], 0, len(self._order)
        while at < total and len(bounds) <= limit:
            scale = share(len(bounds) - 1)
            size = int(self._capacity(at) * scale)
            if self._max_tokens:
                most = np.maximum.accumulate(self._tokens[at : at + size])
                padded_tokens = most * np.arange(1, len(most) + 1)  # for each possible size
                size = int(padded_tokens.searchsorted(self._max_tokens * scale, "right"))
            at = min(at + max(size, 1), total)
            bounds.append(at)
        return bounds


def _long_to_short(items: np.ndarray, budget: Budget, shuffle: bool) -> np.ndarray:
    lengths, keys = items[:, LENGTH], items[:, KEY]
    order = _stable_order(keys) if shuffle else np.arange(len(items))  # this breaks the ties
    order = order[_stable_order(lengths[order])][::-1]
    if shuffle:
        reach = np.clip(_JITTER * budget.capacity(lengths[order]), _MIN_JITTER, _JITTER * 256)
        moved = np.arange(len(order)) + reach * (keys[order] & 0xFFFF) / 0x10000
        order = order[_stable_order((moved * 256).astype(np.int64))]
    return order


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2**39, several times faster than numpy's."""
    if len(keys) >> _INDEX_BITS:
        return np.argsort(keys, kind="stable")
    return np.sort(keys << _INDEX_BITS | np.arange(len(keys))) & (1 << _INDEX_BITS) - 1
