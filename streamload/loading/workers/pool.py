"""A DataLoader whose workers run jobs."""

import collections
import contextlib
import multiprocessing
import os
import signal
import sys
import time
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streamload.loading.workers import watchdog
from streamload.loading.workers.shared_memory import Arena, Sender
from streamload.loading.workers.supervisor import Supervisor
from streamload.pipeline.job import Job, Message
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.worker import work


@dataclass(frozen=True)
class WorkerOptions:
    count: int
    persistent: bool = False
    pin_memory: bool = False
    prefetch: int = 2
    context: Any = None
    timeout: float | None = None


class Workers:
    """Starts worker processes for each job, or keeps them between jobs.

    With a count of 0, runs jobs in place.
    """

    def __init__(self, pipeline: Pipeline, options: WorkerOptions) -> None:
        self.pipeline, self._options = pipeline, options
        self._pool: _Pool | None = None

    def run(self, job: Job) -> Generator[Message, None, None]:
        if not self._options.count:
            with contextlib.closing(work(self.pipeline, job, 0)) as messages:
                pinning = self._options.pin_memory
                yield from _loader(_InPlace(messages), pin_memory=True) if pinning else messages
            return
        if not self._pool:
            self._pool = _Pool(self.pipeline, self._options)
            self._stop_pool = weakref.finalize(self, self._pool.stop)
        try:
            yield from self._pool.run(job)
        except (Exception, KeyboardInterrupt):  # DataLoader may be in the middle of a message
            self.close()
            raise
        finally:
            if not self._options.persistent:
                self.close()

    def close(self) -> None:
        if self._pool:
            self._pool = None
            self._stop_pool()


class _Pool:
    """One set of worker processes, with the memory that they share."""

    def __init__(self, pipeline: Pipeline, options: WorkerOptions) -> None:
        self._count, self._owner = options.count, os.getpid()
        self._arena = Arena(options.count, options.prefetch)
        self._loader = _loader(
            _Jobs(pipeline, self._arena),
            num_workers=options.count,
            persistent_workers=options.persistent,
            pin_memory=options.pin_memory,
            prefetch_factor=options.prefetch,
            multiprocessing_context=options.context,
            worker_init_fn=_ignore_interrupts,
        )
        context = _RecordingContext(self._loader.multiprocessing_context)
        self._loader.multiprocessing_context = context
        self._iterator: Iterator[Message] = iter(())
        self._supervisor = Supervisor(context.processes, self._arena, options.timeout)

    def run(self, job: Job) -> Iterator[Message]:
        """The workers' messages, which come from each in turn until it has sent its last."""
        self._arena.mailbox().post(msgspec.json.encode(job))
        if sys.version_info < (3, 11):
            # A child of Python 3.10 deadlocks if it is forked while a native thread is entering
            # the interpreter, as gloo's do just after a collective. Let them finish.
            time.sleep(0.1)
        # Persistent workers first finish what an abandoned job asked of them.
        self._supervisor.wait_for(range(self._count), job.rank, self._begin)
        if not self._supervisor.is_alive():
            self._supervisor.start()  # after the forks, which other threads make less safe
        turns = collections.deque(range(self._count))
        while turns:
            worker = turns.popleft()
            message = self._supervisor.wait_for([worker], job.rank, self._receive)
            if message.kind != "end":
                turns.append(worker)
            yield message
        next(self._iterator, None)  # DataLoader must see the workers finish

    def _begin(self) -> None:
        self._iterator = iter(self._loader)

    def _receive(self) -> Message:
        if not self._loader.pin_memory:  # or else the pinning thread alone sees to the slots
            self._arena.free_dropped_slots()  # before a worker is asked to fill another
        return next(self._iterator)

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._supervisor.finish()
            del self._iterator, self._loader  # DataLoader ends its workers when it is dropped
            self._arena.close()


class _RecordingContext(BaseContext):
    """A multiprocessing context that lists the processes that DataLoader makes with it."""

    def __init__(self, context: BaseContext | None) -> None:
        self._context: Any = context or multiprocessing.get_context()
        self.processes: list[BaseProcess] = []

    def get_context(self, method: str | None = None) -> Any:
        return self._context.get_context(method)

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        self.processes.append(self._context.Process(*args, **kwargs))
        return self.processes[-1]


class _Jobs(IterableDataset[Any]):
    """In a worker, each iteration does that worker's part of the job in the mailbox."""

    def __init__(self, pipeline: Pipeline, arena: Arena) -> None:
        self._pipeline, self._arena = pipeline, arena
        self._sender: Sender | None = None

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info
        watchdog.start(self._arena.mailbox(info.id))
        sender = self._sender = self._sender or Sender(self._arena, info.id)
        job = msgspec.json.decode(self._arena.mailbox().collect(), type=Job)
        with contextlib.closing(work(self._pipeline, job, info.id, sender.allocate)) as messages:
            yield from map(sender.pack, messages)


class _InPlace(IterableDataset[Message]):
    def __init__(self, messages: Iterator[Message]) -> None:
        self._messages = messages

    def __iter__(self) -> Iterator[Message]:
        return self._messages


def _loader(dataset: IterableDataset[Any], **options: Any) -> DataLoader[Any]:
    # Without a generator of its own, starting an epoch would draw from the model's.
    own = torch.Generator()
    return DataLoader(dataset, batch_size=None, collate_fn=_unchanged, generator=own, **options)


def _ignore_interrupts(worker: int) -> None:
    """Terminals and notebooks signal the whole process group, and the training process decides."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _unchanged(value: Any) -> Any:
    return value
