"""`Field`: one named part of a sample, such as its audio or its features, and how it is decoded.

A shard set describes the fields that it stores. A dataset copies those that it loads, and fills in
the rate, channel and padding that its batches should have.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamload.audio.arrays import decode_array_into
from streamload.audio.decode import decode_into
from streamload.audio.resample import resample, resampled_length, to_mono
from streamload.units import MICROS, to_micros

AUDIO, FEATURES = "audio", "features"


class Stretch(NamedTuple):
    """What to decode of one field of one sample."""

    parts: list[tuple[int, int]]  # (first frame, frames) of each payload; a chunk may span several
    rate: float  # at which audio is played: the stored rate times any speed factor
    channels: int
    length: int  # once decoded


class Field(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    name: str
    dtype: str = "float32"
    shape: tuple[int, ...] = ()  # of one step in time
    rate: float | None = None  # steps in a second
    padding: float = 0

    @property
    def step_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def whole(self, start: int, frames: int, rate: float, channels: int) -> Stretch:
        """The stretch of so many frames from one payload."""
        length = frames if rate == self.rate else int(self.length(frames, rate))
        return Stretch([(start, frames)], rate, channels, length)

    def micros(self, lengths: Any) -> Any:
        """The duration of so many steps, rounded up. Takes a number or an array."""
        raise NotImplementedError

    def length(self, frames: Any, rate: Any) -> Any:
        """The steps that so many stored frames become, when they are played at `rate`."""
        raise NotImplementedError

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        """Fill `out`, which has the stretch's length and is usually a part of the batch."""
        raise NotImplementedError


class ArrayField(Field, frozen=True, tag="array"):
    """An array with time on its first axis."""

    def micros(self, lengths: Any) -> Any:
        assert self.rate
        return np.ceil(lengths * (MICROS / self.rate) - 1e-3).astype(np.int64)

    def length(self, frames: Any, rate: Any) -> Any:
        return frames

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        decode_array_into(payloads[0], out)


class AudioField(Field, frozen=True, tag="audio"):
    """Encoded sound. Each stored sample has its own rate and channels."""

    channel: int | str | None = None

    def micros(self, lengths: Any) -> Any:
        return to_micros(lengths, self.rate)

    def length(self, frames: Any, rate: Any) -> Any:
        return resampled_length(frames, rate, self.rate)

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        assert self.rate
        as_stored = stretch.channels == 1 and stretch.rate == self.rate
        total = sum(frames for _, frames in stretch.parts)
        stored = out if as_stored else np.empty((total, stretch.channels), np.float32)
        at = 0
        for data, (start, frames) in zip(payloads, stretch.parts):
            decode_into(data, start, stored[at : at + frames])
            at += frames
        if not as_stored:
            mono = to_mono(stored, self.channel)
            peak = max(1.0, mono.max(), -mono.min())  # resampling overshoots at sharp edges
            np.clip(resample(mono, stretch.rate, self.rate, len(out)), -peak, peak, out=out)
