"""The ways to name a set of tars."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from braceexpand import braceexpand

from streamload.corpora.parsing.paths import Paths, visible_names
from streamload.corpora.parsing.text import lines
from streamload.errors import DataError
from streamload.storage.location import Location, PathLike, absolute
from streamload.storage.remote.client import Remote

NEMO_MANIFEST = "tarred_audio_manifest.json"
LIST_SUFFIXES = ("list", "lst", "txt", "scp")
_MAX_TARS = 1_000_000
_NEMO_RANGE = re.compile(r"(?:_OP_|[(\[<])(\d+\.\.\d+)(?:_CL_|[)\]>])")
_SEPARATOR = re.compile(r"::(?![^\[/]*\])")  # but not inside an IPv6 address


def is_tar(name: str) -> bool:
    """Whether a path, URL, pattern or command names tars, as far as its spelling tells."""
    location = Location(name)
    return location.is_pipe or (location.suffix in ("tar", "tgz") and not os.path.isdir(name))


def is_bucket(name: str) -> bool:
    return name.startswith("bucket") and name[6:].isdecimal()


def expand(
    source: PathLike | Sequence[PathLike], remote: Remote, allow_shell: bool = False
) -> list[Location]:
    """The files and `pipe:` commands that a tar, pattern, folder, list file or list stands for."""
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    tars: list[Location] = []
    for name in (name for pattern in patterns for name in expand_braces(os.fspath(pattern))):
        if name.startswith("pipe:"):
            tars.append(Location(name))
        else:
            tars += _tars(Location(absolute(name), remote), allow_shell)
    if not tars:
        named = ", ".join(str(Location(os.fspath(pattern))) for pattern in patterns)
        raise DataError(f"no tars were found in {named or 'an empty list'}")
    for tar in tars:
        if not tar.is_pipe and not tar.is_remote and not tar.exists():
            raise DataError(f"{tar} does not exist")
    return tars


def expand_braces(pattern: str) -> list[str]:
    """The names that a pattern such as a-{0..9}.tar::b.tar stands for."""
    if os.path.exists(pattern):
        return [pattern]
    parts = _SEPARATOR.split(_NEMO_RANGE.sub(r"{\1}", pattern))
    expanded = (name for part in parts for name in braceexpand(part, escape=False))
    try:
        names = list(islice(expanded, _MAX_TARS + 1))
    except ValueError:
        raise DataError(f"the braces in {Location(pattern)} do not match") from None
    if len(names) > _MAX_TARS:
        raise DataError(f"{Location(pattern)} names more than {_MAX_TARS:,} files; check its range")
    return names


def _tars(path: Location, allow_shell: bool) -> Iterator[Location]:
    if path.is_glob:
        for match in path.matches():
            if os.path.isdir(match.url):
                yield from _in_folder(match, allow_shell)
            elif is_tar(match.url):
                yield match
    elif path.name == NEMO_MANIFEST:
        yield from _in_folder(path.parent, allow_shell)
    elif not is_tar(path.url) and path.is_folder():
        yield from _in_folder(path, allow_shell)
    elif path.suffix in LIST_SUFFIXES:
        yield from _in_list(path, allow_shell)
    else:
        yield path


def _in_folder(folder: Location, allow_shell: bool) -> Iterator[Location]:
    names = visible_names(folder)
    if tars := [folder / name for name in names if is_tar((folder / name).url)]:
        yield from tars
    elif "data.list" in names:
        yield from _in_list(folder / "data.list", allow_shell)
    else:
        for bucket in filter(is_bucket, names):
            yield from _in_folder(folder / bucket, allow_shell)


def _in_list(path: Location, allow_shell: bool) -> Iterator[Location]:
    paths = Paths(path.parent, None)
    for number, line in lines(path):
        if line.startswith("#"):
            continue
        try:
            for tar in map(Location, expand_braces(line) if is_tar(line) else [line]):
                if tar.is_pipe and not allow_shell:
                    raise DataError(
                        "this is a shell command; if you trust the list, "
                        "let it run with --allow-shell"
                    )
                if not is_tar(tar.url):
                    raise DataError(
                        f"{str(tar)!r:.80} is not the name of a tar; a shard list has one a line"
                    )
                yield tar if tar.is_pipe else path.at(absolute(paths.resolve(tar.url)))
        except DataError as error:
            raise DataError(f"{path}:{number}: {error}") from None
