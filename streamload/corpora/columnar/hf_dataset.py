"""A `Dataset` or `IterableDataset` of Hugging Face's `datasets`, read like its parquet files."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from streamload.corpora.columnar.table_rows import Cell, RecordMaker, audio_column
from streamload.corpora.formats.iterable import add_labels, hub_audio, in_memory, read_iterable
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.columns import columns, find
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location

_OF_FILES = re.compile(r"'_type': 'Audio'|'dtype': '\w*binary")
_KINDS = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def is_dataset(source: object) -> bool:
    datasets = sys.modules.get("datasets")  # a project's own module may have that name
    return isinstance(source, tuple(getattr(datasets, kind, ()) for kind in _KINDS))


def read_dataset(dataset: Any, options: ReadOptions) -> Iterator[Record]:
    dataset = _undecoded(_one_split(dataset), options)
    features = dataset.features.to_dict() if dataset.features else {}
    rows = map(dict, dataset)
    if (first := next(rows, None)) is None:
        raise DataError("the dataset holds no samples")
    if _is_plain(first, features, options):
        yield from read_iterable(chain([first], rows), options)
        return
    names = list(first)
    files = [n for n in names if _OF_FILES.search(str(features.get(n))) or hub_audio(first[n])]
    further = [name for option in options.fields if (name := find(option.source, names))]
    audio = audio_column("the dataset", names, files, further, options)
    used = [name for name in names if name == audio or name in further]
    options.notes.unnamed.update(set(files).difference(used))
    has_ids = options.id_column or columns(tuple(names), options.named).id
    paths = Paths(Location(os.getcwd()), options.audio_root)
    maker = RecordMaker(names, audio, features, options, paths, segments=False)
    for number, row in enumerate(chain([first], rows)):
        where = f"row {number} of the dataset"
        labels = {name: value for name, value in row.items() if name not in files}
        try:
            embedded = (name for name in used if name in files or hub_audio(row.get(name)))
            cells = {name: _cell(name, row.get(name)) for name in embedded}
            record = maker.record(labels, cells, where, str(number))
            record.id = record.id if has_ids else str(number)  # as in any iterable
            labels, record.meta = record.meta, {}
            add_labels(record, labels)
        except DataError as error:
            record = unusable(str(number), where, error)
        yield record


def _is_plain(row: dict[str, Any], features: dict[str, Any], options: ReadOptions) -> bool:
    """Whether the rows are the dicts that `convert` takes from any iterable."""
    found = columns(tuple(row), options.named)
    return (
        isinstance(row.get("audio"), str | bytes)
        and all(getattr(found, role) in (role, None) for role in ("text", "id", "speaker"))
        and "ClassLabel" not in str(features)
        and set(options.given()) <= {"audio_root"}
    )


def _one_split(dataset: Any) -> Any:
    if not isinstance(dataset, dict):
        return dataset
    if len(dataset) != 1:
        raise DataError(
            f"the dataset holds several splits ({', '.join(map(str, dataset))}); "
            "give one, such as dataset['train']"
        )
    return next(iter(dataset.values()))


def _undecoded(dataset: Any, options: ReadOptions) -> Any:
    """The dataset with plain Python values, and its audio as it is stored."""
    if getattr(dataset, "format", {}).get("type") == "custom":  # its transform expects decoding
        return dataset
    dataset = dataset.with_format(None)
    for name, feature in (dataset.features or {}).items():
        if type(feature).__name__ == "Audio" and feature.decode:
            dataset = dataset.cast_column(name, replace(feature, decode=False))
            if feature.sampling_rate:
                options.notes.warnings.add(
                    f"the files in {name!r} keep their own rates; for the rate that `datasets` "
                    f"would give them, pass sample_rate={feature.sampling_rate}"
                )
    return dataset


def _cell(name: str, value: Any) -> Cell:
    audio, path = hub_audio(value) or (None, value)
    return Cell(in_memory(name, audio) if audio else None, path)
