"""Gathers an evaluation by Hugging Face's `Trainer` from ranks whose batches differ in size."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streamload.errors import require
from streamload.integrations.transformers.dataloader import Inputs, TrainerDataLoader
from streamload.integrations.transformers.losses import IGNORED_LABEL, Share

if TYPE_CHECKING:
    import accelerate
else:
    accelerate = require("accelerate", "transformers")


class Evaluation:
    """One pass. Its methods stand in for the Trainer's own of the same names while that runs.

    Attributes:
        ids: The samples of all ranks so far, in the order of the gathered rows.
    """

    def __init__(
        self, trainer: Any, dataloader: TrainerDataLoader, share_of: Callable[[Inputs, int], Share]
    ) -> None:
        self._trainer, self._dataloader, self._share_of = trainer, dataloader, share_of
        self._prediction_step = trainer.prediction_step
        self._compute_metrics = trainer.compute_metrics
        self.ids: list[str] = []
        self._losses: list[float] = []  # for each id, the mean loss of its batch
        self._step_start = 0  # where the latest step begins in those two
        self._loss_sum, self._loss_count = 0.0, 0

    @property
    def loss(self) -> float | None:
        """The mean over the whole set, if the model gave losses."""
        return self._loss_sum / self._loss_count if self._loss_count else None

    def prediction_step(self, model: Any, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        """Keeps the loss from the Trainer, which would weigh all batches alike."""
        loss, predictions, labels = self._prediction_step(model, dict(inputs), *args, **kwargs)
        own_ids, summed, count = self._dataloader.ids, 0.0, 0
        if loss is not None and (share := self._share_of(inputs, len(own_ids))).units:
            summed, count = float(loss) * share.factor, share.units

        self._step_start = len(self.ids)
        for ids, its_sum, its_count in accelerate.utils.gather_object([(own_ids, summed, count)]):
            self.ids += ids
            self._losses += [its_sum / its_count if its_count else math.nan] * len(ids)
            self._loss_sum += its_sum
            self._loss_count += its_count
        return None, predictions, labels

    def gather_function(self, tensors: Any) -> Any:
        """All ranks' rows of each tensor in a nest, without those of fillers."""

        def real_rows(tensor: torch.Tensor) -> torch.Tensor:
            rows = torch.atleast_1d(tensor)
            return torch.cat(self._gather(rows if self._dataloader.ids else rows[:0]))

        return accelerate.utils.recursively_apply(real_rows, tensors)

    def compute_metrics(self, prediction: Any, **options: Any) -> Any:
        start = 0
        if "compute_result" in options:  # under batch_eval_metrics, it is called at every step
            start, options["compute_result"] = self._step_start, self._dataloader.is_last
        if "loss" in self._trainer.args.include_for_metrics:
            losses = np.array(self._losses[start:], dtype=np.float32)
            prediction = type(prediction)(
                prediction.predictions, prediction.label_ids, prediction.inputs, losses
            )
        prediction.ids = self.ids[start:]
        return self._compute_metrics(prediction, **options)

    def _gather(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's rows. Their other axes are padded to the longest, as the Trainer pads."""
        accelerator = self._trainer.accelerator
        shapes = accelerator.gather(torch.tensor([rows.shape], device=accelerator.device))
        counts, largest = shapes[:, 0].tolist(), shapes.amax(0).tolist()
        if not any(counts):
            return [rows]
        padded = rows.new_zeros(largest, device=accelerator.device)
        if rows.is_signed():
            padded.fill_(IGNORED_LABEL)
        padded[tuple(map(slice, rows.shape))] = rows
        parts = accelerator.gather(padded).split(largest[0])
        return [part[:count] for part, count in zip(parts, counts)]
