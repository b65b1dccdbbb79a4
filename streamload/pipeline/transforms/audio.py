"""The built-in transforms.

Each is a plain callable `(sample or batch, rng)`, like one that a user writes.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamload.audio.augment import add_noise
from streamload.checks import check_positive
from streamload.pipeline.transforms.sound_bank import SoundBank
from streamload.printing import PrintsAsCall, call_text
from streamload.shards.format.fields import AUDIO

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any] | None]

Sounds = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class SpeedPerturb(PrintsAsCall):
    """Play each sample at one of the speeds in `factors`, drawn anew each epoch.

    Pitch changes with speed. All aligned audio and the speaker turns change alike; aligned arrays
    cannot, so they must not be loaded. List it in a dataset's `transforms`, where it always acts
    first. It is not callable: the planner makes the draw, so that batches keep their budget.
    Transforms find the drawn factor in `sample["speed"]`.
    """

    factors: Sequence[float] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        check_positive(
            number_of_factors=len(self.factors), slowest_factor=min(self.factors, default=None)
        )


class AudioTransform(PrintsAsCall):
    """What the transforms of audio share: a probability, and the need for audio."""

    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability from 0 to 1, not {p!r}")
        self.p = p

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if "sample_rate" not in sample and "sample_rates" not in sample:
            raise TypeError(
                f"{type(self).__name__} works on one sample's audio; list it in `transforms`"
            )
        if rng.random() >= self.p:
            return sample
        names = [
            name for name in sample.get("sample_rates", ()) if name in sample.get("aligned", ())
        ]
        sounds = {name: sample[name] for name in (AUDIO, *names) if name in sample}
        sounds |= self._apply(sounds, sample.get("sample_rate", 0), rng)
        # Clipping would distort, and scaling one field alone would part a mixture from its target.
        peak = max(max(sound.max(initial=1), -sound.min(initial=0)) for sound in sounds.values())
        return sample | {
            name: sound / peak if peak > 1 else sound for name, sound in sounds.items()
        }

    def _apply(self, sounds: Sounds, rate: int, rng: np.random.Generator) -> Sounds:
        """Those of a sample's aligned audio fields that change. `rate` is that of `audio`."""
        raise NotImplementedError


class Gain(AudioTransform):
    """A transform that changes the level of all aligned audio alike, up to full scale.

    Args:
        db: The range that the change is drawn from, in decibels.
        p: The share of samples that are changed.
    """

    def __init__(self, db: tuple[float, float] = (-6.0, 6.0), *, p: float = 1.0) -> None:
        super().__init__(p)
        self.db = db

    def _apply(self, sounds: Sounds, rate: int, rng: np.random.Generator) -> Sounds:
        gain = np.float32(10 ** (rng.uniform(*self.db) / 20))
        return {name: sound * gain for name, sound in sounds.items()}


class AddNoise(AudioTransform):
    """A transform that mixes a random stretch of noise into `audio`. A short noise is looped.

    Other aligned audio, such as a clean target, gets none. If the mixture would pass full scale, it
    is scaled down together with them.

    Args:
        shards: A shard set of noises.
        snr_db: The range that the signal-to-noise ratio is drawn from, in decibels.
        p: The share of samples that get noise.
        storage_options: As for `ShardDataset`, if the noises are remote.
    """

    def __init__(
        self,
        shards: str | os.PathLike[str],
        snr_db: tuple[float, float] = (10.0, 20.0),
        *,
        p: float = 0.5,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(p)
        self._call = call_text(AddNoise, locals())
        self._bank, self.snr_db = SoundBank(shards, storage_options), snr_db

    def _apply(self, sounds: Sounds, rate: int, rng: np.random.Generator) -> Sounds:
        if not (audio := sounds[AUDIO]).size:
            return {}
        noise = self._bank.noise(rng, rate, audio.shape[:-1], audio.shape[-1])
        return {AUDIO: add_noise(audio, noise, rng.uniform(*self.snr_db))}


class Reverb(AudioTransform):
    """A transform that convolves `audio` with a random room response.

    The audio keeps its length, its power and the timing of the direct path. Other aligned audio
    stays dry, and is scaled down together with it if it would pass full scale.

    Args:
        shards: A shard set of impulse responses.
        p: The share of samples that are changed.
        storage_options: As for `ShardDataset`, if the responses are remote.
    """

    def __init__(
        self,
        shards: str | os.PathLike[str],
        *,
        p: float = 0.5,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(p)
        self._call = call_text(Reverb, locals())
        self._bank = SoundBank(shards, storage_options)

    def _apply(self, sounds: Sounds, rate: int, rng: np.random.Generator) -> Sounds:
        if not (audio := sounds[AUDIO]).size:
            return {}
        return {AUDIO: self._bank.room(rng, rate, audio.shape[:-1]).reverberate(audio)}
