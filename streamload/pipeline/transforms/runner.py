"""Running the user's transforms: with repeatable randomness, and within the batch's budget."""

import random
from typing import Any

import numpy as np
import torch

from streamload.hashing import digest
from streamload.pipeline.job import Batch, Job
from streamload.pipeline.options import Options
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.pipeline.transforms.audio import Transform
from streamload.shards.format.fields import CORE_FIELDS, AudioField, Field


class TransformRunner:
    def __init__(self, options: Options, job: Job) -> None:
        self._contents, self._budget = options.contents, options.sampling.budget
        self._seed = options.sampling.seed, job.epoch, job.rank
        self._seeds_globals = bool(torch.utils.data.get_worker_info()) or job.want == "remake"

    def start_batch(self, spec: BatchSpec) -> None:
        """Seed the global generators too, but not those of a process that is training."""
        has_transforms = self._contents.transforms or self._contents.batch_transforms
        if has_transforms and self._seeds_globals:
            seed = digest(*self._seed, *spec.key)
            random.seed(seed)
            np.random.seed(seed >> 32)
            torch.default_generator.manual_seed(seed >> 1)

    def generator(self, purpose: str, planned: SampleSpec) -> np.random.Generator:
        return np.random.default_rng(digest(purpose, *self._seed, *planned.key))

    def sample(
        self, sample: dict[str, Any], spec: BatchSpec, number: int, where: str
    ) -> dict[str, Any]:
        planned = spec.samples[number]
        shapes = {field.name: sample[field.name].shape for field in spec.fields}
        told = _about_fields(spec)
        rng, speed = self.generator("sample", planned), planned.speed
        sample = dict(
            _apply(self._contents.transforms, sample | told | {"speed": speed}, rng, where)
        )
        if sample.get("speed") is speed and "speed" not in self._contents.stacked:
            del sample["speed"]  # a transform's own value under that key stays
        for key in ("sample_rate", *told):
            sample.pop(key, None)
        for field in spec.fields:
            if not self._contents.is_padded_late(field):
                result = sample[field.name] = np.asarray(sample.get(field.name, ()), field.dtype)
                fits = _fits(field, shapes[field.name], result.shape)
            else:  # any dtype and shape will do, but the budget counts its length if it is aligned
                result = sample.get(field.name, ())
                fits = not field.aligned or len(result) <= shapes[field.name][0]
            if not fits:
                raise ValueError(
                    f"{where}: transforms turned {field.name} of shape {shapes[field.name]} into "
                    f"{tuple(np.shape(result))}; they may shorten it, but only SpeedPerturb may "
                    "lengthen it, since batches are planned before they are read. Put any other "
                    "result under a key of its own"
                )
        return sample

    def batch(self, batch: Batch, spec: BatchSpec) -> Batch:
        fields = [f for f in self._contents.delivered(spec.fields) if f.aligned]
        shapes = [getattr(batch.get(field.name), "shape", None) for field in fields]
        rng = np.random.default_rng(digest("batch", *self._seed, *spec.key))
        where = f"the batch of {batch['id'][0]!r}"
        batch = _apply(self._contents.batch_transforms, batch, rng, where)
        for field, planned in zip(fields, shapes):
            result = batch.get(field.name)
            if not planned or not torch.is_tensor(result):
                continue
            axes = (2 if field.by_channel else 1) + (1 if spec.placement.has_row_axis else 0)
            if result.shape[axes:] != planned[axes:]:  # its steps are no longer time
                continue
            channels = planned[axes - 2] if field.by_channel else 1
            seconds = result.shape[:axes].numel() / channels / (field.rate or 1)
            if result.numel() > planned.numel() and seconds > (self._budget.max_duration or np.inf):
                raise ValueError(
                    f"batch_transforms grew {field.name} to {seconds:.1f} s, past max_duration; "
                    "if that is meant, put the larger tensor under a key of its own"
                )
        return batch


def _about_fields(spec: BatchSpec) -> dict[str, Any]:
    """The keys that tell a transform the rates of a sample's audio, and what is aligned."""
    told: dict[str, Any] = {"sample_rate": spec.audio_rate} if spec.audio_rate else {}
    if any(field.name not in CORE_FIELDS for field in spec.fields):
        told["sample_rates"] = {f.name: f.rate for f in spec.fields if isinstance(f, AudioField)}
        told["aligned"] = tuple(field.name for field in spec.fields if field.aligned)
    return told


def _fits(field: Field, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether a transform's result fits the field's place. Only an absent field may be empty."""
    axes = 2 if field.by_channel else 1  # those that may shrink: channels and time
    shrunk = all(min(was, 1) <= now <= was for was, now in zip(before[:axes], after))
    return len(after) == len(before) and after[axes:] == before[axes:] and shrunk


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
