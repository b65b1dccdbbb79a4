"""Reading from so many local files that none can be kept open.

Warming the page cache cannot serve here, as a network file system asks its server at every open.
While reads are quick, each is made when it is due. Once they prove slow, threads make the next few.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from streamload.storage.prefetch.local import read_at, spare_descriptors
from streamload.storage.prefetch.ranges import MAX_REQUEST, Span

READS_AHEAD = 16
_SLOW_SECONDS, _SLOW_BYTES_A_SECOND = 4e-4, 1e9  # a read from the page cache is well within these
_SLOW_READ, _SLOW_STORAGE = 4, 16  # a slow read adds so much to a score, and a quick one takes 1


class ScatteredReader:
    def __init__(self) -> None:
        self._score = 0
        self._threads: ThreadPoolExecutor | None = None
        self._coming: Iterator[Span] = iter(())
        self._begun: deque[tuple[Span, Future[bytes | None]]] = deque()

    def foresee(self, spans: Iterable[Span]) -> None:
        """The next reads in their order, in place of any foreseen before. It is only a hint."""
        self._coming = iter(spans)
        earlier, self._begun = dict(self._begun), deque()
        self._begin_more(earlier)

    def read(self, span: Span) -> bytes | None:
        if not self._threads:
            return self._timed_read(span)
        self._begin_more({})
        if self._begun and self._begun[0][0] == span:
            return self._begun.popleft()[1].result()
        return _read(span)

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _timed_read(self, span: Span) -> bytes | None:
        began = time.perf_counter()
        data = _read(span)
        is_slow = time.perf_counter() - began > _SLOW_SECONDS + span[2] / _SLOW_BYTES_A_SECOND
        self._score = self._score + _SLOW_READ if is_slow else max(self._score - 1, 0)
        if self._score >= _SLOW_STORAGE:
            count = min(READS_AHEAD, spare_descriptors())
            self._threads = ThreadPoolExecutor(count, "streamload-read")
            self._coming = itertools.dropwhile(lambda done: done != span, self._coming)
            next(self._coming, None)
        return data

    def _begin_more(self, earlier: dict[Span, Future[bytes | None]]) -> None:
        while self._threads and self._has_room() and (span := next(self._coming, None)):
            self._begun.append((span, earlier.get(span) or self._threads.submit(_read, span)))

    def _has_room(self) -> bool:
        sizes = [size for (_, _, size), _ in self._begun]
        return len(sizes) < READS_AHEAD and sum(sizes) < MAX_REQUEST


def _read(span: Span) -> bytes | None:
    try:
        descriptor = os.open(span[0].location.url, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return read_at(descriptor, span)
    finally:
        os.close(descriptor)
