"""Batches as WeNet's models take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from streamload.integrations.ordering import longest_first
from streamload.pipeline.job import Batch
from streamload.printing import PrintsAsCall

__all__ = ["WenetBatch"]

_IGNORE_ID = -1


class _Tokenizer(Protocol):
    def tokenize(self, line: str, /) -> tuple[Any, Sequence[int]]: ...


@dataclass(frozen=True, repr=False)
class WenetBatch(PrintsAsCall):
    """A batch transform that tokenises and gives WeNet's keys, longest item first. List it last.

    `tokenizer.tokenize(text)` returns the tokens and their ids, as WeNet's tokenizers do.
    `language` is for samples whose `meta` names none. `features` becomes `feats`; the batch's other
    keys stay, in the same order.
    """

    tokenizer: _Tokenizer
    language: str = "en"

    def __post_init__(self) -> None:
        if not hasattr(self.tokenizer, "tokenize"):
            raise TypeError(
                "WenetBatch takes an object whose tokenize(text) gives (tokens, ids): "
                f"{self.tokenizer!r}"
            )

    def __call__(self, batch: Batch, rng: np.random.Generator | None = None) -> Batch:
        if "features" not in batch or "features_lens" not in batch:
            raise TypeError(
                "WenetBatch works on a batch of features; list it last in `batch_transforms`, "
                "and pass features=Fbank.kaldi() unless the shards store them"
            )
        batch = longest_first(batch, "features")
        feats, lengths = batch.pop("features"), batch["features_lens"]
        for row, length in zip(feats, lengths.tolist()):
            row[length:] = 0
        targets = [
            torch.tensor(self.tokenizer.tokenize(text)[1], dtype=torch.int64)
            for text in batch["text"]
        ]
        return batch | {
            "keys": list(batch["id"]),
            "feats": feats,
            "feats_lengths": lengths.int(),
            "target": torch.nn.utils.rnn.pad_sequence(
                targets, batch_first=True, padding_value=_IGNORE_ID
            ),
            "target_lengths": torch.tensor([len(target) for target in targets], dtype=torch.int32),
            "langs": [
                meta.get("language") or meta.get("lang") or self.language for meta in batch["meta"]
            ],
            "tasks": ["transcribe"] * len(targets),
        }
