"""The order of items that icefall and WeNet share."""

import torch

from streamload.pipeline.job import Batch


def longest_first(batch: Batch, field: str) -> Batch:
    """A copy of the batch, with all that has an entry for each item sorted by `field`'s lengths."""
    if f"{field}_offsets" in batch:
        raise TypeError(
            "icefall's and WeNet's models take padded batches; "
            "give max_duration or batch_size in place of pack"
        )
    order = torch.argsort(batch[f"{field}_lens"], descending=True, stable=True)
    result = dict(batch)
    for name, value in batch.items():
        if torch.is_tensor(value) and value.shape[:1] == order.shape:
            result[name] = value.index_select(0, order.to(value.device))
        elif isinstance(value, list) and len(value) == len(order):
            result[name] = [value[at] for at in order.tolist()]
    return result
