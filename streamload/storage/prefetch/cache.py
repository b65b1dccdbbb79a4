"""A cache of remote blocks on local disk, which any number of processes may share."""

import contextlib
import fcntl
import functools
import hashlib
import os
import time
from collections.abc import Iterator, Sequence

from zlib_ng.zlib_ng import crc32

from streamload.storage.forks import no_fork
from streamload.storage.location import Location
from streamload.storage.prefetch.ranges import Span

BLOCK = 2 << 20
_SUFFIX = ".block"
_LOCKS = 256
_open_locks: set[int] = set()  # descriptors


class DiskCache:
    """A kill is safe: blocks appear by rename and have a CRC, and locks die with their process."""

    def __init__(self, folder: str, capacity: float) -> None:
        self._folder, self._capacity = folder, capacity
        os.makedirs(os.path.join(folder, "locks"), exist_ok=True)

    def read_many(
        self, file: Location, version: int, spans: Sequence[tuple[int, int]]
    ) -> list[bytes]:
        """Several (offset, size) of a file. `version` changes when the file's content does."""
        # Spans come in the file's order, so one block in memory is enough.
        block = functools.lru_cache(1)(lambda at: memoryview(self._block(file, version, at)))

        def read(start: int, end: int) -> bytes:
            edges = ((number, number * BLOCK) for number in _blocks(start, end))
            return b"".join([block(at)[max(start - edge, 0) : end - edge] for at, edge in edges])

        return [read(offset, offset + size) for offset, size in spans]

    def forget(self, span: Span) -> None:
        """Drop blocks that proved damaged at their origin, so that a repair there takes effect."""
        (file, version), offset, size = span
        for number in _blocks(offset, offset + size):
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._path(file, version, number))

    def _path(self, file: Location, version: int, number: int) -> str:
        name = file.url.partition("?")[0]  # a renewed signature names the same file
        key = hashlib.blake2b(f"{name} {version} {number}".encode(), digest_size=16)
        return os.path.join(self._folder, key.hexdigest() + _SUFFIX)

    def _block(self, file: Location, version: int, number: int) -> bytes | memoryview:
        path = self._path(file, version, number)
        if (block := self._load(path)) is not None:
            return block
        began = time.monotonic()
        with self._lock(str(crc32(path.encode()) % _LOCKS)):  # one fetches, the others wait for it
            if (block := self._load(path)) is not None:
                return block
            data = file.remote.read(file.url, number * BLOCK, BLOCK, time.monotonic() - began)
            with contextlib.suppress(OSError):  # a full disk costs speed only
                self._store(path, data)
            return data

    def _load(self, path: str) -> memoryview | None:
        try:
            with open(path, "rb") as file:
                stored = memoryview(file.read())
                os.utime(file.fileno())
        except OSError:
            return None
        return stored[4:] if stored[:4] == crc32(stored[4:]).to_bytes(4, "little") else None

    def _store(self, path: str, data: bytes) -> None:
        size = len(data) + 4
        if size > self._capacity:
            return
        with self._lock("usage") as counter:
            # The count goes up before the write, so it can only be too high, and eviction counts
            # afresh.
            noted = os.pread(counter, 8, 0)
            used = int.from_bytes(noted, "little")
            if not noted or used + size > self._capacity:
                used = self._evict(0.95 * self._capacity - size)
            os.pwrite(counter, (used + size).to_bytes(8, "little"), 0)
            incoming = os.path.join(self._folder, "incoming")
            with open(incoming, "wb") as file:
                file.write(crc32(data).to_bytes(4, "little"))
                file.write(data)
            os.replace(incoming, path)

    def _evict(self, target: float) -> int:
        """Remove the least recently used blocks down to `target` bytes, and return what is left."""
        blocks = [
            (entry.stat(), entry.path)
            for entry in os.scandir(self._folder)
            if entry.name.endswith(_SUFFIX)
        ]
        used = sum(status.st_size for status, _ in blocks)
        for status, path in sorted(blocks, key=lambda block: block[0].st_mtime_ns):
            if used <= target:
                break
            os.remove(path)
            used -= status.st_size
        return used

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[int]:
        path = os.path.join(self._folder, "locks", name)
        with no_fork:
            _open_locks.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            with no_fork:
                _open_locks.remove(descriptor)
                os.close(descriptor)


def _blocks(start: int, end: int) -> range:
    """The numbers of the blocks that hold these bytes."""
    return range(start // BLOCK, (end - 1) // BLOCK + 1)


def _close_inherited_locks() -> None:
    """A flock lasts until every copy of its descriptor is closed, and a fork makes a copy."""
    while _open_locks:
        os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
