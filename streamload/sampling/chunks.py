"""Where the chunks of long recordings start.

A recording is stored in parts, one to a row. A region is a run of kept rows whose audio continues
from one to the next. Chunks may span rows, but never leave their region. For a region of 25 s:

    rows                    |-----------|------------|
    Chunks(10, step=10)     [--------][--------]            the last one is moved back,
                                           [--------]       so that it ends with the region
    Chunks(10)                [--------]  [--------]        two or three, drawn anew each epoch
"""

from dataclasses import dataclass

import numpy as np

from streamload.checks import check_positive
from streamload.hashing import uniform


@dataclass(frozen=True)
class Chunks:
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


def place_chunks(
    rows: np.ndarray, kept: np.ndarray, chunks: Chunks, seed: tuple[int | str, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each chunk's row, its start in that row and its frames; and which rows are of use."""
    row_ends = np.cumsum(rows["frames"], dtype=np.int64)
    row_begins = row_ends - rows["frames"]
    continues = (rows["follows"] > 0) & kept & np.append(False, kept[:-1])

    # One value for each region:
    first_rows = np.flatnonzero(~continues)
    span = np.diff(row_begins[first_rows], append=row_ends[-1])
    rate = rows["rate"][first_rows].astype(np.int64)
    size = np.maximum(1, np.rint(chunks.duration * rate).astype(np.int64))
    last_start = np.maximum(span - size, 0)
    if chunks.step is None:  # as many chunks as fit, on average
        usable = kept[first_rows] & (span >= size)
        counts = np.floor(span / size + uniform(first_rows, "count", *seed)).astype(np.int64)
    else:
        usable = kept[first_rows]
        step = np.maximum(1, np.rint(chunks.step * rate).astype(np.int64))
        counts = 1 + -(-last_start // step)
    counts *= usable

    # One value for each chunk:
    region = np.repeat(np.arange(len(first_rows)), counts)
    nth = np.arange(len(region)) - np.repeat(np.cumsum(counts) - counts, counts)
    if chunks.step is None:  # the nth of n chunks starts within the nth of n equal stretches
        share = (nth + uniform(np.arange(len(region)), "start", *seed)) / counts[region]
        within = (share * (last_start[region] + 1)).astype(np.int64)
    else:
        within = nth * step[region]
    start = row_begins[first_rows][region] + np.minimum(within, last_start[region])
    row = np.searchsorted(row_ends, start, "right")
    region_of_row = np.cumsum(~continues) - 1
    return row, start - row_begins[row], np.minimum(size, span)[region], usable[region_of_row]
