"""Batches of P groups with different values, such as P speakers with K samples each.

Each batch draws its values at random, by how many groups each has left. A value with a group for
every remaining batch is always drawn. With P = 2, and groups A A A A B B C:

    batches     A B   A C   A B        the fourth A has no partner, and is carried on
"""

import numpy as np

from streamload.hashing import uniform
from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.items import IDENTITY, KEY, MEMBERS

_LEAST_CARRIED = 64  # groups of one value; more are dropped once they could not fit the next window


class GroupBatcher:
    """A `Batcher` for items that are groups. It drops those that are not full."""

    def __init__(self, queue: np.ndarray, budget: Budget) -> None:
        assert budget.batch_size and budget.group_size
        self._size = budget.batch_size // budget.group_size
        full = queue[queue[:, MEMBERS] == budget.group_size]
        _, value, counts = np.unique(full[:, IDENTITY], return_inverse=True, return_counts=True)
        self.count = len(full) // self._size
        while (usable := int(np.minimum(counts, self.count).sum()) // self._size) < self.count:
            self.count = usable

        nth = np.empty(len(full), np.int64)  # among the groups of its value
        firsts = np.repeat(np.cumsum(counts) - counts, counts)
        nth[np.argsort(value, kind="stable")] = np.arange(len(full)) - firsts
        is_taken = np.zeros(len(full), bool)
        is_taken[np.flatnonzero(nth < self.count)[: self.count * self._size]] = True
        self._items = full[is_taken]
        self.over = full[~is_taken & (nth < self.count + max(self.count, _LEAST_CARRIED))]
        kept = len(self._items) + len(self.over)
        self.dropped = int(queue[:, MEMBERS].sum()) - kept * budget.group_size

    def batches(self) -> list[np.ndarray]:
        items = self._items[np.argsort(self._items[:, IDENTITY], kind="stable")]
        _, next_of, left = np.unique(items[:, IDENTITY], return_index=True, return_counts=True)
        batches = []
        for remaining in range(self.count, 0, -1):
            # The highest of these form a weighted draw without replacement.
            keys = items[np.minimum(next_of, len(items) - 1), KEY]
            chance = uniform(keys, "values", remaining) ** (1 / np.maximum(left, 1))
            score = np.select([left == remaining, left == 0], [2 + chance, -1], chance)
            drawn = np.argsort(-score, kind="stable")[: self._size]
            batches.append(items[next_of[drawn]])
            next_of[drawn] += 1
            left[drawn] -= 1
        return batches
