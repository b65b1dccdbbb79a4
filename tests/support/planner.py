"""Sources that exist as index rows alone, and plans of them."""

import functools
import itertools
from collections import Counter

import numpy as np

from streamload.pipeline.contents import Contents
from streamload.pipeline.options import NO_LIMIT, Options, Sampling
from streamload.pipeline.selection.filters import select
from streamload.pipeline.selection.items import items_of
from streamload.sampling.batching.budget import Budget
from streamload.sampling.layout import Layout
from streamload.sampling.order.epoch_order import PlacedItems, SourceQuota, gather
from streamload.sampling.order.items import IDENTITY, LENGTH, PASS, ROW, SHARD, SOURCE
from streamload.sampling.plan import Planner, Version2Planner
from streamload.sampling.resume.history import History, MixSettings, Origin
from streamload.sampling.resume.replay import replay
from streamload.sampling.resume.version1 import Version1Planner
from streamload.shards.format import index
from streamload.shards.format.fields import ArrayField, AudioField
from streamload.units import to_micros

_CONTENTS = Contents(
    fields=(AudioField(name="audio", rate=16000), ArrayField(name="features", aligned=False)),
    extractor=None,
    keeps_audio=False,
    padding={},
    stacked=(),
    transforms=(),
    batch_transforms=(),
)
_PLAIN = {"shortest": 0, "longest": NO_LIMIT} | dict.fromkeys(["keep", "count_tokens", "chunks", "crop"])


class Synthetic:
    """A source with these durations in each shard. A sample costs 25 a second in a pack."""

    budget = Budget(1)

    def __init__(self, shards, number=0, speeds=(1.0,)):
        self.number, self.rows, self.opened = number, [], set()
        sampling = Sampling(
            budget=Budget(1e6), buffer_mb=1, shuffle=True, seed=number, speeds=speeds, cost="features", **_PLAIN
        )
        self.options, self._placed = Options(sampling, _CONTENTS, None), functools.lru_cache(512)(self._place)
        for seconds in shards:
            rows = np.zeros(len(seconds), index.ROW)
            rows["frames"], rows["rate"] = np.asarray(seconds) * 16000, 16000
            rows["micros"] = to_micros(rows["frames"].astype(np.int64), 16000)
            rows["characters"] = 1 + np.arange(len(rows)) * 7919 % 97
            rows["audio_size"], rows["features_size"], rows["feature_frames"] = 1, 1, 1 + rows["micros"] // 40_000
            self.rows.append(rows)
        self.weights = np.array([rows["micros"].sum() for rows in self.rows])
        self.samples = Counter((number, shard, row) for shard, rows in enumerate(self.rows) for row in range(len(rows)))

    def _place(self, shard, source_pass, budget, weight):
        selection = select(index.Index(self.rows[shard], {}), (), self.options)
        made = items_of(selection, self.options, str, shard, source_pass)
        made.items[:, SOURCE], made.items[:, SHARD], made.items[:, PASS] = self.number, shard, source_pass
        made.items[:, IDENTITY] += (self.number << 20 | shard) << 32
        return PlacedItems(made._replace(weights=budget.weigh(made.items, made.weights)), weight)

    def placed(self, wanted):
        tables = {}
        for shard, source_pass in wanted:
            self.opened.add(shard)
            tables[shard, source_pass] = self._placed(shard, source_pass, self.budget, int(self.weights[shard]))
        return tables

    def whole_passes(self, passes):
        tables = self.placed([(shard, one) for one in passes for shard in range(len(self.rows))])
        return gather([table.between(0, int(self.weights[shard])) for (shard, _), table in tables.items()])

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


def plan_of(data, stages, epoch=0, rank=0, version=3):
    mix = MixSettings((1.0,) * len(data.quotas), endless=data.endless, one_source_per_batch=data.by_source)
    planner = Version1Planner(epoch, len(stages)) if version == 1 else Version2Planner() if version == 2 else Planner()
    return replay(planner, History(Origin(mix=mix)), epoch, tuple(stages), [rank], lambda _: data).plan


def run(data, stages, epoch=0, limit=None, version=3):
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
