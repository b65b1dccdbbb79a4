"""Several shard sets as one source."""

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from streamload.checks import check_positive
from streamload.errors import DataError
from streamload.printing import PrintsAsCall, call_text
from streamload.sampling.resume.history import MixSettings
from streamload.storage.location import Location, options_of
from streamload.units import MICROS


class Mix(PrintsAsCall):
    """Several shard sets with weights, as the source of a `ShardDataset`.

    >>> Mix({"shards/libri": 0.5, "shards/giga": 0.5}, hours=1000)
    >>> Mix(["shards/libri", "shards/giga"], temperature=2)

    A source that runs out starts again, reshuffled. One that does not carries on in the next epoch.
    Each sample's `meta["source"]` names its set. A loader's state may be loaded into a mix with
    other weights or sources, and each source then carries on where it was.

    Args:
        sources: A dict of sets and their shares of audio time, or a list of sets, whose weights
            are then their sizes. A weight of 0 lets a set rest.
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
        self._call = call_text(Mix, locals())
        self.sources, self.weights = [os.fspath(source) for source in sources], None
        self.storage_options = list(map(options_of, sources))  # of those given as a `ShardSet`
        if isinstance(sources, Mapping):
            given = {f"the weight of {Location(os.fspath(name))}": w for name, w in sources.items()}
            check_positive(**{name: weight for name, weight in given.items() if weight != 0})
            self.weights = [float(weight) for weight in sources.values()]
            if not any(self.weights):
                raise ValueError("a Mix needs a source whose weight is more than 0")
        self.temperature = float(temperature)
        self.hours = hours and float(hours)
        self.endless = bool(endless)
        self.one_source_per_batch = bool(one_source_per_batch)


def settings_of(mix: Mix | None) -> MixSettings:
    """With the sources numbered as the mix lists them."""
    if mix is None:
        return MixSettings()
    return MixSettings(
        weights=tuple(mix.weights or [1.0] * len(mix.sources)),
        by_size=mix.weights is None,
        temperature=mix.temperature,
        hours=mix.hours,
        endless=mix.endless,
        one_source_per_batch=mix.one_source_per_batch,
    )


def quotas_of(mix: MixSettings, sizes: list[int], per_micro: float = 1) -> list[int]:
    """Each active source's part of an epoch, in the unit of their `sizes`.

    A microsecond has `per_micro` of that unit. The arithmetic is exact, so that weights by size
    give every sample once.
    """
    if mix.by_size and mix.temperature == 1 and mix.hours is None:
        return sizes
    given = sizes if mix.by_size else list(filter(None, mix.weights))
    with np.errstate(over="ignore"):
        if not 0 < np.max(given, initial=0.0) ** np.float64(1 / mix.temperature) < np.inf:
            raise DataError(f"temperature={mix.temperature:g} is too low for the weights; raise it")
    weights = [Fraction(float(weight) ** (1 / mix.temperature)) for weight in given]
    total = sum(sizes) if mix.hours is None else round(mix.hours * 3600 * MICROS * per_micro)
    per_weight = total / sum(weights)
    return [max(round(weight * per_weight), 1) for weight in weights]
