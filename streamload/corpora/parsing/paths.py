"""File names: what they say of a file, where relative ones start, and the ids made from them."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from streamload.corpora.options import Notes
from streamload.errors import CorpusError, DataError
from streamload.storage.location import Location, absolute

AUDIO_SUFFIXES = {
    *("wav", "flac", "mp3", "opus", "ogg", "oga", "m4a", "mp4", "aac", "wma", "sph", "shn"),
    *("webm", "mka", "amr", "aif", "aiff", "au", "caf", "w64", "wv", "ape"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_CHECKED_ROWS = 200
_SOUGHT_FILES = 20  # if so many in a row are not found, the search for others is given up
_ROOT_VARIABLE = re.compile(r"(\$\w+|\$?\{\w+\})/")  # SpeechBrain's $data_root/ or {data_root}/


def is_audio(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in AUDIO_SUFFIXES


def is_file(path: Location) -> bool:
    return path.exists() if path.is_remote else os.path.isfile(path.url)


def visible_names(folder: Location) -> list[str]:
    return [name for name in folder.names() if name[0] != "." and name != "__MACOSX"]


def walk(folder: Location, above: tuple[str, ...] = ()) -> Iterator[tuple[Location, list[str]]]:
    """Each folder from this one down, with its files' names. Links are followed, not in circles."""
    names = visible_names(folder)
    if folder.is_remote:
        known = folder.folder_names()
        inner = [name for name in names if name in known]
    else:
        real = os.path.realpath(folder.url)
        if real in above:
            return
        above += (real,)
        inner = [name for name in names if not is_audio(name) and (folder / name).is_folder()]
    folders = set(inner)
    yield folder, [name for name in names if name not in folders]
    for name in inner:
        yield from walk(folder / name, above)


def files_below(folder: Location) -> Iterator[Location]:
    return (inner / name for inner, names in walk(folder) for name in names)


def files_with_suffix(path: Location, suffix: str) -> list[Location]:
    """The file itself, or those below a folder that have the suffix or are named so."""
    if not path.is_folder():
        return [path]
    return [file for file in files_below(path) if suffix in (file.name, file.suffix)]


def split_of(name: str) -> str | None:
    """The split that a path names, by the words that Hugging Face's datasets knows."""
    found = _SPLIT.search(name.lower())
    return found and _SPLITS[found[1]]


def warn_of_splits(names: Iterable[str], folder: Location, notes: Notes) -> None:
    """For a dry run, whose few rows may all be of one split. A real run judges by its samples."""
    if len(splits := set(map(split_of, names)) - {None}) > 1:
        listed = " and ".join(sorted(map(str, splits)))
        notes.warnings.add(f"{folder} holds the splits {listed}, which all go into one set")


