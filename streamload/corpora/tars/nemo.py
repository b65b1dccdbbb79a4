"""NeMo's tarred sets, whose tars hold only audio and whose labels lie in a manifest beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.disk_table import DiskTable
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import Rows, unusable
from streamload.corpora.parsing.text import lines, parse_object
from streamload.corpora.record import Blob, Record
from streamload.corpora.tars.patterns import NEMO_MANIFEST
from streamload.errors import DataError
from streamload.storage.location import Location
from streamload.storage.tar import Member

_TAR = re.compile(r"audio_(\d+)\.(?:tar|tar\.gz|tgz)")
_REPEAT = re.compile(r"-sub\d+(?=\.[^./]*$|$)")

Labels = list[tuple[str, dict[str, Any]]]  # (where, row)


def nemo_labels(tar: Location) -> Labels | None:
    """The manifest's rows for this tar, or None if it is no part of a NeMo set."""
    named = None if tar.is_pipe else _TAR.fullmatch(tar.name)
    if not named:
        return None
    shard = str(int(named[1]))
    if (path := tar.parent / f"sharded_manifests/manifest_{shard}.json").exists():
        found: Iterable[tuple[int, str]] = lines(path)
    elif (path := tar.parent / NEMO_MANIFEST).exists():
        version = path.remote if path.is_remote else os.stat(path.url).st_mtime_ns
        found = _by_shard(path, os.getpid(), version).get(shard)
    else:
        return None
    return [(f"{path}:{number}", _row(path, number, line)) for number, line in found]


def nemo_samples(
    tar: Location, members: Iterable[Member], labels: Labels, options: ReadOptions
) -> Iterator[tuple[Record, bytes]]:
    """Join by name. Members without a row are left out, since manifests are filtered on purpose."""
    rows = Rows(options, Paths(tar.parent, None, usual=tar.parent.url))
    waiting: dict[str, Labels] = defaultdict(list)
    skipped: dict[str, Labels] = defaultdict(list)  # by stem
    names_by_stem: dict[str, list[str]] = defaultdict(list)
    for where, row in labels:
        name = row.pop("audio_filepath")
        row.pop("shard_id", None)
        if row.get("_skipme"):
            options.notes.unused["rows marked _skipme"] += 1
            skipped[_stem(_REPEAT.sub("", name))].append((where, {"offset": 0} | row))
            continue
        waiting[name].append((where, row))
        # A member serves its repeats too, and with --force_codec it has another suffix than they.
        names_by_stem[_stem(_REPEAT.sub("", name))].append(name)
    served: set[str] = set()
    for member in members:
        if member.name in served:
            raise DataError(
                f"{tar}: {member.name} is stored twice, or is also a repeat of another member"
            )
        with_its_stem = dict.fromkeys(names_by_stem.get(_stem(member.name), ()))
        alike = [name for name in with_its_stem if name in waiting]
        exact = [name for name in alike if _REPEAT.sub("", name) == member.name]
        names = exact or alike or ([member.name] if member.name in waiting else [])
        served.update(names)
        for where, row in skipped.pop(_stem(member.name), ()):
            rows.leave_out(row, where, (Blob.in_tar(tar, member),))
        if not names:
            options.notes.unused["members without a row in NeMo's manifest"] += 1
        for name in names:
            for where, row in waiting.pop(name, ()):
                if len(names) > 1 and "source_audio_offset" not in row:
                    row.setdefault("offset", 0)
                yield rows.record(row, where, (Blob.in_tar(tar, member),), name), member.data
    for name, left in waiting.items():
        problem = f"{tar} has no member {name}; is the manifest from another set?"
        yield from ((unusable(name, where, problem), b"") for where, _ in left)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


@lru_cache(maxsize=1)
def _by_shard(path: Location, process: int, version: object) -> DiskTable:
    """Cached, or each of a thousand tars would parse the whole manifest."""

    def rows() -> Iterator[tuple[str, int, str]]:
        for number, line in lines(path):
            if (shard := _row(path, number, line).get("shard_id")) is None:
                raise DataError(
                    f"{path}:{number}: the row has no shard_id; "
                    "use the manifest written with the tars"
                )
            yield str(shard), number, line

    return DiskTable(rows())


def _row(path: Location, number: int, line: str) -> dict[str, Any]:
    try:
        row = parse_object(line)
    except DataError as error:
        raise DataError(f"{path}:{number}: {error}") from None
    if not isinstance(row.get("audio_filepath"), str):
        raise DataError(f"{path}:{number}: the row has no audio_filepath; mend or remove it")
    return row
