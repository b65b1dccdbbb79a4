"""Packing a queue of items, in random order, so that each pack's costs sum to nearly the limit.

A pack takes items from the head of the queue while they fit. Its gap is then closed with one of the
items that wait next: it is added, or swapped for a cheaper one in the pack. With a limit of 20:

    queue               7  4  5 | 9  8  6  3        16, and 9 does not fit
    swap 4 for 8        7  8  5 | 9  4  6  3        20; the 4 waits where the 8 did

Only a pack's last few items are chosen by their cost, so every pack has long and short ones.
"""

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.items import COST, LENGTH, TOKENS

_WAITING = 64  # items that may be drawn forward
_SWAPPABLE = 16  # items at the end of a pack that may be sent back
_ROUNDS = 6
_FULL = 0.998  # a pack with this share of the limit is left as it is


class Packer:
    """A `Batcher`. Its last pack is `over`, unless that is full."""

    dropped = 0

    @staticmethod
    def span(queue: np.ndarray, budget: Budget) -> float:
        """Items of a queue that are so many places apart do not come into one pack."""
        usual = (budget.pack or 0) * len(queue) / max(int(queue[:, COST].sum()), 1)
        return 3 * usual + 2 * _WAITING

    def __init__(self, queue: np.ndarray, budget: Budget) -> None:
        self._queue, self._order = queue, np.arange(len(queue))
        self._sizes, self._limits = sizes_and_limits(queue, budget)
        self._bounds = [0]
        while (end := self._pack_from(self._bounds[-1])) is not None:
            self._bounds.append(end)
        self.count = len(self._bounds) - 1
        self.over = queue[self._order[self._bounds[-1] :]]

    def batches(self) -> list[np.ndarray]:
        return np.split(self._queue[self._order], self._bounds[1:])[:-1]

    def _pack_from(self, begin: int) -> int | None:
        """Where the pack that starts here ends, or None if the queue runs out before it is full."""
        end, gap = self._fill(begin)
        for _ in range(_ROUNDS):
            if gap[0] <= (1 - _FULL) * self._limits[0]:
                break
            if end == len(self._order):
                return None if gap.all() else end
            if not (exchange := self._best_exchange(begin, end, gap)):
                break
            leaving, joining = exchange
            self._order[[leaving, joining]] = self._order[[joining, leaving]]
            if leaving == end:
                end += 1
            gap = self._limits - self._sizes[self._order[begin:end]].sum(axis=0)
        return end

    def _fill(self, begin: int) -> tuple[int, np.ndarray]:
        """The end of the longest run from `begin` that fits, and what it leaves of each limit."""
        reach = 4 * _WAITING
        while True:
            sums = self._sizes[self._order[begin : begin + reach]].cumsum(axis=0)
            count = int(np.count_nonzero((sums <= self._limits).all(axis=1)))
            if count < reach:
                return begin + count, self._limits - (sums[count - 1] if count else 0)
            reach *= 4

    def _best_exchange(self, begin: int, end: int, gap: np.ndarray) -> tuple[int, int] | None:
        """The two places in the queue to swap, so that the pack gains most.

        A first place of `end`, just behind the pack, means that the pack grows by an item.
        """
        first = max(begin + 1, end - _SWAPPABLE)  # the oldest item stays, so none waits for ever
        leaving = self._sizes[self._order[first : end + 1]]
        leaving[-1] = 0
        joining = self._sizes[self._order[end : end + _WAITING]]
        gains = joining - leaving[:, None]  # (leaving, joining, limits)
        cost_gains = np.where((gains <= gap).all(axis=2), gains[..., 0], 0)
        row, column = divmod(int(cost_gains.argmax()), len(joining))
        return (first + row, end + column) if cost_gains[row, column] > 0 else None


def sizes_and_limits(items: np.ndarray, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
    """What each item takes of each limit on a pack, and those limits. The first is the cost."""
    limited = [
        (items[:, COST], budget.pack),
        (items[:, LENGTH], budget.max_duration and budget.micros),
        (items[:, TOKENS], budget.max_tokens),
        (np.ones(len(items), np.int64), budget.max_items),
    ]
    sizes, limits = zip(*((size, limit) for size, limit in limited if limit))
    return np.stack(sizes, axis=1), np.array(limits)
