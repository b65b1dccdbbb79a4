"""One field of several samples, in one array.

Each sample lands in a row, behind those that came before it in that row. For three samples of 3, 1
and 2 steps:

    padded    a a a     rows     0 1 2        packed    a a a b c c     rows     0 0 0
              b . .     offsets  0 0 0                                  offsets  0 3 4
              c c .

The arrays may be numpy's or torch's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Placement(NamedTuple):
    """The row of a batch that each sample lands in."""

    rows: Sequence[int]  # in rising order, from 0
    has_row_axis: bool = True  # a pack is delivered as its one row, with the samples' offsets

    @classmethod
    def padded(cls, count: int) -> "Placement":
        return cls(range(count))

    @classmethod
    def packed(cls, count: int) -> "Placement":
        return cls([0] * count, has_row_axis=False)

    def offsets(self, lengths: Sequence[int]) -> list[int]:
        """Where each sample starts in its row, if they have these lengths."""
        return self._lay_out(lengths)[0]

    def extent(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The number of rows, and the steps of the fullest."""
        ends = self._lay_out(lengths)[1]
        return len(ends), max(ends, default=0)

    def only(self, numbers: Sequence[int]) -> "Placement":
        """The placement of these samples alone. Rows that are left empty are closed up."""
        if len(numbers) == len(self.rows):
            return self
        _, rows = np.unique([self.rows[number] for number in numbers], return_inverse=True)
        return self._replace(rows=rows.tolist())

    def _lay_out(self, lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        if not self.rows or self.rows[-1] == len(self.rows) - 1:  # each has a row of its own
            return [0] * len(lengths), list(lengths)
        offsets, ends = [], [0] * (self.rows[-1] + 1)
        for row, length in zip(self.rows, lengths):
            offsets.append(ends[row])
            ends[row] += length
        return offsets, ends


class Column:
    """An array of (rows, time, ...) or (rows, channels, time, ...), which samples are made in.

    Room is kept for each sample by its planned length. If some are skipped or come out shorter,
    `finish` moves the others up, so that no gap is left.
    """

    def __init__(
        self,
        array: Any,
        placement: Placement,
        planned_lengths: Sequence[int],
        *,
        padding: float = 0,
        by_channel: bool = False,
        keeps_width: bool = False,
    ) -> None:
        self._array, self._padding, self._by_channel = array, padding, by_channel
        self._placement, self._keeps_width = placement, keeps_width
        self._places = list(zip(placement.rows, placement.offsets(planned_lengths)))
        self._lengths: dict[int, int] = {}  # of the samples that were put, by their numbers
        self.channels: dict[int, int] = {}  # of those samples, if there is a channel axis
        self._offered: Any = None
        self._has_own_padding = False

    def room(self, number: int, length: int, channels: int) -> Any:
        """Where a sample belongs. One that is made there need not be copied."""
        row, offset = self._places[number]
        if self._by_channel:
            self._offered = self._array[row, :channels, offset : offset + length]
        else:
            self._offered = self._array[row, offset : offset + length]
        return self._offered

    def whole_row(self, number: int, channels: int) -> Any:
        """A sample's row together with its padding, which the caller then fills in."""
        self._has_own_padding = True
        row = self._array[self._placement.rows[number]]
        if not self._by_channel:
            return row
        row[channels:] = self._padding
        return row[:channels]

    def put(self, number: int, values: Any) -> None:
        length = self._lengths[number] = values.shape[1 if self._by_channel else 0]
        if values is not self._offered:
            self.room(number, length, len(values))[...] = values
        if self._by_channel:
            row, offset = self._places[number]
            self._array[row, len(values) :, offset : offset + length] = self._padding
            self.channels[number] = len(values)

    def remove(self, number: int) -> None:
        del self._lengths[number]
        self.channels.pop(number, None)

    def finish(self, name: str) -> dict[str, Any]:
        """A batch's entries for this field. The array need not be contiguous."""
        by_time = self._array.swapaxes(1, 2) if self._by_channel else self._array
        placement, lengths = self._placement.only(list(self._lengths)), list(self._lengths.values())
        offsets, ends = placement.offsets(lengths), dict[int, int]()
        for (number, length), row, offset in zip(self._lengths.items(), placement.rows, offsets):
            size = by_time.shape[1] if self._has_own_padding else length
            old_row, old_offset = self._places[number]
            if (old_row, old_offset) != (row, offset):
                by_time[row, offset:][:size] = by_time[old_row, old_offset:][:size]
            ends[row] = offset + size
        used = by_time[: len(ends), : None if self._keeps_width else max(ends.values())]
        for row, end in ends.items():
            used[row, end:] = self._padding
        array = used.swapaxes(1, 2) if self._by_channel else used
        entries = {name: array, f"{name}_lens": np.array(lengths, np.int64)}
        if placement.has_row_axis:
            return entries
        if ends[0] >> 31:  # attention kernels take offsets as int32
            raise ValueError(f"{name} has 2**31 steps or more, too many for int32; lower pack")
        return entries | {
            name: array[0],
            f"{name}_offsets": np.array([*offsets, ends[0]], np.int32),
        }


def column_of(
    samples: Sequence[Any],
    placement: Placement,
    allocate: Callable[[tuple[int, ...]], Any],
    *,
    width: int = 0,
    padding: float = 0,
    by_channel: bool = False,
) -> Column:
    """A column, at least so wide, that holds samples which exist already."""
    time = 1 if by_channel else 0
    lengths = [values.shape[time] for values in samples]
    rows, fullest = placement.extent(lengths)
    channels = [max(map(len, samples))] if by_channel else []
    array = allocate((rows, *channels, max(width, fullest), *samples[0].shape[time + 1 :]))
    column = Column(
        array, placement, lengths, padding=padding, by_channel=by_channel, keeps_width=True
    )
    for number, values in enumerate(samples):
        column.put(number, values)
    return column
