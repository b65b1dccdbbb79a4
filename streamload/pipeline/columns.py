"""One field of all the samples of a batch, in an array that exists before they are decoded.

Three samples of 3, 1 and 2 steps, padded and packed:

    a a a        a a a b c c        lens     3 1 2
    b . .                           offsets  0 3 4 6
    c c .
"""

import numpy as np
import torch

from streamload.pipeline.job import Batch
from streamload.shards.format.fields import Field


class Column:
    """Samples are added in order. A skipped one leaves no gap."""

    def __init__(self, field: Field, array: np.ndarray) -> None:
        self.field, self._array, self._by_channel = field, array, field.by_channel
        self._lengths: list[int] = []
        self._channels: list[int] = []
        self._offered: np.ndarray | None = None

    def place(self, length: int, channels: int) -> np.ndarray:
        """Where the next sample belongs. One that is made there need not be copied."""
        room = self._room()
        self._offered = room[:channels, :length] if self._by_channel else room[:length]
        return self._offered

    def put(self, values: np.ndarray) -> None:
        length = values.shape[1 if self._by_channel else 0]
        if values is not self._offered:
            self.place(length, len(values))[...] = values
        if self._by_channel:
            self._room()[len(values) :, :length] = self.field.padding
            self._channels.append(len(values))
        self._end_sample(length)
        self._lengths.append(length)

    def finish(self) -> Batch:
        name = self.field.name
        batch = {
            name: torch.from_numpy(np.ascontiguousarray(self._used())),
            f"{name}_lens": counts(self._lengths),
        }
        if self._by_channel and len(self.field.channel_counts) != 1:
            batch[f"{name}_channels"] = counts(self._channels)
        return batch

    def _room(self) -> np.ndarray:
        """All the room that the next sample could take."""
        raise NotImplementedError

    def _end_sample(self, length: int) -> None:
        raise NotImplementedError

    def _used(self) -> np.ndarray:
        """The array without the room that skipped or shortened samples left over."""
        raise NotImplementedError


class PaddedColumn(Column):
    """(batch, time, ...) or (batch, channels, time, ...)."""

    def __init__(self, field: Field, array: np.ndarray, keeps_width: bool) -> None:
        super().__init__(field, array)
        self._keeps_width, self._is_padded = keeps_width, False

    def whole_row(self, channels: int) -> np.ndarray:
        """The next sample's place together with its padding, which the caller then fills in."""
        self._is_padded = True
        if self._by_channel:
            self._room()[channels:] = self.field.padding
            return self._room()[:channels]
        return self._room()

    def _room(self) -> np.ndarray:
        return self._array[len(self._lengths)]

    def _end_sample(self, length: int) -> None:
        if not self._is_padded:
            room = self._room()
            (room[:, length:] if self._by_channel else room[length:])[...] = self.field.padding

    def _used(self) -> np.ndarray:
        rows = self._array[: len(self._lengths)]
        time = slice(None if self._keeps_width else max(self._lengths))
        return rows[:, :, time] if self._by_channel else rows[:, time]


class PackedColumn(Column):
    """(time, ...) or (channels, time, ...)."""

    _offset = 0

    def finish(self) -> Batch:
        return super().finish() | {f"{self.field.name}_offsets": offsets(self._lengths)}

    def _room(self) -> np.ndarray:
        return self._array[:, self._offset :] if self._by_channel else self._array[self._offset :]

    def _end_sample(self, length: int) -> None:
        self._offset += length

    def _used(self) -> np.ndarray:
        return self._array[:, : self._offset] if self._by_channel else self._array[: self._offset]


def counts(values: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))


def offsets(lengths: list[int]) -> torch.Tensor:
    """int32, as attention kernels take them."""
    if sum(lengths) >> 31:
        raise ValueError("a packed field has 2**31 steps or more, too many for int32; lower pack")
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
