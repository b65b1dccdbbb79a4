"""`Progress`: a loader's place in the data, and the state that it is saved as.

A place is an epoch and the steps taken under each layout. Every method returns a new value:

    >>> progress = Progress().begin(layout).advance().advance()
    >>> progress.epoch, progress.step
    (0, 2)
    >>> progress.begin(layout).step  # an abandoned pass starts over
    0
    >>> progress.finish().epoch
    1
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from streamload.errors import DataError
from streamload.sampling.layout import Layout, Stage

VERSION = 2


class Fingerprint(NamedTuple):
    """What a saved state must share with the dataset that it is loaded into."""

    identity: dict[str, Any]  # always
    options: dict[str, Any]  # within an epoch


class _State(msgspec.Struct):
    """The saved form. It is the same on every rank, so any rank's copy resumes them all."""

    version: int
    epoch: int
    step: int  # the sum of the stages' steps, for the user's benefit
    stages: list[Stage]
    after_epoch: bool
    identity: dict[str, Any]
    options: dict[str, Any]
    filter_hash: int | None = msgspec.field(name="verdicts")


class Progress(msgspec.Struct, frozen=True):
    epoch: int = 0
    start: tuple[Stage, ...] = ()  # where a pass over this epoch begins; a loaded state sets it
    reached: tuple[Stage, ...] = ()  # the place after the last batch that was delivered
    after_epoch: bool = False  # whether this epoch was entered by finishing the one before
    filter_hash: int | None = None  # of what keep and count_tokens answered; workers check it
    # A state saved after an epoch's last batch belongs to the next epoch. A resumed loop may still
    # name the finished epoch first, and must then get an empty pass, not that epoch again.
    just_loaded: bool = False
    next_pass_is_empty: bool = False

    @property
    def step(self) -> int:
        return sum(stage.steps for stage in self.reached)

    def set_epoch(self, epoch: int) -> "Progress":
        """Naming the current epoch keeps the place in it."""
        names_finished_epoch = self.just_loaded and self.after_epoch and epoch == self.epoch - 1
        if epoch == self.epoch or names_finished_epoch:
            return replace(self, next_pass_is_empty=names_finished_epoch)
        return Progress(epoch, filter_hash=self.filter_hash)

    def begin(self, layout: Layout, carry_on: bool = False) -> "Progress":
        """Start a pass under a layout. With `carry_on` it starts where the last one stopped."""
        start = _with_steps(self.reached) if carry_on else self.start
        is_same_layout = start and start[-1].layout == layout
        reached = start if is_same_layout else (*start, Stage(layout, 0))
        return Progress(self.epoch, start, reached, self.after_epoch, self.filter_hash)

    def advance(self) -> "Progress":
        """One more batch was delivered."""
        *earlier, stage = self.reached
        return replace(self, reached=(*earlier, Stage(stage.layout, stage.steps + 1)))

    def finish(self) -> "Progress":
        """The epoch's last batch was delivered."""
        return Progress(self.epoch + 1, after_epoch=True, filter_hash=self.filter_hash)

    def to_state(self, fingerprint: Fingerprint) -> dict[str, Any]:
        stages = list(_with_steps(self.reached))
        between = self.after_epoch and not stages
        state = _State(
            VERSION, self.epoch, self.step, stages, between, *fingerprint, self.filter_hash
        )
        return to_json(state)

    @classmethod
    def from_state(cls, saved: Mapping[str, Any], fingerprint: Fingerprint) -> "Progress":
        """The place in a saved state, if that belongs to this data and these options."""
        state = _parse(saved)
        changes = _changes(state.identity, fingerprint.identity)
        if state.stages:
            changes += _changes(state.options, fingerprint.options)
        if changes:
            raise DataError(
                f"the loader state belongs to another run: {'; '.join(changes)}. Restore the saved "
                "values, or leave the state out and call set_epoch to start an epoch afresh"
            )
        stages = tuple(state.stages)
        return cls(
            state.epoch, stages, stages, state.after_epoch, state.filter_hash, just_loaded=True
        )


def to_json(value: Any) -> Any:
    """The value in plain lists, dicts and numbers, even where it holds numpy's."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda number: number.item()))


def _with_steps(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.steps)


def _parse(saved: Mapping[str, Any]) -> _State:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"the loader state has version {version}, and this release reads {VERSION}; "
            "upgrade streamload"
        )
    try:
        state = msgspec.convert(saved, _State)
    except msgspec.ValidationError as error:
        raise DataError(f"this is not a state that Loader.state_dict() returned: {error}") from None
    counts = [n for s in state.stages for n in (s.steps, s.layout.ranks, s.layout.workers)]
    if state.epoch < 0 or min(counts, default=1) < 1:
        raise DataError("the loader state is damaged: it holds an impossible epoch, step or layout")
    return state


def _changes(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [name for name in now | was if was.get(name) != now.get(name)]
    return [f"{name} was {was.get(name)!r} and is now {now.get(name)!r}" for name in changed]
