"""Checks of arguments, with messages that quote the bad value."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def check_positive(**values: float | None) -> None:
    """Each value is None, or a finite number above zero."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a positive number, not {value!r}")


def check_channel(channel: Any, words: tuple[str, ...] = ("mix",)) -> int | str | None:
    if channel is None or channel in words:
        return channel
    if not isinstance(channel, Integral) or int(channel) < 0:
        named = ", ".join(map(repr, words))
        raise ValueError(f"channel must be {named} or a channel number from 0, not {channel!r}")
    return int(channel)


def check_sample_rate(rate: float) -> None:
    check_positive(sample_rate=rate)
    if not 1000 <= rate <= 768_000:
        raise ValueError(f"sample_rate is in Hz, from 1000 to 768000, such as 16000; got {rate}")
