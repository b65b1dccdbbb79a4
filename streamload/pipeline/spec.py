"""`BatchSpec`: a batch as it is planned, before any of its bytes are read.

What exists once for each sample is a msgspec struct, which is several times cheaper than a tuple
with names.
"""

from typing import Any, NamedTuple

import msgspec

from streamload.sampling.batching.budget import Budget
from streamload.shards.columns import Placement
from streamload.shards.format.fields import AUDIO, Field, Stretch


class SampleSpec(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """One sample, or one chunk of it."""

    request: Any  # by which its feed finds the bytes
    stretches: dict[str, Stretch]  # what to decode of each field that it has
    start: float = 0.0  # seconds into the stored sample
    seconds: float = 0.0  # as stored
    speed: float = 1.0
    key: tuple[int, ...] = ()  # its random generator is made from this
    source: str | None = None  # its set in a Mix


class BatchSpec(NamedTuple):
    fields: tuple[Field, ...]  # those to decode, each with its rate settled
    samples: list[SampleSpec]
    placement: Placement  # each sample's row, and its offset there in each field
    group: int = 0  # the batch group, from which a filler would have to come
    key: tuple[int, ...] = ()  # the batch's random generator is made from this

    @classmethod
    def of(
        cls, fields: tuple[Field, ...], samples: list[SampleSpec], budget: Budget
    ) -> "BatchSpec":
        place = Placement.packed if budget.pack else Placement.padded
        return cls(fields, samples, place(len(samples)))

    @property
    def audio_rate(self) -> int | None:
        return next((int(f.rate) for f in self.fields if f.name == AUDIO and f.rate), None)
