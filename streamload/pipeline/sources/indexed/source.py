"""The source of shard sets with indexes: one set, or a `Mix` of several."""

import math
import operator

from streamload.hashing import digest
from streamload.pipeline.job import Job, Tally
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.selection.items import check_budget, kept_micros
from streamload.pipeline.sources.indexed.feed import IndexedFeed
from streamload.pipeline.sources.indexed.plan_data import Catalogs
from streamload.pipeline.sources.known_sources import KnownSource, Roster
from streamload.pipeline.sources.mix import Mix, quotas_of, settings_of
from streamload.shards.field_choice import Request, choose_fields
from streamload.shards.format.fields import Field
from streamload.shards.reader import SetReader
from streamload.storage.location import Location
from streamload.units import MICROS


class IndexedSource:
    """A `Source`. It can do any job from any place, so its hooks have nothing to say."""

    def __init__(self, sets: list[SetReader], mix: Mix | None) -> None:
        self._sets, self.mix = sets, settings_of(mix)
        self.roster: Roster = (KnownSource(sets[0].fingerprint()),)
        if mix:
            self.roster = tuple(
                KnownSource(shards.fingerprint(), str(shards.location), str(Location(name)))
                for shards, name in zip(sets, mix.sources)
            )
        samples = sum(int(shards.totals["samples"].sum()) for shards in sets)
        self._fingerprint = (
            f"{samples} samples, {digest(*(s.fingerprint for s in self.roster)):016x}"
        )

    def fingerprint(self) -> str:
        return self._fingerprint

    def choose_fields(self, request: Request, sampling: Sampling) -> tuple[Field, ...]:
        fields = choose_fields(self._sets, request)
        for number in self.mix.active:
            check_budget(self._sets[number], sampling)
        return fields

    def hours(self, options: Options) -> float:
        if self.mix.endless:
            return math.inf
        sets = [self._sets[number] for number in self.mix.active]
        if options.sampling.keep:
            catalogs = self._catalogs(self.roster, options, replanning=False)
            sizes = [catalogs[number].micros for number in self.mix.active]
        else:
            sizes = [max(int(kept_micros(shards, options.sampling).sum()), 1) for shards in sets]
        timed = [int(s.totals["micros"].sum()) / int(s.totals["weight"].sum()) for s in sets]
        return sum(map(operator.mul, quotas_of(self.mix, sizes), timed)) / MICROS / 3600

    def before_job(self, job: Job) -> None:
        pass

    def batches_to_replay(self, job: Job) -> int:
        return 0

    def after_epoch(self, tally: Tally) -> None:
        pass

    def open(self, options: Options, job: Job, worker: int, tally: Tally) -> IndexedFeed:
        catalogs = self._catalogs(job.roster, options, job.is_resume)
        return IndexedFeed(catalogs, options, job, worker, tally)

    def _catalogs(self, roster: Roster, options: Options, replanning: bool) -> Catalogs:
        return Catalogs(self._sets, self.roster, self.mix.active, roster, options, replanning)
