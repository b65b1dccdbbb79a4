"""A DataLoader whose workers run jobs."""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streamload.loading.transport import Arena, Sender
from streamload.pipeline.job import Job, Message
from streamload.pipeline.source import Pipeline
from streamload.pipeline.work import work

_MAX_SLOT_BYTES = 1 << 30


@dataclass(frozen=True)
class WorkerOptions:
    count: int
    persistent: bool = False
    pin_memory: bool = False
    prefetch: int = 2
    context: Any = None


class _Jobs(IterableDataset[Any]):
    def __init__(self, pipeline: Pipeline, arena: Arena) -> None:
        self._pipeline, self._arena = pipeline, arena
        self._sender: Sender | None = None

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info
        sender = self._sender = self._sender or Sender(self._arena, info.id)
        job = msgspec.json.decode(self._arena.collect(), type=Job)
        with contextlib.closing(work(self._pipeline, job, sender.allocate)) as messages:
            yield from map(sender.pack, messages)


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    """Starts worker processes for each job, or keeps them between jobs.

    With a count of 0, runs jobs in place.
    """

    def __init__(self, pipeline: Pipeline, how: WorkerOptions) -> None:
        self.pipeline, self._how = pipeline, how
        self._running: tuple[DataLoader[Any], Arena, list[Any], weakref.finalize] | None = None

    def run(self, job: Job) -> Generator[Message, None, None]:
        if not self._how.count:
            yield from work(self.pipeline, job)
            return
        loader, arena, iterators, _ = self._running = self._running or self._start()
        try:
            arena.post(msgspec.json.encode(job))
            if sys.version_info < (3, 11):
                # A child of Python 3.10 deadlocks if it is forked while a native thread is entering
                # the interpreter, as gloo's do just after a collective. Let them finish.
                time.sleep(0.1)
            iterators[:] = [iter(loader)]
            # Not __next__, whose profiler record would be a quarter of this process's work on a
            # batch.
            yield from iter(iterators[0]._next_data, None)  # noqa: SLF001
        except Exception:
            self.close()
            raise
        finally:
            if not self._how.persistent:
                self.close()

    def close(self) -> None:
        if self._running:
            stop, self._running = self._running[3], None
            stop()

    def _start(self) -> tuple[DataLoader[Any], Arena, list[Any], weakref.finalize]:
        how, options = self._how, self.pipeline.options
        seconds = options.sampling.budget.max_duration  # without it, a batch's size is not known
        batch_bytes = options.contents.batch_bytes(seconds) if seconds else _MAX_SLOT_BYTES
        # Twice a full batch leaves room for what transforms add. Untouched memory costs nothing.
        arena = Arena(how.count, how.prefetch, min(2 * batch_bytes + (1 << 20), _MAX_SLOT_BYTES))
        loader = DataLoader(
            _Jobs(self.pipeline, arena),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=how.count,
            persistent_workers=how.persistent,
            pin_memory=how.pin_memory,
            prefetch_factor=how.prefetch,
            multiprocessing_context=how.context,
            # Without its own, starting an epoch would draw from the model's generator.
            generator=torch.Generator(),
        )
        iterators: list[Any] = []
        return (
            loader,
            arena,
            iterators,
            weakref.finalize(self, _stop, iterators, arena, os.getpid()),
        )


def _stop(iterators: list[Any], arena: Arena, owner: int) -> None:
    if os.getpid() == owner:
        while iterators:
            # Dropping the iterator would do this too, but not while a traceback refers to it.
            iterators.pop()._shutdown_workers()  # noqa: SLF001
        arena.close()
