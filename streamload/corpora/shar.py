"""Lhotse Shar: numbered cut manifests, with parallel tars and JSONL files that are matched by position."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from streamload.corpora.common.paths import visible_names
from streamload.corpora.common.record import Blob, ReadOptions, Record
from streamload.corpora.common.rows import unusable
from streamload.corpora.jsonl import objects
from streamload.corpora.lhotse import labelled, parse_cut, stored_features
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of
from streamload.storage.tarstream import Member, members

_FILE = re.compile(r"(.+)\.(\d+)\.(?:tar|jsonl)(?:\.gz)?")
_TAR_FIELDS = ("recording", "features")


def is_shar(names: list[str]) -> bool:
    files = {(found[1], suffix_of(name)) for name in names if (found := _FILE.fullmatch(name))}
    return ("cuts", "jsonl") in files and any((field, "tar") in files for field in _TAR_FIELDS)


def read_shar(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is the folder, or one cut manifest in it."""
    folder = source if source.is_folder() else source.parent
    shards: dict[str, dict[str, Location]] = {}
    for name in visible_names(folder):
        if (found := _FILE.fullmatch(name)) and (suffix_of(name) == "jsonl" or found[1] in _TAR_FIELDS):
            shards.setdefault(found[2], {})[found[1]] = folder / name
    fields = {"cuts"}.union(*shards.values())
    for number, files in shards.items():
        if source != folder and f".{number}." not in source.name:
            continue
        if missing := sorted(fields - files.keys()):
            raise DataError(f"{folder}: the file {missing[0]}.{number}.* is missing; copy it again")
        yield from _read_shard(files)


def _read_shard(files: dict[str, Location]) -> Iterator[Record]:
    streams = [_data(path) if name in _TAR_FIELDS else objects(path) for name, path in files.items()]
    for items in zip_longest(*streams):
        parts: dict[str, Any] = dict(zip(files, items))
        if short := [files[name] for name, item in parts.items() if item is None]:
            raise DataError(f"{short[0]} has fewer entries than the files beside it; export the shard again")
        where, row = parts.pop("cuts")
        if isinstance(row, Record):
            yield row
            continue
        for name, item in parts.items():
            key = item.name.rpartition(".")[0] if name in _TAR_FIELDS else _cut_id(item[1])
            if key != str(row.get("id")).removeprefix("./"):
                raise DataError(f"{where}: {files[name]} has {key!r} in this cut's place; export it again")
        try:
            record = _record(row, where, parts, files)
        except DataError as error:
            record = unusable(row["id"], where, error)
        yield record


def _cut_id(row: dict[str, Any] | Record) -> Any:
    return None if isinstance(row, Record) else row.get("cut_id")


def _data(tar: Location) -> Iterator[Member]:
    """Each cut has two members: the data, then its description."""
    return (member for n, member in enumerate(members(tar, lambda name, size: False)) if n % 2 == 0)


def _record(row: dict[str, Any], where: str, parts: dict[str, Any], files: dict[str, Location]) -> Record:
    cut = parse_cut(row)
    record = labelled(cut, where)
    for name, item in parts.items():
        if name not in _TAR_FIELDS:
            record.meta |= {key: value for key, value in item[1].items() if key == name}
        elif item.name.endswith(".nodata"):
            continue
        elif name == "recording":
            record.audio = (Blob.in_tar(files[name], item),)  # already cut and transformed
        elif cut.features:
            record.features = stored_features(
                cut.features, Blob.in_tar(files[name], item), "npy" if item.name.endswith("npy") else "lilcom"
            )
    if not record.audio and not record.features:
        raise DataError("the shard holds neither audio nor features for this cut; remove it")
    return record
