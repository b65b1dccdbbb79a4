"""The order of a window's items, in which they are then cut into batches.

Items are sorted from long to short, and each then moves on by a random distance, so that it meets
other neighbours in each epoch. Copies of one sample, which an upsampled source gives, would still
lie side by side, so they are moved at least a batch apart. With batches of three:

    sorted            f  e  d | c  b  b | a          b is there twice
    copies apart      f  e  b | d  c  b | a          the first moved towards the longer items
"""

from typing import NamedTuple

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.items import IDENTITY, KEY, LENGTH

_JITTER = 0.2  # how far an item may always move in the sorted order, in batches,
_MIN_JITTER = 3.0  # and at least in places
_INDEX_BITS = 24
_ATTEMPTS = 12


class Ordering(NamedTuple):
    shuffle: bool
    reach: float = 0.0  # in batches, where items must move further to meet new neighbours
    # States of versions 1 and 2 sort by length even under `pad_to`, and let copies meet.
    is_old: bool = False


def reach_for(same_window: float, batches: float) -> float:
    """A reach with which about a quarter of a batch's pairs meet again in the next epoch.

    `same_window` is the chance that a pair is in one window again, and the data has so many
    `batches`. With fewer than 120, the reach shrinks, so that padding stays that of 30 buckets.
    """
    return 2.6 * min(same_window, 1) * min(batches / 120, 1)


def long_to_short(items: np.ndarray, budget: Budget, how: Ordering) -> np.ndarray:
    """The places of the items in the order for batching. Without `bucket`, it ignores length."""
    lengths, keys = items[:, LENGTH].copy(), items[:, KEY].copy()  # compact, to be quick to reorder
    order = stable_order(keys) if how.shuffle else np.arange(len(items))  # this breaks the ties
    if budget.bucket:
        by_width = budget.pad_to and how.shuffle and not how.is_old
        widths = budget.width(lengths).astype(np.int64) if by_width else lengths
        order = order[stable_order(widths[order])][::-1]
    if budget.bucket and how.shuffle:
        capacity = budget.capacity(lengths[order])
        reach = np.clip(_JITTER * capacity, _MIN_JITTER, _JITTER * 256)
        if not how.is_old:
            reach = np.maximum(reach, how.reach * np.minimum(capacity, len(items) / 8))
        moved = np.arange(len(order)) + reach * (keys[order] & 0xFFFF) / 0x10000
        order = order[stable_order((moved * 256).astype(np.int64))]
    if how.is_old or not _has_copies(items[:, IDENTITY]):
        return order
    return order[copies_apart(items[order, IDENTITY], budget.capacity(lengths[order]))]


def copies_apart(identities: np.ndarray, gaps: np.ndarray | float) -> np.ndarray:
    """A new order in which each item is at least its gap away from its copies, if there is room.

    Copies move forwards, where a short item among long ones does not widen their batch.
    """
    count, order = len(identities), np.arange(len(identities))
    if not _has_copies(identities):
        return order
    # From here on, arrays list the items sample by sample, and a sample's copies in their order.
    by_sample = np.argsort(identities, kind="stable")
    _, firsts, copies = np.unique(identities[by_sample], return_index=True, return_counts=True)
    sample = np.repeat(np.arange(len(firsts)), copies)
    nth, is_copy = order - firsts[sample], sample[1:] == sample[:-1]
    needed = np.ceil(np.broadcast_to(gaps, count)[by_sample][firsts])
    widest, step = count / copies, np.minimum(needed, count / copies)
    lift = sample * 4.0 * count  # so that a running minimum starts anew at each sample
    for _ in range(_ATTEMPTS):
        # `first` is where a sample's first copy must be, if a copy is to stay where it is.
        first = by_sample - nth * step[sample]
        first = np.minimum.accumulate((first + lift)[::-1])[::-1] - lift  # or any later copy
        due = np.maximum(first, 0) + nth * step[sample]
        order = by_sample[np.argsort(due, kind="stable")]
        places = np.argsort(order)[by_sample]
        too_near = sample[1:][is_copy & (np.diff(places) < needed[sample[1:]])]
        if not (step[too_near] < widest[too_near]).any():
            break
        step[too_near] = np.minimum(step[too_near] * 1.25 + 1, widest[too_near])
    return order


def _has_copies(identities: np.ndarray) -> bool:
    in_order = np.sort(identities)
    return bool((in_order[1:] == in_order[:-1]).any())


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2**39, several times faster than numpy's."""
    if len(keys) >> _INDEX_BITS:
        return np.argsort(keys, kind="stable")
    return np.sort(keys << _INDEX_BITS | np.arange(len(keys))) & (1 << _INDEX_BITS) - 1
