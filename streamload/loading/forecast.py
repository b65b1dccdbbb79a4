"""What an epoch will look like, from the indexes alone."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamload.loading.dataset import ShardDataset
from streamload.pipeline.job import Counters
from streamload.sampling import quality
from streamload.sampling.layout import Layout
from streamload.sampling.order.items import LENGTH, NO_ITEMS
from streamload.sampling.plan import Plan
from streamload.units import MICROS

_BATCHES_IN_FLIGHT = 4


def plan_epoch(dataset: ShardDataset, ranks: int, workers: int, epoch: int) -> Plan:
    source, options = dataset.pipeline
    if dataset.virtual_ranks:
        ranks, workers = dataset.virtual_ranks, 1
    layout = Layout(ranks, workers, options.sampling.budget, options.sampling.buffer_mb)
    job = dataset.pipeline.first_job(epoch, layout, rank=0)
    with contextlib.closing(source.open(options, job, 0, Counters())) as feed:
        return feed.plan()


def forecast(dataset: ShardDataset, ranks: int, workers: int, epoch: int = 0) -> dict[str, Any]:
    try:
        plan = plan_epoch(dataset, ranks, workers, epoch)
    except TypeError as error:  # for a command, the wrong kind of source is a bad value
        raise ValueError(error) from None
    ranks, workers = plan.layout.ranks, 1 if dataset.virtual_ranks else workers
    budget, contents = plan.layout.budget, dataset.pipeline.options.contents
    totals = Counters()

    def lengths_of(rank: int) -> Iterator[np.ndarray]:
        for _, items in plan.all_steps(rank):
            items = NO_ITEMS if items is None else items
            lengths = np.repeat(
                items[:, LENGTH], budget.group_size or 1
            )  # a group counts as its longest
            room = budget.padded(lengths).sum()
            totals["largest"] = max(totals["largest"], room / MICROS)
            totals.add(
                weight=float(budget.weigh(items, items[:, LENGTH]).sum()),
                batches=min(len(items), 1),
            )
            yield lengths / MICROS

    facts = quality.epoch_quality(map(lengths_of, range(ranks)), budget)
    if budget.pack:
        facts["fill"] = totals["weight"] / (totals["batches"] * budget.weight)
    share = totals["weight"] / (ranks * plan.layout.workers)
    window = share / math.ceil(share / plan.window.weight)
    batch_mb = contents.batch_bytes(budget.max_duration or totals["largest"]) / 1e6
    return facts | {
        "window_hours": facts["hours"] * window / totals["weight"],
        "window_mb": window * plan.window.bytes_per_weight / 1e6 * plan.layout.workers / workers,
        "batch_mb": batch_mb,
        "batch_buffers_mb": _BATCHES_IN_FLIGHT * batch_mb,
    }
