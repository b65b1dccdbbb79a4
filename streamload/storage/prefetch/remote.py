"""Remote ranges are fetched on background threads, and held in memory until they are used.

Bulk threads work through the announced ranges with large requests. Urgent threads fetch single
ranges that a batch needs before the bulk threads have reached them, and help with small ones.
"""

import ctypes
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.local import spare_descriptors
from streamload.storage.prefetch.ranges import MAX_REQUEST, Ranges, Span
from streamload.storage.remote.retry import give_up_when

_BULK_THREADS, _URGENT_THREADS = 16, 32
_THREAD = "streamload-read"
_PATIENCE = 1.5  # seconds to wait for large requests that are nearly done, before making small ones
_LONG_WAIT = 60.0  # seconds; a read that fails after keeping a batch waiting so long is not redone
# The cap grows with each batch, since filling it at once would hold the first ones up for seconds.
_CAP_AT_FIRST, _BATCHES_TO_FULL_CAP = 32e6, 10
# glibc gives each thread its own heap, and keeps there what is freed, where no other thread can use
# it. So whenever this share of the cap has been freed, it is handed back to the system.
_FREED_SHARE, _LEAST_FREED = 0.04, 4e6
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class _Range(msgspec.Struct, eq=False):
    span: Span
    opens_run: bool  # a request for the range before it must not reach on to this one
    uses: int = 0
    claimed: bool = False
    done: bool = False
    result: bytes | Exception | None = None


