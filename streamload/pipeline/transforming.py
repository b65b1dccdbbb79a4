"""Running the user's transforms: with repeatable randomness, and within the batch's budget."""

import random
from typing import Any

import numpy as np
import torch

from streamload.hashing import digest
from streamload.pipeline.job import Batch, Job
from streamload.pipeline.options import Options
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.pipeline.transforms import Transform
from streamload.shards.fields import AUDIO


class Transformer:
    def __init__(self, options: Options, job: Job) -> None:
        self._contents, self._max_duration = options.contents, options.sampling.budget.max_duration
        self._seed = options.sampling.seed, job.epoch, job.rank

    def start_batch(self, spec: BatchSpec) -> None:
        """Seed the global generators too, but never those of the training process."""
        has_transforms = self._contents.transforms or self._contents.batch_transforms
        if has_transforms and torch.utils.data.get_worker_info():
            seed = digest(*self._seed, *spec.key)
            random.seed(seed)
            np.random.seed(seed >> 32)
            torch.default_generator.manual_seed(seed >> 1)

    def sample(self, sample: dict[str, Any], spec: BatchSpec, planned: SampleSpec) -> dict[str, Any]:
        shapes = {field.name: sample[field.name].shape for field in spec.fields}
        sample |= {"sample_rate": field.rate for field in spec.fields if field.name == AUDIO}
        where = f"{planned.tar}, sample {planned.row} ({sample['id']!r})"
        rng = np.random.default_rng(digest("sample", *self._seed, *planned.key))
        sample = dict(_apply(self._contents.transforms, sample, rng, where))
        sample.pop("sample_rate", None)
        for name, shape in shapes.items():
            sample[name] = result = np.asarray(sample.get(name, ()), np.float32)
            if not 0 < len(result) <= shape[0] or result.shape[1:] != shape[1:]:
                raise ValueError(
                    f"{where}: transforms turned {name} of shape {shape} into {result.shape}; they "
                    "may shorten it, but only SpeedPerturb may lengthen it, since batches are "
                    "planned before they are read"
                )
        return sample

    def batch(self, batch: Batch, spec: BatchSpec) -> Batch:
        fields = self._contents.delivered(spec.fields)
        shapes = [batch[field.name].shape for field in fields]
        rng = np.random.default_rng(digest("batch", *self._seed, *spec.key))
        where = f"the batch of {batch['id'][0]!r}"
        batch = _apply(self._contents.batch_transforms, batch, rng, where)
        for field, planned in zip(fields, shapes):
            result = batch.get(field.name)
            if not isinstance(result, torch.Tensor) or result.shape[2:] != planned[2:]:
                continue
            seconds = result.shape[:2].numel() / (field.rate or 1)
            if result.numel() > planned.numel() and seconds > self._max_duration:
                raise ValueError(
                    f"batch_transforms grew {field.name} to {seconds:.1f} s, past max_duration; "
                    "if that is meant, put the larger tensor under a key of its own"
                )
        return batch


def _apply(
    transforms: tuple[Transform, ...], value: dict[str, Any], rng: np.random.Generator, where: str
) -> dict[str, Any]:
    for transform in transforms:
        try:
            value = transform(value, rng)
            if not isinstance(value, dict):
                raise TypeError(f"a transform must return its dict, not {type(value).__name__}")
        except Exception as error:
            name = getattr(transform, "__name__", type(transform).__name__)
            error.args = (f"{error} (in the transform {name}, on {where})",)
            raise
    return value
