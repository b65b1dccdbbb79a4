"""Durations as whole microseconds, so that sums are exact and every machine makes the same plan."""

from typing import Any

MICROS = 1_000_000  # in a second


def to_micros(frames: Any, rate: Any) -> Any:
    """The duration of so many frames at a whole-number rate, rounded up.

    Takes numbers or arrays.
    """
    return -(-frames * MICROS // rate)
