"""Batches as icefall's recipes take them."""

from types import SimpleNamespace

import numpy as np
import torch

from streamload.integrations.ordering import longest_first
from streamload.pipeline.job import Batch

__all__ = ["icefall_batch"]


def icefall_batch(batch: Batch, rng: np.random.Generator | None = None) -> Batch:
    """A batch transform to the layout of Lhotse's `K2SpeechRecognitionDataset`. List it last.

    `features` or `audio` becomes `inputs`, longest item first, with one supervision over the whole
    of each. The batch's other keys stay, in the same order.
    """
    field, unit = ("features", "frame") if "features" in batch else ("audio", "sample")
    if field not in batch:
        raise TypeError(
            "icefall_batch needs a batch of features or audio; "
            "list it once, last in `batch_transforms`"
        )
    if f"{field}_lens" not in batch:
        raise TypeError(
            "icefall_batch works on a batch; list it in `batch_transforms`, not in `transforms`"
        )
    batch = longest_first(batch, field)
    lengths = batch[f"{field}_lens"].int()
    batch["inputs"] = batch.pop(field)
    batch["supervisions"] = {
        "text": list(batch["text"]),
        "sequence_idx": torch.arange(len(lengths), dtype=torch.int32),
        f"start_{unit}": torch.zeros_like(lengths),
        f"num_{unit}s": lengths,
        # An id is all that decoding scripts ask of a cut.
        "cut": [SimpleNamespace(id=name) for name in batch["id"]],
    }
    return batch
