"""The order in which a window's batches leave, chosen so that ranks meet batches of like length.

Each step has a number in [0, 1) that all ranks share, and takes the batch at that quantile of its
window. The number grows by the golden ratio from step to step, so any run of steps covers the range
evenly. Ranks therefore agree even where their windows start at different steps. For five batches,
numbered from long to short:

    step      0     1     2     3     4
    number    0.10  0.72  0.34  0.95  0.57
    batch     0     3     1     4     2
"""

import numpy as np

from streamload.hashing import uniform

_GOLDEN = 0.6180339887498949


def leaving_order(first_step: int, count: int, phase: float) -> np.ndarray:
    """Which of `count` batches, sorted by length, leaves at each step from `first_step` on."""
    numbers = (phase + np.arange(first_step, first_step + count) * _GOLDEN) % 1
    return np.argsort(np.argsort(numbers, kind="stable"))


def worker_phase(worker: int, workers: int, *seed: int | str) -> float:
    """A worker's first number. A rank's workers are staggered, so its turns cover all lengths."""
    return float(uniform(np.zeros(1), "order", *seed)[0]) + stagger(worker, workers)


def stagger(worker: int, workers: int) -> float:
    """Evenly spaced numbers between 0 and 1, far apart for workers whose turns are adjacent."""
    place = sum(other * _GOLDEN % 1 < worker * _GOLDEN % 1 for other in range(workers))
    return (place + 0.5) / workers
