"""A DataLoader whose workers run jobs."""

import collections
import contextlib
import os
import signal
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streamload.loading.workers import watchdog
from streamload.loading.workers.shared_memory import Arena, Sender
from streamload.pipeline.job import Job, Message
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.worker import work

_MAX_SLOT_BYTES = 1 << 30
_FIRST_WARNING_SECONDS = 60.0
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerOptions:
    count: int
    persistent: bool = False
    pin_memory: bool = False
    prefetch: int = 2
    context: Any = None
    timeout: float | None = None


class _Jobs(IterableDataset[Any]):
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
            with contextlib.closing(work(self.pipeline, job, 0)) as messages:
                pinning = self._how.pin_memory
                yield from _loader(_InPlace(messages), pin_memory=True) if pinning else messages
            return
        loader, arena, iterators, _ = self._running = self._running or self._start()
        try:
            arena.mailbox().post(msgspec.json.encode(job))
            if sys.version_info < (3, 11):
                # A child of Python 3.10 deadlocks if it is forked while a native thread is entering
                # the interpreter, as gloo's do just after a collective. Let them finish.
                time.sleep(0.1)
            iterators[:] = [iter(loader)]
            yield from self._receive(iterators[0], arena, job)
        except Exception:
            self.close()
            raise
        finally:
            if not self._how.persistent:
                self.close()

    def _receive(self, iterator: Any, arena: Arena, job: Job) -> Iterator[Message]:
        """The workers' messages, which come from each in turn until it has sent its last."""
        turns = collections.deque(range(self._how.count))
        while turns:
            worker = turns.popleft()
            message = self._await(iterator, partial(_name_worker, iterator, arena, job, worker))
            if message.kind != "end":
                turns.append(worker)
            yield message
        for _ in iterator:  # persistent workers must be seen to finish
            pass

    def _await(self, iterator: Any, name_worker: Callable[[], str]) -> Message:
        began = time.monotonic()
        warn_at = _FIRST_WARNING_SECONDS
        limit = self._how.timeout
        while (message := _poll(iterator)) is None:
            waited = time.monotonic() - began
            if limit and waited >= limit:
                stall = f"no batch came within timeout={limit:g} s: {name_worker()}"
                _terminate(iterator)  # DataLoader would wait 5 s for each stuck worker
                raise TimeoutError(stall)
            if waited >= warn_at:
                warn_at *= 2
                remedy = "" if limit else "; Loader(timeout=...) would make this an error"
                stall = f"no batch has come for {waited:.0f} s: {name_worker()}{remedy}"
                warnings.warn(stall, stacklevel=1)
        return message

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
        loader = _loader(
            _Jobs(self.pipeline, arena),
            num_workers=how.count,
            persistent_workers=how.persistent,
            pin_memory=how.pin_memory,
            prefetch_factor=how.prefetch,
            multiprocessing_context=how.context,
        )
        iterators: list[Any] = []
        return (
            loader,
            arena,
            iterators,
            weakref.finalize(self, _stop, iterators, arena, os.getpid()),
        )


def _loader(dataset: IterableDataset[Any], **options: Any) -> DataLoader[Any]:
    # Without a generator of its own, starting an epoch would draw from the model's.
    own = torch.Generator()
    return DataLoader(dataset, batch_size=None, collate_fn=_unchanged, generator=own, **options)


def _poll(iterator: Any) -> Message | None:
    """The next message, or None if it does not come soon. DataLoader can be asked again then."""
    iterator._timeout = _POLL_SECONDS  # noqa: SLF001
    try:
        # Not __next__, whose profiler record would be a quarter of this process's work on a batch.
        return iterator._next_data()  # noqa: SLF001
    except RuntimeError as error:
        if not str(error).startswith("DataLoader timed out"):
            raise
        return None
    finally:
        iterator._timeout = 0  # noqa: SLF001


def _name_worker(iterator: Any, arena: Arena, job: Job, worker: int) -> str:
    pid, doing = iterator._workers[worker].pid, watchdog.ask(arena.mailbox(worker))  # noqa: SLF001
    return f"worker {worker} of rank {job.rank} (pid {pid}) is {doing}"


def _terminate(iterator: Any) -> None:
    for process in [one for one in iterator._workers if one.is_alive()]:  # noqa: SLF001
        process.terminate()
        os.kill(process.pid, signal.SIGCONT)  # a stopped one acts on no signal before this


def _stop(iterators: list[Any], arena: Arena, owner: int) -> None:
    if os.getpid() == owner:
        while iterators:
            iterator = iterators.pop()
            # Dropping the iterator would do this too, but not while a traceback refers to it.
            iterator._shutdown_workers()  # noqa: SLF001
            _terminate(iterator)
        arena.close()
