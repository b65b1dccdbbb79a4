"""A dataset's options once they have been checked against its data, grouped by what they decide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamload.pipeline.contents import Contents
from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.cuts import Chunks

NO_LIMIT = 1 << 62
# By default, a rank's workers hold so many bytes of remote samples between them. With their
# batches, 8 ranks of 8 workers then fit in 64 GB.
_HELD_BY_RANK = 5200e6
_SAMPLES_SHARE = 0.95  # of `buffer_mb`; the rest is for keeping track of them
_CACHE_BLOCKS = 96e6  # the bytes that a worker's threads use to pass blocks through a disk cache


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Which samples form which batch."""

    budget: Budget
    buffer_mb: float
    shuffle: bool
    seed: int
    shortest: int  # these two limit a sample's stored duration, in microseconds
    longest: int
    keep: Callable[[dict[str, Any]], bool] | None
    count_tokens: Callable[[str], int] | None
    chunks: Chunks | None
    speeds: tuple[float, ...]
    crop: float | None
    cost: str | Callable[[dict[str, Any]], float] | None  # of a sample in a pack
    concat: float | None = None
    group_by: str | None = None
    headroom: float = 0.0
    virtual_ranks: int | None = None
    grid: float | None = None  # crops and chunks are cut at multiples of these seconds

    @property
    def filters(self) -> bool:
        """Whether a shard's items can differ from its samples."""
        return bool(self.shortest or self.longest != NO_LIMIT or self.keep or self.chunks)

    @property
    def needs_labels(self) -> bool:
        return bool(self.keep or self.count_tokens or callable(self.cost) or self.group_by)

    @property
    def needs_probe(self) -> bool:
        """Whether the manifest is not enough to tell what a shard weighs, or what functions say."""
        return bool(self.filters or self.needs_labels or self.crop or self.cost or self.concat)

    @property
    def slowest(self) -> float:
        """The speed that the longest samples may get. Under `concat`, they get the fastest."""
        return max(self.speeds) if self.concat else min(self.speeds)

    @property
    def joins(self) -> bool:
        """Whether an item stands for several samples."""
        return bool(self.concat or self.budget.group_size)

    @property
    def cut_seconds(self) -> float | None:
        """The length of a chunk or crop."""
        return self.chunks.duration if self.chunks else self.crop


class Reading(NamedTuple):
    """How bytes are fetched, and what becomes of damaged ones."""

    max_skips: int | None  # None: damage is an error
    cache_dir: str | None
    cache_mb: float
    shares_memory: bool  # whether `buffer_mb` was left at its default

    def most_held(self, workers: int, buffer_mb: float) -> float:
        """The bytes of remote samples that a worker may hold.

        The plan does not depend on this. What a window has beyond it is fetched as room is freed.
        """
        most = _SAMPLES_SHARE * buffer_mb * 1e6
        if self.shares_memory:
            most = min(most, _HELD_BY_RANK / workers)
        return max(most - _CACHE_BLOCKS, most / 2) if self.cache_dir else most


class Options(NamedTuple):
    sampling: Sampling
    contents: Contents
    reading: Reading
