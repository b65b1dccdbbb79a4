"""Changes of rate, speed and channel count, with lengths that can be told in advance."""

from typing import Any

import numpy as np
import soxr

from streamload.errors import DataError


def resampled_length(frames: Any, rate: Any, target: Any) -> Any:
    """Frames after resampling, for numbers or arrays.

    `rate` is the stored rate times any speed factor.
    """
    return np.maximum(1, np.floor(frames * (target / rate) + 0.5)).astype(np.int64)


def resample(
    samples: np.ndarray, rate: float, target: float, length: int | None = None
) -> np.ndarray:
    """Resample along the first axis, to exactly `length` frames, by default `resampled_length`."""
    if rate == target and length is None:
        return samples
    length = length or int(resampled_length(len(samples), rate, target))
    result = (samples if rate == target else soxr.resample(samples, rate, target))[:length]
    if len(result) < length:
        result = np.pad(result, [(0, length - len(result))] + [(0, 0)] * (samples.ndim - 1))
    return result


def to_mono(samples: np.ndarray, channel: int | str | None) -> np.ndarray:
    """(frames, channels) to (frames,): the mean for "mix", or the numbered channel.

    Mono audio passes as it is.
    """
    count = samples.shape[1]
    if count == 1:
        return samples[:, 0]
    if channel == "mix" and count == 2:  # numpy takes many times as long over so short an axis
        return (samples[:, 0] + samples[:, 1]) / 2
    if channel == "mix":
        return samples.mean(axis=1)
    if isinstance(channel, int) and 0 <= channel < count:
        return np.ascontiguousarray(samples[:, channel])
    raise DataError(
        f"the audio has {count} channels; set the channel option to 'mix' or a number below {count}"
    )
