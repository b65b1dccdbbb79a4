"""How a manifest names tars, so that a set may move alone or together with the sets it draws on.

A set in /data/long over the tars of /data/train names them ../train/shard-000000.tar and so on, and
notes /data/long as its origin. If the tars are not beside it any more, they are sought from there.
"""

import os
import posixpath

from streamload.storage.location import Location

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


def leads_outside(name: str) -> bool:
    return name.startswith(_UP)


def _store(location: Location) -> str:
    """The scheme and bucket, or nothing for the local file system."""
    return "/".join(location.url.split("/")[:3]) if location.is_remote else ""


class TarFinder:
    """Looks for one tar in each outside folder, and takes its neighbours to lie with it."""

    def __init__(self, folder: Location, origin: str | None) -> None:
        self._folder, self._origin = folder, origin
        self._starts: dict[str, Location] = {}

    def find(self, name: str, size: int | None) -> Location:
        if not leads_outside(name):
            return self._folder / name
        if (key := posixpath.dirname(name)) not in self._starts:
            self._starts[key] = self._start_of(name, size)
        return _joined(self._starts[key], name)

    def _start_of(self, name: str, size: int | None) -> Location:
        here = real(self._folder)
        if self._origin in (None, here.url):
            return here
        for start in (here, here.at(self._origin or "")):
            if (found := _joined(start, name).size()) is not None and size in (None, found):
                return start
        return here


def _joined(folder: Location, name: str) -> Location:
    tar = folder / name
    return tar if tar.is_remote else tar.at(os.path.normpath(tar.url))
