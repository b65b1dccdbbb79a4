"""Several shard sets as one source."""

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from streamload.checks import check_positive
from streamload.shards.index import MICROS


class Mix:
    """Shard sets with weights, which are shares of audio time.

    >>> Mix({"shards/libri": 0.5, "shards/giga": 0.5}, hours=1000)
    >>> Mix(["shards/libri", "shards/giga"], temperature=2)    # weights are size ** (1 / temperature)

    An epoch lasts `hours`, by default as long as all sources together. A source that runs out starts again,
    reshuffled; one that does not carries on in the next epoch. With `endless`, the first epoch never ends.
    """

    def __init__(
        self,
        sources: Mapping[Any, float] | Sequence[str | os.PathLike[str]],
        *,
        temperature: float = 1.0,
        hours: float | None = None,
        endless: bool = False,
        one_source_per_batch: bool = False,
    ) -> None:
        if isinstance(sources, str | os.PathLike) or not sources:
            raise ValueError(f"Mix takes a dict of shard sets and weights, or a list of shard sets; got {sources!r}")
        check_positive(temperature=temperature, hours=hours)
        self._locations = [os.fspath(source) for source in sources]
        self._weights = list(sources.values()) if isinstance(sources, Mapping) else None
        for location, weight in zip(self._locations, self._weights or ()):
            check_positive(**{f"the weight of {location}": weight})
        self._temperature, self._hours = float(temperature), hours and float(hours)
        self._endless, self._by_source = bool(endless), bool(one_source_per_batch)

    def _lengths(self, sizes: Sequence[int]) -> list[int]:
        """Each source's microseconds in an epoch. Exact, so that weights by size give every sample once."""
        weights = [Fraction(float(weight) ** (1 / self._temperature)) for weight in self._weights or sizes]
        total = sum(sizes) if self._hours is None else round(self._hours * 3600 * MICROS)
        return [max(round(total * weight / sum(weights)), 1) for weight in weights]

    def _settings(self) -> list[Any]:
        weights = self._weights and [float(weight) for weight in self._weights]
        return [weights, self._temperature, self._hours, self._endless, self._by_source]
