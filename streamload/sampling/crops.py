"""Where crops start, and the grid on which crops and chunks are cut.

A frame of an aligned array belongs to the audio that it covers, so cuts fall between frames. With
labels at 50 Hz and codes at 75 Hz, the frames of both meet every 40 ms:

    labels    |  |  |  |  |  |  |
    codes     | | | | | | | | | |
    cuts      |     |     |     |
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from streamload.hashing import uniform
from streamload.units import MICROS

_COARSEST_GRID = Fraction(1, 10)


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


def place_crops(
    rows: np.ndarray, room: np.ndarray, grid: float | None, *seed: int | str
) -> np.ndarray:
    """For each row, a start in microseconds, drawn evenly from 0 up to its `room` in seconds."""
    grid = grid or 1 / MICROS
    last = down_to_grid(np.maximum(room, 0), grid)
    starts = down_to_grid(uniform(rows, "crop", *seed) * (last + grid), grid)
    return np.rint(np.minimum(starts, last) * MICROS).astype(np.int64)
