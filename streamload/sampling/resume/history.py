"""What a run has been through, as far as its coming batches depend on that.

The layout and the mix may change at any resume, so an epoch is a list of stages. A run that took
500 steps on 8 ranks, 20 on 6, and then 70 with new weights, is at:

    [Stage(Layout(8, ...), 500), Stage(Layout(6, ...), 20), Stage(Layout(6, ...), 70, new_mix)]

When an epoch ends, its stages give way to a cursor for each source. They are kept only while a
source still owes samples that they passed over; see `source_cursors.py`.

All of this is saved in states, mostly as arrays, so fields keep their order.
"""

from typing import Annotated

import msgspec

from streamload.sampling.layout import Layout

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
_Weight = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


class MixSettings(msgspec.Struct, frozen=True, array_like=True):
    """The defaults are those of a dataset with one source.

    A source keeps its number for the whole run. Its weight is None while it is not in the mix.
    """

    weights: tuple[_Weight | None, ...] = (1.0,)
    by_size: bool = True  # whether each source's size takes the place of its weight
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    hours: Annotated[float, msgspec.Meta(gt=0, le=1e12)] | None = None
    endless: bool = False
    one_source_per_batch: bool = False

    def weight_of(self, source: int) -> float | None:
        return self.weights[source] if source < len(self.weights) else None

    @property
    def active(self) -> list[int]:
        """The sources that are drawn from."""
        return [source for source, weight in enumerate(self.weights) if weight]

    @property
    def by_source(self) -> bool:
        return self.one_source_per_batch and len(self.active) > 1


class Stage(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    layout: Layout
    steps: Annotated[int, msgspec.Meta(ge=0, le=10**9)]  # that each rank has taken in it
    mix: MixSettings | None = None  # if the mix changed when this stage began


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """How far a source has been drawn: `position / pass_size` passes."""

    position: int = 0
    pass_size: Annotated[int, msgspec.Meta(gt=0)] = 1


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """The start of an epoch at which no source owed anything."""

    epoch: Count = 0
    mix: MixSettings = MixSettings()
    cursors: tuple[Cursor, ...] = ()  # by source; those beyond its end are at 0


class History(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that lies before the current epoch."""

    origin: Origin = Origin()
    # The epochs since then in which the mix changed. All others ran under the mix before them.
    past: tuple[tuple[Count, tuple[Stage, ...]], ...] = ()
    steered: bool = False  # whether the mix changed before the origin

    def restarted_at(self, origin: Origin) -> "History":
        return History(origin, steered=self.steered or bool(self.past))

    def stages_with(self, epoch: int, stages: tuple[Stage, ...]) -> list[tuple[int, Stage]]:
        """Every stage with its epoch, given those of the current one."""
        return [(at, stage) for at, of in (*self.past, (epoch, stages)) for stage in of]

    def mixes(self, stages: tuple[Stage, ...]) -> list[MixSettings]:
        """The mix of the origin, and then that of each stage up to and with these."""
        mixes = [self.origin.mix]
        for _, stage in self.stages_with(0, stages):
            mixes.append(stage.mix or mixes[-1])
        return mixes
