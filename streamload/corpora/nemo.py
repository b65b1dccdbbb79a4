"""NeMo's tarred sets, whose tars hold only audio and whose labels lie in a manifest beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from streamload.corpora.lookup import Lookup
from streamload.corpora.members import Member
from streamload.corpora.paths import Paths, exists, folder_of, name_of
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.rows import Rows, unusable
from streamload.corpora.text import lines, parse_object
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import is_remote, join, redact

MANIFEST = "tarred_audio_manifest.json"
_TAR = re.compile(r"audio_(\d+)\.(?:tar|tar\.gz|tgz)")
_REPEAT = re.compile(r"-sub\d+(?=\.[^./]*$|$)")

Labels = list[tuple[str, dict[str, Any]]]  # (where, row)


def nemo_labels(tar: str, storage: Storage) -> Labels | None:
    """The manifest's rows for this tar, or None if it is no part of a NeMo set."""
    named = None if tar.startswith("pipe:") else _TAR.fullmatch(name_of(tar))
    if not named:
        return None
    shard = str(int(named[1]))
    if exists(path := join(folder_of(tar), f"sharded_manifests/manifest_{shard}.json"), storage):
        found: Iterable[tuple[int, str]] = lines(path, storage)
    elif exists(path := join(folder_of(tar), MANIFEST), storage):
        found = _by_shard(path, storage, os.getpid(), 0 if is_remote(path) else os.stat(path).st_mtime_ns).get(shard)
    else:
        return None
    name = redact(path)
    return [(f"{name}:{number}", _row(name, number, line)) for number, line in found]


def nemo_samples(
    tar: str, members: Iterable[Member], labels: Labels, options: ReadOptions
) -> Iterator[tuple[Record, bytes]]:
    """Join by name. Members without a row are left out, since manifests are filtered on purpose."""
    rows = Rows(options, Paths(folder_of(tar), folder_of(tar)))
    waiting: dict[str, Labels] = defaultdict(list)
    repeats: dict[str, list[str]] = defaultdict(list)
    for where, row in labels:
        name = row.pop("audio_filepath")
        row.pop("shard_id", None)
        if not row.get("_skipme"):
            waiting[name].append((where, row))
            if (stored := _REPEAT.sub("", name)) != name:
                repeats[stored].append(name)
    served: set[str] = set()
    for member in members:
        if member.name in served:
            raise DataError(f"{redact(tar)}: {member.name} is stored twice, or is also a repeat of another member")
        names = [name for name in (member.name, *repeats.get(member.name, ())) if name in waiting]
        served.update(names)
        for name in names:
            for where, row in waiting.pop(name, ()):
                if len(names) > 1 and "source_audio_offset" not in row:
                    row.setdefault("offset", 0)
                yield rows.record(row, where, (member.blob,) if member.blob else (), name), member.data
    for name, left in waiting.items():
        for where, _ in left:
            yield unusable(name, where, f"{redact(tar)} has no member {name}; is the manifest from another set?"), b""


@lru_cache(maxsize=1)
def _by_shard(path: str, storage: Storage, process: int, version: int) -> Lookup:
    """Cached, or each of a thousand tars would parse the whole manifest."""
    name = redact(path)

    def rows() -> Iterator[tuple[str, int, str]]:
        for number, line in lines(path, storage):
            if (shard := _row(name, number, line).get("shard_id")) is None:
                raise DataError(f"{name}:{number}: the row has no shard_id; use the manifest written with the tars")
            yield str(shard), number, line

    return Lookup(rows())


def _row(name: str, number: int, line: str) -> dict[str, Any]:
    try:
        row = parse_object(line)
    except DataError as error:
        raise DataError(f"{name}:{number}: {error}") from None
    if not isinstance(row.get("audio_filepath"), str):
        raise DataError(f"{name}:{number}: the row has no audio_filepath; mend or remove it")
    return row
