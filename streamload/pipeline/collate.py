"""Laying a batch out in memory: a padded array for each field, and a list for each label."""

import functools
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
        self._contents = contents = options.contents
        self._chunk_seconds = options.sampling.chunks.duration if options.sampling.chunks else 0.0
        self._fields = contents.delivered(spec.fields)
        placed = [field for field in self._fields if not contents.is_padded_late(field)]
        rooms = [_room(field, spec, contents, self._chunk_seconds) for field in placed]
        shapes = [
            ((len(spec.samples), *f.shape_of(*room)), f.dtype) for f, room in zip(placed, rooms)
        ]
        self._columns = {f.name: _Column(f, array) for f, array in zip(placed, allocate(shapes))}
        self._rows: list[int] = []
        self._rest: list[dict[str, Any]] = []  # of each sample, all that has no column

    def place(self, name: str, row: int, length: int, channels: int) -> np.ndarray:
        """The part of the batch where a sample's field belongs."""
        return self._columns[name].place(row, length, channels)

    def room_to_decode(self, field: Field, row: int, stretch: Stretch) -> np.ndarray:
        """The field's place, unless it is not part of the batch, or transforms might keep it."""
        if field.name in self._columns and not self._contents.transforms:
            return self._columns[field.name].place(row, stretch.length, stretch.channels)
        return np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)

    def add(self, row: int, sample: dict[str, Any]) -> None:
        for name, column in self._columns.items():
            column.put(row, sample.pop(name))
        self._rows.append(row)
        self._rest.append(sample)

    def finish(self, tally: Tally) -> Batch | None:
        """The batch of the samples that were added, if there are any."""
        if not (count := len(self._rows)):
            return None
        batch = _collate_rest(self._rest, self._contents.padding)
        rows = slice(count) if self._rows[-1] == count - 1 else self._rows
        for column in self._columns.values():
            batch |= column.finish(
                rows, keep_width=bool(self._chunk_seconds) and column.field.aligned
            )
        seconds, width = np.zeros(count), 0.0  # of each sample's longest aligned field
        for field in self._fields:
            if field.aligned and field.rate and f"{field.name}_lens" in batch:
                seconds = np.maximum(seconds, batch[f"{field.name}_lens"].numpy() / field.rate)
                width = max(width, field.length_of(batch[field.name][0]) / field.rate)
        tally.add(samples=count, audio_seconds=float(seconds.sum()), padded_seconds=count * width)
        return batch


class _Column:
    """One field of all the samples: (batch, time, ...) or (batch, channels, time, ...)."""

    def __init__(self, field: Field, array: np.ndarray) -> None:
        self.field, self._array, self._by_channel = field, array, field.by_channel
        self._lengths: list[int] = []
        self._channels: list[int] = []
        self._offered: np.ndarray | None = None

    def place(self, row: int, length: int, channels: int) -> np.ndarray:
        if self._by_channel:
            self._offered = self._array[row, :channels, :length]
        else:
            self._offered = self._array[row, :length]
        return self._offered

    def put(self, row: int, values: np.ndarray) -> None:
        """Pad a sample, after copying it unless it was made in its place."""
        length, padding = values.shape[1 if self._by_channel else 0], self.field.padding
        if values is not self._offered:
            self.place(row, length, len(values))[...] = values
        if self._by_channel:
            self._array[row, :, length:] = self._array[row, len(values) :] = padding
            self._channels.append(len(values))
        else:
            self._array[row, length:] = padding
        self._lengths.append(length)

    def finish(self, rows: slice | list[int], keep_width: bool) -> Batch:
        """Skipped samples and transforms that shorten leave room over, which is cut off."""
        name, time = self.field.name, slice(None if keep_width else max(self._lengths))
        array = self._array[rows, :, time] if self._by_channel else self._array[rows, time]
        batch = {
            name: torch.from_numpy(np.ascontiguousarray(array)),
            f"{name}_lens": _counts(self._lengths),
        }
        if self._by_channel and len(self.field.channel_counts) != 1:
            batch[f"{name}_channels"] = _counts(self._channels)
        return batch


def planned_seconds(spec: BatchSpec, contents: Contents) -> float:
    """The duration of a batch's longest aligned field."""
    fields = [field for field in contents.delivered(spec.fields) if field.aligned]
    return max((_room(f, spec, contents, 0.0)[0] / (f.rate or 1) for f in fields), default=0.0)


def _room(
    field: Field, spec: BatchSpec, contents: Contents, chunk_seconds: float
) -> tuple[int, int]:
    """The greatest length and number of channels that a field has in a batch."""
    if contents.fbank and field is contents.extracted:
        audio = next(field for field in spec.fields if field.name == AUDIO)
        samples, channels = _room(audio, spec, contents, chunk_seconds)
        return int(
            contents.fbank.num_frames(samples, spec.audio_rate)
        ) if spec.audio_rate else 0, channels
    stretches = [s.stretches[field.name] for s in spec.samples if field.name in s.stretches]
    chunk = round(chunk_seconds * (field.rate or 0)) if field.aligned else 0
    length = max([chunk, *(stretch.length for stretch in stretches)])
    return length, max([1, *field.channel_counts, *(stretch.channels for stretch in stretches)])


def _collate_rest(samples: list[dict[str, Any]], padding: dict[str, float]) -> Batch:
    """Each key as a list, except that arrays are padded into a tensor."""
    batch: Batch = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values: list[Any] = [sample.get(name) for sample in samples]
        if all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            batch[name] = _pad(list(map(_tensor, values)), padding.get(name, 0))
            batch[f"{name}_lens"] = _counts([len(value) for value in values])
        else:
            batch[name] = values
    return batch


def _tensor(values: np.ndarray | torch.Tensor) -> torch.Tensor:
    """torch has no negative strides, such as those of a reversed array."""
    return (
        values
        if isinstance(values, torch.Tensor)
        else torch.as_tensor(np.ascontiguousarray(values))
    )


def _pad(tensors: list[torch.Tensor], padding: float) -> torch.Tensor:
    """An empty tensor stands for an absent field, so its dtype and shape do not count."""
    present = [tensor for tensor in tensors if len(tensor)] or tensors
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in present})
    tensors = [(tensor if len(tensor) else present[0][:0]).to(dtype) for tensor in tensors]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)


def _counts(values: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))
