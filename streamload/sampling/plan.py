"""The plan of one epoch: the batches of each worker of each rank, after any history of layouts.

The first stage divides the epoch's line equally among all workers. Each later stage divides what
the stage before it left. On 2 ranks with 2 workers each:

    rank 0, worker 0    rank 0, worker 1    rank 1, worker 0    rank 1, worker 1
    0 to 1/4            1/4 to 1/2          1/2 to 3/4          3/4 to 1

Every worker makes its own `Plan`, and only the parts that it asks for are computed.
"""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial

from streamload.sampling.epoch_order import EpochOrder, ItemRange
from streamload.sampling.layout import PlanData, Stage, WindowSize
from streamload.sampling.remainder import Piece, Remainder, Undelivered
from streamload.sampling.schedule import BySourceSchedule, MixedSchedule, Step
from streamload.sampling.step_order import worker_phase
from streamload.sampling.windows import Window, WorkerWindows


class Plan:
    """The last of an epoch's stages."""

    def __init__(self, data: PlanData, epoch: int, stages: Sequence[Stage]) -> None:
        self._data, self._epoch, self._stage = data, epoch, stages[-1]
        self._before = Plan(data, epoch, stages[:-1]) if len(stages) > 1 else None
        self.layout, self.groups = self._stage.layout, data.batch_groups
        self.window = WindowSize(data, self.layout)
        self.schedule = cache(self._make_schedule)
        self._line = lru_cache(maxsize=2 * len(self.groups))(self._make_line)
        self._worker_windows = cache(self._make_worker_windows)
        self._current_window = cache(self._find_current_window)

    def worker_after_resume(self, rank: int, worker: int) -> int:
        """A new DataLoader starts at its worker 0, which must carry on for the one that is due."""
        return (worker + self.schedule(rank).due) % self.layout.workers

    def windows(self, group: int, rank: int, worker: int) -> Iterator[Window]:
        """What is still to come of a batch group."""
        delivered = self.schedule(rank).delivered(group, worker)
        return self._worker_windows(group, rank, worker).after(delivered)

    def all_steps(self, rank: int) -> Iterator[Step]:
        """A rank's remaining steps, in the order of delivery."""
        workers = []
        for at in range(self.layout.workers):
            worker = self.worker_after_resume(rank, at)
            groups = [self.windows(group, rank, worker) for group in range(len(self.groups))]
            batches = [(b for window in windows for b in window.batches) for windows in groups]
            workers.append(self.schedule(rank).steps(worker, batches))
        return (step for turn in itertools.zip_longest(*workers) for step in turn if step)

    def left_by(self, group: int, epoch: int, rank: int) -> list[Piece]:
        """What a rank had not delivered of an epoch's line when this stage ended."""
        pieces = []
        for worker in range(self.layout.workers):
            window = self._current_window(group, rank, worker)
            low, high = self._worker_windows(group, rank, worker).share
            if window is None or epoch < window.interval.epoch:
                continue
            if epoch == window.interval.epoch:
                low = window.interval.high if window.begun else window.interval.low
                items = Undelivered([*window.batches, window.held], self.layout.budget)
                pieces.append(Piece(items, Fraction(0), Fraction(1)))
            pieces.append(Piece(self._line(group, epoch), low, high))
        return pieces

    @cached_property
    def paces(self) -> list[float]:
        """Each group's expected number of batches. All ranks ask the same worker, so they agree."""
        if self._data.endless and self._before:
            return self._before.paces
        groups = range(len(self.groups))
        return [max(self._worker_windows(group, 0, 0).expected_count(), 0.5) for group in groups]

    def _make_schedule(self, rank: int) -> MixedSchedule | BySourceSchedule:
        if self._data.by_source:
            return BySourceSchedule(self._stage, rank, self._worker_windows, self.paces)
        return MixedSchedule(self._stage, rank, self._worker_windows)

    def _make_line(self, group: int, epoch: int) -> ItemRange:
        if before := self._before:
            return Remainder(before.layout.ranks, partial(before.left_by, group, epoch))
        quotas, seed = self.groups[group], self._data.seed
        stripes = [1 if seed is None else self.window.stripes(quota) for quota in quotas]
        return EpochOrder(quotas, stripes, epoch, seed)

    def _make_worker_windows(self, group: int, rank: int, worker: int) -> WorkerWindows:
        layout, seed = self.layout, self._data.seed
        place, places = rank * layout.workers + worker, layout.ranks * layout.workers
        salt = () if seed is None else (seed, self._epoch)
        return WorkerWindows(
            partial(self._line, group),
            epochs=itertools.count(self._epoch) if self._data.endless else [self._epoch],
            share=(Fraction(place, places), Fraction(place + 1, places)),
            window_weight=self.window.weight_of(self.groups[group]),
            budget=layout.budget,
            shuffle=seed is not None,
            phase=worker_phase(worker, layout.workers, group, *salt),
        )

    def _find_current_window(self, group: int, rank: int, worker: int) -> Window | None:
        """The window that a worker was in or about to open. Only a begun one keeps its batches."""
        window = next(self.windows(group, rank, worker), None)
        return window if window is None or window.begun else window._replace(batches=[])
