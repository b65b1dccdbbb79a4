"""How the losses that a Hugging Face model gives for single batches add up to one mean.

Batches with mean losses of 2 over 10 tokens and of 5 over 20 have a mean of
(2 * 10 + 5 * 20) / (10 + 20) = 4. A batch's `Share` holds its number above the line and below it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

REDUCTIONS = ("token_mean", "item_mean", "sum")
IGNORED_LABEL = -100
_CTC_REDUCTIONS = {"mean": "item_mean", "sum": "sum"}
_TRANSDUCERS = ("ForRNNT", "ForTDT")  # their labels are integers, but they have several reductions


class Share(NamedTuple):
    factor: int  # turns the batch's loss into a sum
    units: int  # what the batch adds to the mean's divisor
    tokens: int | None  # its labels that count, if it has integer labels


def infer_reduction(model: Any, inputs: Mapping[str, Any]) -> str:
    """Which of `REDUCTIONS` the model's own loss is."""
    # transformers takes `loss_type` from the name of the class, and so loses it in a subclass.
    names = [
        getattr(model, "loss_type", None) or "",
        *(kind.__name__ for kind in type(model).mro()),
    ]
    if any("ForCTC" in name for name in names):
        configured = getattr(getattr(model, "config", None), "ctc_loss_reduction", None)
        if configured in _CTC_REDUCTIONS:
            return _CTC_REDUCTIONS[configured]
    elif _has_tokens(inputs) and not any(name.endswith(_TRANSDUCERS) for name in names):
        return "token_mean"
    raise ValueError(
        f"cannot tell what the loss of {type(model).__name__} is averaged over, which decides how "
        f"batches of different sizes are weighted; pass the Trainer a loss_reduction: {REDUCTIONS}"
    )


def share_of(inputs: Mapping[str, Any], items: int, reduction: str, shifts_labels: bool) -> Share:
    """The share of a batch with so many real samples, which is 0 for a filler."""
    tokens = None
    if _has_tokens(inputs):
        # A causal model predicts each label from those before it, so a row's first does not count.
        labels = inputs["labels"][..., 1:] if shifts_labels else inputs["labels"]
        tokens = int(inputs.get("shift_labels", labels).ne(IGNORED_LABEL).sum())
    elif reduction == "token_mean":
        raise ValueError(
            "loss_reduction='token_mean' needs integer `labels` from the data_collator"
        )
    if not items:
        return Share(factor=0, units=0, tokens=tokens)
    units = (tokens or 0) if reduction == "token_mean" else items
    return Share(factor=1 if reduction == "sum" else units, units=units, tokens=tokens)


def _has_tokens(inputs: Mapping[str, Any]) -> bool:
    labels = inputs.get("labels")
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point()
