"""One interface to local and remote files."""

import contextlib
import io
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

from streamload.errors import StorageError
from streamload.storage.remote import Remote
from streamload.storage.urls import is_http, is_remote, redact

TEMPORARY = re.compile(r"\.[0-9a-f]{8}\.unfinished$")  # the name of a file that `create` has not finished


class Storage:
    """Reads and writes by path or URL. It can cross a fork or a pickle: each process makes its own clients."""

    def __init__(self, options: dict[str, Any] | None = None) -> None:
        self._options = options or {}
        self._remotes: dict[int, Remote] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options,)

    @property
    def _remote(self) -> Remote:
        pid = os.getpid()
        return self._remotes.get(pid) or self._remotes.setdefault(pid, Remote(self._options))

    def read(self, url: str, offset: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `offset`, or all up to the end. Fewer only where the file ends."""
        if is_remote(url):
            return self._remote.read(url, offset, size)
        with open(url, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def read_many(self, url: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Several (offset, size) of a remote file that lie close together."""
        return self._remote.read_many(url, spans)

    def open(self, url: str) -> IO[bytes]:
        """A file for reading, mostly front to back."""
        return io.BufferedReader(_RemoteFile(self, url), 8 << 20) if is_remote(url) else open(url, "rb")

    def size(self, url: str) -> int | None:
        """The size of a local file or stored object, or None if there is none."""
        try:
            return self._store(url, "size", url) if is_remote(url) else os.path.getsize(url)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, folder: str) -> list[str]:
        """The sorted names in a folder; none if it does not exist."""
        try:
            if not is_remote(folder):
                return sorted(os.listdir(folder))
            return sorted(path.rstrip("/").rpartition("/")[2] for path in self._store(folder, "ls", folder, False))
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """A file for writing that appears whole or not at all."""
        if is_remote(url):
            with tempfile.NamedTemporaryFile() as spool:
                yield spool
                spool.flush()
                self._store(url, "put_file", spool.name, url)
            return
        os.makedirs(os.path.dirname(url), exist_ok=True)
        temporary = f"{url}.{uuid.uuid4().hex[:8]}.unfinished"
        try:
            with open(temporary, "wb", buffering=1 << 20) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, url)
        finally:
            self.remove(temporary)

    def write(self, url: str, data: bytes) -> None:
        with self.create(url) as file:
            file.write(data)

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if is_remote(url):
                self._store(url, "rm_file", url)
            else:
                os.remove(url)

    def _store(self, url: str, method: str, *arguments: Any) -> Any:
        if is_http(url):
            raise StorageError(f"{redact(url)}: a web address can be read but not listed or written; name its files")
        remote = self._remote
        return remote.attempt(url, lambda: getattr(remote.filesystem(url), method)(*arguments))


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url, self._at = storage, url, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._storage.size(self._url) or 0
        self._at = offset + (self._at if whence == os.SEEK_CUR else 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._storage.read(self._url, self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
