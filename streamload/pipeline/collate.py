"""Laying a batch out in memory: an array for each field, and a list for each label."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from streamload.pipeline.columns import Column, PackedColumn, PaddedColumn, counts, offsets
from streamload.pipeline.contents import Contents
from streamload.pipeline.job import Batch, Tally
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import chunk_steps
from streamload.pipeline.spec import BatchSpec
from streamload.shards.format.fields import AUDIO, Field, Stretch
from streamload.units import MICROS

Shape = tuple[tuple[int, ...], str]  # with a dtype
Allocate = Callable[[Sequence[Shape]], list[np.ndarray]]  # gives all the arrays of one batch


def allocate_fresh(shapes: Sequence[Shape]) -> list[np.ndarray]:
    return [np.empty(shape, dtype) for shape, dtype in shapes]


class Collator:
    """Builds one batch. Its arrays exist from the start, so that samples are decoded into them."""

    def __init__(self, spec: BatchSpec, options: Options, allocate: Allocate) -> None:
        self._spec, self._contents, self._sampling = spec, options.contents, options.sampling
        self._fields = self._contents.delivered(spec.fields)
        self.widths = _fixed_widths(spec, options)
        placed = [field for field in self._fields if not self._contents.is_padded_late(field)]
        arrays = allocate([(self._shape(field), field.dtype) for field in placed])
        self.columns = {f.name: self._column(f, array) for f, array in zip(placed, arrays)}
        self._rest: list[dict[str, Any]] = []  # of each sample, all that has no column
        self._sources: list[str | None] = []

    def room_to_decode(self, field: Field, stretch: Stretch) -> np.ndarray:
        """The field's place, unless it is not part of the batch, or transforms might keep it."""
        if field.name in self.columns and not self._contents.transforms:
            return self.columns[field.name].place(stretch.length, stretch.channels)
        return np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)

    def add(self, sample: dict[str, Any], source: str | None) -> None:
        for name, column in self.columns.items():
            column.put(sample.pop(name))
        self._rest.append(sample)
        self._sources.append(source)

    def finish(self, tally: Tally) -> Batch | None:
        """The batch of the samples that were added, if there are any."""
        if not self._rest:
            return None
        batch: Batch = {}
        added = (name for sample in self._rest for name in sample)
        for name in dict.fromkeys([*added, *self._contents.stacked]):
            batch |= self._collate_late(name, [sample.get(name) for sample in self._rest])
        for column in self.columns.values():
            batch |= column.finish()
        self._count(batch, tally)
        return batch

    def _shape(self, field: Field) -> tuple[int, ...]:
        lengths, channels = _planned(field, self._spec, self._contents)
        if self._sampling.budget.pack:
            return field.shape_of(sum(lengths), channels)
        width = max([self.widths.get(field.name, 0), *lengths])
        return len(self._spec.samples), *field.shape_of(width, channels)

    def _column(self, field: Field, array: np.ndarray) -> Column:
        if self._sampling.budget.pack:
            return PackedColumn(field, array)
        return PaddedColumn(field, array, keeps_width=field.name in self.widths)

    def _collate_late(self, name: str, values: list[Any]) -> Batch:
        """Labels, and what transforms made: a list, except that arrays become one tensor."""
        if name in self._contents.stacked:
            return {name: _stack(name, values)}
        if not all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            return {name: values}
        tensors = _alike(list(map(_tensor, values)))
        lengths = list(map(len, values))
        if self._sampling.budget.pack:
            joined = {name: torch.cat(tensors), f"{name}_offsets": offsets(lengths)}
            return joined | {f"{name}_lens": counts(lengths)}
        width = max([self.widths.get(name, 0), *lengths])
        shape = len(tensors), width, *tensors[0].shape[1:]
        padded = tensors[0].new_full(shape, self._contents.padding.get(name, 0))
        for row, tensor in zip(padded, tensors):
            row[: len(tensor)] = tensor
        return {name: padded, f"{name}_lens": counts(lengths)}

    def _count(self, batch: Batch, tally: Tally) -> None:
        count = len(self._rest)
        seconds, width = np.zeros(count), 0.0  # of each sample's longest aligned field
        for field in self._fields:
            if field.aligned and field.rate and f"{field.name}_lens" in batch:
                seconds = np.maximum(seconds, batch[f"{field.name}_lens"].numpy() / field.rate)
                if not self._sampling.budget.pack:
                    width = max(width, field.length_of(batch[field.name][0]) / field.rate)
        total = float(seconds.sum())
        tally.add(samples=count, audio_seconds=total, padded_seconds=count * width or total)
        if self._sources[0]:
            for source, duration in zip(self._sources, seconds.tolist()):
                tally[f"audio_seconds/{source}"] += duration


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
    """A field's lengths in the samples that have it, and its greatest number of channels."""
    if contents.extractor and field is contents.extracted:
        audio = next(field for field in spec.fields if field.name == AUDIO)
        samples, channels = _planned(audio, spec, contents)
        if not (rate := spec.audio_rate):
            return [0], channels
        return (
            contents.extractor.num_frames(np.array(samples), rate) * np.sign(samples)
        ).tolist(), channels
    stretches = [s.stretches[field.name] for s in spec.samples if field.name in s.stretches]
    channels = max([1, *field.channel_counts, *(stretch.channels for stretch in stretches)])
    return [stretch.length for stretch in stretches] or [0], channels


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
    return (
        values
        if isinstance(values, torch.Tensor)
        else torch.as_tensor(np.ascontiguousarray(values))
    )


def _alike(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """An empty tensor stands for an absent field, so its dtype and shape do not count."""
    present = [tensor for tensor in tensors if len(tensor)] or tensors
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in present})
    return [(tensor if len(tensor) else present[0][:0]).to(dtype) for tensor in tensors]
