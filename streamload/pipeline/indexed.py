"""The source of shard sets with indexes: one set, or a `Mix` of several."""

import math
import operator
from typing import Any

from streamload.hashing import digest
from streamload.pipeline.indexed_feed import IndexedFeed
from streamload.pipeline.job import Job, Tally
from streamload.pipeline.mix import Mix, quotas_of
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.selection import check_budget, kept_micros
from streamload.shards.choosing import Request, choose_fields
from streamload.shards.fields import Field
from streamload.shards.reading import SetReader
from streamload.units import MICROS


class IndexedSource:
    """A `Source`. It can do any job from any place, so its hooks have nothing to say."""

    def __init__(self, sets: list[SetReader], mix: Mix | None) -> None:
        self._sets, self._mix = sets, mix
        self.endless = bool(mix and mix.endless)

    def fingerprint(self) -> str:
        samples = sum(int(shards.totals["samples"].sum()) for shards in self._sets)
        return f"{samples} samples, {digest(*(s.fingerprint() for s in self._sets)):016x}"

    def mix_settings(self) -> list[Any] | None:
        if not (mix := self._mix):
            return None
        return [mix.weights, mix.temperature, mix.hours, mix.endless, mix.one_source_per_batch]

    def choose_fields(self, request: Request, sampling: Sampling) -> tuple[Field, ...]:
        fields = choose_fields(self._sets, request)
        for shards in self._sets:
            check_budget(shards, sampling)
        return fields

    def hours(self, sampling: Sampling) -> float:
        sizes = [max(int(kept_micros(shards, sampling).sum()), 1) for shards in self._sets]
        if self.endless:
            return math.inf
        timed = [int(s.totals["micros"].sum()) / int(s.totals["weight"].sum()) for s in self._sets]
        return sum(map(operator.mul, quotas_of(self._mix, sizes), timed)) / MICROS / 3600

    def before_job(self, job: Job) -> None:
        pass

    def batches_to_replay(self, job: Job) -> int:
        return 0

    def after_epoch(self, tally: Tally) -> None:
        pass

    def open(self, options: Options, job: Job, worker: int, tally: Tally) -> IndexedFeed:
        return IndexedFeed(self._sets, self._mix, options, job, worker, tally)
