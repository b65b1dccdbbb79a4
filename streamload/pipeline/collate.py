"""Laying a batch out in memory: an array for each field, and a list for each label."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from streamload.pipeline.contents import Contents
from streamload.pipeline.job import Batch, Counters
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import chunk_steps
from streamload.pipeline.spec import BatchSpec
from streamload.shards.columns import Column, column_of
from streamload.shards.format.fields import ABSENT, AUDIO, Field, Stretch
from streamload.units import MICROS

Shape = tuple[tuple[int, ...], str]  # with a dtype
Allocate = Callable[[Sequence[Shape]], list[np.ndarray]]  # gives all the arrays of one batch


def allocate_fresh(shapes: Sequence[Shape]) -> list[np.ndarray]:
    return [np.empty(shape, dtype) for shape, dtype in shapes]


class Collator:
    """Builds one batch. Its arrays exist from the start, so that samples are decoded into them.

    A sample's `number` is its place in the `BatchSpec`.
    """

    def __init__(self, spec: BatchSpec, options: Options, allocate: Allocate) -> None:
        self._spec, self._contents = spec, options.contents
        self._fields = self._contents.delivered(spec.fields)
        self.widths = _fixed_widths(spec, options)
        self.columns = self._make_columns(allocate)
        self._rest: dict[int, dict[str, Any]] = {}  # of each sample, all that has no column

    def room_to_decode(self, number: int, field: Field, stretch: Stretch) -> np.ndarray:
        """The field's place, unless it is not part of the batch, or transforms might keep it."""
        if field.name in self.columns and not self._contents.transforms:
            return self.columns[field.name].room(number, stretch.length, stretch.channels)
        return np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)

    def add(self, number: int, sample: dict[str, Any]) -> None:
        for name, column in self.columns.items():
            column.put(number, sample.pop(name))
        self._rest[number] = sample

    def finish(self, counters: Counters) -> Batch | None:
        """The batch of the samples that were added, if there are any."""
        if not self._rest:
            return None
        batch: Batch = {}
        added = (name for sample in self._rest.values() for name in sample)
        for name in dict.fromkeys([*added, *self._contents.stacked]):
            batch |= self._collate_late(name, [sample.get(name) for sample in self._rest.values()])
        for field in self._fields:
            if column := self.columns.get(field.name):
                batch |= _tensors(column, field.name)
                if field.by_channel and len(field.channel_counts) != 1:
                    batch[f"{field.name}_channels"] = torch.tensor(column.channels)
        self._count(batch, counters)
        return batch

    def _make_columns(self, allocate: Allocate) -> dict[str, Column]:
        fields = [field for field in self._fields if not self._contents.is_padded_late(field)]
        planned = [_planned(field, self._spec, self._contents) for field in fields]
        shapes = []
        for field, (lengths, channels) in zip(fields, planned):
            rows, fullest = self._spec.placement.extent(lengths)
            width = max(self.widths.get(field.name, 0), fullest)
            shapes.append(((rows, *field.shape_of(width, channels)), field.dtype))
        return {
            field.name: Column(
                array,
                self._spec.placement,
                lengths,
                padding=field.padding,
                by_channel=field.by_channel,
                keeps_width=field.name in self.widths,
            )
            for field, (lengths, _), array in zip(fields, planned, allocate(shapes))
        }

    def _collate_late(self, name: str, values: list[Any]) -> Batch:
        """Labels, and what transforms made: a list, except that arrays become one tensor."""
        if name in self._contents.stacked:
            return {name: _stack(name, values)}
        if not all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            return {name: values}
        tensors = _alike(list(map(_tensor, values)))
        column = column_of(
            tensors,
            self._spec.placement.only(list(self._rest)),
            tensors[0].new_empty,
            width=self.widths.get(name, 0),
            padding=self._contents.padding.get(name, 0),
        )
        return _tensors(column, name)

    def _count(self, batch: Batch, counters: Counters) -> None:
        seconds = np.zeros(len(self._rest))  # of each sample's longest aligned field
        padded = 0.0
        for field in self._fields:
            if field.aligned and field.rate and f"{field.name}_lens" in batch:
                seconds = np.maximum(seconds, batch[f"{field.name}_lens"].numpy() / field.rate)
                array = batch[field.name]
                rows = array if self._spec.placement.has_row_axis else array[None]
                padded = max(padded, len(rows) * field.length_of(rows[0]) / field.rate)
        total = float(seconds.sum())
        counters.add(samples=len(seconds), audio_seconds=total, padded_seconds=max(padded, total))
        for number, duration in zip(self._rest, seconds.tolist()):
            if source := self._spec.samples[number].source:
                counters[f"audio_seconds/{source}"] += duration


