"""The ways to name a set of tars."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from braceexpand import braceexpand

from streamload.corpora.nemo import MANIFEST
from streamload.corpora.paths import Paths, folder_of, is_folder, is_glob, matching, name_of, suffix_of, visible_names
from streamload.corpora.text import lines
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, is_remote, join, redact

LIST_SUFFIXES = ("list", "lst", "txt", "scp")
_MAX_TARS = 1_000_000
_NEMO_RANGE = re.compile(r"(?:_OP_|[(\[<])(\d+\.\.\d+)(?:_CL_|[)\]>])")
_SEPARATOR = re.compile(r"::(?![^\[/]*\])")  # but not inside an IPv6 address


def is_tar(path: str) -> bool:
    return path.startswith("pipe:") or suffix_of(path) in ("tar", "tgz")


def is_bucket(name: str) -> bool:
    return name.startswith("bucket") and name[6:].isdecimal()


def expand(source: str | Sequence[str], storage: Storage, allow_shell: bool = False) -> list[str]:
    """The absolute paths, URLs and `pipe:` commands that a tar, pattern, folder, list file or list stands for."""
    sources = [source] if isinstance(source, str | os.PathLike) else source
    tars = [tar for item in sources for name in _names(os.fspath(item)) for tar in _tars(name, storage, allow_shell)]
    if not tars:
        named = ", ".join(redact(os.fspath(item)) for item in sources)
        raise DataError(f"no tars were found in {named or 'an empty list'}")
    for tar in tars:
        if not tar.startswith("pipe:") and not is_remote(tar) and not os.path.exists(tar):
            raise DataError(f"{tar} does not exist")
    return tars


def _names(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    parts = _SEPARATOR.split(_NEMO_RANGE.sub(r"{\1}", pattern))
    try:
        names = list(islice((name for part in parts for name in braceexpand(part, escape=False)), _MAX_TARS + 1))
    except ValueError:
        raise DataError(f"the braces in {redact(pattern)} do not match") from None
    if len(names) > _MAX_TARS:
        raise DataError(f"{redact(pattern)} names more than {_MAX_TARS:,} tars; check its range")
    return names


def _tars(name: str, storage: Storage, allow_shell: bool) -> Iterator[str]:
    if name.startswith("pipe:"):
        yield name
        return
    path = absolute(name)
    if is_glob(path):
        for match in matching(path, storage):
            yield from _in_folder(match, storage, allow_shell) if os.path.isdir(match) else filter(is_tar, [match])
    elif name_of(path) == MANIFEST:
        yield from _in_folder(folder_of(path), storage, allow_shell)
    elif not is_tar(path) and is_folder(path, storage):
        yield from _in_folder(path, storage, allow_shell)
    elif suffix_of(path) in LIST_SUFFIXES:
        yield from _in_list(path, storage, allow_shell)
    else:
        yield path


def _in_folder(folder: str, storage: Storage, allow_shell: bool) -> Iterator[str]:
    names = visible_names(folder, storage)
    if tars := [join(folder, name) for name in names if is_tar(join(folder, name))]:
        yield from tars
    elif "data.list" in names:
        yield from _in_list(join(folder, "data.list"), storage, allow_shell)
    else:
        for bucket in filter(is_bucket, names):
            yield from _in_folder(join(folder, bucket), storage, allow_shell)


def _in_list(path: str, storage: Storage, allow_shell: bool) -> Iterator[str]:
    paths, name = Paths(folder_of(path), None), redact(path)
    for number, line in lines(path, storage):
        try:
            for tar in () if line.startswith("#") else _names(line) if is_tar(line) else [line]:
                if tar.startswith("pipe:") and not allow_shell:
                    raise DataError("this is a shell command; if you trust the list, let it run with --allow-shell")
                if not is_tar(tar):
                    raise DataError(f"{redact(tar)!r:.80} is not the name of a tar; a shard list has one a line")
                yield tar if tar.startswith("pipe:") else absolute(paths.resolve(tar))
        except DataError as error:
            raise DataError(f"{name}:{number}: {error}") from None
