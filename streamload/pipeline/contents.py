"""What a batch holds: the fields that are loaded, and what is made of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from streamload.audio.features.extractor import Extractor
from streamload.pipeline.transforms.audio import Transform
from streamload.shards.format.fields import AUDIO, FEATURES, ArrayField, AudioField, Field

_HIGH_RATE = 48000  # stands in for the rate of tars that have not been opened yet


@dataclass(frozen=True, kw_only=True)
class Contents:
    fields: tuple[Field, ...]  # those that are read and decoded
    extractor: Extractor | None
    keeps_audio: bool  # whether a batch with computed features has their audio too
    padding: dict[str, float]  # for fields, and for arrays that transforms add
    stacked: tuple[str, ...]  # numbers that transforms add, and that arrive as one tensor
    transforms: tuple[Transform, ...]
    batch_transforms: tuple[Transform, ...]

    @classmethod
    def of(
        cls,
        fields: tuple[Field, ...],
        feature_padding: float,
        padding: dict[str, float],
        **rest: Any,
    ) -> "Contents":
        """Give each field its padding, which its dtype must be able to hold."""
        known = {field.name for field in fields} | ({FEATURES} if rest["extractor"] else set())
        unknown = padding.keys() - known
        if unknown and not rest["transforms"]:
            raise ValueError(f"padding names {min(unknown)!r}, which is not a loaded field")
        loads_features = any(f.name == FEATURES and np.dtype(f.dtype).kind == "f" for f in fields)
        if rest["extractor"] or loads_features:
            padding = {FEATURES: feature_padding} | padding
        fields = tuple(replace(f, padding=_as_dtype(padding.get(f.name, 0), f)) for f in fields)
        return cls(fields=fields, padding=padding, **rest)

    @cached_property
    def extracted(self) -> Field | None:
        """The features that are computed from `audio`, if any."""
        if not self.extractor:
            return None
        audio = next(field for field in self.fields if field.name == AUDIO)
        bins, shift = self.extractor.frame_format(int(audio.rate or _HIGH_RATE))
        return ArrayField(
            name=FEATURES,
            shape=(bins,),
            rate=1 / shift,
            padding=self.padding[FEATURES],
            channel=audio.channel,
            channel_counts=audio.channel_counts,
        )

    def delivered(self, fields: tuple[Field, ...]) -> tuple[Field, ...]:
        """The fields of a batch for which `fields` were decoded."""
        if not self.extracted:
            return fields
        return self.extracted, *(f for f in fields if f.name != AUDIO or self.keeps_audio)

    def is_padded_late(self, field: Field) -> bool:
        """Transforms may give tokens any dtype and shape, so their place cannot be made ahead."""
        return bool(self.transforms) and isinstance(field, ArrayField) and field.name != FEATURES

    def batch_bytes(self, seconds: float) -> int:
        """About the size of a full batch. Arrays without a rate are taken to be small."""
        return int(
            seconds * sum(f.step_bytes * _steps_a_second(f) for f in self.delivered(self.fields))
        )


def _steps_a_second(field: Field) -> float:
    return field.rate or (_HIGH_RATE if isinstance(field, AudioField) else 0)


def _as_dtype(value: Any, field: Field) -> Any:
    given = np.asarray(value)
    if given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = given.astype(field.dtype)
        if cast.dtype.kind in "fc" or cast == given:
            return cast.item()
    raise ValueError(
        f"the padding of {field.name!r} must be a number that {field.dtype} can hold, not {value!r}"
    )
