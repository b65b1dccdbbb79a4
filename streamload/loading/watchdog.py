"""A thread in each worker, which tells what the worker is doing and ends it with its parent.

torch's workers look for their parent only between batches, so one that is blocked in a read would
live on for ever. The thread looks at the worker's stack, so reading itself pays nothing for this.
"""

import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

import msgspec

from streamload.storage.location import Location
from streamload.storage.ranges import File

_PULSE_SECONDS = 0.5
_SILENT_SECONDS = 5
_THREAD = "streamload-watchdog"


class Status(msgspec.Struct, array_like=True):
    pid: int
    time: float  # on the monotonic clock, which all processes share
    doing: str

    def describe(self) -> str:
        silence = time.monotonic() - self.time
        if silence > _SILENT_SECONDS:
            return f"(pid {self.pid}) is stopped or frozen; {silence:.0f} s ago it was {self.doing}"
        return f"(pid {self.pid}) is {self.doing}"


def start(publish: Callable[[Status], None] | None = None) -> None:
    """Watch the calling thread, unless this process already has a watchdog."""
    if not any(thread.name == _THREAD for thread in threading.enumerate()):
        arguments = threading.get_ident(), os.getppid(), publish
        threading.Thread(target=_watch, args=arguments, name=_THREAD, daemon=True).start()


def _watch(worker_thread: int, parent_pid: int, publish: Callable[[Status], None] | None) -> None:
    parent = multiprocessing.parent_process()  # under forkserver, `getppid` is the server
    while os.getppid() == parent_pid and (parent is None or parent.is_alive()):
        if publish:
            publish(Status(os.getpid(), time.monotonic(), _activity(worker_thread)))
        time.sleep(_PULSE_SECONDS)
    os._exit(1)


def _activity(worker_thread: int) -> str:
    frames = sys._current_frames()  # noqa: SLF001
    if (own := frames.get(worker_thread)) is None:
        return "ending"
    code = own.f_code
    where = f"in {code.co_name} at {code.co_filename}:{own.f_lineno}"[-300:]
    readers = [frames[t.ident] for t in threading.enumerate() if t.ident in frames and _reads(t)]
    is_waiting = code.co_filename == threading.__file__
    location = _location_in([own, *readers] if is_waiting else [own])
    return f"reading {str(location)[-400:]} ({where})" if location else where


def _reads(thread: threading.Thread) -> bool:
    return thread.name.startswith("streamload-read")


def _location_in(stacks: Iterable[FrameType]) -> Location | None:
    """The file that the innermost function of `storage` works on."""
    for frame, _ in (entry for stack in stacks for entry in traceback.walk_stack(stack)):
        if frame.f_globals.get("__name__", "").startswith("streamload.storage."):
            for value in list(frame.f_locals.values()):
                if isinstance(value, File | Location):
                    return value.location if isinstance(value, File) else value
    return None
