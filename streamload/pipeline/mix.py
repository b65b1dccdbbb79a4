"""Several shard sets as one source."""

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from streamload.checks import check_positive
from streamload.units import MICROS


class Mix:
    """Several shard sets with weights, as the source of a `ShardDataset`.

    >>> Mix({"shards/libri": 0.5, "shards/giga": 0.5}, hours=1000)
    >>> Mix(["shards/libri", "shards/giga"], temperature=2)

    A source that runs out starts again, reshuffled. One that does not carries on in the next epoch.
    Each sample's `meta["source"]` names its set.

    Args:
        sources: A dict of sets and their shares of audio time, or a list of sets, whose weights
            are then their sizes.
        temperature: Weights are raised to the power 1 / temperature, so 2 favours small ones.
        hours: An epoch's length. The default is that of all sources together.
        endless: The first epoch never ends, for training by steps.
        one_source_per_batch: Each batch has one source, the same on all ranks at a step.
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
            raise ValueError(
                "Mix takes a dict of shard sets and weights, or a list of shard sets; "
                f"got {sources!r}"
            )
        check_positive(temperature=temperature, hours=hours)
        self.sources, self.weights = [os.fspath(source) for source in sources], None
        if isinstance(sources, Mapping):
            check_positive(**{f"the weight of {name}": value for name, value in sources.items()})
            self.weights = [float(weight) for weight in sources.values()]
        self.temperature, self.hours = float(temperature), hours and float(hours)
        self.endless, self.one_source_per_batch = bool(endless), bool(one_source_per_batch)


def quotas_of(mix: Mix | None, sizes: list[int], per_micro: float = 1) -> list[int]:
    """Each source's part of an epoch, in the unit of `sizes`, of which a microsecond has so many.

    This is exact, so that weights by size give every sample once.
    """
    if mix is None:
        return sizes
    weights = [Fraction(float(weight) ** (1 / mix.temperature)) for weight in mix.weights or sizes]
    total = sum(sizes) if mix.hours is None else round(mix.hours * 3600 * MICROS * per_micro)
    return [max(round(total * weight / sum(weights)), 1) for weight in weights]