def _tensors(column: Column, name: str) -> Batch:
    return {key: torch.as_tensor(array).contiguous() for key, array in column.finish(name).items()}


def _fixed_widths(spec: BatchSpec, options: Options) -> dict[str, int]:
    """The steps of each aligned field in a padded batch, if chunks or `pad_to` decide them."""
    (sampling, contents, _), widths = options, {}
    aligned = [field for field in spec.fields if field.aligned and field.rate]
    if sampling.chunks:
        widths = {field.name: chunk_steps(field, sampling.chunks.duration) for field in aligned}
    if sampling.budget.pad_to:
        steps = [max([widths.get(f.name, 0), *_planned(f, spec, contents)[0]]) for f in aligned]
        longest = max((field.micros(count) for field, count in zip(aligned, steps)), default=0)
        seconds = sampling.budget.width(longest) / MICROS
        widths = {field.name: field.steps_in(seconds) for field in aligned}
    if AUDIO in widths and contents.extractor and contents.extracted and spec.audio_rate:
        frames = contents.extractor.num_frames(widths[AUDIO], spec.audio_rate)
        widths[contents.extracted.name] = int(frames)
    return widths


def planned_seconds(spec: BatchSpec, contents: Contents) -> float:
    """The duration of a batch's longest aligned field."""
    fields = [field for field in contents.delivered(spec.fields) if field.aligned]
    return max((max(_planned(f, spec, contents)[0]) / (f.rate or 1) for f in fields), default=0.0)


def _planned(field: Field, spec: BatchSpec, contents: Contents) -> tuple[list[int], int]:
    """A field's length in each sample, and its greatest number of channels."""
    if contents.extractor and field is contents.extracted:
        audio = next(field for field in spec.fields if field.name == AUDIO)
        lengths, channels = _planned(audio, spec, contents)
        if not (rate := spec.audio_rate):  # none of the samples could be read
            return lengths, channels
        frames = contents.extractor.num_frames(np.array(lengths, np.int64), rate)
        return np.where(lengths, frames, 0).tolist(), channels
    stretches = [sample.stretches.get(field.name, ABSENT) for sample in spec.samples]
    channels = max([1, *field.channel_counts, *(stretch.channels for stretch in stretches)])
    return [stretch.length for stretch in stretches], channels


def _stack(name: str, values: list[Any]) -> torch.Tensor:
    """Python's floats become float32, as they do in torch."""
    for value in values:
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biufc":
            raise ValueError(
                f"stack names {name!r}, so a transform must give every sample a number under that "
                f"key; one has {value!r:.80}"
            )
    has_plain_floats = any(type(value) is float for value in values)
    return torch.from_numpy(np.array(values, np.float32 if has_plain_floats else None))


def _tensor(values: np.ndarray | torch.Tensor) -> torch.Tensor:
    """torch has no negative strides, such as those of a reversed array."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.as_tensor(np.ascontiguousarray(values))


def _alike(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """An empty tensor stands for an absent field, so its dtype and shape do not count."""
    present = [tensor for tensor in tensors if len(tensor)] or tensors
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in present})
    return [(tensor if len(tensor) else present[0][:0]).to(dtype) for tensor in tensors]
