"""Cutting a window of items into batches.

The window is put in order, usually from long to short; see `ordering.py`. It is cut into the fewest
batches that the budget allows, and these are then evened out.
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
from streamload.sampling.batching.groups import GroupBatcher
from streamload.sampling.batching.ordering import (
    Ordering,
    copies_apart,
    long_to_short,
    stable_order,
)
from streamload.sampling.batching.packed import Packer
from streamload.sampling.order.items import IDENTITY, KEY, LENGTH, MEMBERS, NO_ITEMS, TOKENS


class Batcher(Protocol):
    """A window's batches. A resume needs no more of earlier windows than `count` and `over`."""

    count: int
    over: np.ndarray  # the items that are carried into the next window
    dropped: int  # samples that the epoch leaves out

    def batches(self) -> list[np.ndarray]: ...


def batcher_for(items: np.ndarray, carried: np.ndarray, budget: Budget, how: Ordering) -> Batcher:
    """`carried` is what was over in the window before. It is served first."""
    if not budget.pack and not budget.batch_size:
        return DurationBatcher(items, budget, how)
    if how.shuffle or budget.bucket:
        items = items[stable_order(items[:, KEY])]
    queue = np.concatenate([carried, items])
    if budget.group_size:
        return GroupBatcher(queue, budget)
    if not how.is_old:  # a pack is a stretch of the queue, and so is a worker's short last batch
        gap = budget.batch_size or Packer.span(queue, budget)
        queue = queue[copies_apart(queue[:, IDENTITY], gap)]
    return Packer(queue, budget) if budget.pack else SizeBatcher(queue, budget, how)


class LastBatcher:
    """Ends a worker's share with what was over, if anything, as one short batch."""

    def __init__(self, carried: np.ndarray, budget: Budget) -> None:
        self._items, self.over = carried, carried if budget.drop_last else NO_ITEMS
        self.count = 1 if len(carried) and not budget.drop_last else 0
        self.dropped = int(self.over[:, MEMBERS].sum())

    def batches(self) -> list[np.ndarray]:
        return [self._items] * self.count


class FillerBatcher:
    """One batch without items, for which the worker sends a filler."""

    count, dropped = 1, 0

    def __init__(self, carried: np.ndarray) -> None:
        self.over = carried

    def batches(self) -> list[np.ndarray]:
        return [NO_ITEMS]


class SizeBatcher:
    """Batches of exactly `batch_size` items, longest first."""

    dropped = 0

    def __init__(self, queue: np.ndarray, budget: Budget, how: Ordering) -> None:
        assert budget.batch_size
        self._budget, self._how = budget, how
        self.count = len(queue) // budget.batch_size
        self._items, self.over = np.split(queue, [self.count * budget.batch_size])

    def batches(self) -> list[np.ndarray]:
        order = long_to_short(self._items, self._budget, self._how)
        return np.split(self._items[order], self.count) if self.count else []


class DurationBatcher:
    """Padded batches that fill `max_duration`."""

    over, dropped = NO_ITEMS, 0

    def __init__(self, items: np.ndarray, budget: Budget, how: Ordering) -> None:
        self._items, self._order = items, long_to_short(items, budget, how)
        lengths, self._is_sorted = items[:, LENGTH][self._order], budget.bucket
        if self._is_sorted:  # a batch is then as wide as the longest item from its start on
            lengths = np.maximum.accumulate(lengths[::-1])[::-1]
        self._capacity = budget.capacity(lengths)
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
            size = int(self._capacity.item(at) * scale)
            if not self._is_sorted:
                least = np.minimum.accumulate(self._capacity[at : at + size]) * scale
                size = int(np.count_nonzero(least >= np.arange(1, len(least) + 1)))
            if self._max_tokens:
                most = np.maximum.accumulate(self._tokens[at : at + size])
                padded_tokens = most * np.arange(1, len(most) + 1)  # for each possible size
                size = int(padded_tokens.searchsorted(self._max_tokens * scale, "right"))
            at = min(at + max(size, 1), total)
            bounds.append(at)
        return bounds
