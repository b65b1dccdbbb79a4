"""Reading announced byte ranges ahead of need, on background threads and under a byte cap.

Local files are read into the page cache, which costs the process no memory. Remote ranges are held until used.
"""

import contextlib
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamload.storage.cache import DiskCache
from streamload.storage.files import Storage
from streamload.storage.urls import is_remote

_BLOCK = 8 << 20
_SMALL_GAP = 1 << 12  # a gap that is always read through: tar headers and labels
_LARGE_GAP = 1 << 20  # a gap that is read through between neighbouring samples: their other members
_OPEN_FILES = 128
_BULK_THREADS, _URGENT_THREADS = 16, 32
_PATIENCE = 1.5  # seconds to wait for large requests that are nearly done, rather than make many small ones


class File(NamedTuple):
    url: str
    version: int


Span = tuple[File, int, int]  # offset and size


def _runs(rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each range, in file order, whether a new request starts there."""
    gaps = offsets[1:] - (offsets + sizes)[:-1]
    return np.append(True, (gaps < 0) | (gaps > np.where(np.diff(rows) == 1, _LARGE_GAP, _SMALL_GAP)))


class ReadAhead:
    """Serves local and remote files alike. Made, used and closed by one process."""

    def __init__(self, storage: Storage, cap: float, cache: DiskCache | None) -> None:
        self._local, self._remote = _Local(cap), _Remote(storage, cap, cache)
        self._readers: dict[File, _Local | _Remote] = {}

    def expect(self, file: File, rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, first: bool = False) -> None:
        """Announce ranges, sorted by row, once for each time that they will be read."""
        self._reader(file).expect(file, rows, offsets.astype(np.int64), sizes.astype(np.int64), first)

    def hurry(self, spans: Iterable[Span]) -> None:
        """These are needed now: fetch side by side those that the background has not reached."""
        if self._remote.in_use:
            self._remote.hurry(spans)

    def read(self, span: Span) -> bytes | None:
        """The bytes, fewer if the file ends early, or None if it is missing."""
        return (self._readers.get(span[0]) or self._reader(span[0])).read(span)

    def distrust(self, span: Span) -> None:
        self._remote.distrust(span)

    def start(self) -> None:
        """Local reading ahead waits for this, so that the first batch has the disk to itself."""
        self._local.start()

    def close(self) -> None:
        self._local.close()
        self._remote.close()

    def _reader(self, file: File) -> "_Local | _Remote":
        if len(self._readers) > 4096:
            self._readers.clear()
        return self._readers.setdefault(file, self._remote if is_remote(file.url) else self._local)


def _spawn(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="streamload-read", daemon=True)
    thread.start()
    return thread


class _Local:
    def __init__(self, cap: float) -> None:
        self._cap = cap
        self._open: OrderedDict[str, int] = OrderedDict()
        self._queue: deque[tuple[str, int, int, int]] = deque()  # path, from, to, bytes wanted in between
        self._warmed = self._used = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def expect(self, file: File, rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, first: bool) -> None:
        starts = np.flatnonzero(_runs(rows, offsets, sizes) | np.append(True, np.diff(offsets // _BLOCK) > 0))
        ends, wanted = np.maximum.reduceat(offsets + sizes, starts), np.add.reduceat(sizes, starts)
        self._queue.extend((file.url, *run) for run in zip(offsets[starts].tolist(), ends.tolist(), wanted.tolist()))

    def start(self) -> None:
        self._thread = self._thread or _spawn(self._warm)

    def read(self, span: Span) -> bytes | None:
        (path, _), offset, size = span
        self._used += size
        if path in self._open:
            self._open.move_to_end(path)
        else:
            try:
                self._open[path] = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                return None
            if len(self._open) > _OPEN_FILES:
                os.close(self._open.popitem(last=False)[1])
        try:
            data = os.pread(self._open[path], size, offset)
            while len(data) < size and (more := os.pread(self._open[path], size - len(data), offset + len(data))):
                data += more
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        return data

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(1)
        while self._open:
            os.close(self._open.popitem()[1])

    def _warm(self) -> None:
        scratch = memoryview(bytearray(1 << 20))
        while not self._closed.is_set():
            if not self._queue or self._warmed - self._used >= self._cap:
                self._closed.wait(0.02)
                continue
            path, begin, end, wanted = self._queue.popleft()
            self._warmed += wanted
            if self._warmed <= self._used:
                continue  # the consumer is already past this
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:  # the real read reports faults
                if not all(_cached(file.fileno(), at) for at in (begin, (begin + end) // 2, end - 1)):
                    for at in range(begin, end, len(scratch)):
                        os.preadv(file.fileno(), [scratch[: end - at]], at)


def _cached(descriptor: int, offset: int) -> bool:
    try:
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except (OSError, AttributeError, NotImplementedError):  # not cached, or the system cannot tell
        return False


class _Range:
    __slots__ = ("claimed", "done", "opens_run", "result", "span", "uses")

    def __init__(self, span: Span, opens_run: bool) -> None:
        self.span, self.opens_run = span, opens_run
        self.uses, self.claimed, self.done = 0, False, False
        self.result: bytes | Exception | None = None


class _Remote:
    """Each range is claimed by one request, large or small, so no byte is fetched twice."""

    def __init__(self, storage: Storage, cap: float, cache: DiskCache | None) -> None:
        self._storage, self._cap, self._cache = storage, cap, cache
        self._block = min(_BLOCK, cap / 16)
        self._ranges: dict[Span, _Range] = {}
        self._labels: deque[_Range] = deque()
        self._bulk: deque[_Range] = deque()
        self._urgent: deque[_Range] = deque()
        self._lock = threading.Lock()
        self._bulk_due, self._urgent_due, self._arrived = (threading.Condition(self._lock) for _ in range(3))
        self._held = self._unclaimed = self._fetched = 0  # bytes
        self._began = time.monotonic()
        self._closed = False
        self._threads: list[threading.Thread] = []

    @property
    def in_use(self) -> bool:
        return bool(self._threads)

    def expect(self, file: File, rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, first: bool) -> None:
        with self._lock:
            for offset, size, opens in zip(offsets.tolist(), sizes.tolist(), _runs(rows, offsets, sizes).tolist()):
                if (span := (file, offset, size)) not in self._ranges:
                    self._ranges[span] = _Range(span, opens)
                    self._unclaimed += size
                    (self._labels if first else self._bulk).append(self._ranges[span])
                self._ranges[span].uses += 1
            self._bulk_due.notify_all()
            self._urgent_due.notify_all()
        if not self._threads:
            self._began = time.monotonic()
            self._threads += [_spawn(lambda: self._serve(self._bulk_due)) for _ in range(_BULK_THREADS)]
            self._threads += [_spawn(lambda: self._serve(self._urgent_due)) for _ in range(_URGENT_THREADS)]

    def hurry(self, spans: Iterable[Span]) -> None:
        with self._lock:
            wanted = [entry for span in spans if (entry := self._ranges.get(span)) and not entry.claimed]
            deadline = time.monotonic() + _PATIENCE
            while wanted and self._caught_up_by(deadline):
                self._arrived.wait(0.1)
                wanted = [entry for entry in wanted if not entry.claimed]
            self._urgent.extend(wanted)
            self._urgent_due.notify(len(wanted))

    def _caught_up_by(self, deadline: float) -> bool:
        """Whether the background, at its pace so far, will have claimed all that is announced."""
        now = time.monotonic()
        in_time = self._unclaimed * (now - self._began) < self._fetched * (deadline - now)
        return in_time and self._held + self._unclaimed + self._block <= self._cap

    def read(self, span: Span) -> bytes | None:
        with self._lock:
            entry = self._ranges[span]
            if not entry.claimed:
                self._urgent.append(entry)
                self._urgent_due.notify()
            while not entry.done:
                self._arrived.wait()
            entry.uses -= 1
            result = entry.result
            if not entry.uses:
                del self._ranges[span]
                entry.result = None  # a queue may still refer to the entry
                was_full = self._held + self._block > self._cap
                self._held -= span[2]
                if was_full and self._held + self._block <= self._cap:
                    self._bulk_due.notify()
        if isinstance(result, Exception):
            raise result
        return result

    def distrust(self, span: Span) -> None:
        if self._cache:
            self._cache.forget(*span[0], *span[1:])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._ranges.clear()
            for queue in (self._labels, self._bulk, self._urgent):
                queue.clear()
            self._bulk_due.notify_all()
            self._urgent_due.notify_all()

    def _serve(self, due: threading.Condition) -> None:
        while True:
            with self._lock:
                while not self._closed and not (request := self._next(due is self._urgent_due)):
                    due.wait()
                if self._closed:
                    return
                for entry in request:
                    entry.claimed = True
                    self._held += entry.span[2]
                    self._unclaimed -= entry.span[2]
                self._bulk_due.notify()
            results = self._fetch([entry.span for entry in request])
            with self._lock:
                for entry, result in zip(request, results):
                    entry.result, entry.done = result, True
                    self._fetched += entry.span[2]
                self._arrived.notify()
            del request, results, result

    def _next(self, urgent: bool) -> list[_Range]:
        if request := list(self._neighbours(self._labels)):
            return request
        if not urgent:
            return list(self._neighbours(self._bulk)) if self._held + self._block <= self._cap else []
        while self._urgent:
            if not (entry := self._urgent.popleft()).claimed:
                return [entry]
        return []

    def _neighbours(self, queue: deque[_Range]) -> Iterator[_Range]:
        """The next unclaimed ranges that one request can cover."""
        while queue and queue[0].claimed:
            queue.popleft()
        if queue:
            first = queue.popleft()
            yield first
            while queue and not queue[0].claimed and not queue[0].opens_run:
                file, offset, size = queue[0].span
                if file != first.span[0] or not 0 <= offset - first.span[1] <= self._block - size:
                    return
                yield queue.popleft()

    def _fetch(self, spans: list[Span]) -> Sequence[bytes | Exception | None]:
        (url, version), ranges = spans[0][0], [span[1:] for span in spans]
        try:
            return self._cache.read_many(url, version, ranges) if self._cache else self._storage.read_many(url, ranges)
        except Exception as error:
            return [None if isinstance(error, FileNotFoundError) else error] * len(spans)
