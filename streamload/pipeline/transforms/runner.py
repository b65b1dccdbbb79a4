"""Running the user's transforms: with repeatable randomness, and within the batch's budget."""

import contextlib
import random
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from streamload.hashing import digest
from streamload.pipeline.job import Batch, Job
from streamload.pipeline.options import Options
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.pipeline.transforms.audio import Transform
from streamload.shards.format.fields import AUDIO, AudioField, Field


class TransformRunner:
    def __init__(self, options: Options, job: Job) -> None:
        self._contents, self._budget = options.contents, options.sampling.budget
        self._is_virtual = bool(options.sampling.virtual_ranks)
        self._seed = options.sampling.seed, job.epoch, job.rank
        # In a training process, transforms draw from its generators, unless its batches must be
        # those that a worker would make.
        as_worker = torch.utils.data.get_worker_info() or job.want == "remake" or self._is_virtual
        has_transforms = self._contents.transforms or self._contents.batch_transforms
        self._seeds_globals = bool(as_worker and has_transforms)
        self.added_audio: set[str] = set()  # what transforms marked, at the rate of `audio`

    @contextlib.contextmanager
    def seeded_for(self, spec: BatchSpec) -> Iterator[None]:
        """The global generators are seeded for a batch too, and afterwards put back."""
        if self._is_virtual:
            self._seed = *self._seed[:2], spec.virtual_rank
        if not self._seeds_globals:
            yield
            return
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        seed = digest(*self._seed, *spec.key)
        random.seed(seed)
        np.random.seed(seed >> 32)
        torch.default_generator.manual_seed(seed >> 1)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def generator(self, purpose: str, planned: SampleSpec) -> np.random.Generator:
        return np.random.default_rng(digest(purpose, *self._seed, *planned.key))

    def sample(
        self,
        sample: dict[str, Any],
        spec: BatchSpec,
        planned: SampleSpec,
        most_steps: dict[str, int],
        where: object,
    ) -> dict[str, Any] | None:
        """The sample after the transforms, or None if one of them dropped it."""
        shapes = {field.name: sample[field.name].shape for field in spec.fields}
        rng, speed = self.generator("sample", planned), planned.speed
        about = _about_fields(spec)
        sample = sample | about | {"speed": speed}
        for transform in self._contents.transforms:
            try:
                if (returned := transform(sample, rng)) is None:
                    return None
                sample = _as_dict(returned)
                if sample.get("aligned") is not about["aligned"]:
                    sample = self._with_rates_of_marked_audio(sample, spec)
            except Exception as error:
                _raise_with_names(error, transform, where)
        sample = dict(sample)
        if sample.get("speed") is speed and "speed" not in self._contents.stacked:
            del sample["speed"]  # a transform's own value under that key stays
        if sample.get("aligned") is about["aligned"] or _marked(sample) is not None:
            del sample["aligned"]
        _check_rates(sample.pop("sample_rate", None), sample.pop("sample_rates", {}), spec, where)
        for field in spec.fields:
            if not self._contents.is_padded_late(field):
                result = sample[field.name] = np.asarray(sample.get(field.name, ()), field.dtype)
                fits = _fits(field, shapes[field.name], result.shape, most_steps[field.name])
            else:  # any dtype and shape will do, but the budget counts its length if it is aligned
                result = sample.get(field.name, ())
                fits = not field.aligned or len(result) <= most_steps[field.name]
                _warn_if_transposed(field, shapes[field.name], getattr(result, "shape", ()))
            if not fits:
                raise ValueError(
                    f"{where}: transforms turned {field.name} of shape {shapes[field.name]} into "
                    f"{tuple(np.shape(result))}; its batch has room for "
                    f"{most_steps[field.name]} steps, since it is planned before it is read. "
                    "Beyond that, only SpeedPerturb may lengthen it, unless headroom=SECONDS "
                    "allows for more. Put any other result under a key of its own"
                )
        return sample

    def _with_rates_of_marked_audio(
        self, sample: dict[str, Any], spec: BatchSpec
    ) -> dict[str, Any]:
        """A waveform that was added to `aligned` gets a rate, by which it is known as audio."""
        loaded, rates = {field.name for field in spec.fields}, sample.get("sample_rates", {})
        for name in (_marked(sample) or set()) - loaded - rates.keys():
            values = np.asarray(sample.get(name))
            if AUDIO not in sample or values.shape[-1:] != np.shape(sample[AUDIO])[-1:]:
                raise ValueError(
                    f"'aligned' names {name!r}, which is not a waveform as long as 'audio'. If it "
                    "is audio at another rate, add that rate to 'sample_rates'. Other arrays need "
                    "no mark"
                )
            if values.dtype.kind == "f":
                rates = rates | {name: sample.get("sample_rate", spec.audio_rate)}
                sample = sample | {name: values, "sample_rates": rates}
                self.added_audio.add(name)
        return sample

    def batch(self, batch: Batch, spec: BatchSpec) -> Batch:
        fields = [f for f in self._contents.delivered(spec.fields) if f.aligned]
        shapes = [getattr(batch.get(field.name), "shape", None) for field in fields]
        rng = np.random.default_rng(digest("batch", *self._seed, *spec.key))
        where = f"the batch of {batch['id'][0]!r}" if "id" in batch else "a batch"
        for transform in self._contents.batch_transforms:
            try:
                batch = _as_dict(transform(batch, rng))
            except Exception as error:
                _raise_with_names(error, transform, where)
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
    about: dict[str, Any] = {
        "sample_rates": {f.name: f.rate for f in spec.fields if isinstance(f, AudioField)},
        "aligned": tuple(field.name for field in spec.fields if field.aligned),
    }
    return about | {"sample_rate": spec.audio_rate} if spec.audio_rate else about


