"""What the columns of a parquet or Arrow file mean, and the records that its rows make."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.columns import columns, find, no_column
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import Rows
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location

BATCH = 4096  # rows whose labels are Python objects at one time
_BYTE_LIST = re.compile(r".*list<\w+: u?int8.*>")
_FLEURS = {"id", "num_samples", "transcription", "raw_transcription"}


class Cell(NamedTuple):
    """A value of a column of files, as `datasets` has it: the bytes, a path, or both."""

    blob: Blob | None
    path: str | None


class Table:
    """`embedded` columns hold files, `arrays` hold further fields, and the rest are `labels`."""

    def __init__(
        self, schema: Any, path: Location, name: str, options: ReadOptions, segments: bool
    ) -> None:
        further = [column for o in options.fields if (column := find(o.source, schema.names))]
        binary = [field.name for field in schema if "binary" in str(field.type)]
        byte_lists = tuple(field.name for field in schema if _BYTE_LIST.fullmatch(str(field.type)))
        if listed_audio := columns(byte_lists, options.named).audio:
            binary.append(listed_audio)
        audio = audio_column(str(path), schema.names, binary, further, options)
        if audio and audio not in binary and "array: " in str(schema.field(audio).type):
            raise DataError(
                f"{path}: {audio!r} holds decoded arrays; "
                "cast it to datasets.Audio() and save it again"
            )
        self.embedded = [column for column in binary if column == audio or column in further]
        self.arrays = [c for c in further if c not in binary and _number_type(schema.field(c).type)]
        self.labels = [c for c in schema.names if c not in binary and c not in self.arrays]
        options.notes.unnamed.update(column for column in binary if column not in self.embedded)
        self._notes = options.notes
        self._unused = [
            f"values of {column}.{member}"
            for column in self.embedded
            for member in members(schema.field(column).type)
            if member not in ("bytes", "path")
        ]
        self._maker = RecordMaker(
            schema.names,
            audio,
            _features(schema),
            options,
            Paths(path.parent, options.audio_root),
            segments=segments and audio not in binary,
        )
        self._path, self._has_fields, self._count = path, bool(further), 0
        self._name = name.removesuffix(".parquet").removesuffix(".arrow")

    def record(self, row: dict[str, Any], cells: dict[str, Cell]) -> Record:
        """The record of the file's next row."""
        number, self._count = self._count, self._count + 1
        self._notes.unused.update(self._unused)
        needs_id = self._has_fields or any(cell.blob for cell in cells.values())
        id = f"{self._name}/{number}" if needs_id else ""
        return self._maker.record(row, cells, f"{self._path}: row {number}", id)


class RecordMaker:
    """`Rows`, with what `datasets` adds: files within a row, and labels that stand for names."""

    def __init__(
        self,
        names: list[str],
        audio: str | None,
        features: Mapping[str, Any],
        options: ReadOptions,
        paths: Paths,
        *,
        segments: bool,
    ) -> None:
        # FLEURS repeats its ids.
        id_column = options.id_column or (NO_COLUMN if set(names) >= _FLEURS else None)
        options = replace(options, audio_column=audio, id_column=id_column)
        if audio:
            options.notes.roles.setdefault("audio", audio)
        self._audio, self._rows = audio, Rows(options, paths, segments=segments)
        further = {find(option.source, names) for option in options.fields}
        self._classes = {
            column: feature
            for column, feature in features.items()
            if "ClassLabel" in str(feature) and column not in further
        }

    def record(self, row: dict[str, Any], cells: dict[str, Cell], where: str, id: str) -> Record:
        for column in self._classes.keys() & row.keys():
            row[column] = _with_names(row[column], self._classes[column])
        row |= {column: cell.blob or cell.path for column, cell in cells.items()}
        is_embedded = self._audio and isinstance(row.get(self._audio), Blob)
        blobs = (row.pop(self._audio),) if self._audio and is_embedded else None
        record = self._rows.record(row, where, blobs, id)
        for column, cell in cells.items():
            if cell.blob and cell.path:
                record.meta[f"{column}.path"] = cell.path
        held = [cell.blob for cell in cells.values() if cell.blob and cell.blob.kind == "file"]
        for name, source in record.fields.items():
            if source.blobs[0] in held:  # in memory, with no name to tell audio from an array
                record.fields[name] = msgspec.structs.replace(source, kind=None)
        return record


