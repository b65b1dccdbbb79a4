"""SpecAugment: warping and masking the features of a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streamload.printing import PrintsAsCall


@dataclass(frozen=True, kw_only=True, repr=False)
class SpecAugment(PrintsAsCall):
    """A batch transform that masks bands and stretches of each sample's `features` with their mean.

    Args:
        freq_masks, freq_width: The number of bands, and the most bins in one.
        time_masks, time_width: The most stretches, and the most frames in one.
        max_time_share: The most of a sample's frames that all its stretches may cover.
        time_warp: Before masking, a random frame moves by up to so many frames, and those on either
            side are stretched to follow. icefall uses 80. Aligned fields and turns do not follow.
        p: The share of samples that are changed. Lhotse's recipes use 0.9.
    """

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 10
    time_width: int = 100
    max_time_share: float = 0.15
    time_warp: int = 0
    p: float = 1.0

    def __post_init__(self) -> None:
        if self.time_warp != int(self.time_warp) or self.time_warp < 0:
            raise ValueError(f"time_warp is a number of frames from 0, not {self.time_warp!r}")
        if not 0 <= self.p <= 1:
            raise ValueError(f"p is a probability from 0 to 1, not {self.p!r}")

    def __call__(self, batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if "features_lens" not in batch:
            raise TypeError(
                "SpecAugment works on a batch of features; "
                "list it in `batch_transforms`, with features"
            )
        for features in each_sample(batch):
            if self.p < 1 and rng.random() >= self.p:  # at 1, no number is drawn
                continue
            if self.time_warp:
                _warp(features, self.time_warp, rng)
            self._mask(features, rng)
        return batch

    def _mask(self, features: np.ndarray, rng: np.random.Generator) -> None:
        mean = features.mean() if len(features) else 0.0
        allowed = int(self.max_time_share * len(features))
        time_masks = min(self.time_masks, -(-allowed // max(self.time_width, 1)))
        time_width = min(self.time_width, allowed // max(time_masks, 1))
        for axis, count, widest in (
            (features.swapaxes(0, 1), self.freq_masks, self.freq_width),
            (features, time_masks, time_width),
        ):
            for width in rng.integers(min(widest, len(axis)) + 1, size=count):
                start = rng.integers(len(axis) - width + 1)
                axis[start : start + width] = mean


def each_sample(batch: dict[str, Any]) -> Iterator[np.ndarray]:
    """Views of (frames, bins), or of (frames, bins, channels) so that all channels change alike."""
    features, is_packed = batch["features"].numpy(), "features_offsets" in batch
    start = 0
    for row, length in enumerate(batch["features_lens"].tolist()):
        room = features if is_packed else features[row]
        yield (np.moveaxis(room, 0, -1) if room.ndim == 3 else room)[start : start + length]
        if is_packed:
            start += length


def _warp(features: np.ndarray, reach: int, rng: np.random.Generator) -> None:
    """Move one frame by up to `reach`. A sample too short for that stays as it is."""
    if len(features) <= 2 * reach + 1:
        return
    source = int(rng.integers(reach + 1, len(features) - reach))
    target = source + int(rng.integers(-reach, reach + 1))
    left, right = features[:source], features[source:]
    features[...] = np.concatenate([_resize(left, target), _resize(right, len(features) - target)])


def _resize(frames: np.ndarray, length: int) -> np.ndarray:
    """Cubic interpolation in time. With a frame's values as channels, torch does it quickest."""
    image = torch.from_numpy(frames.reshape(1, len(frames), 1, -1)).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, (length, 1), mode="bicubic")
    return resized[0, :, :, 0].T.reshape(length, *frames.shape[1:]).numpy()
