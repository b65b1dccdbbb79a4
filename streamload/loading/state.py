"""A loader's place in the data, as it is saved and as it is sent to workers."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from streamload.errors import DataError
from streamload.sampling.plan import Layout, Stage

VERSION = 1


class Job(msgspec.Struct):
    """What workers are asked for."""

    epoch: int
    stages: list[Stage]  # the last is the current one
    rank: int
    want: Literal["batches", "count", "worst"] = "batches"
    spare: bool = False  # whether to send a filler after the last batch
    verdicts: int | None = None  # as in the state


class State(msgspec.Struct):
    """The same on every rank, so any rank's copy resumes them all."""

    version: int
    epoch: int
    step: int  # the sum of the stages' steps, for the user's benefit
    stages: list[Stage]
    after_epoch: bool  # saved between the end of the previous epoch and this one's first batch
    identity: dict[str, Any]  # what must never change
    options: dict[str, Any]  # what must not change within an epoch
    verdicts: int | None  # a hash of what keep and count_tokens answered, which only workers can check


def under(stages: list[Stage], layout: Layout) -> list[Stage]:
    """The stages of a run that carries on with this layout."""
    return stages if stages and stages[-1].layout == layout else [*stages, Stage(layout, 0)]


def to_json(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda number: number.item()))  # numpy's numbers


def parse_state(saved: Mapping[str, Any], identity: dict[str, Any], options: dict[str, Any]) -> State:
    """A saved state, if it belongs to this data and these options."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise DataError(f"the loader state has version {version}, and this release reads {VERSION}; upgrade streamload")
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise DataError(f"this is not a state that Loader.state_dict() returned: {error}") from None
    if state.epoch < 0 or any(min(s.steps, s.layout.ranks, s.layout.workers) < 1 for s in state.stages):
        raise DataError("the loader state is damaged: it holds an impossible epoch, step or layout")
    pairs = [(state.identity, identity), *([(state.options, options)] if state.stages else [])]
    changes = [
        f"{k} was {was.get(k)!r} and is now {v!r}" for was, now in pairs for k, v in now.items() if was.get(k) != v
    ]
    if changes:
        raise DataError(
            f"the loader state belongs to another run: {'; '.join(changes)}. "
            "Restore the saved values, or leave the state out and call set_epoch to start an epoch afresh"
        )
    return state
