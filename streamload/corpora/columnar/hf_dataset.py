"""A `Dataset` or `IterableDataset` of Hugging Face's `datasets`, read like its parquet files."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamload.corpora.columnar.table import Cell, RecordMaker, audio_column
from streamload.corpora.formats.iterable import add_labels, hub_audio, in_memory
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.columns import columns, find, no_column
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.record import Record
from streamload.errors import CorpusError, DataError
from streamload.storage.location import Location

_KINDS = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def is_dataset(source: object) -> bool:
    datasets = sys.modules.get("datasets")  # a project's own module may have that name
    return isinstance(source, tuple(getattr(datasets, kind, ()) for kind in _KINDS))


def read_dataset(dataset: Any, options: ReadOptions) -> Iterator[Record]:
    dataset = _undecoded(_one_split(dataset), options)
    features = dataset.features.to_dict() if dataset.features else {}
    declared = [name for name, kind in features.items() if "'_type': 'Audio'" in str(kind)]
    paths = Paths(Location(os.getcwd()), options.audio_root or os.getcwd())
    maker = None
    for number, row in enumerate(map(dict, dataset)):
        where = f"sample {number} of the iterable"
        if maker is None:
            files = [name for name in row if name in declared or hub_audio(row[name])]
            further = [name for option in options.fields if (name := find(option.source, row))]
            audio = audio_column(list(row), files, further, options)
            if audio is None and (options.audio_column or not further):
                raise CorpusError(f"the dataset: {no_column('audio', options.audio_column, row)}")
            unused = [name for name in files if name != audio and name not in further]
            options.notes.unnamed.update(unused)
            maker = RecordMaker(list(row), audio, features, options, paths, segments=False)
        try:
            cells = {name: _cell(name, row.pop(name, None)) for name in files if name not in unused}
            row = {name: value for name, value in row.items() if name not in unused}
            if not columns(tuple(row), options.named).id and not options.id_column:
                row["id"] = number  # as in any iterable
            record = maker.record(row, cells, where, str(number))
            labels, record.meta = record.meta, {}
            add_labels(record, labels)
        except DataError as error:
            record = unusable(str(number), where, error)
        yield record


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
