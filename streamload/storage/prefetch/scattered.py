"""Reading from so many local files that none can be kept open.

Warming the page cache is not enough here, as a network file system asks its server at every open.
While reads are quick, each is made when it is due. While they are slow, threads open the files of
the next few, and warm the cache.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from streamload.storage.prefetch.local import read_at, spare_descriptors, warm
from streamload.storage.prefetch.ranges import Span

READS_AHEAD = 32
_SLOW_SECONDS, _SLOW_BYTES_A_SECOND = 5e-4, 1e9  # a read from the page cache is well within these
_SLOW_READ, _SLOW_STORAGE = 2, 16  # a slow read adds so much to a score, and a quick one takes 1
_READS_UNTIL_TIMED = 512  # the threads cost time too, so storage gets to prove quick again

_Opening = Future[int | None]


class ScatteredReader:
    def __init__(self) -> None:
        self._most_open = min(READS_AHEAD, spare_descriptors())
        self._threads = ThreadPoolExecutor(self._most_open, "streamload-read")
        self._score = self._left_to_threads = 0
        self._coming: Iterator[Span] = iter(())
        self._reads_since_hint = 0  # that were made without taking them from `_coming`
        self._opening: deque[tuple[Span, _Opening]] = deque()

    def foresee(self, spans: Iterable[Span]) -> None:
        """The next reads in their order, in place of any foreseen before. It is only a hint."""
        self._coming, self._reads_since_hint = iter(spans), 0
        earlier, self._opening = self._opening, deque()
        while earlier and (span := next(self._coming, None)):
            if span != earlier[0][0]:
                self._coming = itertools.chain([span], self._coming)
                break
            self._opening.append(earlier.popleft())
        for _, opening in earlier:
            opening.add_done_callback(_close)

    def read(self, span: Span) -> bytes | None:
        self._open_more()
        if self._opening and self._opening[0][0] == span:
            return _read(self._opening.popleft()[1].result(), span)
        began = time.perf_counter()
        data = _read(_open(span), span)
        self._reads_since_hint += 1
        if time.perf_counter() - began < _SLOW_SECONDS + span[2] / _SLOW_BYTES_A_SECOND:
            self._score = max(self._score - 1, 0)
            return data
        self._score += _SLOW_READ
        if self._score >= _SLOW_STORAGE:
            self._left_to_threads = _READS_UNTIL_TIMED
            self._score -= 2 * _SLOW_READ  # two more slow reads will confirm it
        return data

    def close(self) -> None:
        self.foresee(())
        self._threads.shutdown(wait=False)

    def _open_more(self) -> None:
        if not self._left_to_threads:
            return
        passed, self._reads_since_hint = self._reads_since_hint, 0
        room = min(self._most_open - len(self._opening), self._left_to_threads)
        for span in itertools.islice(self._coming, passed, passed + room):
            self._opening.append((span, self._threads.submit(_open_and_warm, span)))
            self._left_to_threads -= 1


def _open(span: Span) -> int | None:
    try:
        return os.open(span[0].location.url, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _open_and_warm(span: Span) -> int | None:
    _, offset, size = span
    if (descriptor := _open(span)) is not None:
        warm(descriptor, offset, offset + size)
    return descriptor


def _read(descriptor: int | None, span: Span) -> bytes | None:
    if descriptor is None:
        return None
    try:
        return read_at(descriptor, span)
    finally:
        os.close(descriptor)


def _close(opening: _Opening) -> None:
    if not opening.exception() and (descriptor := opening.result()) is not None:
        os.close(descriptor)
