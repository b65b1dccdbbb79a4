"""Lhotse Shar: numbered cut manifests, with tars and JSONL files that match them by position."""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

from msgspec.structs import replace

from streamload.corpora.formats import lhotse_cuts
from streamload.corpora.options import FieldOption, ReadOptions
from streamload.corpora.parsing.further_fields import from_file, from_values
from streamload.corpora.parsing.json_rows import objects
from streamload.corpora.parsing.paths import visible_names
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.record import Blob, FieldSource, Record, StoredFeatures
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of
from streamload.storage.tar import Member, members

_FILE = re.compile(r"(.+?)(\.\d+)?\.(?:tar|jsonl)(?:\.gz)?")  # a single shard has no number
_USUAL_TARS = ("recording", "features")


def is_shar(names: list[str]) -> bool:
    files = {(found[1], suffix_of(name)) for name in names if (found := _FILE.fullmatch(name))}
    return ("cuts", "jsonl") in files and any(suffix == "tar" for _, suffix in files)


def read_shar(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is the folder, or one cut manifest in it."""
    folder = source if source.is_folder() else source.parent
    wanted = (*_USUAL_TARS, *(option.source for option in options.fields))
    shards: dict[str, dict[str, Location]] = {}
    for name in visible_names(folder):
        if (found := _FILE.fullmatch(name)) and (suffix_of(name) == "jsonl" or found[1] in wanted):
            shards.setdefault(found[2] or "", {})[found[1]] = folder / name
    if len(shards) > 1:
        shards.pop("", None)
    fields = {"cuts"}.union(*shards.values())
    for number, files in shards.items():
        if source != folder and f"{number}." not in source.name:
            continue
        if missing := sorted(fields - files.keys()):
            raise DataError(f"{folder}: the file {missing[0]}{number}.* is missing; copy it again")
        yield from _read_shard(files, options)


def _read_shard(files: dict[str, Location], options: ReadOptions) -> Iterator[Record]:
    streams = [_data(path) if path.suffix == "tar" else objects(path) for path in files.values()]
    for items in zip_longest(*streams):
        parts: dict[str, Any] = dict(zip(files, items))
        if short := [files[name] for name, item in parts.items() if item is None]:
            raise DataError(
                f"{short[0]} has fewer entries than the files beside it; export the shard again"
            )
        where, row = parts.pop("cuts")
        if isinstance(row, Record):
            yield row
            continue
        for name, item in parts.items():
            key = item.name.rpartition(".")[0] if isinstance(item, Member) else _cut_id(item[1])
            if key != str(row.get("id")).removeprefix("./"):
                raise DataError(
                    f"{where}: {files[name]} has {key!r} in this cut's place; export it again"
                )
        try:
            record = _record(lhotse_cuts.parse_cut(row), where, parts, files, options)
        except DataError as error:
            record = unusable(row["id"], where, error)
        if not lhotse_cuts.leave_out_if_marked(row, record, options.notes):
            yield record


def _cut_id(row: dict[str, Any] | Record) -> Any:
    return None if isinstance(row, Record) else row.get("cut_id")


def _data(tar: Location) -> Iterator[Member]:
    """Each cut has two members: the data, then its description."""
    return islice(members(tar, lambda name, size: False), 0, None, 2)


def _record(
    cut: lhotse_cuts.Cut,
    where: str,
    parts: dict[str, Any],
    files: dict[str, Location],
    options: ReadOptions,
) -> Record:
    """The tars hold each field already cut and transformed."""
    record, stored = lhotse_cuts.labelled(cut, where), {}
    for name, item in parts.items():
        if not isinstance(item, Member):
            record.meta |= {key: value for key, value in item[1].items() if key == name}
        elif not item.name.endswith(".nodata"):
            codec = {"npy": "npy", "llc": "lilcom"}.get(suffix_of(item.name), "audio")
            stored[name] = StoredFeatures(Blob.in_tar(files[name], item), codec, 0.0)
    if "recording" in stored:
        record.audio = (stored["recording"].blob,)
    if "features" in stored and cut.features:
        record.features = lhotse_cuts.described(stored["features"], cut.features)
    for option in options.fields:
        if option.source in stored:
            record.fields[option.name] = _field(cut, option, stored[option.source])
        elif record.meta.get(option.source) is not None:
            record.fields[option.name] = from_values(option, record.meta[option.source])
    lhotse_cuts.use_custom(record, cut, options)
    if not record.audio and not record.features and not record.fields:
        raise DataError(
            "the shard holds neither audio nor features for this cut; "
            "remove it, or name its other fields with --field"
        )
    return record


def _field(cut: lhotse_cuts.Cut, option: FieldOption, stored: StoredFeatures) -> FieldSource:
    if stored.codec == "audio":
        return replace(
            from_file(option, [stored.blob]), aligned=lhotse_cuts.is_aligned(cut, option)
        )
    described = lhotse_cuts.custom_values(cut).get(option.source)
    is_timed = isinstance(described, dict) and "temporal_dim" in described
    timed = lhotse_cuts.parse(described, lhotse_cuts.TemporalArray) if is_timed else None
    return lhotse_cuts.array_source(option, stored, timed)
