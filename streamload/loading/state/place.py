"""`Place`: an epoch, and the steps taken in each of its stages. Every method returns a new value.

>>> place = Place().begin(layout, mix).advance().advance()
>>> place.epoch, place.step
(0, 2)
>>> place.finish().epoch
1
"""

from typing import Annotated

import msgspec
from msgspec.structs import replace

from streamload.pipeline.job import Finding, Report
from streamload.sampling.layout import Layout
from streamload.sampling.resume.history import History, MixSettings, Origin, Stage


class OpenStep(msgspec.Struct, frozen=True, array_like=True):
    """The last step that was begun, if each rank has given only some of its batches of it."""

    per_step: Annotated[int, msgspec.Meta(gt=1)]
    delivered: Annotated[int, msgspec.Meta(gt=0)]


class Place(msgspec.Struct, frozen=True, kw_only=True):
    epoch: int = 0
    stages: tuple[Stage, ...] = ()
    history: History = History()
    after_epoch: bool = False  # whether this epoch was entered by finishing the one before
    # These two come from the workers; see `Report`. They check the hash before they replan.
    filter_hash: int | None = None
    next_origin: Origin | None = None
    damage: tuple[Finding, ...] = ()  # to indexes, which the stages so far were planned with
    open_step: OpenStep | None = None  # only with virtual ranks

    @property
    def step(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def mix(self) -> MixSettings:
        """That of the last stage."""
        return self.history.mixes(self.stages)[-1]

    def without_empty_stages(self) -> "Place":
        return replace(self, stages=tuple(stage for stage in self.stages if stage.steps))

    def begin(self, layout: Layout, mix: MixSettings) -> "Place":
        """Start a pass here. Another layout or mix than the last opens a new stage."""
        stages, new_mix = self.stages, None if mix == self.mix else mix
        if new_mix or not stages or stages[-1].layout != layout:
            stages = (*stages, Stage(layout, 0, new_mix))
        return replace(self, stages=stages, next_origin=None)

    def with_worker_report(self, report: Report) -> "Place":
        return replace(self, filter_hash=report.filter_hash, next_origin=report.next_origin)

    def advance(self, per_step: int = 1) -> "Place":
        """One more batch was delivered, of so many that each rank gives in a step."""
        *earlier, stage = self.stages
        delivered = self.open_step.delivered + 1 if self.open_step else 1
        if delivered == 1:
            stage = replace(stage, steps=stage.steps + 1)
        open_step = OpenStep(per_step, delivered) if delivered < per_step else None
        return replace(self, stages=(*earlier, stage), open_step=open_step)

    def before_open_step(self) -> "Place":
        """Workers start at a whole step, so they make an open one again."""
        if not self.open_step:
            return self
        place = self.rewound_to(self.step - 1)
        return replace(place, open_step=None)

    def finish(self) -> "Place":
        """The epoch's last batch was delivered."""
        return replace(self._start_of(self.epoch + 1, self._history_after()), after_epoch=True)

    def in_epoch(self, epoch: int, mix: MixSettings) -> "Place":
        """This place if it lies in that epoch, or else its start, from which `mix` is to hold."""
        history = self.history
        if epoch == self.epoch:
            return self
        if mix.endless or epoch < history.origin.epoch:
            return self._start_of(epoch, history.restarted_at(replace(history.origin, mix=mix)))
        if epoch > self.epoch:
            return self._start_of(epoch, self.without_empty_stages()._history_after())  # noqa: SLF001
        past = tuple(entry for entry in history.past if entry[0] < epoch)
        return replace(self._start_of(epoch, replace(history, past=past)), filter_hash=None)

    def rewound_to(self, step: int) -> "Place":
        """The place before a step of this epoch. Its stage is the last, even without steps."""
        *earlier, stage = self.stages
        while earlier and step < sum(one.steps for one in earlier):
            stage = earlier.pop()
        stage = replace(stage, steps=step - sum(one.steps for one in earlier))
        # The hash covers the sources of all stages, so it tells nothing of fewer.
        filter_hash = None if any(one.mix for one in self.stages) else self.filter_hash
        return replace(self, stages=(*earlier, stage), filter_hash=filter_hash)

    def _start_of(self, epoch: int, history: History) -> "Place":
        damage = self.damage if history.past else ()  # a restored index is then read again
        return Place(epoch=epoch, history=history, filter_hash=self.filter_hash, damage=damage)

    def _history_after(self) -> History:
        """The history once this epoch is over.

        If the next epoch's origin is known, it replaces all. Otherwise this epoch's stages are
        kept up to its last change of mix.
        """
        history, stages = self.history, self.stages
        changes = [at for at, stage in enumerate(stages) if stage.mix]
        if self.next_origin:
            is_steered = history.steered or bool(changes)
            return replace(history, steered=is_steered).restarted_at(self.next_origin)
        if not changes:
            return history
        kept = *stages[: changes[-1]], replace(stages[changes[-1]], steps=0)
        return replace(history, past=(*history.past, (self.epoch, kept)))
