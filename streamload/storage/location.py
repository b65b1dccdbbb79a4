"""`Location`: a path or URL that can be read and written, and that prints without credentials."""

import contextlib
import errno
import fnmatch
import glob
import io
import os
import posixpath
import re
import tempfile
import urllib.parse
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.storage.activity import Reading
from streamload.storage.remote.client import Remote
from streamload.storage.remote.failures import AccessDenied
from streamload.storage.remote.pin import Pin, Replaced
from streamload.storage.urls import is_http, without_secrets

PathLike = str | os.PathLike[str]
UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.unfinished$")  # a file that `create` is still writing

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_URL_ESCAPES = str.maketrans({"%": "%25", "#": "%23", "?": "%3F"})
_DIGITS = re.compile(r"(\d+)")


@dataclass(frozen=True, slots=True, repr=False)
class Location:
    """A local path, a URL or a `pipe:` command, with the clients that reach remote storage.

    Messages may hold a location as it is, since only `url` has the secrets:

    >>> tar = Location("https://ann:secret@host/train?signature=123") / "0.tar"
    >>> f"{tar} is damaged", tar.url
    ('https://host/train/0.tar is damaged', 'https://ann:secret@host/train/0.tar?signature=123')
    """

    url: str
    remote: Remote = field(default=Remote(), compare=False)

    @classmethod
    def of(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """The location that a user named. A `ShardSet` brings its own storage options."""
        return cls(absolute(path), Remote(options_of(path) or storage_options))

    def at(self, url: str) -> "Location":
        """Another absolute path or URL, reached with the same storage options."""
        return Location(url, self.remote)

    def __repr__(self) -> str:
        return without_secrets(self.url)

    def __truediv__(self, name: str) -> "Location":
        """`name` inside this folder, unless it is absolute itself.

        On a web server too, a name means what it would on disk, unless it ends in a query:

        >>> [(Location("http://host") / name).url for name in ("why?#1%.wav", "a.wav?key=1")]
        ['http://host/why%3F%231%25.wav', 'http://host/a.wav?key=1']
        """
        if name.startswith("/") or _SCHEME.match(name):
            return self.at(name)
        path, query = self._without_query()
        if is_http(path):
            file, _, own_query = name.partition("?")
            if "=" in own_query:  # a relative URL, which is escaped already
                name, query = file, f"?{own_query}"
            else:
                name = name.translate(_URL_ESCAPES)
        while self.is_remote and name.startswith("../"):  # which no server resolves
            path, name = posixpath.dirname(path.rstrip("/")), name[3:]
        return self.at(posixpath.join(path, name) + query)

    @property
    def is_remote(self) -> bool:
        return self.url[:1] != "/" and _SCHEME.match(self.url) is not None

    @property
    def is_pipe(self) -> bool:
        return self.url.startswith("pipe:")

    @property
    def name(self) -> str:
        name = posixpath.basename(self._without_query()[0].rstrip("/"))
        return urllib.parse.unquote(name) if is_http(self.url) else name

    @property
    def parent(self) -> "Location":
        path, query = self._without_query()
        return self.at(posixpath.dirname(path.rstrip("/")) + query)

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def _without_query(self) -> tuple[str, str]:
        """The path, and any query string. In a glob or a local name, `?` starts none."""
        path, mark, query = self.url.partition("?")
        has_query = is_http(path) or ("=" in query and self.is_remote)
        return (path, mark + query) if has_query else (self.url, "")

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `offset`, or all up to the end. Fewer only where the file ends."""
        with Reading(self):
            if self.is_remote:
                return self.remote.read(self.url, offset, size)
            with open(self.url, "rb") as file:
                file.seek(offset)
                return file.read(size)

    def open(self, buffered: bool = True) -> io.BufferedReader:
        """The file, for reading mostly front to back. Unbuffered, each read is one request."""
        try:
            if not self.is_remote:
                with Reading(self):
                    return open(self.url, "rb")
            file: Any = io.BufferedReader(_RemoteFile(self), 8 << 20 if buffered else 1)
            file.peek()  # only a request shows that a remote file is missing
            return file
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(f"{self} does not exist") from None
        except (IsADirectoryError, PermissionError) as error:
            raise DataError(f"{self} cannot be read: {error.strerror}") from None

    def size(self) -> int | None:
        """The size of the file, or None if there is none."""
        with Reading(self), self.if_present():
            return self.remote.size(self.url) if self.is_remote else os.path.getsize(self.url)
        return None

    def exists(self) -> bool:
        if not self.is_remote:
            return os.path.exists(self.url)
        with self.if_present():
            self.read(0, 1)
            return True
        return False

    @contextlib.contextmanager
    def if_present(self) -> Iterator[None]:
        """Leave the block if this optional file proves to be missing.

        A store that may not be listed answers 403 for a missing file. Where no listing can settle
        whether the file is there, it is taken to be missing, with a warning.
        """
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except AccessDenied:
            if (names := _names_if_allowed(self.parent)) is None:
                self.remote.warn_of_denial(self.url)
            elif self.name in names:
                raise

    def is_folder(self) -> bool:
        if not self.is_remote:
            return os.path.isdir(self.url)
        if (names := _names_if_allowed(self)) is None and not is_http(self.url):
            self.exists()  # warns unless this is a file
        return names not in (None, [], [self.name])  # a store lists a file as its own name

    def names(self) -> list[str]:
        """The names in this folder, with audio_2 before audio_10. A missing folder has none."""
        with contextlib.suppress(FileNotFoundError):
            paths = self._ask_store("ls", False) if self.is_remote else os.listdir(self.url)
            return _sorted_naturally([posixpath.basename(path.rstrip("/")) for path in paths])
        return []

    def folder_names(self) -> set[str]:
        """The names in this folder of an object store that are folders themselves."""
        entries = (entry for entry in self._ask_store("ls", True) if entry["type"] == "directory")
        return {posixpath.basename(entry["name"].rstrip("/")) for entry in entries}

    @property
    def is_glob(self) -> bool:
        return glob.has_magic(self.url) and not is_http(self.url) and not os.path.exists(self.url)

    def matches(self) -> list["Location"]:
        """The files that this glob names. In an object store, only its name may have wildcards."""
        if self.is_remote:
            found = [self.parent / name for name in fnmatch.filter(self.parent.names(), self.name)]
        else:
            found = list(map(self.at, _sorted_naturally(glob.glob(self.url, recursive=True))))
        if not found:
            raise DataError(f"no file matches {self}")
        return found

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """A file for writing, which appears whole or not at all."""
        if self.is_remote:
            with naming_a_full_disk(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as spool:
                yield spool
                spool.flush()
                self.remote.call(self.url, "put_file", spool.name, self.url)
            return
        os.makedirs(self.parent.url, exist_ok=True)
        unfinished = f"{self.url}.{uuid.uuid4().hex[:8]}.unfinished"
        try:
            with naming_a_full_disk(self.url), open(unfinished, "wb", buffering=1 << 20) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self.url)
        finally:
            self.at(unfinished).remove()

    def write(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                self._ask_store("rm_file")
            else:
                os.remove(self.url)

    def _ask_store(self, method: str, *arguments: Any) -> Any:
        return self.remote.call(self.url, method, self.url, *arguments)


def _names_if_allowed(folder: Location) -> list[str] | None:
    with contextlib.suppress(AccessDenied):
        return None if is_http(folder.url) else folder.names()
    return None


@contextlib.contextmanager
def naming_a_full_disk(path: str) -> Iterator[None]:
    """The error of a failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or error.filename:
            raise
        remedy = "make room there, or for temporary files set TMPDIR, and run the command again"
        raise OSError(error.errno, f"{error.strerror}; {remedy}", path) from None


def options_of(path: PathLike) -> dict[str, Any] | None:
    return getattr(path, "storage_options", None)


def absolute(path: PathLike) -> str:
    """A URL as it is, or a local path made absolute."""
    text = os.fspath(path).removeprefix("file://")
    return text if _SCHEME.match(text) else os.path.abspath(os.path.expanduser(text))


def suffix_of(name: str) -> str:
    """The last suffix in lower case, without its dot and not counting .gz."""
    return posixpath.splitext(name.lower().removesuffix(".gz"))[1][1:]


def _sorted_naturally(names: list[str]) -> list[str]:
    def words_and_numbers(name: str) -> list[int | str]:
        return [int(part) if n % 2 else part for n, part in enumerate(_DIGITS.split(name))]

    return sorted(sorted(names), key=words_and_numbers)


class _RemoteFile(io.RawIOBase):
    """All that it returns is of one version of the file."""

    def __init__(self, location: Location) -> None:
        self._location, self._at, self._pin = location, 0, Pin()
        self._crcs: dict[tuple[int, int], int] = {}  # of each (offset, size) read so far

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._location.size() or 0
        self._at = offset + (self._at if whence == os.SEEK_CUR else 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(self._at, len(buffer))
        except Replaced:
            # Another mirror, or a new upload, will do if it holds the bytes that were read.
            self._pin = Pin()
            if any(crc32(self._read(*span)) != crc for span, crc in self._crcs.items()):
                raise
            data = self._read(self._at, len(buffer))
        self._crcs[self._at, len(buffer)] = crc32(data)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _read(self, offset: int, size: int) -> bytes:
        with Reading(file := self._location):
            return file.remote.read(file.url, offset, size, pin=self._pin)
