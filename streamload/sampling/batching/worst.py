"""The batches that need most memory, built from a sample of extreme items.

Each is the fullest batch around one item. With a budget of 12 s and items of 6, 4, 2, 2, 2, 2 and
2 s, "longest" is the 6 with the 4, and "most_items" is all the 2s.
"""

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.packed import sizes_and_limits
from streamload.sampling.order.items import COST, IDENTITY, LENGTH, TOKENS


def worst_batches(items: np.ndarray, budget: Budget) -> dict[str, np.ndarray]:
    """The fullest batches with the longest item, with most items, and with most padded tokens."""
    if budget.pack:
        return _worst_packs(items, budget)
    if budget.group_size:
        scores = {"longest": LENGTH, "most_items": LENGTH, "most_tokens": TOKENS}
        return {name: _worst_groups(items, score, budget) for name, score in scores.items()}
    items = items[np.argsort(items[:, LENGTH], kind="stable")]
    tokens = items[:, TOKENS]
    # The largest batch that each item allows, and the largest that it can be part of: it needs
    # enough companions.
    allowed = budget.capacity(items[:, LENGTH])
    if budget.max_tokens:
        allowed = np.minimum(allowed, budget.max_tokens / np.maximum(tokens, 1))
    allowed = np.maximum(allowed.astype(np.int64), 1)
    sizes = np.minimum(allowed, np.count_nonzero(np.sort(allowed)[::-1] > np.arange(len(items))))

    def around(anchor: int) -> np.ndarray:
        others = np.flatnonzero(allowed >= sizes[anchor])[::-1]
        return items[np.append(anchor, others[others != anchor][: sizes[anchor] - 1])]

    anchors = {
        "longest": len(items) - 1,
        "most_items": int(sizes.argmax()),
        "most_tokens": int((sizes * tokens).argmax()),
    }
    return {name: around(anchor) for name, anchor in anchors.items()}


def _worst_groups(samples: np.ndarray, column: int, budget: Budget) -> np.ndarray:
    """Of the values with the greatest samples, those samples. A sample's IDENTITY is its value."""
    assert budget.batch_size and budget.group_size
    groups: dict[int, list[int]] = {}
    for at in np.argsort(-samples[:, column], kind="stable").tolist():
        groups.setdefault(samples.item(at, IDENTITY), []).append(at)
    size = budget.group_size
    full = [group[:size] for value, group in groups.items() if value and len(group) >= size]
    return samples[np.array(full, np.int64).ravel()[: budget.batch_size]]


def _worst_packs(items: np.ndarray, budget: Budget) -> dict[str, np.ndarray]:
    """Each pack takes the items in an order of its own, and passes over those that do not fit."""
    sizes, limits = sizes_and_limits(items, budget)

    def pack(scores: np.ndarray) -> np.ndarray:
        waiting, gap, chosen = np.argsort(-scores, kind="stable"), limits, []
        while len(waiting := waiting[(sizes[waiting] <= gap).all(axis=1)]):
            count = np.count_nonzero((sizes[waiting].cumsum(axis=0) <= gap).all(axis=1))
            run, waiting = np.split(waiting, [count])
            gap = gap - sizes[run].sum(axis=0)
            chosen.append(run)
        return items[np.concatenate(chosen)]

    costs = items[:, COST]
    scores = {"longest": costs, "most_items": -costs, "most_tokens": items[:, TOKENS] / costs}
    return {name: pack(score) for name, score in scores.items()}
