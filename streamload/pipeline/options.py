"""A dataset's options once they have been checked against its data, grouped by what they decide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamload.pipeline.contents import Contents
from streamload.sampling.batching import Budget
from streamload.sampling.chunks import Chunks

NO_LIMIT = 1 << 62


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

    @property
    def filters(self) -> bool:
        """Whether a shard's items can differ from its samples."""
        return bool(self.shortest or self.longest != NO_LIMIT or self.keep or self.chunks)

    @property
    def needs_labels(self) -> bool:
        return bool(self.keep or self.count_tokens)


class Reading(NamedTuple):
    """How bytes are fetched, and what becomes of damaged ones."""

    max_skips: int | None  # None: damage is an error
    cache_dir: str | None
    cache_mb: float


class Options(NamedTuple):
    sampling: Sampling
    contents: Contents
    reading: Reading
