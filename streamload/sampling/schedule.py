"""Which worker, and which group of sources, gives each of a rank's steps.

A rank takes batches from its workers in turn and passes over those that have finished, as
DataLoader does. If three workers have 3, 1 and 3 batches:

    step      0  1  2  3  4  5  6        after 5 steps, they have delivered 2, 1 and 2,
    worker    0  1  2  0  2  0  2        and worker 0 is due

With one source to a batch, all ranks must also take the same source at each step. Each source then
comes up at even intervals, in proportion to its number of batches. With 4 of A to 2 of B, a
worker's turns might be A B A A B A. A worker that has run out of a source gives a filler.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from streamload.sampling.order.step_order import stagger
from streamload.sampling.order.windows import WorkerWindows
from streamload.sampling.resume.history import Stage

WindowsOf = Callable[[int, int, int], WorkerWindows]  # takes a batch group, a rank and a worker


class Step(NamedTuple):
    group: int
    items: np.ndarray | None  # None: a filler


class MixedSchedule:
    """One rank's turns, where all sources share their batches."""

    def __init__(self, stage: Stage, rank: int, windows_of: WindowsOf, endless: bool) -> None:
        self._workers = [windows_of(0, rank, worker) for worker in range(stage.layout.workers)]
        if endless:  # no worker ever finishes, so none needs to count another's batches
            self.turns_taken, self.due = _strict_turns(stage)
            return
        self.turns_taken = taken = [0] * len(self._workers)
        active, steps, due = list(range(len(taken))), stage.steps, 0
        while steps and active:
            rounds = max(steps // len(active), 1)  # whole rounds at once, as long as there are any
            for worker in list(active):
                if steps:
                    got = self._workers[worker].count(taken[worker] + rounds) - taken[worker]
                    taken[worker], steps, due = taken[worker] + got, steps - got, worker + 1
                    if got < rounds:
                        active.remove(worker)
        self.due = due % len(taken)

    def count(self) -> int:
        """The rank's steps in this stage, those delivered included."""
        return sum(worker.count() for worker in self._workers)

    def delivered(self, group: int, worker: int) -> int:
        return self.turns_taken[worker]

    def steps(self, worker: int, batches: Sequence[Iterator[np.ndarray]]) -> Iterator[Step]:
        """A worker's remaining steps, given the remaining batches of each group."""
        return (Step(0, items) for items in batches[0])


class BySourceSchedule:
    """One rank's turns, where each source is batched apart. Its methods are `MixedSchedule`'s.

    `paces` are the sources' expected numbers of batches, and must be the same on all ranks.
    """

    def __init__(
        self, stage: Stage, rank: int, windows_of: WindowsOf, paces: Sequence[float]
    ) -> None:
        self._rank, self._windows_of, self._paces = rank, windows_of, paces
        self._workers = stage.layout.workers
        self.turns_taken, self.due = _strict_turns(stage)
        self._delivered = cache(self._count_delivered)
        self._count: int | None = None

    def count(self) -> int:
        if self._count is None:
            self._count = max(map(self._steps_until_done, range(self._workers)))
        return self._count

    def delivered(self, group: int, worker: int) -> int:
        return self._delivered(worker)[group]

    def steps(self, worker: int, batches: Sequence[Iterator[np.ndarray]]) -> Iterator[Step]:
        coming = self._groups(worker, self._delivered(worker))
        for turn, group in enumerate(coming, self.turns_taken[worker]):
            items = next(batches[group], None)
            if items is None and turn * self._workers + worker >= self.count():
                return
            yield Step(group, items)

    def _steps_until_done(self, worker: int) -> int:
        """The rank's steps up to and with this worker's last real batch."""
        groups = range(len(self._paces))
        left = [self._windows_of(group, self._rank, worker).count() for group in groups]
        turns, steps = enumerate(self._groups(worker, [0] * len(left))), 0
        real_batches = sum(left)
        while real_batches:
            turn, group = next(turns)
            if left[group] > 0:
                real_batches -= 1
            left[group] -= 1
            steps = turn * self._workers + worker + 1
        return steps

    def _count_delivered(self, worker: int) -> list[int]:
        """Each group's turns so far. It starts from a time that is surely not too late."""
        turns, paces = self.turns_taken[worker], self._paces
        time = max(turns - len(paces) - 1, 0) / sum(paces)
        phases = self._phases(worker)
        counts = [
            max(math.ceil(time * pace - phase - 1e-3), 0) for pace, phase in zip(paces, phases)
        ]
        for group in itertools.islice(self._groups(worker, list(counts)), turns - sum(counts)):
            counts[group] += 1
        return counts

    def _groups(self, worker: int, done: Sequence[int]) -> Iterator[int]:
        """The group of each of a worker's turns, after so many of each."""

        def times(group: int, phase: float) -> Iterator[tuple[float, int]]:
            pace = self._paces[group]
            return (((nth + phase) / pace, group) for nth in itertools.count(done[group]))

        merged = heapq.merge(*itertools.starmap(times, enumerate(self._phases(worker))))
        return (group for _, group in merged)

    def _phases(self, worker: int) -> list[float]:
        """Workers are staggered, so that they alternate between the groups."""
        offset = stagger(worker, self._workers)
        return [1 - offset if group % 2 else offset for group in range(len(self._paces))]


def _strict_turns(stage: Stage) -> tuple[list[int], int]:
    """The turns that each worker has had, and the one that is due, if none is ever passed over."""
    rounds, due = divmod(stage.steps, stage.layout.workers)
    return [rounds + 1] * due + [rounds] * (stage.layout.workers - due), due
