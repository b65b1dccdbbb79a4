"""Random numbers addressed by integers.

Orders and plans come from here, never from numpy's generators, whose streams may change between
numpy releases while shards and saved states must not.
"""

import hashlib

import numpy as np


def digest(*parts: int | str) -> int:
    """64 random bits for these parts."""
    return int.from_bytes(
        hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


def mix(values: np.ndarray, *parts: int | str) -> np.ndarray:
    """64 random bits for each value under these parts, as uint64 (the SplitMix64 function)."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(digest(*parts))
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def uniform(values: np.ndarray, *parts: int | str) -> np.ndarray:
    """A number in [0, 1) for each value under these parts."""
    return (mix(values, *parts) >> np.uint64(11)) * 2.0**-53


def permutation(count: int, *parts: int | str) -> np.ndarray:
    # The mixing is one-to-one, so there are no ties.
    return np.argsort(mix(np.arange(count), *parts))
