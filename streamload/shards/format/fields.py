"""`Field`: one named part of a sample, such as its audio or its tokens, and how it is decoded.

A shard set describes the fields that it stores. A dataset copies those that it loads, and fills in
the rate, channel and padding that its batches should have. `audio` and `features` are fields like
any other; all the rest are called further fields.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from streamload.audio.codecs.arrays import decode_array_into, decode_array_stretch
from streamload.audio.codecs.decode import decode_into
from streamload.audio.codecs.libopus import decode_opus
from streamload.audio.resample import resample, resampled_length, to_mono
from streamload.errors import DataError
from streamload.units import MICROS, to_micros

AUDIO, FEATURES = "audio", "features"
CORE_FIELDS = (AUDIO, FEATURES)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# Batches, and the samples that transforms see, have keys of their own.
_TAKEN = {"id", "text", "meta", "turns", "duration", "filler", "totals", "aligned"}
_TAKEN |= {"sample_rate", "sample_rates", "speed"}
_TAKEN_ENDINGS = ("_lens", "_offsets", "_channels")


class Stretch(msgspec.Struct, frozen=True, gc=False):
    """What to decode of one field of one sample."""

    # The first frame and the frames of each payload. A chunk may span several.
    parts: Sequence[tuple[int, int]]
    rate: float  # at which audio is played: the stored rate times any speed factor
    channels: int
    length: int  # once decoded
    is_cut: bool = False  # whether it is only a part of an array


ABSENT = Stretch((), 0, 0, 0)


class Field(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    name: str
    aligned: bool = True  # whether it runs on the sample's clock
    dtype: str = "float32"
    shape: tuple[int, ...] = ()  # of one step in time
    rate: float | None = None  # steps in a second
    # These are a dataset's choices, and are never stored.
    padding: float = 0.0
    channel: int | str | None = None  # with "all", a channel axis comes before time
    channel_counts: tuple[int, ...] = ()  # that occur in the data, if they are known

    @property
    def by_channel(self) -> bool:
        return self.channel == "all"

    @property
    def step_bytes(self) -> int:
        channels = max(self.channel_counts, default=1) if self.by_channel else 1
        return channels * math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def shape_of(self, length: int, channels: int) -> tuple[int, ...]:
        """The shape of one decoded sample."""
        return (channels, length, *self.shape) if self.by_channel else (length, *self.shape)

    def length_of(self, values: Any) -> int:
        return values.shape[1 if self.by_channel else 0]

    def whole(self, start: int, frames: int, rate: float, channels: int) -> Stretch:
        """The stretch of so many frames from one payload."""
        length = frames if rate == self.rate else int(self.length(frames, rate))
        return Stretch(((start, frames),), rate, channels, length)

    def steps_in(self, seconds: float) -> int:
        """The whole steps in so much time, and at least one."""
        assert self.rate
        return max(int(seconds * self.rate + 1e-3), 1)

    def cut(self, whole: Stretch, start: float, seconds: float, speed: float) -> Stretch:
        """Up to `seconds` as they are played, from `start` seconds into the stored sample."""
        raise NotImplementedError

    def stored(self) -> dict[str, Any]:
        """What manifests and tars say of it."""
        raise NotImplementedError

    def micros(self, lengths: Any) -> Any:
        """The duration of so many steps, rounded up. Takes a number or an array."""
        raise NotImplementedError

    def length(self, frames: Any, rate: Any) -> Any:
        """The steps that so many stored frames become, when they are played at `rate`."""
        raise NotImplementedError

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        """Fill `out`, which has the stretch's shape and is usually a part of the batch."""
        raise NotImplementedError


class ArrayField(Field, frozen=True, tag="array"):
    """An array with time on its first axis. It is aligned if it has a rate."""

    def __str__(self) -> str:
        rate = f"at {self.rate:g} Hz" if self.rate else "without a rate"
        return f"{self.dtype} ({', '.join(map(str, ('T', *self.shape)))}) {rate}"

    def stored(self) -> dict[str, Any]:
        described = {"kind": "array", "name": self.name, "aligned": self.aligned}
        return described | {"dtype": self.dtype, "shape": self.shape, "rate": self.rate}

    def micros(self, lengths: Any) -> Any:
        assert self.rate
        return np.ceil(lengths * (MICROS / self.rate) - 1e-3).astype(np.int64)

    def length(self, frames: Any, rate: Any) -> Any:
        return frames

    def cut(self, whole: Stretch, start: float, seconds: float, speed: float) -> Stretch:
        assert self.rate
        first = min(round(start * self.rate), whole.length)
        length = min(self.steps_in(seconds), whole.length - first)
        return Stretch(((first, length),), 0, 0, length, is_cut=length < whole.length)

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        if stretch.is_cut:
            decode_array_stretch(payloads[0], stretch.parts[0][0], out)
        else:
            decode_array_into(payloads[0], out)


