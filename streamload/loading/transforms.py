"""The built-in transforms. Each is a plain callable `(sample or batch, rng)`, like one that a user writes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamload.audio.augment import add_noise, reverberate, within_range
from streamload.audio.decode import decode_into
from streamload.audio.resample import resample
from streamload.checks import check_positive
from streamload.errors import DataError
from streamload.shards.shardset import REPAIR, ShardSet, name_sample
from streamload.storage.files import Storage
from streamload.storage.urls import redact

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]

_CACHED_INDEXES = 64


@dataclass(frozen=True)
class SpeedPerturb:
    """Play each sample at one of these speeds, drawn anew each epoch. Pitch changes with it.

    The planner makes the draw, so that batches keep their budget. It is applied before all other transforms.
    """

    factors: Sequence[float] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        check_positive(number_of_factors=len(self.factors), slowest_factor=min(self.factors, default=None))


class AudioTransform:
    """What the transforms of audio share: a probability, and the need for audio."""

    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability from 0 to 1, not {p!r}")
        self.p = p

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if "sample_rate" not in sample:
            raise TypeError(f"{type(self).__name__} works on one sample's audio; list it in `transforms`")
        if rng.random() >= self.p:
            return sample
        return sample | {"audio": self._apply(sample["audio"], sample["sample_rate"], rng)}

    def _apply(self, audio: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError


class Gain(AudioTransform):
    """Change the level by a number of decibels drawn from a range, up to full scale."""

    def __init__(self, db: tuple[float, float] = (-6.0, 6.0), *, p: float = 1.0) -> None:
        super().__init__(p)
        self.db = db

    def _apply(self, audio: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        return within_range(audio * np.float32(10 ** (rng.uniform(*self.db) / 20)))


class AddNoise(AudioTransform):
    """Mix in a random stretch of another shard set, at a signal-to-noise ratio drawn from a range."""

    def __init__(
        self,
        shards: str | os.PathLike[str],
        snr_db: tuple[float, float] = (10.0, 20.0),
        *,
        p: float = 0.5,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(p)
        self._bank, self.snr_db = _Bank(shards, storage_options), snr_db

    def _apply(self, audio: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        return add_noise(audio, self._bank.draw(rng, rate, len(audio)), rng.uniform(*self.snr_db))


class Reverb(AudioTransform):
    """Convolve with a random impulse response from another shard set."""

    def __init__(
        self, shards: str | os.PathLike[str], *, p: float = 0.5, storage_options: dict[str, Any] | None = None
    ) -> None:
        super().__init__(p)
        self._bank = _Bank(shards, storage_options)

    def _apply(self, audio: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        return reverberate(audio, self._bank.draw(rng, rate, None))


@dataclass(frozen=True, kw_only=True)
class SpecAugment:
    """A batch transform that masks bands and stretches of each item's features with the item's mean."""

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 10
    time_width: int = 100
    max_time_share: float = 0.15  # of an item's frames, over all its time masks

    def __call__(self, batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if "features_lens" not in batch:
            raise TypeError("SpecAugment works on a batch of features; list it in `batch_transforms`, with features")
        for padded, length in zip(batch["features"].numpy(), batch["features_lens"].tolist()):
            features = padded[:length]
            mean = features.mean() if length else 0.0
            allowed = int(self.max_time_share * length)
            time_masks = min(self.time_masks, -(-allowed // max(self.time_width, 1)))
            time_width = min(self.time_width, allowed // max(time_masks, 1))
            for axis, count, widest in (
                (features.T, self.freq_masks, self.freq_width),
                (features, time_masks, time_width),
            ):
                for width in rng.integers(min(widest, len(axis)) + 1, size=count):
                    start = rng.integers(len(axis) - width + 1)
                    axis[start : start + width] = mean
        return batch


class _Bank:
    """Random draws from a shard set of noises or impulse responses."""

    def __init__(self, location: str | os.PathLike[str], storage_options: dict[str, Any] | None) -> None:
        self._shards = ShardSet(location, Storage(storage_options))
        if not self._shards.has_audio:
            raise DataError(f"{redact(self._shards.location)} stores no audio; convert it without --audio none")
        self._edges = np.append(0, np.cumsum(self._shards.totals["samples"]))
        self._rows: dict[int, np.ndarray] = {}

    def draw(self, rng: np.random.Generator, rate: int, wanted: int | None) -> np.ndarray:
        """One channel of one sample at `rate`: all of it, or a stretch of up to `wanted` frames."""
        drawn = rng.integers(self._edges[-1])
        shard = int(np.searchsorted(self._edges, drawn, "right")) - 1
        if shard not in self._rows:
            if len(self._rows) >= _CACHED_INDEXES:
                self._rows.popitem()
            self._rows[shard] = self._shards.rows(shard)
        number = int(drawn - self._edges[shard])
        row = self._rows[shard][number]
        stored, frames = int(row["rate"]), int(row["frames"])
        count = frames if wanted is None else min(frames, -(-wanted * stored // rate))
        audio = np.empty((count, row["channels"]), np.float32)
        try:
            start = int(row["start"]) + int(rng.integers(frames - count + 1))
            decode_into(self._shards.payload(shard, row, "audio"), start, audio)
        except DataError as error:
            raise DataError(f"{name_sample(self._shards.shard(shard).tar, number, None)}: {error}; {REPAIR}") from None
        return resample(np.ascontiguousarray(audio[:, rng.integers(audio.shape[1])]), stored, rate)
