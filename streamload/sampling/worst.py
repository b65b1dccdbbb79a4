"""The batches that need most memory, built from a sample of extreme items."""

import numpy as np

from streamload.sampling.batching import Budget
from streamload.sampling.items import LENGTH, TOKENS


def worst_batches(items: np.ndarray, budget: Budget) -> dict[str, np.ndarray]:
    """The fullest batch with the longest item, that with most items, and that with most padded tokens."""
    items = items[np.argsort(items[:, LENGTH], kind="stable")]
    tokens = items[:, TOKENS]
    capacity = np.maximum(budget.capacity(items[:, LENGTH]).astype(np.int64), 1)
    # The largest batch that each item can be part of: its own length sets a limit, and so do its companions'.
    sizes = np.minimum(capacity, np.count_nonzero(np.arange(1, len(items) + 1) <= capacity))
    if budget.max_tokens:
        sizes = np.minimum(sizes, np.maximum(budget.max_tokens // np.maximum(tokens, 1), 1))

    def around(anchor: int) -> np.ndarray:
        size = int(sizes[anchor])
        while True:
            fits = (capacity >= size) & (tokens * size <= (budget.max_tokens or np.inf))
            fits[anchor] = False
            others = np.flatnonzero(fits)[::-1][: size - 1]
            if len(others) == size - 1:
                return items[np.append(anchor, others)]
            size = max(len(others) + 1, size * 15 // 16)

    anchors = {
        "longest": len(items) - 1,
        "most_items": int(sizes.argmax()),
        "most_tokens": int((sizes * tokens).argmax()),
    }
    return {name: around(anchor) for name, anchor in anchors.items()}
