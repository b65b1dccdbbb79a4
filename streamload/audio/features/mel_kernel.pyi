"""The module that mel_kernel.c is built into. All values are contiguous float32."""

import numpy as np

VERSION: int
HAS_AVX2: int

def make_plan(
    window: bytes,
    hop: int,
    fft_size: int,
    triangles: bytes,
    floor: float,
    preemphasis: float,
    is_magnitude: bool,
    epsilon: float,
    /,
) -> object | None:
    """Tables for `compute`, or None for a setting that the kernel cannot do.

    `triangles` has a row of `fft_size // 2 + 1` weights for each mel bin.
    """

def compute(
    plan: object,
    out: np.ndarray,
    left: np.ndarray,
    samples: np.ndarray,
    right: np.ndarray,
    wants_avx2: bool,
    /,
) -> None:
    """Fill each row of `out` from one frame of the three pieces, laid end to end."""
