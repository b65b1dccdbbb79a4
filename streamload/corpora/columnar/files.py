"""Which parquet or Arrow files a source names, how they are opened, and how their faults read."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator

import msgspec

from streamload.corpora.options import Notes
from streamload.corpora.parsing.paths import files_below, is_audio, split_of
from streamload.corpora.tars.patterns import LIST_SUFFIXES, expand, expand_braces
from streamload.errors import DataError, NoRangeError, StorageError, require
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location, suffix_of
from streamload.storage.remote.failures import AccessDenied
from streamload.storage.urls import is_http

_STATE, _SPLITS = "state.json", "dataset_dict.json"  # what `save_to_disk` writes
# With the byte that follows, since a tar or a list may well start with the name PAR1.
_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_SUFFIXES = {"parquet": "parquet", "arrow": "arrow", "feather": "arrow"}
_OTHER_SUFFIXES = ("json", "jsonl", "csv", "tsv", "md", "lab", "npy", "pt", *LIST_SUFFIXES)
_HUB_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # which starts with any split's name
# What the parsers here raise if metadata lacks a field, or has one of the wrong type or size.
_OF_PARSERS = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)


class _Saved(msgspec.Struct):
    """Either of the files that `save_to_disk` writes."""

    splits: list[str] = []
    files: list[dict[str, str]] = msgspec.field(default=[], name="_data_files")


def format_of(file: Location) -> str | None:
    """Whether a file is "parquet" or "arrow", by its first bytes or else by its name."""
    head = b""
    if file.is_remote or os.path.isfile(file.url):  # a look into a pipe would use its bytes up
        with contextlib.suppress(FileNotFoundError, PermissionError, AccessDenied):
            head = file.read(0, 8)
    by_content = (format for magic, format in _MAGIC.items() if head.startswith(magic))
    return next(by_content, _SUFFIXES.get(file.suffix))


def format_in(folder: Location, names: list[str]) -> str | None:
    """By the first few files or saved datasets of a folder."""
    for path in [folder / name for name in names if _may_be_columnar(name)][:5]:
        if format := "arrow" if path.is_folder() and is_saved_dataset(path) else format_of(path):
            return format
    return None


def _may_be_columnar(name: str) -> bool:
    is_cache = name.startswith("cache-") and name.endswith(".arrow")  # of a `Dataset.map`
    return not (is_cache or is_audio(name) or suffix_of(name) in _OTHER_SUFFIXES)


def is_saved_dataset(folder: Location) -> bool:
    with contextlib.suppress(DataError):
        saved = _saved(folder)
        return bool(saved.splits or saved.files)
    return False


def is_saved_on_the_web(source: Location) -> bool:
    """A web server does not show what is a folder."""
    return is_http(source.url) and not source.suffix.isalpha() and is_saved_dataset(source)


def named_files(source: Location, notes: Notes) -> dict[str, Location]:
    """The files, by their names below the folder that they share."""
    names = expand_braces(source.url) if "{" in source.url or "::" in source.url else [source.url]
    if source.is_glob or names != [source.url]:
        patterns = map(source.at, names)
        paths = [path for one in patterns for path in (one.matches() if one.is_glob else [one])]
        top = source.at(posixpath.dirname(re.split(r"[*?\[{]|::", source.url)[0]))
    elif source.is_folder() or is_saved_on_the_web(source):
        paths, top = _in_folder(source, notes), source
    elif source.suffix in LIST_SUFFIXES and not format_of(source):
        paths, top = expand(source.url, source.remote), source.parent
    else:
        return {source.name: source}
    return {str(path).removeprefix(str(top)).lstrip("/"): path for path in paths}


def _in_folder(folder: Location, notes: Notes) -> list[Location]:
    saved = _saved(folder)
    _check_one_saved(folder, saved.splits)
    if saved.splits:
        folder /= saved.splits[0]
        saved = _saved(folder)
    if saved.files:
        return [folder / file.get("filename", "") for file in saved.files]
    below = list(files_below(folder))
    candidates = (path for path in below if _may_be_columnar(path.name))
    found = [path for path in candidates if path.suffix in _SUFFIXES or format_of(path)]
    # Beside files that are named as parquet, others may be backups or parts of downloads.
    paths = [path for path in found if path.suffix == "parquet"] or found
    for other in set(found).difference(paths):
        notes.count_unused_file(other.name, "files")
    inner = {path.parent for path in below if path.name == _STATE} & {path.parent for path in paths}
    _check_one_saved(folder, sorted(str(one).removeprefix(str(folder)).strip("/") for one in inner))
    if len(splits := _splits([path.url[len(folder.url) :] for path in paths])) > 1:
        raise DataError(
            f"{folder} holds several splits ({', '.join(splits)}); "
            f"name one with a pattern in quotes, such as 'data/train-*.{paths[0].suffix}'"
        )
    return paths


def _check_one_saved(folder: Location, splits: list[str]) -> None:
    if len(splits) > 1:
        raise DataError(
            f"{folder} holds several splits ({', '.join(splits)}); "
            f"name the folder of one, such as {folder / splits[0]}"
        )


def _saved(folder: Location) -> _Saved:
    for file in (folder / _STATE, folder / _SPLITS):
        with file.if_present():
            try:
                return msgspec.json.decode(file.read(0, MAX_LINE_BYTES), type=_Saved)
            except msgspec.DecodeError as error:
                raise DataError(f"{file} is damaged ({error}); save the dataset again") from None
    return _Saved()


def _splits(names: list[str]) -> list[str]:
    """Beside a known split, a name as on the hub, such as other-00000-of-00001, is one too."""
    splits = {split for name in names if (split := split_of(name))}
    if splits:
        unknown = (posixpath.basename(name) for name in names if not split_of(name))
        splits |= {found[1] for found in map(_HUB_NAME.fullmatch, unknown) if found}
    return sorted(splits)


@contextlib.contextmanager
def reporting_damage(path: Location, format: str) -> Iterator[None]:
    arrow = require("pyarrow", "parquet")
    try:
        yield
    except (StorageError, DataError):
        raise
    except (arrow.ArrowException, *_OF_PARSERS) as error:
        cause = " ".join(str(error).split())
        raise DataError(
            f"{path} is not a whole {format} file ({cause:.200}); copy it again"
        ) from None


def no_range(path: Location, column: str, cause: object) -> NoRangeError:
    return NoRangeError(f"{path}: the column {column!r} cannot be read by range, since {cause}")