class AudioField(Field, frozen=True, tag="audio"):
    """Encoded sound. Each stored sample has its own rate and channels."""

    def __str__(self) -> str:
        return "audio" if self.aligned else "unaligned audio"

    def stored(self) -> dict[str, Any]:
        return {"kind": "audio", "name": self.name, "aligned": self.aligned}

    def micros(self, lengths: Any) -> Any:
        return to_micros(lengths, self.rate)

    def length(self, frames: Any, rate: Any) -> Any:
        return resampled_length(frames, rate, self.rate)

    def cut(self, whole: Stretch, start: float, seconds: float, speed: float) -> Stretch:
        assert self.rate
        if (length := self.steps_in(seconds)) >= whole.length:
            return whole
        ((origin, stored),) = whole.parts
        frames = min(math.ceil(length * whole.rate / self.rate - 1e-6), stored)
        first = min(round(start * whole.rate / speed), stored - frames)
        return Stretch(((origin + first, frames),), whole.rate, whole.channels, length)

    def decode_into(self, payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
        assert self.rate
        by_time = out.T if self.by_channel else out  # files interleave their channels
        if stretch.channels == 1 and stretch.rate == self.rate:
            _decode_parts(payloads, stretch, by_time)
            return
        stored, rate = self._decode_near_rate(payloads, stretch)
        sound = stored if self.by_channel else to_mono(stored, self.channel)
        by_time[...] = resample(sound, rate, self.rate, stretch.length)
        if out.max() > 1 or out.min() < -1:  # resampling overshoots at sharp edges
            peak = max(1.0, sound.max(), -sound.min())
            np.clip(out, -peak, peak, out=out)

    def _decode_near_rate(
        self, payloads: Sequence[bytes], stretch: Stretch
    ) -> tuple[np.ndarray, float]:
        """(frames, channels), and the rate to play them at. Opus can decode to a lower one."""
        assert self.rate
        total = sum(frames for _, frames in stretch.parts)
        if len(payloads) == 1:
            start, ratio = stretch.parts[0][0], stretch.rate / self.rate
            is_mixed = self.channel == "mix"
            if opus := decode_opus(payloads[0], start, total, ratio, wants_mono=is_mixed):
                return opus.samples, stretch.rate / opus.reduction
        stored = np.empty((total, stretch.channels), np.float32)
        _decode_parts(payloads, stretch, stored)
        return stored, stretch.rate


def _decode_parts(payloads: Sequence[bytes], stretch: Stretch, out: np.ndarray) -> None:
    at = 0
    for data, (start, frames) in zip(payloads, stretch.parts):
        decode_into(data, start, out[at : at + frames])
        at += frames


StoredField = AudioField | ArrayField
AnyField = TypeVar("AnyField", bound=Field)


def check_field_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DataError(
            f"{name!r:.80} cannot name a field; use a letter and up to 63 letters, digits and _"
        )
    is_core_in_other_case = name not in CORE_FIELDS and name.lower() in CORE_FIELDS
    if name in _TAKEN or name.endswith(_TAKEN_ENDINGS) or is_core_in_other_case:
        raise DataError(f"{name!r} cannot name a field, since batches use it; choose another name")


def add_field(known: dict[str, AnyField], field: AnyField) -> None:
    """Note a field of a set. It must be of one kind throughout, and have its own member name."""
    for name in known:
        if name != field.name and name.lower() == field.name.lower():
            raise DataError(
                f"the fields {name!r} and {field.name!r} differ only in case; rename one"
            )
    if (usual := known.setdefault(field.name, field)) != field:
        remedy = (
            "make them alike "
            f"(for a column of numbers, with --field {field.name},dtype=float32 or the like)"
        )
        if len(usual.shape) == len(field.shape) and usual.shape != field.shape:
            remedy = "only the first axis may vary, so if time is another, transpose the arrays"
        raise DataError(
            f"the field {field.name!r} is {field} here, but {usual} elsewhere; {remedy}"
        )