def _marked(sample: dict[str, Any]) -> set[str] | None:
    """The names in `aligned`, or None if a transform keeps something of its own under that key."""
    names = sample.get("aligned")
    if not isinstance(names, tuple | list | set) or not all(isinstance(n, str) for n in names):
        return None
    return set(names) if not names or sample.keys() & names else None


def _check_rates(audio_rate: Any, rates: Any, spec: BatchSpec, where: object) -> None:
    for field in spec.fields:
        other = rates.get(field.name)
        if field.name == AUDIO and audio_rate not in (None, field.rate):
            other = audio_rate
        if other not in (None, field.rate) and isinstance(field, AudioField):
            raise ValueError(
                f"{where}: transforms changed the sample rate of {field.name} from {field.rate} to "
                f"{other}, but batches and features are planned at the first. Resample back within "
                f"the transform, or give the dataset sample_rate={other}"
            )


def _fits(field: Field, before: tuple[int, ...], after: tuple[int, ...], most_steps: int) -> bool:
    """Whether a transform's result fits the field's place. Only an absent field may be empty."""
    most = (before[0], most_steps) if field.by_channel else (most_steps,)
    in_range = all(min(was, 1) <= now <= limit for was, now, limit in zip(before, after, most))
    return len(after) == len(before) and after[len(most) :] == before[len(most) :] and in_range


def _warn_if_transposed(field: Field, before: tuple[int, ...], after: tuple[int, ...]) -> None:
    """Collating refuses such arrays only if their lengths differ, which those of crops do not."""
    if field.aligned and before != after == before[::-1]:
        warnings.warn(
            f"a transform transposed {field.name}, but time must be the first axis for padding "
            f"and {field.name}_lens to be right; transpose the batch instead",
            stacklevel=1,
        )


def _as_dict(result: Any) -> dict[str, Any]:
    if not isinstance(result, dict):
        raise TypeError(f"a transform must return its dict, not {type(result).__name__}")
    return result


def _raise_with_names(error: Exception, transform: Transform, where: object) -> NoReturn:
    """Any error keeps its type, and names the transform and the sample."""
    name = getattr(transform, "__name__", type(transform).__name__)
    context = f"(in the transform {name}, on {where})"
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" {context}"
    elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError):
        error.reason += f" {context}"
    else:
        error.args = (f"{error} {context}",)
    if "in the transform" in str(error):
        raise error
    # Its class makes its message in another way, so the traceback must tell.
    cause = RuntimeError(context)
    cause.__cause__ = error.__cause__ or error.__context__
    raise error from cause
