"""Sources that exist as index rows alone, and plans of them."""

import itertools
from collections import Counter

import numpy as np

from streamload.audio.resample import resampled_length
from streamload.sampling.batching.budget import Budget
from streamload.sampling.layout import Layout
from streamload.sampling.order.cuts import Clock
from streamload.sampling.order.epoch_order import PlacedItems, SourceQuota
from streamload.sampling.order.items import COST, FRAMES, LENGTH, ROW, SHARD, SOURCE, SPEED, make_items
from streamload.sampling.resume.history import History, MixSettings, Origin
from streamload.sampling.resume.replay import replay
from streamload.shards.format import index
from streamload.units import to_micros


def costs(micros):
    return 1 + micros // 40_000


class Synthetic:
    """A source with these durations in each shard."""

    budget = Budget(1)

    def __init__(self, shards, number=0, speeds=(1.0,)):
        self.number, self.speeds, self.rows, self.opened = number, np.array(speeds), [], set()
        for seconds in shards:
            rows = np.zeros(len(seconds), index.ROW)
            rows["frames"], rows["rate"] = np.asarray(seconds) * 16000, 16000
            rows["micros"] = to_micros(rows["frames"].astype(np.int64), 16000)
            rows["characters"] = 1 + np.arange(len(rows)) * 7919 % 97
            self.rows.append(rows)
        self.weights = np.array([rows["micros"].sum() for rows in self.rows])
        self.samples = Counter((number, shard, row) for shard, rows in enumerate(self.rows) for row in range(len(rows)))

    def placed(self, wanted):
        tables = {}
        for shard, source_pass in wanted:
            self.opened.add(shard)
            rows = self.rows[shard]
            kept, seed = np.ones(len(rows), bool), (self.number, shard, source_pass)
            clock = Clock(rows["frames"], rows["rate"], rows["follows"])
            made = make_items(clock, rows["micros"], kept, rows["characters"], None, len(self.speeds), *seed)
            items = made.items
            samples = resampled_length(items[:, FRAMES], 16000 * self.speeds[items[:, SPEED]], 16000)
            items[:, SOURCE], items[:, SHARD], items[:, LENGTH] = self.number, shard, to_micros(samples, 16000)
            items[:, COST] = costs(items[:, LENGTH])
            weights = self.budget.weigh(items, made.weights)
            tables[shard, source_pass] = PlacedItems(made._replace(weights=weights), int(self.weights[shard]))
        return tables

    def filled_as(self, budget):
        """Weigh the shards by what fills this budget."""
        self.budget, every = budget, [(shard, 0) for shard in range(len(self.rows))]
        tables = [table.items for table in self.placed(every).values()]
        self.weights = np.array([budget.weigh(items, items[:, LENGTH]).sum() for items in tables])
        return self

    def quota(self, passes=1.0):
        size = int(self.weights.sum())
        return SourceQuota(self, self.number, round(size * passes), 0.032, self.samples.total() / size)


def random_source(rng, number=0, most_shards=12, most_rows=120):
    sizes = rng.integers(1, most_rows, rng.integers(1, most_shards))
    return Synthetic([rng.uniform(0.1, rng.uniform(1, 20), size) for size in sizes], number)


def random_layout(rng, most_ranks=6):
    budget = Budget(
        float(rng.integers(20, 200)), rng.choice([None, 3, 40]), rng.choice([None, 400]), rng.choice([None, 15])
    )
    return Layout(int(rng.integers(1, most_ranks)), int(rng.integers(1, 5)), budget, rng.choice([1, 10, 1000]).item())


def plan_of(data, stages, epoch=0, rank=0, version=2):
    mix = MixSettings((1.0,) * len(data.quotas), endless=data.endless, one_source_per_batch=data.by_source)
    history = History(Origin(mix=mix), version1_stages=len(stages), began_in_version1=version == 1)
    return replay(history, epoch, tuple(stages), rank, lambda _: data).plan


def run(data, stages, epoch=0, limit=None, version=2):
    """Each rank's remaining steps."""
    plans = [plan_of(data, stages, epoch, rank, version) for rank in range(stages[-1].layout.ranks)]
    return [list(itertools.islice(plan.all_steps(rank), limit)) for rank, plan in enumerate(plans)]


def counts(data, stages, epoch=0):
    return [plan_of(data, stages, epoch, rank).schedule(rank).count() for rank in range(stages[-1].layout.ranks)]


def keys(steps):
    return [tuple(item[: ROW + 1]) for step in steps if step.items is not None for item in step.items.tolist()]


def seen(ranks):
    return Counter(key for steps in ranks for key in keys(steps))


def seconds(steps):
    return sum(step.items[:, LENGTH].sum() for step in steps) / 1e6


def asr_like(count, shards, seed=0):
    drawn = np.random.default_rng(seed).lognormal(np.log(7), 0.65, 2 * count)
    return Synthetic(np.array_split(drawn[(drawn >= 1) & (drawn <= 30)][:count], shards))
