"""A thread in the training process, which reports workers that are stuck, and ends them.

The training loop waits inside DataLoader, which notices a dead worker but not a stuck one.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from streamload.loading.workers import watchdog
from streamload.loading.workers.shared_memory import Arena

_FIRST_WARNING_SECONDS = 60.0
_POLL_SECONDS = 0.5
_SECONDS_TO_END = 1.0  # for all workers together, where DataLoader would give each of them 5

T = TypeVar("T")


@dataclass
class _Wait:
    workers: Sequence[int]
    rank: int
    warn_after: float
    began: float = field(default_factory=time.monotonic)
    thread: int = field(default_factory=threading.get_ident)
    error: Exception | None = None


class Supervisor(threading.Thread):
    def __init__(self, processes: list[BaseProcess], arena: Arena, timeout: float | None) -> None:
        super().__init__(name="streamload-supervisor", daemon=True)
        self._processes, self._arena, self._timeout = processes, arena, timeout
        self._wait: _Wait | None = None
        self._finishing = threading.Event()

    def wait_for(self, workers: Sequence[int], rank: int, receive: Callable[[], T]) -> T:
        """Call `receive`, which blocks until those workers answer or any worker dies."""
        wait = _Wait(workers, rank, warn_after=_FIRST_WARNING_SECONDS)
        self._wait = wait
        try:
            return receive()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they would keep the workers alive
            raise
        finally:
            self._wait = None
            if wait.error:
                raise wait.error from None

    def finish(self) -> None:
        """Have the workers terminated unless they end soon. This thread then ends too."""
        self._finishing.set()

    def run(self) -> None:
        while not self._finishing.wait(_POLL_SECONDS):
            if (wait := self._wait) and not wait.error:
                try:
                    self._check(wait)
                except (TimeoutError, Warning) as error:  # a filter can make warnings errors
                    self._fail(wait, error)
        deadline = time.monotonic() + _SECONDS_TO_END
        for process in self._processes:
            has_ended = connection.wait([process.sentinel], deadline - time.monotonic())
            if not has_ended:
                _terminate(process)

    def _check(self, wait: _Wait) -> None:
        waited, limit = time.monotonic() - wait.began, self._timeout
        if limit and waited >= limit:
            raise TimeoutError(f"no batch came within timeout={limit:g} s: {self._describe(wait)}")
        if waited >= wait.warn_after:
            wait.warn_after *= 2
            remedy = "" if limit else "; Loader(timeout=...) would make this an error"
            stall = f"no batch has come for {waited:.0f} s: {self._describe(wait)}{remedy}"
            warnings.warn(stall, stacklevel=1)

    def _describe(self, wait: _Wait) -> str:
        return "; ".join(
            f"worker {worker} of rank {wait.rank} (pid {self._processes[worker].pid}) is "
            + watchdog.ask(self._arena.mailbox(worker))
            for worker in wait.workers
        )

    def _fail(self, wait: _Wait, error: Exception) -> None:
        """End a wait by ending its worker, which DataLoader notices within 5 s.

        A killed child is noticed at once, but by a handler that raises in the main thread.
        """
        if self._wait is wait:  # the batch may have come while the worker was being asked
            wait.error, process = error, self._processes[wait.workers[0]]
            if wait.thread == threading.main_thread().ident:
                process.kill()
            else:
                _terminate(process)


def _terminate(process: BaseProcess) -> None:
    assert process.pid
    process.terminate()
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGCONT)  # a stopped one acts on no signal before this
