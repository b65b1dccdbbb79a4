"""The feed of tars without an index: whole tars to each worker, read front to back into the same windows."""

import contextlib
import dataclasses
import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from streamload.audio.decode import measure
from streamload.audio.resample import resampled_length
from streamload.corpora.opener import frame_range
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.tars import scan
from streamload.errors import DataError
from streamload.hashing import permutation
from streamload.loading.clips import Clip, Order, Part
from streamload.loading.options import Options, many_channels, mixed_rates
from streamload.loading.state import Job
from streamload.loading.stats import Tally
from streamload.sampling.batching import Cutter, leaving_order, worker_phase
from streamload.sampling.items import KEY, NO_ITEMS, ROW, SPEED
from streamload.sampling.plan import WINDOW_BATCHES
from streamload.shards.index import Label, make_rows, to_micros
from streamload.shards.shardset import name_sample

_OPEN_TARS = 4
_FIRST_WINDOW_BATCHES = 4  # windows start small and double, so that the first batch comes soon
T = TypeVar("T")


class StreamedFeed:
    verdicts = None

    def __init__(self, tars: Sequence[str], options: Options, job: Job, worker: int, tally: Tally) -> None:
        self._all, self._options, self._job, self._worker, self._tally = tars, options, job, worker, tally
        self._seed = (options.seed, job.epoch) if options.shuffle else (0, 0)
        self._shaping = options.shaping
        self._stop = threading.Event()

    def close(self) -> None:
        self._stop.set()

    def orders(self) -> Iterator[Order | None]:
        layout, steps = self._job.stages[-1].layout, self._job.stages[-1].steps
        order = permutation(len(self._all), "shards", *self._seed) if self._options.shuffle else range(len(self._all))
        mine = [self._all[at] for at in order[self._job.rank :: layout.ranks][self._worker :: layout.workers]]
        turn = 0
        for number, window in enumerate(_ahead(self._windows(mine), self._stop)):
            batches, clips, dropped = self._plan(window, number)
            replayed = turn < steps // layout.workers  # such batches were surely delivered; the loader drops the rest
            self._tally["filtered"] += 0 if replayed else dropped
            faults = [clip for clip in window if isinstance(clip, DataError)]
            del window
            if faults and not batches:
                batches = [NO_ITEMS]
            for at in leaving_order(turn, len(batches), worker_phase(self._worker, layout.workers, *self._seed)):
                if turn < steps // layout.workers:
                    yield None
                else:
                    yield self._order(batches[at], clips, faults)._replace(number=(self._worker, turn))
                turn, faults = turn + 1, []
            clips.clear()

    def spares(self, track: int) -> Iterator[Order]:
        for tar in self._all:
            with contextlib.closing(self._read(tar)) as read:
                for clip in read:
                    batches, clips, _ = self._plan([clip], 0)
                    yield from (self._order(items, clips, []) for items in batches)

    def _windows(self, tars: Sequence[str]) -> Generator[list[Clip | DataError], None, None]:
        window: list[Clip | DataError] = []
        batches, seconds, size = _FIRST_WINDOW_BATCHES, 0.0, 0
        for at in range(0, len(tars), _OPEN_TARS):
            with contextlib.ExitStack() as stack:
                readers = [stack.enter_context(contextlib.closing(self._read(t))) for t in tars[at : at + _OPEN_TARS]]
                for clip in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*readers))):
                    if self._stop.is_set():
                        return
                    window.append(clip)
                    if isinstance(clip, Clip):
                        seconds, size = seconds + clip.frames / clip.rate, size + len(clip.parts[0].data)
                    if seconds >= batches * self._options.budget.max_duration or size >= self._options.buffer_mb * 5e5:
                        yield window
                        window, batches, seconds, size = [], min(2 * batches, WINDOW_BATCHES), 0.0, 0
        yield window

    def _read(self, tar: str) -> Generator[Clip | DataError, None, None]:
        for row, (record, data) in enumerate(scan(tar, ReadOptions(), self._options.storage)):
            label = Label(record.id, record.text, record.meta)
            try:
                yield _clip(record, label, data, tar, row)
            except DataError as error:
                yield DataError(f"{name_sample(tar, row, label)}: {error}; mend the tar, or pass on_error='skip'")

    def _plan(self, window: list[Clip | DataError], number: int) -> tuple[list[np.ndarray], list[Clip], int]:
        options, clips = self._options, [clip for clip in window if isinstance(clip, Clip)]
        if not clips:
            return [], clips, 0
        if not self._shaping.rate:
            self._shaping = dataclasses.replace(self._shaping, rate=clips[0].rate)
        for clip in clips:
            if not options.shaping.rate and clip.rate != self._shaping.rate:
                raise mixed_rates(name_sample(clip.tar, clip.row, clip.label), {clip.rate, self._shaping.rate or 0})
            if clip.channels > 1 and options.channel is None:
                raise many_channels(name_sample(clip.tar, clip.row, clip.label), {clip.channels})
        rows = make_rows(
            [
                {
                    "micros": to_micros(c.frames, c.rate),
                    "frames": c.frames,
                    "rate": c.rate,
                    "characters": len(c.label.text),
                }
                for c in clips
            ]
        )

        def name(row: int) -> str:
            return name_sample(clips[row].tar, clips[row].row, clips[row].label)

        verdicts = options.judge(rows, [clip.label for clip in clips])
        table = options.table(rows, verdicts, self._shaping, name, self._job.rank, self._worker, number, *self._seed)
        return Cutter(table.items, options.budget, options.shuffle).batches(), clips, len(table.dropped)

    def _order(self, items: np.ndarray, window: list[Clip], faults: list[DataError]) -> Order:
        speeds, rate = self._shaping.speeds, self._shaping.rate or 0
        clips = [
            window[item[ROW]]._replace(speed=speeds[item[SPEED]], key=(self._worker, item[ROW], item[KEY]))
            for item in items.tolist()
        ]
        lengths = [resampled_length(clip.frames, clip.rate * clip.speed, rate) for clip in clips]
        return Order(np.array(lengths, np.int64), rate, [*clips, *faults])


def _clip(record: Record, label: Label, data: bytes, tar: str, row: int) -> Clip:
    if record.problem:
        raise DataError(record.problem)
    frames, rate, channels = measure(data)
    first, last = frame_range(record, frames, rate)
    return Clip(label, [Part(data, first, last - first)], last - first, rate, channels, 1.0, 0, (), None, tar, row)


def _ahead(values: Generator[T, None, None], stop: threading.Event) -> Iterator[T]:
    """The values, each made on a background thread while the one before it is in use."""
    ready: queue.Queue[Any] = queue.Queue()
    taken = threading.Semaphore(0)

    def produce() -> None:
        try:
            with contextlib.closing(values):
                for value in values:
                    ready.put([value])
                    while not taken.acquire(timeout=0.05):
                        if stop.is_set():
                            return
            ready.put([])
        except Exception as error:
            ready.put(error)

    threading.Thread(target=produce, name="streamload-read", daemon=True).start()
    while box := ready.get():
        if isinstance(box, Exception):
            raise box
        taken.release()
        yield box.pop()
