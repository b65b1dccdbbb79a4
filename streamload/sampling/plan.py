"""The plan of one epoch: which batches each worker of each rank yields, after any history of layouts.

A rank takes batches from its workers in turn, passing over those that have finished, as DataLoader does.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from streamload.sampling.batching import Budget, stagger, worker_phase
from streamload.sampling.remainder import Leftover, Piece, Remainder
from streamload.sampling.stream import Stream, Window
from streamload.sampling.tape import Pool, Source, Strand, Tape

LANES = 48
WINDOW_BATCHES = 128  # beyond this, a larger window saves next to no padding
WINDOW_SHARE = 0.85  # of the buffer; the rest lets reading run ahead into the next window
_MIN_RUN = 16  # samples to a lane and window, below which lanes would upset the balance


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """What may change between the stages of one epoch."""

    ranks: int
    workers: int
    budget: Budget
    buffer_mb: float


class Stage(msgspec.Struct, frozen=True, array_like=True):
    layout: Layout
    steps: int


class Ingredient(NamedTuple):
    source: Source
    length: int  # microseconds per epoch
    bytes_per_micro: float
    items_per_micro: float


class Data(NamedTuple):
    ingredients: Sequence[Ingredient]
    seed: int | None  # None: no shuffling
    endless: bool = False
    by_source: bool = False  # each source is batched apart, as a track of its own


class Step(NamedTuple):
    track: int
    items: np.ndarray | None  # None: this rank has run out of the track, and needs a filler to stay in step


class Plan:
    """One stage of an epoch: the pool that earlier stages left, shared out under one layout."""

    def __init__(self, data: Data, epoch: int, stages: Sequence[Stage]) -> None:
        self._data, self._epoch = data, epoch
        self.layout, self._steps = stages[-1].layout, stages[-1].steps
        self._before = Plan(data, epoch, stages[:-1]) if len(stages) > 1 else None
        numbers = range(len(data.ingredients))
        self.tracks = [[number] for number in numbers] if data.by_source else [list(numbers)]
        self._pool = lru_cache(maxsize=2 * len(self.tracks))(self._make_pool)
        self._stream = cache(self._make_stream)
        self._progress = cache(self._find_progress)
        self._position = cache(self._find_position)
        self.count = cache(self._count)

    def worker_after_resume(self, rank: int, worker: int) -> int:
        """A new DataLoader starts at its worker 0, which must therefore carry on with the stream that is due."""
        return (worker + self._progress(rank)[1]) % self.layout.workers

    def delivered(self, rank: int, worker: int) -> int:
        return self._progress(rank)[0][worker]

    def windows(self, track: int, rank: int, worker: int) -> Iterator[Window]:
        """What is still to come of a track."""
        done = self.delivered(rank, worker)
        if self._data.by_source:
            done = Counter(itertools.islice(self._turns(worker), done))[track]
        return self._stream(track, rank, worker).windows(done)

    def steps(self, rank: int, worker: int, tracks: Sequence[Iterator[np.ndarray]]) -> Iterator[Step]:
        """Interleave the batches of each track's `windows`."""
        if not self._data.by_source:
            yield from (Step(0, items) for items in tracks[0])
            return
        for turn, track in itertools.islice(enumerate(self._turns(worker)), self.delivered(rank, worker), None):
            items = next(tracks[track], None)
            if items is None and turn * self.layout.workers + worker >= self.count(rank):
                return
            yield Step(track, items)

    def all_steps(self, rank: int) -> Iterator[Step]:
        """A rank's remaining steps, in the order of delivery."""
        workers = []
        for at in range(self.layout.workers):
            worker = self.worker_after_resume(rank, at)
            windows = [self.windows(track, rank, worker) for track in range(len(self.tracks))]
            workers.append(self.steps(rank, worker, [(b for w in track for b in w.batches) for track in windows]))
        return (step for turn in itertools.zip_longest(*workers) for step in turn if step)

    @cached_property
    def bytes_per_micro(self) -> float:
        parts = self._data.ingredients
        return sum(part.length * part.bytes_per_micro for part in parts) / sum(part.length for part in parts)

    @property
    def buffer_bytes(self) -> float:
        """How far to read ahead: a window and a little more, even where the buffer would allow two."""
        return min(self.layout.buffer_mb * 1e6, max(self.window_micros * self.bytes_per_micro / WINDOW_SHARE, 128e6))

    @cached_property
    def window_micros(self) -> float:
        ingredients = self._data.ingredients
        total = sum(part.length for part in ingredients)
        batch = self.layout.budget.micros
        # A window that held a small source twice would put copies of a sample side by side in a batch.
        one_pass = min(int(part.source.weights.sum()) * total / part.length for part in ingredients)
        longest: float = WINDOW_BATCHES * batch * len(self.tracks)
        if one_pass < total:
            longest = min(longest, max(one_pass, 16 * batch))
        return max(min(longest, WINDOW_SHARE * self.layout.buffer_mb * 1e6 / self.bytes_per_micro), 2 * batch)

    def _count(self, rank: int) -> int:
        """A rank's steps in this stage, those delivered included."""
        workers = range(self.layout.workers)
        if not self._data.by_source:
            return sum(self._stream(0, rank, worker).count() for worker in workers)
        last = -1
        for worker in workers:
            left = [self._stream(track, rank, worker).count() for track in range(len(self.tracks))]
            for turn, track in enumerate(self._turns(worker)):
                if max(left) <= 0:
                    break
                left[track] -= 1
                last = max(last, turn * len(workers) + worker)
        return last + 1

    def _make_pool(self, track: int, round: int) -> Pool:
        if before := self._before:
            return Remainder(before.layout.ranks, lambda rank: before._pieces(track, round, rank))
        total = sum(part.length for part in self._data.ingredients)
        window = min(self.window_micros, total / (self.layout.ranks * self.layout.workers))
        strands = []
        for number in self.tracks[track]:
            source, length, _, items_per_micro = self._data.ingredients[number]
            share = length / total
            lanes = min(max(LANES * share, 4), window * share * items_per_micro / _MIN_RUN)
            size = int(source.weights.sum())
            strands.append(Strand(source, number, size, length, 1 if self._data.seed is None else max(int(lanes), 1)))
        return Tape(strands, round, self._data.seed)

    def _make_stream(self, track: int, rank: int, worker: int) -> Stream:
        data, layout = self._data, self.layout
        consumer, consumers = rank * layout.workers + worker, layout.ranks * layout.workers
        lengths = [part.length for part in data.ingredients]
        return Stream(
            lambda round: self._pool(track, round),
            itertools.count(self._epoch) if data.endless else [self._epoch],
            (Fraction(consumer, consumers), Fraction(consumer + 1, consumers)),
            self.window_micros * (sum(lengths[number] for number in self.tracks[track]) / sum(lengths)),
            layout.budget,
            data.seed is not None,
            worker_phase(worker, layout.workers, track, *(() if data.seed is None else (data.seed, self._epoch))),
        )

    @cached_property
    def _pace(self) -> list[float]:
        """Each track's expected number of batches. All ranks measure it on the same consumer, so they agree."""
        if self._data.endless and self._before:
            return self._before._pace
        return [max(self._stream(track, 0, 0).density(), 0.5) for track in range(len(self.tracks))]

    def _turns(self, worker: int) -> Iterator[int]:
        """The track of each of a worker's steps, the same on all ranks. Workers are staggered, so they alternate."""
        offset = stagger(worker, self.layout.workers)

        def times(track: int) -> Iterator[tuple[float, int]]:
            phase = 1 - offset if track % 2 else offset
            return (((nth + phase) / self._pace[track], track) for nth in itertools.count())

        return (track for _, track in heapq.merge(*map(times, range(len(self.tracks)))))

    def _find_progress(self, rank: int) -> tuple[list[int], int]:
        """How many of the stage's steps each worker gave, and whose turn is next."""
        workers, steps = self.layout.workers, self._steps
        if self._data.by_source:
            return [math.ceil((steps - worker) / workers) for worker in range(workers)], steps % workers
        done, active, due = [0] * workers, list(range(workers)), 0
        while steps and active:
            turns = max(steps // len(active), 1)
            for worker in list(active):
                if steps:
                    got = self._stream(0, rank, worker).count(done[worker] + turns) - done[worker]
                    done[worker], steps, due = done[worker] + got, steps - got, worker + 1
                    if got < turns:
                        active.remove(worker)
        return done, due % workers

    def _find_position(self, track: int, rank: int, worker: int) -> Window | None:
        """The window that a consumer was in or about to open, with only the batches left of a window begun."""
        window = next(self.windows(track, rank, worker), None)
        return window if window is None or window.begun else window._replace(batches=[])

    def _pieces(self, track: int, round: int, rank: int) -> list[Piece]:
        """What a rank had not delivered of one round's pool."""
        pieces = []
        for worker in range(self.layout.workers):
            window = self._position(track, rank, worker)
            low, high = self._stream(track, rank, worker).share
            if window is None or round < window.stretch.round:
                continue
            if round == window.stretch.round:
                low = window.stretch.high if window.begun else window.stretch.low
                if window.begun:
                    pieces.append(Piece(Leftover(window.batches), Fraction(0), Fraction(1)))
            pieces.append(Piece(self._pool(track, round), low, high))
        return pieces
