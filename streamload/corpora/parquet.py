"""Parquet files whose audio column holds encoded files, as on the Hugging Face hub, or paths."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from streamload.corpora.common.paths import Paths, files_below
from streamload.corpora.common.record import Blob, ReadOptions, Record
from streamload.corpora.common.rows import Rows, columns, no_column
from streamload.errors import DataError, StorageError, require
from streamload.storage.location import Location

_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|validation|valid)(?![a-z])")
_BATCH = 4096


def read_parquet(source: Location, options: ReadOptions, *, segments: bool = True) -> Iterator[Record]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    for name, path in _files(source).items():
        with path.open() as file:
            try:
                yield from _read(parquet.ParquetFile(file), path, name, options, segments)
            except (StorageError, DataError):
                raise
            except (arrow.ArrowException, OSError) as error:
                raise DataError(f"{path} is not a whole parquet file ({error}); copy it again") from None


def _files(source: Location) -> dict[str, Location]:
    """The files, by their names below the folder that they share."""
    if source.is_glob:
        paths, top = source.matches(), posixpath.dirname(re.split(r"[*?\[]", source.url)[0])
    elif source.is_folder():
        paths = [path for path in files_below(source) if path.suffix == "parquet"]
        top = source.url.rstrip("/")
        splits = sorted({split for p in paths for split in _SPLIT.findall(p.url[len(top) :])[:1]})
        if len(splits) > 1:
            raise DataError(
                f"{source} holds several splits ({', '.join(splits)}); "
                "name one with a pattern in quotes, such as 'data/train-*.parquet'"
            )
    else:
        return {source.name: source}
    return {path.url[len(top) :].lstrip("/"): path for path in paths}


def _read(file: Any, path: Location, name: str, options: ReadOptions, segments: bool) -> Iterator[Record]:
    schema, shown = file.schema_arrow, str(path)
    binary = tuple(field.name for field in schema if "binary" in str(field.type))
    named = options.audio_column, options.text_column, options.id_column
    audio = columns(binary, *named).audio or (binary[0] if len(binary) == 1 and not named[0] else None)
    audio = audio or columns(tuple(schema.names), *named).audio
    if audio is None:
        raise DataError(f"{shown}: {no_column('audio', options.audio_column, schema.names)}")
    labels = [column for column in schema.names if column not in binary]
    if audio not in binary and "array: " in str(schema.field(audio).type):
        raise DataError(f"{shown}: {audio!r} holds decoded arrays; cast it to datasets.Audio() and save it again")
    options = msgspec.structs.replace(options, audio_column=audio)
    rows = Rows(options, Paths(path.parent, options.audio_root), segments=segments and audio not in binary)
    number = 0
    for group in range(file.num_row_groups):
        outside = _outside(file, group, audio) if audio in binary else {}
        for index, row in enumerate(_labels(file, group, labels)):
            where = f"{shown}: row {number}"
            if index in outside:
                row[audio] = outside[index]
            if audio in row:
                yield rows.record(row, where)
            else:
                blob = Blob(path.url, "parquet", index, None, audio, group)
                yield rows.record(row, where, (blob,), f"{name.removesuffix('.parquet')}/{number}")
            number += 1


def _labels(file: Any, group: int, names: list[str]) -> Iterator[dict[str, Any]]:
    if not names:
        yield from ({} for _ in range(file.metadata.row_group(group).num_rows))
        return
    for batch in file.iter_batches(_BATCH, [group], names, use_threads=False):
        yield from msgspec.json.decode(msgspec.json.encode(batch.to_pylist(), enc_hook=str))  # dates, NaN


def _outside(file: Any, group: int, audio: str) -> dict[int, str | None]:
    """The paths of the rows that hold no bytes. The audio is read only if the statistics leave a doubt."""
    block = file.metadata.row_group(group)
    for chunk in map(block.column, range(block.num_columns)):
        stats = chunk.statistics if chunk.path_in_schema in (audio, f"{audio}.bytes") else None
        if stats is not None and stats.has_null_count and not stats.null_count:
            return {}
    values = (value for batch in file.iter_batches(16, [group], [audio], use_threads=False) for value in batch[0])
    found: dict[int, str | None] = {}
    for index, value in enumerate(value.as_py() for value in values):
        if value is None or (isinstance(value, dict) and value.get("bytes") is None):
            found[index] = value.get("path") if value else None
    return found
