"""Laying a batch out in memory: a padded array for each field, and a list for each label."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from streamload.pipeline.contents import Contents
from streamload.pipeline.job import Batch, Tally
from streamload.pipeline.options import Options
from streamload.pipeline.spec import BatchSpec
from streamload.shards.fields import AUDIO, Field, Stretch

Shape = tuple[tuple[int, ...], str]  # with a dtype
Allocate = Callable[[Sequence[Shape]], list[np.ndarray]]  # gives all the arrays of one batch


def allocate_fresh(shapes: Sequence[Shape]) -> list[np.ndarray]:
    return [np.empty(shape, dtype) for shape, dtype in shapes]


class Collator:
    """Builds one batch. Its arrays exist from the start, so that samples are decoded into them."""

    def __init__(self, spec: BatchSpec, options: Options, allocate: Allocate) -> None:
        contents, self._chunks = options.contents, options.sampling.chunks
        self._decodes_in_place = not contents.transforms  # a transform may keep what it is given
        self._fields = {field.name: field for field in contents.delivered(spec.fields)}
        seconds = self._chunks.duration if self._chunks else 0.0
        shapes = [
            ((len(spec.samples), _width(field, spec, contents, seconds), *field.shape), field.dtype)
            for field in self._fields.values()
        ]
        self._arrays = dict(zip(self._fields, allocate(shapes)))
        self._lengths: dict[str, list[int]] = {name: [] for name in self._fields}
        self._offered: dict[str, np.ndarray] = {}
        self._rows: list[int] = []
        self._labels: list[dict[str, Any]] = []

    def place(self, name: str, row: int, length: int) -> np.ndarray:
        """The part of the batch where a sample's field belongs."""
        self._offered[name] = self._arrays[name][row, :length]
        return self._offered[name]

    def room_to_decode(self, field: Field, row: int, stretch: Stretch) -> np.ndarray:
        """The field's place, unless it is yet to be changed or is not part of the batch."""
        if self._decodes_in_place and field.name in self._arrays:
            return self.place(field.name, row, stretch.length)
        return np.empty((stretch.length, *field.shape), field.dtype)

    def add(self, row: int, sample: dict[str, Any]) -> None:
        for name, field in self._fields.items():
            values, array = sample.pop(name), self._arrays[name]
            if values is not self._offered.get(name):
                array[row, : len(values)] = values
            array[row, len(values) :] = field.padding
            self._lengths[name].append(len(values))
        self._rows.append(row)
        self._labels.append(sample)

    def finish(self, tally: Tally) -> Batch | None:
        """The batch of the samples that were added, if there are any."""
        if not (count := len(self._rows)):
            return None
        batch = _collate_labels(self._labels)
        rows = slice(count) if self._rows[-1] == count - 1 else self._rows
        for name, field in self._fields.items():
            lengths = self._lengths[name]
            array = self._arrays[name][rows, : None if self._chunks else max(lengths)]
            batch[name] = torch.from_numpy(np.ascontiguousarray(array))
            batch[f"{name}_lens"] = _lengths_tensor(lengths)
            rate = field.rate or 1
            tally.add(audio_seconds=sum(lengths) / rate, padded_seconds=count * array.shape[1] / rate)
        tally.add(samples=count)
        return batch


def planned_seconds(spec: BatchSpec, contents: Contents) -> float:
    """The duration of a batch's longest sample."""
    fields = contents.delivered(spec.fields)
    return max(_width(field, spec, contents, 0.0) / (field.rate or 1) for field in fields)


def _width(field: Field, spec: BatchSpec, contents: Contents, least_seconds: float) -> int:
    """The length of a batch's longest sample in one field."""
    if contents.fbank and field is contents.extracted:
        audio = next(field for field in spec.fields if field.name == AUDIO)
        samples = _width(audio, spec, contents, least_seconds)
        return int(contents.fbank.num_frames(samples, int(audio.rate))) if samples and audio.rate else 0
    lengths = [s.stretches[field.name].length for s in spec.samples if field.name in s.stretches]
    return max([round(least_seconds * (field.rate or 0)), *lengths])


def _collate_labels(samples: list[dict[str, Any]]) -> Batch:
    """Each key as a list. Arrays, which transforms may add, are padded into a tensor instead."""
    batch: Batch = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values: list[Any] = [sample.get(name) for sample in samples]
        if all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            tensors = [torch.as_tensor(value) for value in values]
            batch[name] = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
            batch[f"{name}_lens"] = _lengths_tensor([len(value) for value in values])
        else:
            batch[name] = values
    return batch


def _lengths_tensor(lengths: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(lengths, np.int64))
