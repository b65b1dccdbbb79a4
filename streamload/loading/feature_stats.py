"""The global mean and variance of a set's features."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from streamload.errors import DataError
from streamload.loading.dataset import ShardDataset
from streamload.loading.loader import Loader
from streamload.pipeline.job import Batch
from streamload.pipeline.sources.opening import SourceLike
from streamload.pipeline.transforms.spec_augment import each_sample
from streamload.shards.format.fields import FEATURES

_BATCH_SIZE = 32


class FeatureStats(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    frames: int


def feature_stats(
    source: SourceLike, *, features: Any = None, num_workers: int = 2, **options: Any
) -> FeatureStats:
    """The `mean` and `variance` of each bin, as float64 arrays, over a set's `frames`.

    >>> mean, variance, frames = feature_stats("shards/train", features=Fbank.kaldi())

    The calling process reads the whole set, whatever its rank. Padding does not count.

    Args:
        source: As for `ShardDataset`. `Mix([shards], hours=100)` samples a large set.
        features: What to compute. The default is the set's stored features.
        num_workers: Processes that read and compute.
        options: Those of `ShardDataset`, such as `sample_rate` or `keep`.
    """
    defaults: dict[str, Any] = {"load": [FEATURES], "rank": 0, "world_size": 1}
    if not options.keys() & {"max_duration", "pack"}:
        defaults["batch_size"] = _BATCH_SIZE
    options = defaults | options
    options["batch_transforms"] = [*options.get("batch_transforms", ()), _sums]
    dataset = ShardDataset(source, features=features, **options)
    if dataset.pipeline.source.mix.endless:
        raise ValueError("an endless Mix has no statistics; give it hours= instead")

    frames, total, squares = 0, 0.0, 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the training loop waits")
        for batch in Loader(dataset, num_workers):
            if not batch["filler"]:
                frames += batch["frames"]
                total, squares = total + batch["sum"], squares + batch["squares"]
    if not frames:
        raise DataError("there are no frames of features to take statistics of")
    mean = np.asarray(total) / frames
    return FeatureStats(mean, np.maximum(squares / frames - mean**2, 0), frames)


def _sums(batch: Batch, rng: np.random.Generator) -> Batch:
    """Runs in the workers, so that only sums travel."""
    rows = np.concatenate([rows.reshape(-1, rows.shape[-1]) for rows in _real_frames(batch)])
    rows = rows.astype(np.float64)
    return {"frames": len(rows), "sum": rows.sum(axis=0), "squares": np.square(rows).sum(axis=0)}


def _real_frames(batch: Batch) -> list[np.ndarray]:
    samples = list(each_sample(batch))
    if samples[0].ndim < 3:
        return [frames[:, None] if frames.ndim == 1 else frames for frames in samples]
    channels = batch.get("features_channels", [None] * len(samples))
    return [frames[..., :count].swapaxes(1, 2) for frames, count in zip(samples, channels)]
