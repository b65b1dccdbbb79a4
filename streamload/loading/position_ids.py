"""Position ids for packed batches."""

import torch


def position_ids(lens: torch.Tensor) -> torch.Tensor:
    """Each step's position in its own sample, for a packed field with these `lens`.

    >>> position_ids(torch.tensor([3, 1, 2]))
    tensor([0, 1, 2, 0, 0, 1])

    The result is int64, on the device of `lens`. Pass a field's `_lens`, not its `_offsets`.
    """
    starts = torch.repeat_interleave(lens.cumsum(0) - lens, lens)
    return torch.arange(len(starts), device=lens.device) - starts
