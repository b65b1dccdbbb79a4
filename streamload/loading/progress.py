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

from streamload.loading.state import Fingerprint, State, read_state, to_json
from streamload.pipeline.job import Job, Want
from streamload.pipeline.roster import Roster
from streamload.sampling.history import History, MixSettings, Origin, Stage
from streamload.sampling.layout import Layout


class Progress(msgspec.Struct, frozen=True):
    epoch: int = 0
    start: tuple[Stage, ...] = ()  # where a pass over this epoch begins; a loaded state sets it
    reached: tuple[Stage, ...] = ()  # the place after the last batch that was delivered
    history: History = History()
    roster: Roster = ()
    mix: MixSettings = MixSettings()  # the dataset's, which the next pass changes to if need be
    after_epoch: bool = False  # whether this epoch was entered by finishing the one before
    filter_hash: int | None = None  # of what keep and count_tokens answered; workers check it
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
        if epoch > self.epoch and not self.mix.endless:
            return self._enter(epoch, self._history_with(_with_steps(self.reached)))
        origin = replace(self.history.origin, mix=self.mix)
        return self._enter(epoch, self.history.restarted_at(origin))

    def begin(self, layout: Layout, carry_on: bool = False) -> "Progress":
        """Start a pass under a layout. With `carry_on` it starts where the last one stopped."""
        start = _with_steps(self.reached) if carry_on else self.start
        new_mix = None if self.history.mixes(start)[-1] == self.mix else self.mix
        is_unchanged = start and start[-1].layout == layout and not new_mix
        reached = start if is_unchanged else (*start, Stage(layout, 0, new_mix))
        return replace(
            self, start=start, reached=reached, just_loaded=False, next_pass_is_empty=False
        )

    def advance(self, filter_hash: int | None = None) -> "Progress":
        """One more batch was delivered."""
        *earlier, stage = self.reached
        reached = *earlier, replace(stage, steps=stage.steps + 1)
        return replace(self, reached=reached, filter_hash=filter_hash)

    def finish(self, origin: Origin | None = None, filter_hash: int | None = None) -> "Progress":
        """The epoch's last batch was delivered. With the next one's origin, no history is kept."""
        history = self._history_with(self.reached)
        if origin:
            history = history.restarted_at(origin)
        entered = self._enter(self.epoch + 1, history)
        return replace(entered, after_epoch=True, filter_hash=filter_hash)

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
            just_loaded=True,
        )

    def _enter(self, epoch: int, history: History) -> "Progress":
        return Progress(epoch, (), (), history, self.roster, self.mix, False, self.filter_hash)

    def _history_with(self, stages: tuple[Stage, ...]) -> History:
        """Once an epoch is over, all that follows its last change of mix no longer matters."""
        history, changes = self.history, [at for at, stage in enumerate(stages) if stage.mix]
        if not changes:
            return history if history.past else replace(history, version1_stages=0)
        kept = *stages[: changes[-1]], replace(stages[changes[-1]], steps=0)
        return replace(history, past=(*history.past, (self.epoch, kept)))


def _with_steps(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.steps)
