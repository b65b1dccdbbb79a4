"""Where chunks and crops start. A crop is one stretch of a sample, and chunks are many.

A recording is stored in parts, one to a row. A region is a run of kept rows whose audio continues
from one to the next. Chunks may span rows, but never leave their region. For a region of 25 s:

    rows                    |-----------|------------|
    Chunks(10, step=10)     [--------][--------]            the last one is moved back,
                                           [--------]       so that it ends with the region
    Chunks(10)                [--------]  [--------]        two or three, drawn anew each epoch
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamload.checks import check_positive
from streamload.hashing import Part, uniform
from streamload.printing import PrintsAsCall
from streamload.units import MICROS

_COARSEST_GRID = Fraction(1, 10)


@dataclass(frozen=True, repr=False)
class Chunks(PrintsAsCall):
    """Has a `ShardDataset` yield chunks of long recordings in place of whole samples.

    Args:
        duration: Seconds in a chunk.
        step: Seconds between the starts of a sliding window, which pads recordings that are too
            short. Without it, chunks are drawn at random each epoch and such recordings are left
            out; with `shuffle=False` the step is then the duration.
    """

    duration: float
    step: float | None = None

    def __post_init__(self) -> None:
        check_positive(duration=self.duration, step=self.step)


class Clock(NamedTuple):
    """The time of each row: that of its `audio` or, if it has none, microseconds."""

    frames: np.ndarray
    rate: np.ndarray
    follows: np.ndarray  # whether a chunk may run on into this row from the one before
    grid: float | None = None  # chunks start at multiples of these seconds


def place_chunks(
    clock: Clock, kept: np.ndarray, chunks: Chunks, seed: tuple[Part, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each chunk's row, its start in that row and its frames; and which rows are of use."""
    row_ends = np.cumsum(clock.frames, dtype=np.int64)
    row_begins = row_ends - clock.frames
    continues = clock.follows & kept & np.append(False, kept[:-1])

    # One value for each region:
    first_rows = np.flatnonzero(~continues)
    span = np.diff(row_begins[first_rows], append=row_ends[-1])
    rate = clock.rate[first_rows].astype(np.int64)
    size = np.maximum(1, np.rint(chunks.duration * rate).astype(np.int64))
    last_start = np.maximum(span - size, 0)
    if clock.grid:
        last_start = _on_grid(last_start, rate, clock.grid)
    if chunks.step is None:  # as many chunks as fit, on average
        usable = kept[first_rows] & (span >= size)
        counts = np.floor(span / size + uniform(first_rows, "count", *seed)).astype(np.int64)
    else:
        usable = kept[first_rows]
        # A step of less than the grid would give some chunks twice.
        step = np.maximum(np.rint(chunks.step * rate), np.ceil((clock.grid or 0) * rate))
        step = np.maximum(1, step.astype(np.int64))
        counts = 1 + -(-last_start // step)
    counts = np.where(usable, counts, 0)

    # One value for each chunk:
    region = np.repeat(np.arange(len(first_rows)), counts)
    nth = np.arange(len(region)) - np.repeat(np.cumsum(counts) - counts, counts)
    if chunks.step is None:  # the nth of n chunks starts within the nth of n equal stretches
        share = (nth + uniform(np.arange(len(region)), "start", *seed)) / counts[region]
        within = (share * (last_start[region] + 1)).astype(np.int64)
    else:
        within = nth * step[region]
    if clock.grid:
        within = _on_grid(within, rate[region], clock.grid)
    start = row_begins[first_rows][region] + np.minimum(within, last_start[region])
    if clock.grid:  # which may have moved two chunks to one place
        is_new = np.diff(start, prepend=-1) > 0
        start, region = start[is_new], region[is_new]
    row = np.searchsorted(row_ends, start, "right")
    region_of_row = np.cumsum(~continues) - 1
    return row, start - row_begins[row], np.minimum(size, span)[region], usable[region_of_row]


def _on_grid(frames: np.ndarray, rate: np.ndarray, grid: float) -> np.ndarray:
    """The last place on the grid that rounds to no more than so many frames."""
    return np.rint(down_to_grid((frames + 0.49) / rate, grid) * rate).astype(np.int64)


def frame_grid(rates: Sequence[float]) -> float | None:
    """Seconds between the places where frames at all these rates meet.

    If they meet less than ten times a second, the slowest rate's frames decide.
    """
    if not rates:
        return None
    periods = [1 / Fraction(rate).limit_denominator(10_000) for rate in rates]
    numerators, denominators = zip(*(period.as_integer_ratio() for period in periods))
    common = Fraction(math.lcm(*numerators), math.gcd(*denominators))
    return float(common if common <= _COARSEST_GRID else max(periods))


def down_to_grid(seconds: np.ndarray, grid: float) -> np.ndarray:
    return np.floor(seconds / grid + 1e-6) * grid


def place_crops(rows: np.ndarray, room: np.ndarray, grid: float | None, *seed: Part) -> np.ndarray:
    """For each row, a start in microseconds, drawn evenly from 0 up to its `room` in seconds."""
    grid = grid or 1 / MICROS
    last = down_to_grid(np.maximum(room, 0), grid)
    starts = down_to_grid(uniform(rows, "crop", *seed) * (last + grid), grid)
    return np.rint(np.minimum(starts, last) * MICROS).astype(np.int64)
