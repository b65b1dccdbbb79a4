"""Laying a batch out in memory: an array for each field, and a list for each label."""

import difflib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from streamload.pipeline.job import Batch, Counters
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import chunk_steps, headroom_steps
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
        self._spec, self._options, self._contents = spec, options, options.contents
        self._fields = self._contents.delivered(spec.fields)
        self.widths = _fixed_widths(spec, options)
        self.columns = self._make_columns(allocate)
        self._rest: dict[int, dict[str, Any]] = {}  # of each sample, all that has no column
        self._most_steps: dict[str, list[int]] = {}

    def room_to_decode(self, number: int, field: Field, stretch: Stretch) -> np.ndarray:
        """The field's place, unless it is not part of the batch, or transforms might keep it."""
        if field.name in self.columns and not self._contents.transforms:
            return self.columns[field.name].room(number, stretch.length, stretch.channels)
        return np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)

    def most_steps(self, number: int) -> dict[str, int]:
        """How long transforms may make each field: as its row, if it has that to itself."""
        if not self._most_steps:
            for field in self._spec.fields:
                lengths, _ = _planned(field, self._spec, self._options)
                width = max([self.widths.get(field.name, 0), *lengths])
                has_own_rows = self._spec.placement.extent(lengths)[0] == len(lengths)
                self._most_steps[field.name] = [width] * len(lengths) if has_own_rows else lengths
        return {name: steps[number] for name, steps in self._most_steps.items()}

    def keep_whole_groups(self, size: int) -> int:
        """Take out the samples whose group has lost one, and count them."""
        added = Counter(number // size for number in self._rest)
        orphans = [number for number in self._rest if added[number // size] < size]
        for number in orphans:
            del self._rest[number]
            for column in self.columns.values():
                column.remove(number)
        return len(orphans)

    def add(self, number: int, sample: dict[str, Any]) -> None:
        for name, column in self.columns.items():
            column.put(number, sample.pop(name))
        self._rest[number] = sample

    def finish(self, counters: Counters, added_audio: Collection[str]) -> Batch | None:
        """The batch of the samples that were added, if there are any.

        What transforms made under the names in `added_audio` is laid out as `audio` is.
        """
        if not self._rest:
            return None
        batch: Batch = {}
        added = (name for sample in self._rest.values() for name in sample)
        for name in dict.fromkeys([*added, *self._contents.stacked]):
            values = [sample.get(name) for sample in self._rest.values()]
            batch |= self._collate_late(name, values, is_audio=name in added_audio)
        for field in self._fields:
            if column := self.columns.get(field.name):
                batch |= _tensors(column, field.name)
                if field.by_channel and len(field.channel_counts) != 1:
                    batch[f"{field.name}_channels"] = torch.tensor(list(column.channels.values()))
        self._check_padding_is_used(batch)
        self._count(batch, counters)
        return batch

    def _make_columns(self, allocate: Allocate) -> dict[str, Column]:
        fields = [field for field in self._fields if not self._contents.is_padded_late(field)]
        planned = [_planned(field, self._spec, self._options) for field in fields]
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

    def _collate_late(self, name: str, values: list[Any], is_audio: bool) -> Batch:
        """Labels, and what transforms made: a list, except that arrays become one tensor."""
        if name in self._contents.stacked:
            return {name: _stack(name, values)}
        if not all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            return {name: values}
        by_channel = is_audio and values[0].ndim == 2
        tensors = self._paddable(name, values, by_channel)
        column = column_of(
            tensors,
            self._spec.placement.only(list(self._rest)),
            tensors[0].new_empty,
            width=self.widths.get(AUDIO if is_audio else name, 0),
            padding=self._contents.padding.get(name, 0),
            by_channel=by_channel,
        )
        return _tensors(column, name)

    def _paddable(self, name: str, values: list[Any], by_channel: bool) -> list[torch.Tensor]:
        """Tensors of one dtype, which differ only in time. An empty one is an absent field."""
        ids = [sample.get("id") for sample in self._rest.values()]
        try:
            tensors = list(map(_tensor, values))
        except TypeError as error:
            raise TypeError(
                f"a transform gave {name!r} as an array that cannot become a tensor, in the batch "
                f"of {ids[0]!r}: {error} To get such values as they are, return a list"
            ) from None
        present = [at for at, tensor in enumerate(tensors) if len(tensor)] or [0]
        first, step_axes = tensors[present[0]], slice(2 if by_channel else 1, None)
        for at in present:
            if tensors[at].shape[step_axes] != first.shape[step_axes]:
                raise ValueError(
                    f"a transform gave {name!r} the shape {tuple(first.shape)} for "
                    f"{ids[present[0]]!r} and {tuple(tensors[at].shape)} for {ids[at]!r}. Time "
                    "must be the first axis, since only that is padded; transpose the array"
                )
        dtype = functools.reduce(torch.promote_types, {tensors[at].dtype for at in present})
        return [(tensor if len(tensor) else first[:0]).to(dtype) for tensor in tensors]

    def _check_padding_is_used(self, batch: Batch) -> None:
        """A key of `padding` that a batch lacks is misspelt, or is added to some batches only."""
        padding = self._contents.padding
        for name in padding.keys() - batch.keys() - {field.name for field in self._spec.fields}:
            with_zeros = [key for key in batch if f"{key}_lens" in batch and key not in padding]
            message = f"padding names {name!r}, but no transform made an array under that key"
            if meant := difflib.get_close_matches(name.lower(), with_zeros, 1, cutoff=0.75):
                raise ValueError(f"{message}, and {meant[0]!r} would be padded with 0; rename it")
            if others := [key for key in with_zeros if key != AUDIO]:
                warnings.warn(f"{message}, and {others} are padded with 0", stacklevel=1)

    def _count(self, batch: Batch, counters: Counters) -> None:
        seconds = [0.0] * len(self._rest)  # of each sample's longest aligned field
        padded = 0.0
        for field in self._fields:
            if field.aligned and field.rate and f"{field.name}_lens" in batch:
                own = [length / field.rate for length in batch[f"{field.name}_lens"].tolist()]
                seconds = list(map(max, seconds, own))
                shape = batch[field.name].shape
                rows, *row_shape = shape if self._spec.placement.has_row_axis else (1, *shape)
                padded = max(padded, rows * row_shape[1 if field.by_channel else 0] / field.rate)
        total = sum(seconds)
        counters.add(audio_seconds=total, padded_seconds=max(padded, total))
        for number, duration in zip(self._rest, seconds):
            planned = self._spec.samples[number]
            counters["samples"] += planned.size
            if planned.source:
                counters[f"audio_seconds/{planned.source}"] += duration


def _tensors(column: Column, name: str) -> Batch:
    return {key: _tensor(array).contiguous() for key, array in column.finish(name).items()}


def _fixed_widths(spec: BatchSpec, options: Options) -> dict[str, int]:
    """The steps of each aligned field in a padded batch, if chunks or `pad_to` decide them."""
    (sampling, contents, _), widths = options, {}
    aligned = [field for field in spec.fields if field.aligned and field.rate]
    if sampling.chunks:
        seconds = sampling.chunks.duration
        widths = {f.name: chunk_steps(f, seconds) + headroom_steps(f, sampling) for f in aligned}
    if sampling.budget.pad_to:
        steps = [max([widths.get(f.name, 0), *_planned(f, spec, options)[0]]) for f in aligned]
        longest = max((field.micros(count) for field, count in zip(aligned, steps)), default=0)
        seconds = sampling.budget.width(longest) / MICROS
        widths = {field.name: field.steps_in(seconds) for field in aligned}
    if AUDIO in widths and contents.extractor and contents.extracted and spec.audio_rate:
        frames = contents.extractor.num_frames(widths[AUDIO], spec.audio_rate)
        widths[contents.extracted.name] = int(frames)
    return widths


def planned_seconds(spec: BatchSpec, options: Options) -> float:
    """The duration of a batch's longest aligned field."""
    fields = [field for field in options.contents.delivered(spec.fields) if field.aligned]
    return max((max(_planned(f, spec, options)[0]) / (f.rate or 1) for f in fields), default=0.0)


def _planned(field: Field, spec: BatchSpec, options: Options) -> tuple[list[int], int]:
    """A field's length in each sample, with any headroom, and its greatest number of channels."""
    contents = options.contents
    if contents.extractor and field is contents.extracted:
        audio = next(field for field in spec.fields if field.name == AUDIO)
        lengths, channels = _planned(audio, spec, options)
        if not (rate := spec.audio_rate):  # none of the samples could be read
            return lengths, channels
        frames = contents.extractor.num_frames(np.array(lengths, np.int64), rate)
        return np.where(lengths, frames, 0).tolist(), channels
    stretches = [sample.stretches.get(field.name, ABSENT) for sample in spec.samples]
    channels = max([1, *field.channel_counts, *(stretch.channels for stretch in stretches)])
    extra = headroom_steps(field, options.sampling)
    return [stretch.length and stretch.length + extra for stretch in stretches], channels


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
    return torch.from_numpy(np.ascontiguousarray(values))
