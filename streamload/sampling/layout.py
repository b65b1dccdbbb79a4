"""What a plan is made from, and the size of window that follows from it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, NamedTuple

import msgspec

from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.ordering import reach_for
from streamload.sampling.order.epoch_order import SourceQuota

WINDOW_BATCHES = 128  # beyond this, a larger window saves next to no padding
_WINDOW_SHARE = 0.85  # of the buffer; the rest lets reading run ahead into the next window
_STREAM_BYTES = 8e6  # allowed for the plan and the indexes of one stream's window
_FEW_BATCHES = 40  # a window of fewer pads more than 3.5%, on lengths like those of ASR
_MAX_STRIPES = 48
_MIN_RUN = 16  # items to a stripe and window, below which stripes would upset the balance
_STRIPES_PER_GROUP = 4  # of a batch, whose groups must all come from different runs of a label


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """States save these as an array, so they keep their order. The limits guard against damage."""

    ranks: Annotated[int, msgspec.Meta(ge=1, le=100_000)]
    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)]  # on each rank
    budget: Budget
    buffer_mb: Annotated[float, msgspec.Meta(gt=0, le=1e300)]

    def share(self, rank: int, worker: int) -> tuple[Fraction, Fraction]:
        """A worker's part of the line from 0 to 1."""
        place, places = rank * self.workers + worker, self.ranks * self.workers
        return Fraction(place, places), Fraction(place + 1, places)


class PlanData(NamedTuple):
    quotas: Sequence[SourceQuota]  # of the sources that have a weight
    seed: int | None  # None: no shuffling
    endless: bool = False
    by_source: bool = False  # whether a batch holds one source only
    may_share_windows: bool = False  # whether larger windows would save padding
    has_old_ordering: bool = False  # see `Ordering`

    @property
    def batch_groups(self) -> list[Sequence[SourceQuota]]:
        """The sets of sources that may share a batch."""
        return [[quota] for quota in self.quotas] if self.by_source else [self.quotas]


class WindowSize:
    """How much a worker sorts at a time. More means less padding, and more bytes read ahead."""

    def __init__(self, data: PlanData, layout: Layout) -> None:
        quotas, batch, buffer = data.quotas, layout.budget.weight, layout.buffer_mb * 1e6
        self._batch, self._budget = batch, layout.budget
        self._total = total = sum(quota.weight for quota in quotas)
        self.bytes_per_weight = (
            sum(quota.weight * quota.bytes_per_weight for quota in quotas) / total
        )

        longest: float = WINDOW_BATCHES * batch * len(data.batch_groups)
        # A window that held a small source twice would put copies of a sample into one batch.
        one_pass = min(quota.pass_size * total / quota.weight for quota in quotas)
        if one_pass < total:
            longest = min(longest, max(one_pass, 16 * batch))
        in_buffer = _WINDOW_SHARE * layout.buffer_mb * 1e6 / self.bytes_per_weight
        self.weight = max(min(longest, in_buffer), 2 * batch)
        self._worker_weight = total / (layout.ranks * layout.workers)
        self._buffer = buffer

    def read_ahead(self, streams: int, most: float = math.inf) -> float:
        """Bytes: a window of each stream and a little more, even if the buffer would allow two."""
        windows = streams * self.weight * self.bytes_per_weight / _WINDOW_SHARE
        return min(self._room(streams, most), max(windows, 128e6))

    def portions(self, streams: int, every: int, most: float) -> int:
        """The parts that each window is cut into, so that a part of every stream can be read ahead.

        The worker makes only every `every`th batch of a stream, and holds at `most` so many bytes.
        """
        if streams == every == 1:  # the start of a window that does not fit makes room for its end
            return 1
        window = min(self.weight, self._worker_weight) * self.bytes_per_weight / _WINDOW_SHARE
        return math.ceil(streams / every * min(window, self._buffer) / self._room(streams, most))

    def _room(self, streams: int, most: float) -> float:
        """The bytes of the buffer that further streams' plans and indexes leave for reading."""
        buffer = min(self._buffer, most)
        return max(buffer - (streams - 1) * _STREAM_BYTES, buffer / 4)

    @property
    def is_cut_short(self) -> bool:
        """Whether a worker's whole share is too small to sort well, and a larger one would help."""
        return self._worker_weight < min(self.weight, _FEW_BATCHES * self._batch)

    def weight_of(self, group: Sequence[SourceQuota]) -> float:
        """The part of a window that goes to some of the sources."""
        return self.weight * (sum(quota.weight for quota in group) / self._total)

    def reach(self, group: Sequence[SourceQuota]) -> float:
        """How far the items of some sources must move when they are sorted; see `reach_for`."""
        data = sum(quota.pass_size for quota in group)
        window = min(self.weight, self._worker_weight) / self._total * sum(q.weight for q in group)
        # Neighbours in a shard are also likely to meet again, as a stripe takes a run of them.
        same_window = window / data + 0.7 / sum(map(self.stripes, group))
        return reach_for(same_window, data / self._batch)

    def stripes(self, quota: SourceQuota) -> int:
        """How many places of a source a window draws from."""
        share = quota.weight / self._total
        items = min(self.weight, self._worker_weight) * share * quota.items_per_weight
        most, run = _MAX_STRIPES, _MIN_RUN
        if self._budget.batch_size and self._budget.group_size:
            groups = self._budget.batch_size // self._budget.group_size
            most, run = max(most, _STRIPES_PER_GROUP * groups), 1
        return max(int(min(max(most * share, 4), items / run)), 1)


def planned_layout(data: PlanData, layout: Layout) -> Layout:
    """A rank whose workers would have small windows is planned as one worker.

    Its real workers then all sort the same windows, and make their batches in turn. At 100 hours on
    8 ranks with 8 workers each, a window has 75 batches of 600 s in place of 9.
    """
    if data.may_share_windows and not data.by_source and WindowSize(data, layout).is_cut_short:
        return msgspec.structs.replace(layout, workers=1)
    return layout
