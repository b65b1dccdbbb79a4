"""Lhotse Shar: numbered cut manifests, with parallel tars and JSONL files that are matched by position."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from streamload.corpora.jsonl import objects
from streamload.corpora.lhotse import labelled, parse_cut, stored_features
from streamload.corpora.members import Member, members
from streamload.corpora.paths import folder_of, is_folder, name_of, suffix_of, visible_names
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.rows import unusable
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import join, redact

_FILE = re.compile(r"(.+)\.(\d+)\.(?:tar|jsonl)(?:\.gz)?")
_TAR_FIELDS = ("recording", "features")


def is_shar(names: list[str]) -> bool:
    files = {(found[1], suffix_of(name)) for name in names if (found := _FILE.fullmatch(name))}
    return ("cuts", "jsonl") in files and any((field, "tar") in files for field in _TAR_FIELDS)


def read_shar(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    """`source` is the folder, or one cut manifest in it."""
    folder = source if is_folder(source, storage) else folder_of(source)
    shards: dict[str, dict[str, str]] = {}
    for name in visible_names(folder, storage):
        if (found := _FILE.fullmatch(name)) and (suffix_of(name) == "jsonl" or found[1] in _TAR_FIELDS):
            shards.setdefault(found[2], {})[found[1]] = join(folder, name)
    fields = {"cuts"}.union(*shards.values())
    for number, files in shards.items():
        if source != folder and f".{number}." not in name_of(source):
            continue
        if missing := sorted(fields - files.keys()):
            raise DataError(f"{redact(folder)}: the file {missing[0]}.{number}.* is missing; copy it again")
        yield from _read_shard(files, storage)


def _read_shard(files: dict[str, str], storage: Storage) -> Iterator[Record]:
    streams = [_data(path, storage) if name in _TAR_FIELDS else objects(path, storage) for name, path in files.items()]
    for items in zip_longest(*streams):
        parts: dict[str, Any] = dict(zip(files, items))
        if short := [files[name] for name, item in parts.items() if item is None]:
            raise DataError(f"{redact(short[0])} has fewer entries than the files beside it; export the shard again")
        where, row = parts.pop("cuts")
        if isinstance(row, Record):
            yield row
            continue
        for name, item in parts.items():
            key = item.name.rpartition(".")[0] if name in _TAR_FIELDS else _cut_id(item[1])
            if key != str(row.get("id")).removeprefix("./"):
                raise DataError(f"{where}: {redact(files[name])} has {key!r} in this cut's place; export it again")
        try:
            record = _record(row, where, parts)
        except DataError as error:
            record = unusable(row["id"], where, error)
        yield record


def _cut_id(row: dict[str, Any] | Record) -> Any:
    return None if isinstance(row, Record) else row.get("cut_id")


def _data(tar: str, storage: Storage) -> Iterator[Member]:
    """Each cut has two members: the data, then its description."""
    return (member for n, member in enumerate(members(tar, storage, lambda name, size: False)) if n % 2 == 0)


def _record(row: dict[str, Any], where: str, parts: dict[str, Any]) -> Record:
    cut = parse_cut(row)
    record = labelled(cut, where)
    for name, item in parts.items():
        if name not in _TAR_FIELDS:
            record.meta |= {key: value for key, value in item[1].items() if key == name}
        elif item.name.endswith(".nodata"):
            continue
        elif name == "recording":
            record.audio = (item.blob,)  # already cut and transformed
        elif cut.features:
            record.features = stored_features(cut.features, item.blob, "npy" if item.name.endswith("npy") else "lilcom")
    if not record.audio and not record.features:
        raise DataError("the shard holds neither audio nor features for this cut; remove it")
    return record
