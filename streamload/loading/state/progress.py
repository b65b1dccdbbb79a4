"""`Progress`: where a loader is, and where its next pass begins."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamload.loading.state.matching import check_same_run, in_run_numbers
from streamload.loading.state.place import Place
from streamload.loading.state.saved import Fingerprint, State, read_state, write_state
from streamload.pipeline.job import Finding, Job, Report, Want
from streamload.pipeline.sources.known_sources import KnownSources
from streamload.sampling.dealing import Dealing
from streamload.sampling.layout import Layout
from streamload.sampling.plan import CURRENT_PLANNER, Planner
from streamload.sampling.resume.history import History, MixSettings, Origin


class Run(NamedTuple):
    """What stays the same until another state is loaded."""

    known_sources: KnownSources = ()
    mix: MixSettings = MixSettings()  # the dataset's, in the numbers of the known sources
    planner: Planner = CURRENT_PLANNER

    def job(
        self,
        place: Place,
        rank: int,
        want: Want,
        filler: bool = False,
        dealing: Dealing | None = None,
    ) -> Job:
        place = place.before_open_step()
        return Job(
            epoch=place.epoch,
            stages=place.stages,
            rank=rank,
            want=want,
            filler=filler,
            filter_hash=place.filter_hash,
            history=place.history,
            known_sources=self.known_sources,
            planner=self.planner,
            damage=place.damage,
            compares_findings=True,
            dealing=dealing,
        )


class Progress:
    """A loader sets its epoch and begins passes, and each pass counts its steps here."""

    def __init__(self, run: Run, loaded: Place | None = None) -> None:
        self.run = run
        self._enter(loaded or Place(history=History(Origin(mix=run.mix))))
        self.just_loaded = loaded is not None

    def _enter(self, place: Place) -> None:
        self.place = place  # after the last batch that was delivered
        self._start = place  # where a pass that is abandoned starts over
        self.abandoned_passes = 0  # since then
        self.just_loaded = self.next_pass_is_empty = False

    def set_epoch(self, epoch: int) -> None:
        """Naming the current epoch keeps the place in it.

        A state saved after an epoch's last batch belongs to the next epoch. A resumed loop may
        still name the finished epoch first, and must then get an empty pass, not that epoch again.
        """
        place = self.place
        self.next_pass_is_empty = (
            self.just_loaded and place.after_epoch and epoch == place.epoch - 1
        )
        if epoch != place.epoch and not self.next_pass_is_empty:
            self._enter(place.in_epoch(epoch, self.run.mix))

    def next_start(self, layout: Layout, epoch: int | None = None) -> Place:
        """Where the next pass would begin, or that over another epoch.

        An endless pass carries on where the last one stopped.
        """
        mix = self.run.mix
        start = (self.place.without_empty_stages() if mix.endless else self._start).begin(
            layout, mix
        )
        if epoch is None or epoch == start.epoch:
            return start
        # A change of the mix that the next pass will make decides where later epochs begin.
        other = start.finish().in_epoch(epoch, mix).begin(layout, mix)
        return other.with_worker_report(Report())  # no worker has told of its filters yet

    def begin(self, layout: Layout) -> None:
        start = self.next_start(layout)
        if self.place.step > start.step:
            self.abandoned_passes += 1
        self.place = start
        self.just_loaded = self.next_pass_is_empty = False

    def note_damage(self, found: Finding) -> None:
        self.place = replace(self.place, damage=(*self.place.damage, found))

    def step(self, report: Report, per_step: int = 1) -> None:
        self.place = self.place.with_worker_report(report).advance(per_step)

    def finish(self, report: Report) -> None:
        self._enter(self.place.with_worker_report(report).finish())

    def to_state(self, dataset: Fingerprint) -> dict[str, Any]:
        place = self.place.without_empty_stages()
        listed = place.history.stages_with(place.epoch, place.stages)
        state = State(
            epoch=place.epoch,
            stages=place.stages,
            after_epoch=place.after_epoch and not place.stages,
            identity=dataset.identity,
            options=dataset.options,
            filter_hash=place.filter_hash,
            known_sources=self.run.known_sources,
            history=place.history,
            planner=self.run.planner.saved_after(len(listed)),
            damage=place.damage,
            open_step=place.open_step,
        )
        return write_state(state)

    @classmethod
    def from_state(cls, saved: Mapping[str, Any], dataset: Fingerprint) -> "Progress":
        """The place in a saved state, if that belongs to this data and these options."""
        state = read_state(saved, dataset)
        check_same_run(state, dataset)
        known_sources, mix = in_run_numbers(state.known_sources, dataset)
        place = Place(
            epoch=state.epoch,
            stages=state.stages,
            history=state.history,
            after_epoch=state.after_epoch,
            filter_hash=state.filter_hash,
            damage=state.damage,
            open_step=state.open_step,
        )
        return cls(Run(known_sources, mix, state.planner), place)