class RemoteReader:
    """Each range is claimed by one request, large or small, so no byte is fetched twice."""

    def __init__(self, cap: float, cache: DiskCache | None) -> None:
        self._cap, self._full_cap, self._cache = min(cap, _CAP_AT_FIRST), cap, cache
        self._block = min(MAX_REQUEST, cap / 16)
        self._ranges: dict[Span, _Range] = {}
        self._first: deque[_Range] = deque()  # small ranges, such as labels, that skip the cap
        self._bulk: deque[_Range] = deque()
        self._urgent: deque[_Range] = deque()
        self._lock = threading.Lock()
        self._bulk_due = threading.Condition(self._lock)
        self._urgent_due = threading.Condition(self._lock)
        self._arrived = threading.Condition(self._lock)
        self._held = self._unclaimed = self._fetched = self._freed = 0  # bytes
        self._began = time.monotonic()
        self._closed = threading.Event()
        self._started, self._process = False, os.getpid()

    def _own_lock(self) -> threading.Lock:
        """The lock, unless this is a fork's copy, whose threads are gone."""
        if os.getpid() != self._process:
            raise RuntimeError("a pass cannot go on in a forked process; start a new one there")
        return self._lock

    def expect(self, ranges: Ranges, first: bool) -> None:
        runs = zip(ranges.offsets.tolist(), ranges.sizes.tolist(), ranges.run_starts().tolist())
        with self._own_lock():
            before = last_queued = None
            for offset, size, opens in runs:
                # After a range that was announced earlier, the queue has a gap.
                new = _Range((ranges.file, offset, size), opens or before is not last_queued)
                before = entry = self._ranges.setdefault(new.span, new)
                entry.uses += 1
                if entry is new:
                    last_queued = new
                    self._unclaimed += size
                    (self._first if first else self._bulk).append(new)
            self._bulk_due.notify_all()
            self._urgent_due.notify_all()
        if not self._started:
            self._started, self._began = True, time.monotonic()
            spare = spare_descriptors()  # each thread holds a connection, and perhaps cache files
            bulk, urgent = min(_BULK_THREADS, max(spare // 2, 1)), min(_URGENT_THREADS, spare)
            for due in [self._bulk_due] * bulk + [self._urgent_due] * urgent:
                threading.Thread(target=self._serve, args=[due], name=_THREAD, daemon=True).start()

    def raise_cap(self) -> None:
        if self._cap == self._full_cap:
            return
        with self._own_lock():
            step = max(self._full_cap / _BATCHES_TO_FULL_CAP, 2 * _CAP_AT_FIRST)
            self._cap = min(self._cap + step, self._full_cap)
            self._bulk_due.notify_all()
            self._urgent_due.notify_all()

    def hurry(self, spans: Iterable[Span]) -> None:
        if not self._started:
            return
        with self._own_lock():
            announced = filter(None, map(self._ranges.get, spans))
            wanted = [entry for entry in announced if not entry.claimed]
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
        with self._own_lock():
            entry, needed_at = self._ranges[span], time.monotonic()
            was_read_ahead = entry.claimed
            self._wait_for(entry)
            has_failed = isinstance(entry.result, Exception)
            if has_failed and was_read_ahead and time.monotonic() - needed_at < _LONG_WAIT:
                self._requeue_failures()
                self._wait_for(entry)
            entry.uses -= 1
            result = entry.result
            if not entry.uses:
                del self._ranges[span]
                entry.result = None  # a queue may still refer to the entry
                was_full = self._held + self._block > self._cap
                self._held -= span[2]
                self._freed += span[2]
                if was_full and self._held + self._block <= self._cap:
                    self._bulk_due.notify()
        if _malloc_trim and self._freed > max(_FREED_SHARE * self._full_cap, _LEAST_FREED):
            self._freed = 0
            _malloc_trim(ctypes.c_size_t(0))
        if isinstance(result, Exception):
            raise result
        return result

    def _wait_for(self, entry: _Range) -> None:
        if not entry.claimed:
            self._urgent.append(entry)
            self._urgent_due.notify()
        while not entry.done:
            self._arrived.wait()

    def _requeue_failures(self) -> None:
        """Storage may have recovered since. All go back at once, so that requests stay large."""
        failed = [entry for entry in self._ranges.values() if isinstance(entry.result, Exception)]
        for entry in failed:
            entry.claimed, entry.done, entry.result = False, False, None
            self._held -= entry.span[2]
            self._fetched -= entry.span[2]
            self._unclaimed += entry.span[2]
        self._bulk.extendleft(reversed(failed))
        self._bulk_due.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._ranges.clear()
            for queue in (self._first, self._bulk, self._urgent):
                queue.clear()
            self._bulk_due.notify_all()
            self._urgent_due.notify_all()

    def _serve(self, due: threading.Condition) -> None:
        give_up_when(self._closed)
        is_urgent = due is self._urgent_due
        while True:
            with self._lock:
                while not self._closed.is_set() and not (request := self._next(is_urgent)):
                    due.wait()
                if self._closed.is_set():
                    return
                self._bulk_due.notify()
            results = self._fetch([entry.span for entry in request])
            with self._lock:
                for entry, result in zip(request, results):
                    entry.result, entry.done = result, True
                    self._fetched += entry.span[2]
                self._arrived.notify()
            del request, results, result

    def _next(self, urgent: bool) -> list[_Range]:
        if request := list(self._neighbours(self._first)):
            return request
        while urgent and self._urgent:
            if not (entry := self._urgent.popleft()).claimed:
                return [self._claim(entry), *self._adjoining(entry)]
        if self._held + self._block > self._cap or (urgent and not self._is_scattered()):
            return []
        return list(self._neighbours(self._bulk))

    def _adjoining(self, first: _Range) -> Iterator[_Range]:
        """Claim the urgent ranges that go on where this one ends, as a sample's blocks do."""
        file, start, size = first.span
        while self._urgent and not (entry := self._urgent[0]).claimed:
            if entry.span[:2] != (file, start + size) or size + entry.span[2] > self._block:
                return
            size += entry.span[2]
            yield self._claim(self._urgent.popleft())

    def _is_scattered(self) -> bool:
        """Whether the next requests are small, so that latency and not bandwidth holds them up."""
        return sum(entry.opens_run for entry in itertools.islice(self._bulk, 16)) >= 3

    def _claim(self, entry: _Range) -> _Range:
        entry.claimed = True
        self._held += entry.span[2]
        self._unclaimed -= entry.span[2]
        return entry

    def _neighbours(self, queue: deque[_Range]) -> Iterator[_Range]:
        """Claim the next ranges that one request can cover."""
        while queue and queue[0].claimed:
            queue.popleft()
        if queue:
            first = queue.popleft()
            yield self._claim(first)
            while queue and not queue[0].claimed and not queue[0].opens_run:
                file, offset, size = queue[0].span
                if file != first.span[0] or not 0 <= offset - first.span[1] <= self._block - size:
                    return
                yield self._claim(queue.popleft())

    def _fetch(self, spans: list[Span]) -> Sequence[bytes | Exception | None]:
        (file, version), ranges = spans[0][0], [span[1:] for span in spans]
        try:
            if self._cache:
                return self._cache.read_many(file, version, ranges)
            return file.remote.read_many(file.url, ranges)
        except Exception as error:
            return [None if isinstance(error, FileNotFoundError) else error] * len(spans)
