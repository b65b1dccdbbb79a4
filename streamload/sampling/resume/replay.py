"""From a run's history to the plan of its current stage.

Stages are replayed in order, and each hands its leftovers to the next. Only the old ranks beside
the wanted one are replanned. For rank 5 of 10, after stages on 12 and on 16 ranks:

    stage 3, 10 ranks      5          has 0.5 to 0.6 of the line, which was left by
    stage 2, 16 ranks      8, 9       which had 0.5 to 0.625, left by
    stage 1, 12 ranks      6, 7
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamload.sampling.layout import PlanData
from streamload.sampling.order.epoch_order import SourceQuota
from streamload.sampling.plan import BacklogPlan, FreshPlan, Plan, Planner
from streamload.sampling.resume.history import History, MixSettings, Origin, Stage
from streamload.sampling.resume.leftovers import (
    Backlog,
    Backlogs,
    LaterEpochs,
    Leftovers,
    rank_sets,
)
from streamload.sampling.resume.source_cursors import RangesOf, SourceCursors

_PACED_WINDOWS = 32


class Replayed(NamedTuple):
    plan: Plan  # after a change within the history, it serves the given ranks only
    next_origin: Origin | None  # the next epoch's start, unless a source will still owe samples


class _Entry(NamedTuple):
    """A stage of the history, with what it inherits from those before it."""

    epoch: int
    stage: Stage
    mix: MixSettings
    opens_epoch: bool
    is_steered: bool  # whether the mix has ever changed


def replay(
    planner: Planner,
    history: History,
    epoch: int,
    stages: tuple[Stage, ...],
    ranks: Iterable[int],
    data_of: Callable[[MixSettings], PlanData],
) -> Replayed:
    entries, cursors = _entries(history, epoch, stages), SourceCursors(history.origin)
    mix, next_epoch = history.origin.mix, history.origin.epoch
    plan = None
    for entry, wanted in zip(entries, _wanted_leftovers(entries, set(ranks))):
        data = data_of(entry.mix)._replace(has_old_ordering=planner.has_old_ordering)
        stage = replace(entry.stage, layout=planner.layout(data, entry.stage.layout))
        entry = entry._replace(stage=stage)
        if entry.opens_epoch:
            cursors.end_epoch(mix)
            if entry.epoch != next_epoch:
                cursors.skip(entry.epoch - next_epoch, data_of(mix))
            plan = _open_epoch(entry, data, cursors, planner)
        else:
            assert plan
            own_way = planner.next_plan(plan, stage, entry.is_steered)
            plan = own_way or _carry_on(entry, data, cursors, plan, _leftovers(plan, wanted))
        mix, next_epoch = entry.mix, entry.epoch + 1
    assert plan
    cursors.end_epoch(mix)
    return Replayed(plan, cursors.origin(next_epoch, mix))


def _entries(history: History, epoch: int, stages: tuple[Stage, ...]) -> list[_Entry]:
    entries, is_steered = list[_Entry](), history.steered
    for (at, stage), mix in zip(history.stages_with(epoch, stages), history.mixes(stages)[1:]):
        is_steered = is_steered or stage.mix is not None
        opens_epoch = not entries or entries[-1].epoch != at
        entries.append(_Entry(at, stage, mix, opens_epoch, is_steered))
    return entries


def _wanted_leftovers(entries: Sequence[_Entry], ranks: set[int]) -> list[set[range]]:
    """For each stage, the sets of ranks of the stage before it that must be replanned.

    Going back, the interval of the line that they cover only widens. So it also covers the share of
    any debt that a later stage draws, even in a later epoch.
    """
    wanted: list[set[range]] = [set() for _ in entries]
    for at in range(len(entries) - 1, 0, -1):
        stage, mix = entries[at].stage, entries[at].mix
        old_ranks = entries[at - 1].stage.layout.ranks
        if (mix.by_source or stage.mix) and not mix.endless:
            ranks.add(0)  # it sets the paces of sources, and tells how much of each is left
        for one in ranks:
            share = Fraction(one, stage.layout.ranks), Fraction(one + 1, stage.layout.ranks)
            wanted[at].update(rank_sets(old_ranks, *share))
        ranks = {one for members in wanted[at] for one in members}
    return wanted


def _leftovers(plan: Plan, sets: set[range]) -> Leftovers:
    workers = range(plan.layout.workers)
    left = {ranks: [plan.left_by(r, worker) for r in ranks for worker in workers] for ranks in sets}
    plan.forget()
    return Leftovers(plan.layout.ranks, left)


def _open_epoch(entry: _Entry, data: PlanData, cursors: SourceCursors, planner: Planner) -> Plan:
    if entry.is_steered and not data.endless:
        backlogs_of = partial(_from_draws, cursors.draw_epoch(data))
        return BacklogPlan(data, entry.epoch, entry.stage, backlogs_of)
    quotas = [q._replace(start=cursors.position(q) - entry.epoch * q.weight) for q in data.quotas]
    for quota in quotas:
        cursors.move(quota, quota.weight)
    data = data._replace(quotas=quotas)
    return planner.first_plan(data, entry.epoch, entry.stage, entry.is_steered)


def _carry_on(
    entry: _Entry, data: PlanData, cursors: SourceCursors, old: Plan, left: Leftovers
) -> Plan:
    if entry.stage.mix and not data.endless:
        draws = cursors.steer(left, old.data, data)
        return BacklogPlan(data, entry.epoch, entry.stage, partial(_from_draws, draws))
    # An endless run needs no debts: a source's backlog waits with the workers until it is wanted.
    newcomers = [q for q in data.quotas if data.endless and q.number not in left.sources]
    newcomers = [quota._replace(start=cursors.position(quota)) for quota in newcomers]
    backlogs_of = partial(_from_leftovers, left, newcomers)
    by_quota = data.endless and entry.is_steered
    plan = BacklogPlan(data, entry.epoch, entry.stage, backlogs_of, by_quota)
    if data.endless and data.by_source:  # the paces must hold for good, not for the leftovers
        fresh = FreshPlan(data, entry.epoch, entry.stage)
        plan.paces = fresh.expected_paces(_PACED_WINDOWS) if entry.stage.mix else old.paces
    return plan


def _from_draws(
    draws: dict[int, list[RangesOf]], plan: Plan, low: Fraction, high: Fraction
) -> Backlogs:
    return {
        q.number: Backlog(p for draw in draws[q.number] for p in draw(low, high, plan.stripes(q)))
        for q in plan.data.quotas
    }


def _from_leftovers(
    left: Leftovers, newcomers: list[SourceQuota], plan: Plan, low: Fraction, high: Fraction
) -> Backlogs:
    sources = left.sources | {quota.number for quota in plan.data.quotas}
    backlogs = {source: left.share(source, low, high) for source in sources}
    for quota in newcomers:
        later = LaterEpochs(plan.lines_of(quota), quota.weight, first=0, low=low, high=high)
        backlogs[quota.number] = Backlog([], later)
    return backlogs
