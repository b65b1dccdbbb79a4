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
    """One sample, a chunk of one, or a row that several are joined in."""

    request: Any = None  # by which its feed finds the bytes
    stretches: dict[str, Stretch]  # what to decode of each field that it has
    start: float = 0.0  # seconds into the stored sample
    seconds: float = 0.0  # as stored
    speed: float = 1.0
    key: tuple[int, ...] = ()  # its random generator is made from this
    source: str | None = None  # its set in a Mix
    # A joined row has only the lengths of its stretches, and its members have the requests.
    members: tuple["SampleSpec", ...] = ()
    before: tuple[Any, ...] = ()  # requests for the labels of the segments that lead up to it
    offset: int = 0  # of a member: microseconds into its row

    @property
    def size(self) -> int:
        """The stored samples in it."""
        return len(self.members) or 1

    @property
    def requests(self) -> list[Any]:
        if not self.members:
            return [self.request]
        return [*(member.request for member in self.members), *self.before]


class BatchSpec(NamedTuple):
    fields: tuple[Field, ...]  # those to decode, each with its rate settled
    samples: list[SampleSpec]
    placement: Placement  # each sample's row, and its offset there in each field
    group: int = 0  # the batch group, from which a filler would have to come
    key: tuple[int, ...] = ()  # the batch's random generator is made from this
    virtual_rank: int = 0  # which then takes the real rank's place in all random generators

    @classmethod
    def of(
        cls, fields: tuple[Field, ...], samples: list[SampleSpec], budget: Budget
    ) -> "BatchSpec":
        place = Placement.packed if budget.pack else Placement.padded
        return cls(fields, samples, place(len(samples)))

    @property
    def audio_rate(self) -> int | None:
        return next((int(f.rate) for f in self.fields if f.name == AUDIO and f.rate), None)
