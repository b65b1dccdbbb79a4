"""What an epoch will look like, from the indexes alone."""

import contextlib
import math
from typing import Any

import numpy as np

from streamload.loading.dataset import ShardDataset
from streamload.pipeline.job import Job, Tally
from streamload.sampling import quality
from streamload.sampling.items import LENGTH
from streamload.sampling.layout import Layout, Stage
from streamload.sampling.plan import Plan
from streamload.units import MICROS

_BATCHES_IN_FLIGHT = 4


def plan_epoch(dataset: ShardDataset, ranks: int, workers: int, epoch: int) -> Plan:
    source, options = dataset.pipeline
    layout = Layout(ranks, workers, options.sampling.budget, options.sampling.buffer_mb)
    job = Job(epoch, (Stage(layout, 0),), rank=0)
    with contextlib.closing(source.open(options, job, 0, Tally())) as feed:
        return feed.plan()


def forecast(dataset: ShardDataset, ranks: int, workers: int, epoch: int = 0) -> dict[str, Any]:
    try:
        plan = plan_epoch(dataset, ranks, workers, epoch)
    except TypeError as error:  # for a command, the wrong kind of source is a bad value
        raise ValueError(error) from None
    facts = quality.measure(
        (
            np.zeros(0) if items is None else items[:, LENGTH] / MICROS
            for _, items in plan.all_steps(rank)
        )
        for rank in range(ranks)
    )
    share = facts["hours"] * 3600 * MICROS / (ranks * workers)
    window = share / math.ceil(share / plan.window.micros)
    batch_mb = dataset.pipeline.options.contents.batch_bytes(plan.layout.budget.max_duration) / 1e6
    return facts | {
        "window_hours": window / MICROS / 3600,
        "window_mb": window * plan.window.bytes_per_micro / 1e6,
        "batch_mb": batch_mb,
        "batch_buffers_mb": _BATCHES_IN_FLIGHT * batch_mb,
    }
