"""Reading announced byte ranges ahead of need, from local and remote files alike."""

import math
import os
from collections.abc import Iterable

from streamload.storage.activity import Reading
from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.local import LocalReader
from streamload.storage.prefetch.ranges import Ranges, Span
from streamload.storage.prefetch.remote import RemoteReader
from streamload.storage.prefetch.scattered import ScatteredReader


class ReadAhead:
    """One process makes it, uses it and closes it.

    It runs at most `cap` bytes ahead, and holds at most `most_held` bytes of remote files.
    """

    def __init__(self, cap: float, cache: DiskCache | None, most_held: float = math.inf) -> None:
        self._local, self._remote = LocalReader(cap), RemoteReader(min(cap, most_held), cache)
        self._cache, self._process = cache, os.getpid()
        self._scattered = ScatteredReader()
        self.foresee = self._scattered.foresee

    def expect(self, ranges: Ranges, first: bool = False) -> None:
        """Announce ranges, once for each time that they will be read. `first` jumps the queue."""
        if ranges.file.location.is_remote:
            self._remote.expect(ranges, first)
        else:
            self._local.expect(ranges)

    def hurry(self, spans: Iterable[Span]) -> None:
        """These are needed now: fetch side by side those that the background has not reached."""
        self._remote.hurry(spans)

    def read(self, span: Span) -> bytes | None:
        """The bytes, fewer if the file ends early, or None if it is missing."""
        with Reading(location := span[0].location):
            return self._remote.read(span) if location.is_remote else self._local.read(span)

    def read_scattered(self, span: Span) -> bytes | None:
        """The same for one of many local files, which are foreseen and not announced."""
        with Reading(span[0].location):
            return self._scattered.read(span)

    def distrust(self, span: Span) -> None:
        """These bytes proved damaged, so they must not stay in the cache."""
        if self._cache:
            self._cache.forget(span)

    def after_batch(self) -> None:
        """Most reading ahead waits for this, so that the first batch has storage to itself."""
        self._local.start()
        self._remote.raise_cap()

    def close(self) -> None:
        if os.getpid() == self._process:  # a fork has none of the threads, but may hold their locks
            self._local.close()
            self._remote.close()
            self._scattered.close()