def audio_column(
    where: str, names: list[str], binary: list[str], further: list[str], options: ReadOptions
) -> str | None:
    """Embedded files come before paths. A lone column of bytes is the audio, whatever its name."""
    embedded = tuple(column for column in binary if column not in further)
    lone = embedded[0] if len(embedded) == 1 and not options.audio_column else None
    others = tuple(column for column in names if column not in further)
    audio = columns(embedded, options.named).audio or lone or columns(others, options.named).audio
    if audio is None and (options.audio_column or not further):
        raise DataError(f"{where}: {no_column('audio', options.audio_column, names)}")
    return audio


def members(kind: Any) -> list[str]:
    """The names in a struct. Other types have none."""
    return [field.name for field in kind] if str(kind).startswith("struct") else []


def file_in(cell: Any, path: Location, column: str) -> bytes:
    """The bytes in one of pyarrow's scalars. A null holds none."""
    if str(getattr(cell.type, "value_type", "")) in ("int8", "uint8") and cell.is_valid:
        return cell.values.to_numpy().tobytes()
    value = cell.as_py()
    value = value.get("bytes") if isinstance(value, dict) else value
    if not isinstance(value, bytes | None):
        raise no_files(path, column)
    return value or b""


def no_files(path: Location, column: str) -> DataError:
    return DataError(
        f"{path}: the column {column!r} does not hold one encoded file a row; set --audio-column"
    )


def labels_of(batch: Any) -> list[dict[str, Any]]:
    """The round trip makes dates and NaN into what JSON can hold."""
    return msgspec.json.decode(msgspec.json.encode(batch.to_pylist(), enc_hook=str))


def arrays_of(column: Any) -> Iterator[Any]:
    """Each row's array in the column's dtype. Ragged or incomplete lists stay, to be refused."""
    dtype = _number_type(column.type)
    for start in range(0, len(column), 16):
        for values in column[start : start + 16].to_pylist():
            with contextlib.suppress(ValueError):
                if (array := np.asarray(values)).dtype.kind != "O":
                    values = array.astype(dtype)
            yield values


def _number_type(kind: Any) -> Any:
    """The dtype of a column of nested lists of numbers, or None for any other column."""
    inner = kind = getattr(kind, "storage_type", kind)  # datasets' Array2D wraps such lists
    while hasattr(inner, "value_field"):
        inner = inner.value_type
    is_number = re.fullmatch(r"u?int\d+|halffloat|float|double|bool", str(inner))
    return inner.to_pandas_dtype() if is_number and inner is not kind else None


class _Info(msgspec.Struct):
    features: dict[str, Any] | None = None


class _HubMetadata(msgspec.Struct):
    info: _Info = msgspec.field(default_factory=_Info)


def _features(schema: Any) -> dict[str, Any]:
    text = (schema.metadata or {}).get(b"huggingface", b"{}")
    return msgspec.json.decode(text, type=_HubMetadata).info.features or {}


def _with_names(value: Any, feature: Any) -> Any:
    """The value with each number of a ClassLabel as its name. -1 means that there is no label."""
    feature = feature[0] if isinstance(feature, list) else feature
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return _with_names(value, feature["feature"])
    if isinstance(value, list):
        return [_with_names(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _with_names(item, feature.get(key)) for key, item in value.items()}
    if feature.get("_type") == "ClassLabel" and type(value) is int:
        if 0 <= value < len(names := feature.get("names") or ()):
            return names[value]
        return None if value == -1 else value
    return value
