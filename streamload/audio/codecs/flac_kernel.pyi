"""The module that flac_kernel.c is built into."""

import numpy as np

HAS_AVX2: int

def decode_into(
    data: bytes, start: int, out: np.ndarray, channels: int, wants_avx2: bool, /
) -> bool:
    """Fill `out`, contiguous float32 with interleaved channels, from frame `start` on.

    False means that the kernel declines the stream. It may have written to `out` all the same.
    """
