"""Checking the options that shape a batch: against each other, and against the loaded fields."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from streamload.checks import check_positive
from streamload.pipeline.contents import Contents
from streamload.pipeline.options import NO_LIMIT, Sampling
from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.cuts import down_to_grid, frame_grid
from streamload.shards.format.fields import ArrayField
from streamload.units import MICROS

_WHISPER_SECONDS = 30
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


def check_whisper_width(sampling: Sampling, contents: Contents, longest_stored: int) -> None:
    """Whisper takes exactly 30 s, and one longer sample would make its batch twice as wide."""
    is_whisper = contents.extractor and contents.extractor.pads_with_silence
    if not is_whisper or sampling.budget.pad_to != _WHISPER_SECONDS or sampling.cut_seconds:
        return
    longest, slowest = min(longest_stored, sampling.longest), min(sampling.speeds)
    limit = _WHISPER_SECONDS * MICROS
    if longest <= round(limit * slowest) or (longest == NO_LIMIT and slowest >= 1):
        return
    fitting = math.floor(round(_WHISPER_SECONDS * slowest * 100, 6)) / 100
    slowed = f" once SpeedPerturb slows it to {slowest:g}" if slowest < 1 else ""
    message = (
        f"a sample of over {fitting:g} s lasts more than pad_to=30{slowed}, so its batch would "
        f"be too wide for Whisper, which takes 3,000 frames; pass max_sample_duration={fitting:g}"
    )
    if longest <= limit and not sampling.keep:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)  # long samples may be meant, or `keep` may leave them out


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
