"""Parquet files whose audio column holds encoded files, as on the Hugging Face hub, or paths."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.columns import columns, find, no_column
from streamload.corpora.parsing.paths import Paths, files_below, split_of
from streamload.corpora.parsing.rows import Rows
from streamload.corpora.record import Blob, Record
from streamload.corpora.tars.patterns import expand_braces
from streamload.errors import DataError, StorageError, require
from streamload.storage.location import Location

_HUB_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # which starts with any split's name
_BYTE_LIST = re.compile(r".*list<\w+: u?int8.*>")
_FLEURS = {"id", "num_samples", "transcription", "raw_transcription"}
_BATCH = 4096


def read_parquet(
    source: Location, options: ReadOptions, *, segments: bool = True
) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    for name, path in _files(source).items():
        with path.open() as file:
            try:
                yield from _read(parquet.ParquetFile(file), path, name, options, segments)
            except (StorageError, DataError):
                raise
            except (arrow.ArrowException, OSError) as error:
                raise DataError(
                    f"{path} is not a whole parquet file ({error}); copy it again"
                ) from None


def _files(source: Location) -> dict[str, Location]:
    """The files, by their names below the folder that they share."""
    names = expand_braces(source.url) if "{" in source.url else [source.url]
    if source.is_glob or len(names) > 1:
        patterns = map(source.at, names)
        paths = [path for one in patterns for path in (one.matches() if one.is_glob else [one])]
        top = posixpath.dirname(re.split(r"[*?\[{]", source.url)[0])
    elif source.is_folder():
        paths = [path for path in files_below(source) if path.suffix == "parquet"]
        top = source.url.rstrip("/")
        if len(splits := _splits([path.url[len(top) :] for path in paths])) > 1:
            raise DataError(
                f"{source} holds several splits ({', '.join(splits)}); "
                "name one with a pattern in quotes, such as 'data/train-*.parquet'"
            )
    else:
        return {source.name: source}
    return {str(path)[len(str(source.at(top))) :].lstrip("/"): path for path in paths}


def _splits(names: list[str]) -> list[str]:
    """Beside a known split, a name as on the hub, such as other-00000-of-00001, is one too."""
    splits = {split for name in names if (split := split_of(name))}
    if splits:
        unknown = (posixpath.basename(name) for name in names if not split_of(name))
        splits |= {found[1] for found in map(_HUB_NAME.fullmatch, unknown) if found}
    return sorted(splits)


def _read(
    file: Any, path: Location, name: str, options: ReadOptions, segments: bool
) -> Iterator[Record]:
    schema, shown = file.schema_arrow, str(path)
    further = [column for o in options.fields if (column := find(o.source, schema.names))]
    binary = [field.name for field in schema if "binary" in str(field.type)]
    byte_lists = tuple(field.name for field in schema if _BYTE_LIST.fullmatch(str(field.type)))
    if listed_audio := columns(byte_lists, options.named).audio:
        binary.append(listed_audio)
    audio = _audio_column(schema, binary, further, options)
    if audio is None and (options.audio_column or not further):
        raise DataError(f"{shown}: {no_column('audio', options.audio_column, schema.names)}")
    if audio and audio not in binary and "array: " in str(schema.field(audio).type):
        raise DataError(
            f"{shown}: {audio!r} holds decoded arrays; "
            "cast it to datasets.Audio() and save it again"
        )
    embedded = [column for column in binary if column == audio or column in further]
    arrays = [c for c in further if c not in binary and _number_type(schema.field(c).type)]
    labels = [column for column in schema.names if column not in binary and column not in arrays]
    # FLEURS repeats its ids.
    id_column = options.id_column or (NO_COLUMN if set(schema.names) >= _FLEURS else None)
    options = replace(options, audio_column=audio, id_column=id_column)
    options.notes.unnamed.update(column for column in binary if column not in embedded)
    if audio:
        options.notes.roles.setdefault("audio", audio)
    paths = Paths(path.parent, options.audio_root)
    rows = Rows(options, paths, segments=segments and audio not in binary)
    number = 0
    for group in range(file.num_row_groups):
        outside = {column: _outside(file, group, column) for column in embedded}
        values = [_arrays(file, group, column) for column in arrays]
        for index, row in enumerate(_labels(file, group, labels)):
            row |= zip(arrays, map(next, values))
            for column in embedded:
                cell = Blob(path.url, "parquet", offset=index, column=column, block=group)
                row[column] = outside[column].get(index, cell)
            blobs = (row.pop(audio),) if audio and isinstance(row[audio], Blob) else None
            id = f"{name.removesuffix('.parquet')}/{number}"
            yield rows.record(row, f"{shown}: row {number}", blobs, id if blobs or further else "")
            number += 1


def _audio_column(
    schema: Any, binary: list[str], further: list[str], options: ReadOptions
) -> str | None:
    """Embedded files come before paths. A lone column of bytes is the audio, whatever its name."""
    embedded = tuple(column for column in binary if column not in further)
    lone = embedded[0] if len(embedded) == 1 and not options.audio_column else None
    others = tuple(column for column in schema.names if column not in further)
    return columns(embedded, options.named).audio or lone or columns(others, options.named).audio


def _number_type(kind: Any) -> Any:
    """The dtype of a column of nested lists of numbers, or None for any other column."""
    inner = kind = getattr(kind, "storage_type", kind)  # datasets' Array2D wraps such lists
    while hasattr(inner, "value_field"):
        inner = inner.value_type
    is_number = re.fullmatch(r"u?int\d+|halffloat|float|double|bool", str(inner))
    return inner.to_pandas_dtype() if is_number and inner is not kind else None


def _arrays(file: Any, group: int, column: str) -> Iterator[Any]:
    """Each row's array in the column's dtype. Ragged or incomplete lists stay, to be refused."""
    dtype = _number_type(file.schema_arrow.field(column).type)
    for batch in file.iter_batches(16, [group], [column], use_threads=False):
        for values in batch[0].to_pylist():
            with contextlib.suppress(ValueError):
                if (array := np.asarray(values)).dtype.kind != "O":
                    values = array.astype(dtype)
            yield values


def _labels(file: Any, group: int, names: list[str]) -> Iterator[dict[str, Any]]:
    if not names:
        yield from ({} for _ in range(file.metadata.row_group(group).num_rows))
        return
    for batch in file.iter_batches(_BATCH, [group], names, use_threads=False):
        # The round trip makes dates and NaN into what JSON can hold.
        yield from msgspec.json.decode(msgspec.json.encode(batch.to_pylist(), enc_hook=str))


def _outside(file: Any, group: int, audio: str) -> dict[int, str | None]:
    """The paths of the rows that hold no bytes. The statistics may show that there are none."""
    block = file.metadata.row_group(group)
    for chunk in map(block.column, range(block.num_columns)):
        stats = chunk.statistics if chunk.path_in_schema in (audio, f"{audio}.bytes") else None
        if stats is not None and stats.has_null_count and not stats.null_count:
            return {}
    batches = file.iter_batches(16, [group], [audio], use_threads=False)
    found: dict[int, str | None] = {}
    for index, value in enumerate(cell.as_py() for batch in batches for cell in batch[0]):
        if value is None or (isinstance(value, dict) and value.get("bytes") is None):
            found[index] = value.get("path") if value else None
    return found