class Paths:
    """Makes the paths of one manifest absolute.

    Relative ones start at the user's `root`, or else at the `usual` place of the format. Without
    either, the first rows show whether they start at the manifest's folder, `also` or the working
    directory. Later rows cost no look at the disk.

    The corpus may have moved to `root` or `also`. If /old/corpus/wavs/a.wav is missing and
    ROOT/wavs/a.wav is there, /old/corpus/ is dropped from all paths that start with it.
    """

    def __init__(
        self,
        folder: Location,
        root: str | None,
        also: str | None = None,
        usual: str | None = None,
        suffix: str = "",
    ) -> None:
        """`suffix` is the first to try for audio that is named without one."""
        self.folder, self._old_root = folder, ""
        self._new_root = folder.at(absolute(given)) if (given := root or also) else None
        self._suffix, self._suffix_searches = suffix, _SOUGHT_FILES
        root = root or usual
        self._root_searches = _CHECKED_ROWS if self._new_root else 0
        self._home = folder.at(absolute(root)) if root else folder
        is_settled = root or folder.is_remote
        places = (
            [self._home.url] if is_settled else [*filter(None, (folder.url, also, os.getcwd()))]
        )
        distinct = {os.path.realpath(place): place for place in reversed(places)}
        self._places = list(distinct.values())[::-1]
        self._checks = _CHECKED_ROWS if len(self._places) > 1 else 0
        self._found: str | None = None
        self._start_at(self._home.url)

    def resolve(self, path: str) -> str:
        if self._root_searches and "://" not in path:
            self._seek_old_root(path)
        if self._old_root:
            path = self._moved(path)
        return path if path[0] == "/" else self._as_written(path)

    def resolve_audio(self, path: str) -> str:
        """As `resolve`, but the path may lack its suffix."""
        if is_audio(path) or "://" in path:
            return self.resolve(path)
        if self._suffix_searches:
            self._seek_suffix(path)
        return self.resolve(path + self._suffix)

    def _seek_suffix(self, path: str) -> None:
        """The last file's suffix is tried first. In a store, the first that is found holds."""
        if not is_file(self.locate(path + self._suffix)):
            suffixes = ["", ".WAV", *(f".{suffix}" for suffix in sorted(AUDIO_SUFFIXES))]
            found = {s.lower(): s for s in suffixes if is_file(self.locate(path + s))}
            if len(found) > 1:
                listed = " or ".join(path + suffix for suffix in found.values())
                raise DataError(f"{path!r} could be {listed}; write the suffix, or keep one file")
            if not found:
                self._suffix_searches -= 1
                return
            (self._suffix,) = found.values()
        self._suffix_searches = 0 if self._home.is_remote else _SOUGHT_FILES

    def _seek_old_root(self, path: str) -> None:
        """The first file that is found settles it, by the longest end of its path that exists."""
        assert self._new_root
        self._root_searches -= 1
        file = self._home.at(self._as_written(path))
        if file.exists():
            self._root_searches = 0
        elif path[0] == "/" or file.is_remote or not file.parent.exists():
            path = _tidy(path)
            for slash in re.finditer("/(?=[^/])", path):
                if (self._new_root / path[slash.end() :]).exists():
                    self._old_root, self._root_searches = path[: slash.end()], 0
                    return

    def _moved(self, path: str) -> str:
        tidy = _tidy(path)
        is_inside = tidy.startswith(self._old_root) and tidy != self._old_root
        return tidy.removeprefix(self._old_root) if is_inside else path

    def _as_written(self, path: str) -> str:
        if path[0] == "/":
            return path
        if path[0] == "~" or "://" in path:
            return absolute(path)
        path = _tidy(path)
        if self._checks:
            self._check(path)
        return self._prefix + path if self._prefix else (self._root / path).url

    def locate(self, path: str) -> Location:
        return self._home.at(self.resolve(path))

    def id(self, path: str) -> str:
        """A name for the file that stays the same when the corpus folder is moved."""
        if self._old_root:
            path = self._moved(path)
        if path[0] not in "/~" and "://" not in path:
            return _tidy(path)
        full = path if path[0] == "/" else str(Location(absolute(path)))
        folder, _, name = full.rpartition("/")
        return _seen_from(folder, self._home.url) + name

    def _start_at(self, root: str) -> None:
        self._root = Location(root)
        self._prefix = "" if self._root.is_remote else os.path.join(root, "")  # the quicker join

    def _check(self, path: str) -> None:
        self._checks -= 1
        places = [place for place in self._places if os.path.exists(os.path.join(place, path))]
        if not places:
            return
        if self._found is None:
            self._found = places[0]
            self._start_at(places[0])
        chosen = os.path.join(self._found, path)
        for place in places:
            if self._found not in places or not os.path.samefile(chosen, os.path.join(place, path)):
                raise CorpusError(
                    f"relative paths such as {path!r} lead to files both from {self._found} and "
                    f"from {place}; say where they start with --audio-root"
                )


def _tidy(path: str) -> str:
    path = path.replace("\\", "/").removeprefix("./")
    if path[:1] in ("$", "{") and (found := _ROOT_VARIABLE.match(path)):
        return path[found.end() :]
    return path


@lru_cache(maxsize=4096)
def _seen_from(folder: str, home: str) -> str:
    """`folder` with a final slash, relative to `home` where the two lie in one tree."""
    if Location(folder).is_remote or Location(home).is_remote:
        return f"{folder}/".removeprefix(f"{str(Location(home)).rstrip('/')}/")
    if os.path.commonpath([folder or "/", home]) == "/":
        return f"{folder}/"
    return f"{os.path.relpath(folder, home)}/".removeprefix("./")
