"""Signs that one set holds several splits, such as training and test data."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from streamload.corpora.options import Notes
from streamload.corpora.parsing.paths import is_audio, split_of
from streamload.corpora.parsing.text import lines
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of

_PATHS, _MANIFESTS, _LABEL = "the paths of its audio", "the files that list it", "the label "
_ONE_WORD = re.compile(r"\w[\w.-]{0,31}")
_SPLIT_KEY = re.compile("split|set|part|fold", re.IGNORECASE)
_LIST_FOLDERS = ("list", "lists", "split", "splits")
_LIST_SUFFIXES = ("txt", "list", "lst", "uids", "csv", "tsv")
_LISTS, _LINES = 30, 1000  # that are read
_GIVE_A_LABEL = (
    "convert each on its own, or give the samples a label in Python with streamload.relabel, and "
    "part them with `streamload split`"
)


def signs_of(record: Record) -> Iterator[tuple[str, str]]:
    """What names a split, and that split. A path may name several, such as "validation/train"."""
    if record.audio and (named := _splits_along(record.audio[0].path)):
        yield _PATHS, named
    if named := _splits_along(record.where):
        yield _MANIFESTS, named
    for key, value in record.meta.items():
        if type(value) is str and (split := _split_in_label(key, value)):
            yield _LABEL + key, split


def _splits_along(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return "/".join(filter(None, (_splits_of_folder(folder), split_of(name))))


@lru_cache(maxsize=4096)
def _splits_of_folder(folder: str) -> str:
    return "/".join(filter(None, map(split_of, folder.split("/"))))


def _split_in_label(key: str, value: str) -> str | None:
    """A value such as "dev-clean" needs a fitting key, since "dev_017" may be an id."""
    if not _ONE_WORD.fullmatch(value):
        return None
    if key.lower() == "split":
        return split_of(value) or value
    return split_of(value) if value.isalpha() or _SPLIT_KEY.search(key) else None


def describe_splits(counts: Mapping[str, Mapping[str, int]], samples: int) -> str | None:
    """A warning, if a sign parts a tenth of the samples. `counts` has those of each sign and split.

    A few paths name a split by chance, as recordings of trains do. And what all paths start with
    does not count, so /home/dev/train/a.wav and /home/dev/b.wav show only one split.
    """
    for sign in sorted(counts, key=lambda sign: (not sign.startswith(_LABEL), sign != _PATHS)):
        shared, splits = posixpath.commonpath(list(counts[sign])), Counter[str]()
        for named, count in counts[sign].items():
            if named != shared:
                splits[posixpath.basename(named)] += count
        if len(splits) < 2 or splits.total() < samples / 10:
            continue
        remedy = _GIVE_A_LABEL
        if sign.startswith(_LABEL):
            remedy = f"part them with `streamload split SET OUT --by {sign.removeprefix(_LABEL)}`"
        shown = sorted(splits)[:10]
        sizes = ", ".join(f"{splits[split]:,} in {split}" for split in shown)
        return (
            f"the set holds the splits {' and '.join(shown)}, going by {sign} ({sizes}); {remedy}"
        )
    return None


def watching_lists(records: Iterator[Record], source: Location, notes: Notes) -> Iterator[Record]:
    """Warn if files beside a local corpus list some of its samples as held out.

    Speech Commands has such lists. Where there are none, the records pass untouched.
    """
    if source.is_remote or (split_of(source.name) and not source.is_folder()):
        return records
    listed = _held_out(source if source.is_folder() else source.parent)
    return _watch(records, listed, notes) if listed else records


def _held_out(folder: Location) -> dict[str, list[tuple[str, Location]]]:
    """The paths or bare ids in lists of test data, each with its list, by their last parts."""
    files = []
    for place in (folder, *(folder / name for name in _LIST_FOLDERS)):
        with suppress(OSError):
            names = [name for name in place.names() if suffix_of(name) in _LIST_SUFFIXES]
            files += [place / name for name in names if split_of(name) not in (None, "train")]
    listed: dict[str, list[tuple[str, Location]]] = {}
    for file in files[:_LISTS]:
        with suppress(DataError, OSError):
            for _, line in islice(lines(file), _LINES):
                path = next(filter(is_audio, re.split(r"[|,\t]", line)), line)
                entry = _without_suffix(path.replace("\\", "/").removeprefix("./"))
                listed.setdefault(entry.rpartition("/")[2], []).append((entry, file))
    return listed


def _watch(
    records: Iterable[Record], listed: dict[str, list[tuple[str, Location]]], notes: Notes
) -> Iterator[Record]:
    examples: dict[str, str] = {}  # an id for each list
    has_others = False
    for record in records:
        path = _without_suffix(record.audio[0].path) if record.audio else ""
        files = [
            file
            for name in (path, record.id)
            for entry, file in listed.get(name.rpartition("/")[2], ())
            if f"/{name}".endswith(f"/{entry}")
        ]
        has_others = has_others or not files
        for file in files:
            examples.setdefault(file.name, record.id)
        yield record
    if len(examples) > 1 or (examples and has_others):
        named = ", ".join(f"{file} names {id!r}" for file, id in sorted(examples.items()))
        notes.warnings.add(f"the set holds several splits ({named}); {_GIVE_A_LABEL}")


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_audio(path) else path
