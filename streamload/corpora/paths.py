"""File names: what they say of a file, where relative ones start, and the ids made from them."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, is_http, is_remote, join, redact

AUDIO_SUFFIXES = frozenset(
    ("wav", "flac", "mp3", "opus", "ogg", "oga", "m4a", "mp4", "aac", "wma", "sph", "shn", "webm", "mka", "amr")
) | {"aif", "aiff", "au", "caf", "w64", "wv", "ape"}
_CHECKED_ROWS = 200
_DIGITS = re.compile(r"(\d+)")


def name_of(path: str) -> str:
    return (path.partition("?")[0] if is_http(path) else path).rstrip("/").rpartition("/")[2]


def folder_of(path: str) -> str:
    """The folder around `path`. A web address keeps its query string."""
    path, mark, query = path.partition("?") if is_http(path) else (path, "", "")
    return (path.rstrip("/").rpartition("/")[0] or "/") + mark + query


def suffix_of(path: str) -> str:
    """The last suffix in lower case, without its dot and not counting .gz."""
    _, dot, suffix = name_of(path).lower().removesuffix(".gz").rpartition(".")
    return suffix if dot else ""


def is_audio(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in AUDIO_SUFFIXES


def is_folder(path: str, storage: Storage) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    return not is_http(path) and storage.names(path) not in ([], [name_of(path)])


def exists(path: str, storage: Storage) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    try:
        storage.read(path, 0, 1)
    except FileNotFoundError:
        return False
    return True


def visible_names(folder: str, storage: Storage) -> list[str]:
    """The names in a folder without hidden ones, with audio_2 before audio_10."""
    return sorted((name for name in storage.names(folder) if name[0] != "." and name != "__MACOSX"), key=natural)


def natural(name: str) -> list[int | str]:
    return [int(part) if n % 2 else part for n, part in enumerate(_DIGITS.split(name))]


def matching(pattern: str, storage: Storage) -> list[str]:
    """The files that a glob names. In an object store, only the last part may hold wildcards."""
    if is_remote(pattern):
        folder = folder_of(pattern)
        found = [join(folder, name) for name in fnmatch.filter(storage.names(folder), name_of(pattern))]
    else:
        found = glob.glob(pattern, recursive=True)
    if not found:
        raise DataError(f"no file matches {redact(pattern)}")
    return sorted(sorted(found), key=natural)


def is_glob(path: str) -> bool:
    return not is_http(path) and any(mark in path for mark in "*?[") and not os.path.exists(path)


def walk(folder: str, storage: Storage, above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """(folder, names of its files) from `folder` down, in a fixed order. Links are followed, but not in circles."""
    names = visible_names(folder, storage)
    if is_remote(folder):
        inner = [name for name in names if "." not in name]
    else:
        real = os.path.realpath(folder)
        if real in above:
            return
        above += (real,)
        inner = [name for name in names if not is_audio(name) and os.path.isdir(join(folder, name))]
    folders = set(inner)
    yield folder, [name for name in names if name not in folders]
    for name in inner:
        yield from walk(join(folder, name), storage, above)


class Paths:
    """Makes the paths of one manifest absolute.

    Relative ones start at `root` if it is given. If not, the first rows show whether they start at the manifest's
    folder, one of `others` or the working directory. Later rows cost no look at the disk.
    """

    def __init__(self, folder: str, root: str | None, others: Sequence[str] = ()) -> None:
        self._home = absolute(root) if root else folder
        places = [self._home] if root or is_remote(folder) else [folder, *others, os.getcwd()]
        self._places = list({os.path.realpath(place): place for place in reversed(places)}.values())[::-1]
        self._checks = _CHECKED_ROWS if len(self._places) > 1 else 0
        self._found: str | None = None
        self._start_at(self._home)

    def resolve(self, path: str) -> str:
        if path[0] == "/":
            return path
        if path[0] == "~" or "://" in path:
            return absolute(path)
        path = _tidy(path)
        if self._checks:
            self._check(path)
        return self._prefix + path if self._prefix else join(self._root, path)

    def id(self, path: str) -> str:
        """A name for the file that stays the same when the corpus folder is moved."""
        if path[0] not in "/~" and "://" not in path:
            return _tidy(path)
        folder, _, name = (path if path[0] == "/" else redact(absolute(path))).rpartition("/")
        return _seen_from(folder, self._home) + name

    def _start_at(self, root: str) -> None:
        self._root, self._prefix = root, "" if is_remote(root) else os.path.join(root, "")

    def _check(self, path: str) -> None:
        self._checks -= 1
        places = [place for place in self._places if os.path.exists(join(place, path))]
        if not places:
            return
        if self._found is None:
            self._found = places[0]
            self._start_at(places[0])
        chosen = join(self._found, path)
        for place in places:
            if self._found not in places or not os.path.samefile(chosen, join(place, path)):
                raise AmbiguousPaths(
                    f"relative paths such as {path!r} lead to files both from {self._found} and from {place}; "
                    "say where they start with --audio-root"
                )


class AmbiguousPaths(DataError):
    """A fault of the whole manifest, though it shows in one row."""


def _tidy(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


@lru_cache(maxsize=4096)
def _seen_from(folder: str, home: str) -> str:
    """`folder` with a final slash, relative to `home` where the two lie in one tree."""
    if is_remote(folder) or is_remote(home):
        return f"{folder}/".removeprefix(f"{redact(home).rstrip('/')}/")
    if os.path.commonpath([folder or "/", home]) == "/":
        return f"{folder}/"
    return f"{os.path.relpath(folder, home)}/".removeprefix("./")
