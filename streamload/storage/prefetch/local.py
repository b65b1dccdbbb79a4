"""Local files are read ahead into the page cache, which costs the process no memory."""

import contextlib
import os
import resource
import threading
from collections import OrderedDict, deque

import numpy as np

from streamload.storage.prefetch.ranges import MAX_REQUEST, Ranges, Span

_OPEN_FILES = 128
_DISCARDED = np.empty(1 << 20, np.uint8).data  # nothing reads it, so threads may share it


class LocalReader:
    """A thread warms the page cache, and each `read` is then one positional read."""

    def __init__(self, cap: float) -> None:
        self._cap, self._most_open = cap, spare_descriptors()
        self._open: OrderedDict[str, int] = OrderedDict()
        # Path, from, to, bytes wanted in between.
        self._queue: deque[tuple[str, int, int, int]] = deque()
        self._warmed = self._used = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def expect(self, ranges: Ranges) -> None:
        offsets, sizes = ranges.offsets, ranges.sizes
        in_new_block = np.append(True, np.diff(offsets // MAX_REQUEST) > 0)
        starts = np.flatnonzero(ranges.run_starts() | in_new_block)
        ends = np.maximum.reduceat(offsets + sizes, starts)
        wanted = np.add.reduceat(sizes, starts)
        runs = zip(offsets[starts].tolist(), ends.tolist(), wanted.tolist())
        self._queue.extend((ranges.file.location.url, *run) for run in runs)

    def start(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._warm, name="streamload-read", daemon=True)
            self._thread.start()

    def read(self, span: Span) -> bytes | None:
        file, _, size = span
        path = file.location.url
        self._used += size
        if path in self._open:
            self._open.move_to_end(path)
        else:
            try:
                self._open[path] = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                return None
            if len(self._open) > self._most_open:
                os.close(self._open.popitem(last=False)[1])
        return read_at(self._open[path], span)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(1)
        while self._open:
            os.close(self._open.popitem()[1])

    def _warm(self) -> None:
        while not self._closed.is_set():
            if not self._queue or self._warmed - self._used >= self._cap:
                self._closed.wait(0.02)
                continue
            path, begin, end, wanted = self._queue.popleft()
            self._warmed += wanted
            if self._warmed <= self._used:
                continue  # the consumer is already past this
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                warm(file.fileno(), begin, end)


def spare_descriptors() -> int:
    """How many files one reader may hold open, under the process's limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _OPEN_FILES if limit == resource.RLIM_INFINITY else max(min(limit // 8, _OPEN_FILES), 1)


def read_at(descriptor: int, span: Span) -> bytes:
    file, offset, size = span
    try:
        data = os.pread(descriptor, size, offset)
        while len(data) < size:
            if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
                break
            data += more
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.location.url) from None
    return data


def warm(descriptor: int, begin: int, end: int) -> None:
    """Bring some bytes into the page cache. The real read reports any fault."""
    if not all(_cached(descriptor, at) for at in (begin, (begin + end) // 2, end - 1)):
        with contextlib.suppress(OSError):
            for at in range(begin, end, len(_DISCARDED)):
                os.preadv(descriptor, [_DISCARDED[: end - at]], at)


def _cached(descriptor: int, offset: int) -> bool:
    try:
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except (OSError, AttributeError, NotImplementedError):  # not cached, or the system cannot tell
        return False
