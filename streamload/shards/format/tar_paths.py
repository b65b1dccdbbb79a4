"""How a manifest names tars, so that a set may move alone or together with the sets it draws on.

A set in /data/long over the tars of /data/train names them ../train/shard-000000.tar and so on, and
notes /data/long as its origin. If the tars are not beside it any more, they are sought from there.
The folders of a shard's listed files are named and sought in the same way.
"""

import contextlib
import os
import posixpath
import urllib.parse
from collections.abc import Mapping, Sequence

from streamload.storage.location import Location
from streamload.storage.urls import is_http

_UP = "../"


def real(folder: Location) -> Location:
    """Without symbolic links, through which .. would lead elsewhere."""
    return folder if folder.is_remote else folder.at(os.path.realpath(folder.url))


def name_from(folder: Location, tar: Location) -> str:
    """The name of `tar` in the manifest of a set in `folder`."""
    inside = tar.url.removeprefix(folder.url.rstrip("/") + "/")
    if inside != tar.url or _store(folder) != _store(tar) or "?" in folder.url + tar.url:
        return inside
    paths = (real(tar.parent) / tar.name).url, real(folder).url
    return posixpath.relpath(*("/" + path.removeprefix(_store(tar)) for path in paths))


def folder_name_from(folder: Location, url: str) -> str:
    """The same for a folder of listed files. It ends in a slash, or is empty."""
    return name_from(folder, folder.at(url + "file")).removesuffix("file")


def leads_outside(name: str) -> bool:
    return name.startswith(_UP)


def _store(location: Location) -> str:
    """The scheme and bucket, or nothing for the local file system."""
    return "/".join(location.url.split("/")[:3]) if location.is_remote else ""


class Finder:
    """Looks for a file or a few in each outside folder, and takes the others to lie with them.

    `moved` maps folders, as they would be found otherwise, to where their files lie now.
    """

    def __init__(self, folder: Location, origin: str | None, moved: Mapping[str, str]) -> None:
        self._folder, self._origin = folder, origin
        self._found: dict[str, Location] = {}
        inner_first = sorted(moved, key=len, reverse=True)
        self._moved = {old.rstrip("/") + "/": _joined(folder, moved[old]) for old in inner_first}

    @property
    def leads_to_remote(self) -> bool:
        return any(folder.is_remote for folder in self._moved.values())

    def tar(self, name: str, size: int | None) -> Location:
        if not leads_outside(name):
            return self._after_move(self._folder / name)
        folder, name = posixpath.split(name)
        return self.file(self.folder(folder + "/", [(name, size or 0)]), name)

    def folder(self, name: str, files: Sequence[tuple[str, int]]) -> Location:
        """A folder that the manifest names, given some files in it with their sizes or 0."""
        if not leads_outside(name):
            return self._folder / name
        if name not in self._found:
            here = real(self._folder)
            starts = list(dict.fromkeys([here, here.at(self._origin or here.url)]))
            for folder in (_joined(start, name) for start in starts):
                if len(starts) == 1 or any(self._holds(folder, *file) for file in files):
                    return self._found.setdefault(name, folder)
            return folder  # messages then name the place that the files had at first
        return self._found[name]

    def file(self, folder: Location, name: str, is_escaped: bool = False) -> Location:
        """A name `is_escaped` if it was cut from a web address."""
        if folder.is_remote and not is_escaped:
            return self._after_move(folder / name)
        return self._after_move(folder.at(f"{folder.url.removesuffix('/')}/{name}"))

    def _holds(self, folder: Location, name: str, size: int) -> bool:
        with contextlib.suppress(PermissionError):
            found = self.file(folder, name).size()
            return found is not None and size in (0, found)
        return False

    def _after_move(self, file: Location) -> Location:
        for old, new in self._moved.items():
            if file.url.startswith(old):
                name = file.url.removeprefix(old)
                return new / (urllib.parse.unquote(name) if is_http(old) else name)
        return file


def _joined(folder: Location, name: str) -> Location:
    path = folder / name
    return path if path.is_remote else path.at(os.path.normpath(path.url))
