"""Checking the options that shape a batch: against each other, and against the loaded fields."""

import dataclasses
from typing import Any

import numpy as np

from streamload.checks import check_positive
from streamload.pipeline.contents import Contents
from streamload.pipeline.options import Sampling
from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.cuts import down_to_grid, frame_grid
from streamload.shards.format.fields import ArrayField

_COUNTS = ("max_items", "max_tokens", "batch_size", "pack")
_CONFLICTS = (
    ("batch_size", "pack", "to cap the samples in a pack, pass max_items"),
    ("batch_size", "max_items", "every batch has batch_size samples"),
    ("batch_size", "quadratic_duration", "every batch has batch_size samples"),
    ("pack", "quadratic_duration", "put the penalty into a cost function"),
    ("pack", "pad_to", "a pack has no padding"),
)


def make_budget(drop_last: bool, **limits: float | None) -> Budget:
    check_positive(**limits)
    given = {name: value for name, value in limits.items() if value is not None}
    for name in ("batch_size", "pack"):
        if given.get(name, 0) % 1:
            raise ValueError(f"{name} must be a whole number, not {given[name]!r}")
    for first, second, remedy in _CONFLICTS:
        if first in given and second in given:
            raise ValueError(f"{first} and {second} exclude each other: {remedy}")
    if drop_last and not given.keys() & {"batch_size", "pack"}:
        raise ValueError("drop_last needs batch_size or pack; other batches are never left short")
    plain = {name: (int if name in _COUNTS else float)(value) for name, value in given.items()}
    budget = Budget(**{"max_duration": None, **plain}, drop_last=bool(drop_last))  # type: ignore[arg-type]
    if budget.pad_to and not budget.longest_item:
        raise ValueError(
            f"max_duration={budget.max_duration:g} cannot hold {budget.batch_size or 1} x "
            f"pad_to={budget.pad_to:g}; raise it"
        )
    return budget


def fit_to_fields(sampling: Sampling, contents: Contents) -> Sampling:
    """Settle the cost of a sample in a pack, and the grid that crops and chunks are cut on."""
    aligned = [field for field in contents.fields if field.aligned]
    timed = {"crop": sampling.crop, "chunks": sampling.chunks, "pad_to": sampling.budget.pad_to}
    for option, value in timed.items():
        if value and not aligned:
            raise ValueError(
                f"{option} works on audio and on arrays with a rate, and none is loaded"
            )

    rates = [field.rate for field in aligned if isinstance(field, ArrayField) and field.rate]
    grid, crop = frame_grid(rates) if sampling.cut_seconds else None, sampling.crop
    if crop and grid and not (crop := float(down_to_grid(np.array(crop), grid))):
        raise ValueError(f"crop={sampling.crop} is shorter than the arrays' frames of {grid:g} s")
    return dataclasses.replace(sampling, cost=_cost(sampling, contents), crop=crop, grid=grid)


def _cost(sampling: Sampling, contents: Contents) -> Any:
    cost, names = sampling.cost, [field.name for field in contents.delivered(contents.fields)]
    if not sampling.budget.pack:
        if cost is not None:
            raise ValueError("cost is what a sample takes of a pack, so it needs pack=")
        return None
    if cost is None and len(names) == 1:
        return names[0]
    if callable(cost) or cost in (*names, *(field.name for field in contents.fields)):
        return cost
    raise ValueError(
        f"pack needs cost=: a function of a sample, or the name of a loaded field "
        f"({', '.join(names)}); got {cost!r}"
    )
