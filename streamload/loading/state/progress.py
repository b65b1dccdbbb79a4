"""`Progress`: a loader's place in the data.

A place is an epoch and the steps taken in each of its stages. Every method returns a new value:

    >>> progress = Progress().begin(layout).advance().advance()
    >>> progress.epoch, progress.step
    (0, 2)
    >>> progress.begin(layout).step  # an abandoned pass starts over
    0
    >>> progress.finish().epoch
    1
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from streamload.loading.state.saved import Fingerprint, State, read_state, to_json
from streamload.pipeline.job import Job, Want
from streamload.pipeline.sources.known_sources import Roster
from streamload.sampling.layout import Layout
from streamload.sampling.resume.history import History, MixSettings, Origin, Stage


class Progress(msgspec.Struct, frozen=True):
    epoch: int = 0
    start: tuple[Stage, ...] = ()  # where a pass over this epoch begins; a loaded state sets it
    reached: tuple[Stage, ...] = ()  # the place after the last batch that was delivered
    history: History = History()
    roster: Roster = ()
    mix: MixSettings = MixSettings()  # the dataset's, which the next pass changes to if need be
    after_epoch: bool = False  # whether this epoch was entered by finishing the one before
    # What keep and count_tokens answered for the sources up to `reached`, and up to `start`.
    # Workers check it before they replan.
    filter_hash: int | None = None
    start_hash: int | None = None
    next_origin: Origin | None = None  # as the workers of `reached` have told it
    # A state saved after an epoch's last batch belongs to the next epoch. A resumed loop may still
    # name the finished epoch first, and must then get an empty pass, not that epoch again.
    just_loaded: bool = False
    next_pass_is_empty: bool = False

    @classmethod
    def at_first(cls, roster: Roster, mix: MixSettings) -> "Progress":
        return cls(history=History(Origin(mix=mix)), roster=roster, mix=mix)

    @property
    def step(self) -> int:
        return sum(stage.steps for stage in self.reached)

    def set_epoch(self, epoch: int) -> "Progress":
        """Naming the current epoch keeps the place in it."""
        names_finished_epoch = self.just_loaded and self.after_epoch and epoch == self.epoch - 1
        if epoch == self.epoch or names_finished_epoch:
            return replace(self, next_pass_is_empty=names_finished_epoch)
        history = self.history
        if self.mix.endless or epoch < history.origin.epoch:
            return self._enter(epoch, history.restarted_at(replace(history.origin, mix=self.mix)))
        if epoch > self.epoch:
            return self._enter(epoch, self._history_after(_with_steps(self.reached)))
        past = tuple(entry for entry in history.past if entry[0] < epoch)
        history = replace(history, past=past, version1_stages=history.version1_stages * bool(past))
        return replace(self._enter(epoch, history), filter_hash=None, start_hash=None)

    def begin(self, layout: Layout, carry_on: bool = False) -> "Progress":
        """Start a pass under a layout. With `carry_on` it starts where the last one stopped."""
        start = _with_steps(self.reached) if carry_on else self.start
        new_mix = None if self.history.mixes(start)[-1] == self.mix else self.mix
        is_unchanged = start and start[-1].layout == layout and not new_mix
        reached = start if is_unchanged else (*start, Stage(layout, 0, new_mix))
        known = self.filter_hash if carry_on else self.start_hash
        begun = replace(self, start=start, reached=reached, filter_hash=known, start_hash=known)
        return replace(begun, next_origin=None, just_loaded=False, next_pass_is_empty=False)

    def told(self, filter_hash: int | None, next_origin: Origin | None) -> "Progress":
        """With what the workers of the current stage know. It holds once the stage has a step."""
        return replace(self, filter_hash=filter_hash, next_origin=next_origin)

    def advance(self) -> "Progress":
        """One more batch was delivered."""
        *earlier, stage = self.reached
        return replace(self, reached=(*earlier, replace(stage, steps=stage.steps + 1)))

    def finish(self) -> "Progress":
        """The epoch's last batch was delivered."""
        entered = self._enter(self.epoch + 1, self._history_after(self.reached))
        return replace(entered, after_epoch=True)

    def rewound_to(self, step: int) -> "Progress":
        """The place before a step of this epoch. Its stage is the last, even without steps."""
        *earlier, stage = self.reached
        while earlier and step < sum(one.steps for one in earlier):
            stage = earlier.pop()
        stage = replace(stage, steps=step - sum(one.steps for one in earlier))
        # The hash covers the sources of all stages, so it tells nothing of fewer.
        filter_hash = None if any(one.mix for one in self.reached) else self.filter_hash
        return replace(self, reached=(*earlier, stage), filter_hash=filter_hash)

    def job(self, rank: int, want: Want, filler: bool = False) -> Job:
        """A job from the place that has been reached."""
        past = self.filter_hash, self.history, self.roster
        return Job(self.epoch, self.reached, rank, want, filler, *past)

    def to_state(self, fingerprint: Fingerprint) -> dict[str, Any]:
        stages = _with_steps(self.reached)
        listed = len(self.history.stages_with(self.epoch, stages))
        history = replace(self.history, version1_stages=min(self.history.version1_stages, listed))
        state = State(
            epoch=self.epoch,
            step=self.step,
            stages=stages,
            after_epoch=self.after_epoch and not stages,
            identity=fingerprint.identity,
            options=fingerprint.options,
            filter_hash=self.filter_hash,
            roster=self.roster,
            history=history,
        )
        return to_json(state)

    @classmethod
    def from_state(cls, saved: Mapping[str, Any], fingerprint: Fingerprint) -> "Progress":
        """The place in a saved state, if that belongs to this data and these options."""
        state, mix = read_state(saved, fingerprint)
        return cls(
            state.epoch,
            start=state.stages,
            reached=state.stages,
            history=state.history,
            roster=state.roster,
            mix=mix,
            after_epoch=state.after_epoch,
            filter_hash=state.filter_hash,
            start_hash=state.filter_hash,
            just_loaded=True,
        )

    def _enter(self, epoch: int, history: History) -> "Progress":
        known = self.filter_hash
        return Progress(epoch, (), (), history, self.roster, self.mix, False, known, known)

    def _history_after(self, stages: tuple[Stage, ...]) -> History:
        """The history once this epoch is over.

        If the next epoch's origin is known, it replaces all. Otherwise this epoch's stages are
        kept up to its last change of mix.
        """
        if self.next_origin:
            is_steered = self.history.steered or any(stage.mix for stage in stages)
            return replace(self.history, steered=is_steered).restarted_at(self.next_origin)
        history, changes = self.history, [at for at, stage in enumerate(stages) if stage.mix]
        if not changes:
            return history if history.past else replace(history, version1_stages=0)
        kept = *stages[: changes[-1]], replace(stages[changes[-1]], steps=0)
        return replace(history, past=(*history.past, (self.epoch, kept)))


def _with_steps(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.steps)
