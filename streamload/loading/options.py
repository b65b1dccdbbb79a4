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
from streamload.shards.format.fields import AUDIO, FEATURES, ArrayField
from streamload.units import MICROS

_WHISPER_SECONDS = 30
_COUNTS = ("max_items", "max_tokens", "batch_size", "pack", "group_size")
_CONFLICTS = (
    ("batch_size", "pack", "to cap the samples in a pack, pass max_items"),
    ("batch_size", "max_items", "every batch has batch_size samples"),
    ("batch_size", "quadratic_duration", "every batch has batch_size samples"),
    ("pack", "quadratic_duration", "put the penalty into a cost function"),
    ("pack", "pad_to", "a pack has no padding"),
)


def make_budget(drop_last: bool, bucket: bool, **limits: float | None) -> Budget:
    check_positive(**limits)
    given = {name: value for name, value in limits.items() if value is not None}
    for name in ("batch_size", "pack", "group_size"):
        if given.get(name, 0) % 1:
            raise ValueError(f"{name} must be a whole number, not {given[name]!r}")
    for first, second, remedy in _CONFLICTS:
        if first in given and second in given:
            raise ValueError(f"{first} and {second} exclude each other: {remedy}")
    if drop_last and not given.keys() & {"batch_size", "pack"}:
        raise ValueError("drop_last needs batch_size or pack; other batches are never left short")
    if (size := given.get("group_size")) and (
        "batch_size" not in given or given["batch_size"] % size
    ):
        raise ValueError(f"group_size={size} needs a batch_size that it divides")
    drop_last = drop_last or "group_size" in given  # a batch always has all its groups
    plain: dict[str, Any] = {"max_duration": None}
    plain |= {name: (int if name in _COUNTS else float)(value) for name, value in given.items()}
    budget = Budget(**plain, drop_last=bool(drop_last), bucket=bool(bucket))
    if budget.pad_to and not budget.longest_item:
        raise ValueError(
            f"max_duration={budget.max_duration:g} cannot hold {budget.batch_size or 1} x "
            f"pad_to={budget.pad_to:g}; raise it"
        )
    return budget


def check_joining(sampling: Sampling) -> None:
    size, concat = sampling.budget.group_size, sampling.concat
    if size and not sampling.group_by:
        raise ValueError("group_size needs group_by, the label that the samples of a group share")
    if sampling.group_by and not size and not concat:
        raise ValueError(
            "group_by needs group_size for groups in a batch, or concat for joined rows"
        )
    if size and concat:
        raise ValueError("group_size puts samples side by side and concat end to end; pass one")
    if concat and sampling.cut_seconds:
        raise ValueError("concat keeps samples whole, so it excludes crop and chunks")
    if size and sampling.chunks:
        raise ValueError("group_size takes each sample once, so it excludes chunks; use crop")


def check_virtual_ranks(virtual: int, ranks: int) -> None:
    if virtual % ranks:
        raise ValueError(
            f"virtual_ranks={virtual} cannot be dealt out to {ranks} ranks; the number of ranks "
            "must divide it"
        )


def fit_to_fields(sampling: Sampling, contents: Contents) -> Sampling:
    """Settle the cost of a sample in a pack, and the grid that crops and chunks are cut on."""
    aligned = [field for field in contents.fields if field.aligned]
    timed = {"crop": sampling.crop, "chunks": sampling.chunks, "pad_to": sampling.budget.pad_to}
    timed |= {"concat": sampling.concat, "headroom": sampling.headroom}
    for option, value in timed.items():
        if value and not aligned:
            raise ValueError(
                f"{option} works on audio and on arrays with a rate, and none is loaded"
            )

    names = [field.name for field in contents.fields]
    if sampling.concat and "segments" in names:
        raise ValueError("concat gives batches a key 'segments'; leave that field out of load=")
    if sampling.concat and not sampling.group_by and (AUDIO not in names or FEATURES in names):
        raise ValueError(
            "concat reads the pauses between segments from their audio, and stored features lack "
            "them; load 'audio' in their place, or join samples end to end with group_by"
        )

    rates = [field.rate for field in aligned if isinstance(field, ArrayField) and field.rate]
    grid, crop = frame_grid(rates) if sampling.cut_seconds else None, sampling.crop
    if crop and grid and not (crop := float(down_to_grid(np.array(crop), grid))):
        raise ValueError(f"crop={sampling.crop} is shorter than the arrays' frames of {grid:g} s")
    return dataclasses.replace(sampling, cost=_cost(sampling, contents), crop=crop, grid=grid)


def check_whisper_width(sampling: Sampling, contents: Contents, longest_stored: int) -> None:
    """Whisper takes exactly 30 s, and one longer sample would make its batch twice as wide."""
    is_whisper = contents.extractor and contents.extractor.pads_with_silence
    cut = sampling.concat or sampling.cut_seconds or 0
    if not is_whisper or sampling.budget.pad_to != _WHISPER_SECONDS or cut > _WHISPER_SECONDS:
        return
    limit = (_WHISPER_SECONDS - sampling.headroom) * MICROS
    if cut * MICROS > limit:
        raise ValueError(
            f"rows of {cut:g} s with headroom={sampling.headroom:g} would be too wide for Whisper, "
            f"which takes 3,000 frames; shorten them to {limit / MICROS:g} s"
        )
    if sampling.cut_seconds:
        return
    longest, slowest = min(longest_stored, sampling.longest), sampling.slowest
    if longest <= round(limit * slowest) or (longest == NO_LIMIT and slowest >= 1):
        return
    fitting = math.floor(round(limit / MICROS * slowest * 100, 6)) / 100
    changed = f" once SpeedPerturb slows it to {slowest:g}" if slowest < 1 else ""
    changed += " with its headroom" if sampling.headroom else ""
    message = (
        f"a sample of over {fitting:g} s lasts more than pad_to=30{changed}, so its batch would "
        f"be too wide for Whisper, which takes 3,000 frames; pass max_sample_duration={fitting:g}"
    )
    if longest <= _WHISPER_SECONDS * MICROS and not sampling.keep:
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
