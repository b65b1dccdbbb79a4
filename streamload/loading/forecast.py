"""What an epoch will look like, from the indexes alone."""

from typing import Any

import numpy as np

from streamload.loading.catalog import Catalog, planning_data
from streamload.loading.dataset import ShardDataset
from streamload.sampling.items import LENGTH
from streamload.sampling.plan import Layout, Plan, Stage
from streamload.shards.index import MICROS

_ATTENTION_SECONDS = 30  # a step is taken to cost count x (T + T²/30)
_BATCHES_IN_FLIGHT = 4


def forecast(dataset: ShardDataset, ranks: int, workers: int, epoch: int = 0) -> dict[str, Any]:
    options, sources = dataset._options, dataset._sources
    if sources.tars:
        raise ValueError("tars without an index cannot be planned ahead; run `streamload index` on them")
    data = planning_data([Catalog(shards, n, options) for n, shards in enumerate(sources.sets)], sources.mix, options)
    plan = Plan(data, epoch, [Stage(Layout(ranks, workers, options.budget, options.buffer_mb), 0)])
    steps, audio, slowest = [], [], np.zeros(0)
    samples, padded, useful = 0, 0.0, 0.0
    for rank in range(ranks):
        costs, seconds = [], 0.0
        for step in plan.all_steps(rank):
            lengths = np.zeros(0) if step.items is None else step.items[:, LENGTH] / MICROS
            longest = lengths.max(initial=0)
            costs.append(len(lengths) * _cost(longest))
            samples, seconds = samples + len(lengths), seconds + lengths.sum()
            padded, useful = padded + len(lengths) * longest, useful + _cost(lengths).sum()
        steps.append(len(costs))
        audio.append(seconds)
        slowest = np.pad(slowest, (0, max(len(costs) - len(slowest), 0)))
        slowest[: len(costs)] = np.maximum(slowest[: len(costs)], costs)
    share = sum(audio) * MICROS / (ranks * workers)
    window = share / np.ceil(share / plan.window_micros)
    batch_mb = options.batch_bytes / 1e6
    return {
        "samples": samples,
        "hours": float(sum(audio) / 3600),
        "steps": steps,
        "padding": float(1 - sum(audio) / padded),
        "audio_imbalance": float(max(audio) / np.mean(audio) - 1),
        "step_imbalance": max(steps) / float(np.mean(steps)) - 1,
        "useful_share": float(useful / (ranks * slowest.sum())),
        "window_hours": float(window / MICROS / 3600),
        "window_mb": float(window * plan.bytes_per_micro / 1e6),
        "batch_mb": batch_mb,
        "batch_buffers_mb": _BATCHES_IN_FLIGHT * batch_mb,
    }


def _cost(seconds: Any) -> Any:
    return seconds + seconds**2 / _ATTENTION_SECONDS
