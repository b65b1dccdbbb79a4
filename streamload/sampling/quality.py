"""How well an epoch's batches use the GPUs: their padding, and ranks waiting for the slowest.

An item of T seconds is taken to cost T + T²/30, as in a model with attention. A batch of a 2 s and
a 3 s item is padded by 1/6. It costs 2 x 3.3, of which 2.13 + 3.3 is useful.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from streamload.sampling.batching.budget import Budget
from streamload.units import MICROS

_ATTENTION_SECONDS = 30


def epoch_quality(ranks: Iterable[Iterable[np.ndarray]], budget: Budget) -> dict[str, Any]:
    """Figures on an epoch, given the seconds of each item of each batch of each rank."""
    steps, audio, slowest = [], [], np.zeros(0)
    samples, padded, useful = 0, 0.0, 0.0
    for batches in ranks:
        costs, seconds = [], 0.0
        for lengths in batches:
            rows = budget.padded(lengths * MICROS) / MICROS
            costs.append(_cost(rows).sum())
            samples, seconds = samples + len(lengths), seconds + lengths.sum()
            padded = padded + rows.sum()
            useful = useful + _cost(lengths).sum()
        steps.append(len(costs))
        audio.append(seconds)
        slowest = np.pad(slowest, (0, max(len(costs) - len(slowest), 0)))
        slowest[: len(costs)] = np.maximum(slowest[: len(costs)], costs)
    if not samples:
        raise ValueError("the epoch has no batches; lower the batch size, the ranks or the workers")
    return {
        "samples": samples,
        "hours": float(sum(audio) / 3600),
        "steps": steps,
        "padding": float(1 - sum(audio) / padded),
        "audio_imbalance": float(max(audio) / np.mean(audio) - 1),
        "step_imbalance": max(steps) / float(np.mean(steps)) - 1,
        "useful_share": float(useful / (len(steps) * slowest.sum())),
    }


def _cost(seconds: Any) -> Any:
    return seconds + seconds**2 / _ATTENTION_SECONDS
