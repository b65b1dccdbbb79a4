"""Which file each thread is reading, so that a worker that stalls can name it."""

import os
import threading

files_by_thread: dict[int, object] = {}  # a thread changes only its own entry, so it needs no lock
os.register_at_fork(after_in_child=files_by_thread.clear)


class Reading:
    """Notes that this thread reads `file`. Each payload enters one, so it is no generator."""

    def __init__(self, file: object) -> None:
        self._file = file

    def __enter__(self) -> None:
        files_by_thread[threading.get_ident()] = self._file

    def __exit__(self, *_: object) -> None:
        files_by_thread.pop(threading.get_ident(), None)
