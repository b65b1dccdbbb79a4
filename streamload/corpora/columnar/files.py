"""Which parquet or Arrow files a source names, how they are opened, and how their faults read."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator

import msgspec

from streamload.corpora.parsing.paths import files_below, is_audio, split_of
from streamload.corpora.tars.patterns import LIST_SUFFIXES, expand, expand_braces
from streamload.errors import CorpusError, DataError, StorageError, require
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location
from streamload.storage.remote.failures import AccessDenied

_STATE, _SPLITS = "state.json", "dataset_dict.json"  # what `save_to_disk` writes
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_SUFFIXES = {"parquet": "parquet", "arrow": "arrow", "feather": "arrow"}
_OTHER_SUFFIXES = ("json", "jsonl", "csv", "tsv", "md", "lab", "npy", "pt", *LIST_SUFFIXES)
_HUB_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # which starts with any split's name


class _Saved(msgspec.Struct):
    """Either of the files that `save_to_disk` writes."""

    splits: list[str] = []
    files: list[dict[str, str]] = msgspec.field(default=[], name="_data_files")


def format_of(file: Location) -> str | None:
    """Whether a file is "parquet" or "arrow", by its first bytes or else by its name."""
    head = b""
    if file.is_remote or os.path.isfile(file.url):  # a look into a pipe would use its bytes up
        with contextlib.suppress(FileNotFoundError, PermissionError, AccessDenied):
            head = file.read(0, 6)
    by_content = (format for magic, format in _MAGIC.items() if head.startswith(magic))
    return next(by_content, _SUFFIXES.get(file.suffix))


def may_be_columnar(name: str) -> bool:
    """Whether a file in a folder is worth a look inside."""
    is_cache = name.startswith("cache-") and name.endswith(".arrow")  # of a `Dataset.map`
    return not (is_cache or is_audio(name) or Location(name).suffix in _OTHER_SUFFIXES)


def is_saved_dataset(folder: Location) -> bool:
    with contextlib.suppress(DataError):
        saved = _saved(folder)
        return bool(saved.splits or saved.files)
    return False


def named_files(source: Location) -> dict[str, Location]:
    """The files, by their names below the folder that they share."""
    names = expand_braces(source.url) if "{" in source.url or "::" in source.url else [source.url]
    if source.is_glob or len(names) > 1:
        patterns = map(source.at, names)
        paths = [path for one in patterns for path in (one.matches() if one.is_glob else [one])]
        top = source.at(posixpath.dirname(re.split(r"[*?\[{]|::", source.url)[0]))
    elif source.is_folder() or (source.is_remote and not format_of(source)):
        paths, top = _in_folder(source), source
    elif source.suffix in LIST_SUFFIXES and not format_of(source):
        paths, top = expand(source.url, source.remote), source.parent
    else:
        return {source.name: source}
    return {str(path).removeprefix(str(top)).lstrip("/"): path for path in paths}


def _in_folder(folder: Location) -> list[Location]:
    saved = _saved(folder)
    if saved.files:
        return [folder / file.get("filename", "") for file in saved.files]
    if len(saved.splits) == 1:
        inner = folder / saved.splits[0]
        return [inner / file.get("filename", "") for file in _saved(inner).files]
    if saved.splits:
        raise DataError(
            f"{folder} holds several splits ({', '.join(saved.splits)}); "
            f"name the folder of one, such as {folder / saved.splits[0]}"
        )
    if not folder.is_folder():  # a file on a server
        return expand(folder.url, folder.remote)
    found: dict[str | None, list[Location]] = {}
    for path in files_below(folder):
        if may_be_columnar(path.name):
            found.setdefault(_SUFFIXES.get(path.suffix) or format_of(path), []).append(path)
    paths = found.get("parquet") or found.get("arrow", [])
    if len(splits := _splits([path.url[len(folder.url) :] for path in paths])) > 1:
        raise DataError(
            f"{folder} holds several splits ({', '.join(splits)}); "
            f"name one with a pattern in quotes, such as 'data/train-*.{paths[0].suffix}'"
        )
    return paths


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
    except (arrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise DataError(
            f"{path} is not a whole {format} file ({cause:.200}); copy it again"
        ) from None


def no_range(path: Location, column: str, cause: object) -> CorpusError:
    return CorpusError(
        f"{path}: the column {column!r} cannot be read by range, since {cause}; "
        "only `convert` can read it"
    )
