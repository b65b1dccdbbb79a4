"""Random numbers addressed by integers.

Orders and plans come from here, never from numpy's generators, whose streams may change between
numpy releases while shards and saved states must not.
"""

import hashlib
from typing import Any

import numpy as np

Part = int | str | list[int]


def digest(*parts: Part) -> int:
    """64 random bits for these parts."""
    return int.from_bytes(
        hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


def mix(values: np.ndarray, *parts: Part) -> np.ndarray:
    """64 random bits for each value under these parts, as uint64 (the SplitMix64 function).

    The last part may be a list, with a number for each of so many equal runs of the values.
    """
    if parts and isinstance(last := parts[-1], list):
        of_runs = np.array([digest(*parts[:-1], number) for number in last], np.uint64)
        salt: Any = of_runs.repeat(len(values) // len(last))
    else:
        salt = np.uint64(digest(*parts))
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def uniform(values: np.ndarray, *parts: Part) -> np.ndarray:
    """A number in [0, 1) for each value under these parts."""
    return (mix(values, *parts) >> np.uint64(11)) * 2.0**-53


def permutation(count: int, *parts: int | str) -> np.ndarray:
    # The mixing is one-to-one, so there are no ties.
    return np.argsort(mix(np.arange(count), *parts))
