"""A thread in each worker, which ends it with its parent and tells what it is doing when asked.

torch's workers look for their parent only between batches, so one that is blocked in a read would
live on for ever.

Storage says which file is being read, and the worker's stack gives the line of code. The thread
looks at that stack only during a stall, since looking can deadlock Python 3.11 before 3.11.9.
"""

import multiprocessing
import os
import sys
import threading
import time

from streamload.loading.workers.shared_memory import Mailbox
from streamload.storage.activity import files_by_thread

_PULSE_SECONDS = 0.5
_ANSWER_SECONDS = 2.0
_QUESTION = b"?"
_THREAD = "streamload-watchdog"


def start(mailbox: Mailbox | None = None) -> None:
    """Watch the calling thread, unless this process already has a watchdog."""
    if not any(thread.name == _THREAD for thread in threading.enumerate()):
        arguments = threading.get_ident(), os.getppid(), mailbox
        threading.Thread(target=_watch, args=arguments, name=_THREAD, daemon=True).start()


def ask(mailbox: Mailbox) -> str:
    """In the training process: what a worker is doing, such as "reading a.tar (in read at ...)"."""
    mailbox.post(_QUESTION)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while mailbox.collect() == _QUESTION:
        if time.monotonic() > deadline:
            return "stopped, frozen or still starting"
        time.sleep(0.02)
    return mailbox.collect().decode(errors="replace")


def _watch(worker_thread: int, parent_pid: int, mailbox: Mailbox | None) -> None:
    parent = multiprocessing.parent_process()  # under forkserver, `getppid` is the server
    while os.getppid() == parent_pid and (parent is None or parent.is_alive()):
        if mailbox and mailbox.collect() == _QUESTION:
            mailbox.post(_activity(worker_thread).encode(errors="backslashreplace"))
        time.sleep(_PULSE_SECONDS)
    os._exit(1)


def _activity(worker_thread: int) -> str:
    frames = sys._current_frames()  # noqa: SLF001
    # With this frame among them, all frames would form a cycle, and keep their data in memory.
    del frames[threading.get_ident()]
    if (own := frames.get(worker_thread)) is None:
        return "ending"
    code = own.f_code
    where = f"in {code.co_name} at {code.co_filename}:{own.f_lineno}"[-300:]
    files = files_by_thread.copy()
    file = files.get(worker_thread)
    if file is None and code.co_filename == threading.__file__:  # it waits for another thread
        file = next(iter(files.values()), None)
    return f"reading {str(file)[-400:]} ({where})" if file else where
