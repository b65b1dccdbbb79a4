"""Where each source stands, so that it carries on there whatever its weight becomes.

A source's cursor tells how far its passes have been handed to epochs. If the mix changes within an
epoch, what the workers had left of the source becomes a debt, and debts are drawn before anything
new. A source with 100 h in an epoch, whose weight is cut to a quarter when half of that is read:

    epoch 0, first half       50 h delivered, cursor at 100 h       debt 50 h
    epoch 0, second half      12.5 h drawn from the debt            debt 37.5 h
    epoch 1                   25 h from the debt                    debt 12.5 h
    epoch 2                   12.5 h from it, and 12.5 h anew       cursor at 112.5 h

A source that has left the mix keeps its cursor. Its debt lapses when the epoch ends.
"""

from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from streamload.sampling.layout import PlanData
from streamload.sampling.order.epoch_order import SourceOrder, SourceQuota
from streamload.sampling.resume.history import Cursor, MixSettings, Origin
from streamload.sampling.resume.leftovers import Leftovers, PendingRange, unopened_ranges

# Some of a source. It gives the ranges of any interval, with new data cut into so many stripes.
RangesOf = Callable[[Fraction, Fraction, int], list[PendingRange]]


class _Debt(NamedTuple):
    leftovers: Leftovers
    size: int
    paid: int = 0


class SourceCursors:
    """It is changed in place as a history is replayed."""

    def __init__(self, origin: Origin) -> None:
        self._cursors = defaultdict(Cursor, enumerate(origin.cursors))
        self._debts: dict[int, list[_Debt]] = defaultdict(list)  # in the order of payment

    def position(self, quota: SourceQuota) -> int:
        """If other filters have changed a source's size, it keeps its share of the pass."""
        cursor = self._cursors[quota.number]
        return cursor.position * quota.pass_size // cursor.pass_size

    def move(self, quota: SourceQuota, weight: int) -> None:
        self._cursors[quota.number] = Cursor(self.position(quota) + weight, quota.pass_size)

    def draw(self, quota: SourceQuota, weight: int, seed: int | None) -> list[RangesOf]:
        """So much of a source: its debts first, and then from its cursor on."""
        draws, debts = [], self._debts[quota.number]
        while debts and weight:
            leftovers, size, paid = debts.pop(0)
            paying = min(weight, size - paid)
            within = Fraction(paid, size), Fraction(paid + paying, size)
            draws.append(_from_debt(leftovers, quota.number, within))
            weight -= paying
            if paid + paying < size:
                debts.insert(0, _Debt(leftovers, size, paid + paying))
        if weight:
            draws.append(
                _from_passes(quota._replace(start=self.position(quota), weight=weight), seed)
            )
            self.move(quota, weight)
        return draws

    def draw_epoch(self, data: PlanData) -> dict[int, list[RangesOf]]:
        """Each source's quota.

        If epochs are to give each sample once, they must start with a pass. A source that a change
        of the mix has left within a pass then only finishes that one.
        """
        gives_each_once, draws = all(q.weight == q.pass_size for q in data.quotas), {}
        for quota in data.quotas:
            owed = sum(debt.size - debt.paid for debt in self._debts[quota.number])
            open_pass = owed + (-self.position(quota)) % quota.pass_size
            weight = open_pass if gives_each_once and open_pass else quota.weight
            draws[quota.number] = self.draw(quota, weight, data.seed)
        return draws

    def steer(
        self, leftovers: Leftovers, old: PlanData, new: PlanData
    ) -> dict[int, list[RangesOf]]:
        """Change the mix within an epoch. The same share of the new epoch is left as of the old."""
        before = {quota.number: quota.weight for quota in old.quotas}
        left = {source: leftovers.expected_size(source) for source in before}
        for source, size in left.items():
            if size:
                self._debts[source].insert(0, _Debt(leftovers, size))
        share_left, draws = Fraction(sum(left.values()), sum(before.values())), {}
        for quota in new.quotas:
            is_unchanged = quota.weight == before.get(quota.number)
            weight = left[quota.number] if is_unchanged else round(quota.weight * share_left)
            draws[quota.number] = self.draw(quota, weight, new.seed)
        return draws

    def end_epoch(self, mix: MixSettings) -> None:
        for source in [source for source in self._debts if mix.weight_of(source) is None]:
            del self._debts[source]

    def skip(self, epochs: int, data: PlanData) -> None:
        """Pass over whole epochs. With a negative number, go back."""
        if epochs > 0:
            self.draw_epoch(data)
        for quota in data.quotas:
            if epochs > 0:
                self.draw(quota, (epochs - 1) * quota.weight, data.seed)
            else:
                self.move(quota, epochs * quota.weight)

    def origin(self, epoch: int, mix: MixSettings) -> Origin | None:
        """These cursors as the start of an epoch, unless a source has debts."""
        if any(self._debts.values()):
            return None
        sources = range(max(self._cursors, default=-1) + 1)
        return Origin(epoch, mix, tuple(self._cursors[source] for source in sources))


def _from_debt(leftovers: Leftovers, source: int, within: tuple[Fraction, Fraction]) -> RangesOf:
    return lambda low, high, _: leftovers.share(source, low, high, within).ranges


def _from_passes(quota: SourceQuota, seed: int | None) -> RangesOf:
    return lambda low, high, stripes: unopened_ranges(
        SourceOrder(quota, stripes, seed, 0, (low, high))
    )
