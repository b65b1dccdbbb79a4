"""Running one function over many shards: in this process, on all cores, or on a Dask cluster."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from threadpoolctl import threadpool_limits

from streamload.errors import require

Task = TypeVar("Task")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_jobs(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    count: int,
    *,
    seconds: Callable[[Result], float],
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    one_thread: bool = True,
    unit: str = "shards",
) -> list[Result]:
    """The results for `count` tasks, in order. `seconds` tells how much audio a result covers."""
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be 1 or more, not {jobs}")
    bar = Progress(
        *(BarColumn(), MofNCompleteColumn(), unit + " {task.description}", TimeRemainingColumn()),
        console=Console(stderr=True),
        auto_refresh=False,  # that takes a thread, and the pool may fork
        disable=not progress,
        speed_estimate_period=600,
    )
    results, audio = {}, 0.0
    work = partial(_on_one_thread, function) if one_thread else function
    with bar, _executor(min(jobs or usable_cores(), max(count, 1)), scheduler) as (executor, width):
        line, began = bar.add_task("", total=count), bar.get_time()
        for number, result in _completed(executor, work, tasks, width, bar.refresh):
            results[number] = result
            audio += seconds(result)
            rate = audio / max(bar.get_time() - began, 1e-3)
            speed = f"{audio / 3600:,.1f} h, {rate:,.0f}x real time"
            bar.update(line, advance=1, description=speed, refresh=True)
    return [results[number] for number in range(len(results))]


def _on_one_thread(function: Callable[[Task], Result], task: Task) -> Result:
    with threadpool_limits(1):
        return function(task)


def _completed(
    executor: Executor | None,
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    width: int,
    tick: Callable[[], None],
) -> Iterator[tuple[int, Result]]:
    if executor is None:
        yield from enumerate(map(work, tasks))
        return
    waiting = enumerate(tasks)
    running: dict[Future[Result], int] = {}
    while True:
        for number, task in itertools.islice(waiting, 2 * width - len(running)):
            running[executor.submit(work, task)] = number
        if not running:
            return
        for future in wait(running, 1, FIRST_COMPLETED).done:
            yield running.pop(future), future.result()
        tick()


@contextlib.contextmanager
def _executor(jobs: int, scheduler: str | None) -> Iterator[tuple[Any, int]]:
    if scheduler:
        with require("distributed", "dask").Client(scheduler, set_as_default=False) as client:
            yield client.get_executor(pure=False), max(64, sum(client.nthreads().values()))
    elif jobs == 1:
        yield None, 1
    else:
        with ProcessPoolExecutor(jobs, initializer=_follow_parent) as pool:
            try:
                yield pool, jobs
            except BaseException as error:
                # A shard in progress is not worth waiting for, and the pool has no way to say so.
                for process in list(pool._processes.values()):  # noqa: SLF001
                    process.kill()
                if isinstance(error, BrokenProcessPool):
                    raise ChildProcessError(
                        "a job died, perhaps for lack of memory; "
                        "run the command again, with fewer --jobs"
                    ) from error
                raise


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
