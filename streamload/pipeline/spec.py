"""`BatchSpec`: a batch as it is planned, before any of its bytes are read.

What exists once for each sample is a msgspec struct, which is several times cheaper than a tuple
with names.
"""

from typing import Any, NamedTuple

import msgspec

from streamload.shards.format.fields import AUDIO, Field, Stretch
from streamload.shards.format.labels import Label
from streamload.storage.location import Location


class SampleSpec(msgspec.Struct, frozen=True, gc=False):
    """One sample, or one chunk of it."""

    tar: Location
    row: int  # in the tar, for messages
    handle: Any  # by which its feed finds the bytes
    stretches: dict[str, Stretch]  # what to decode of each field that it has
    start: float = 0.0  # seconds into the stored sample
    seconds: float = 0.0  # as stored
    speed: float = 1.0
    key: tuple[int, ...] = ()  # its random generator is made from this
    source: str | None = None  # its set in a Mix


class BatchSpec(NamedTuple):
    fields: tuple[Field, ...]  # those to decode, each with its rate settled
    samples: list[SampleSpec]  # the nth lands in row n
    group: int = 0  # the batch group, from which a filler would have to come
    key: tuple[int, ...] = ()  # the batch's random generator is made from this

    @property
    def audio_rate(self) -> int | None:
        return next((int(f.rate) for f in self.fields if f.name == AUDIO and f.rate), None)


class Stored(msgspec.Struct, frozen=True, gc=False):
    """One sample as it was read: checked, but not decoded."""

    label: Label
    payloads: dict[str, list[bytes]]  # for each field, the bytes of each part of its stretch
