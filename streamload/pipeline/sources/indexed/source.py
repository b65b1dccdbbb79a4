"""The source of shard sets with indexes: one set, or a `Mix` of several."""

import contextlib
import math
import operator
import shlex

import numpy as np

from streamload.errors import DataError
from streamload.hashing import digest
from streamload.pipeline.job import Counters, Job
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.selection.items import check_budget, kept_micros
from streamload.pipeline.sources.indexed.feed import IndexedFeed
from streamload.pipeline.sources.indexed.run_sources import RunSources
from streamload.pipeline.sources.indexed.set_items import PROBES
from streamload.pipeline.sources.known_sources import KnownSource, KnownSources
from streamload.pipeline.sources.mix import Mix, quotas_of, settings_of
from streamload.pipeline.sources.source import Pipeline
from streamload.sampling.layout import Layout
from streamload.shards.field_choice import FieldOptions, choose_fields
from streamload.shards.format.fields import Field
from streamload.shards.reader import SetReader, spread
from streamload.storage.location import Location
from streamload.units import MICROS


class IndexedSource:
    """A `Source`."""

    def __init__(self, sets: list[SetReader], mix: Mix | None) -> None:
        self._sets, self.mix = sets, settings_of(mix)
        self.known_sources: KnownSources = (KnownSource(sets[0].fingerprint()),)
        if mix:
            self.known_sources = tuple(
                KnownSource(shards.fingerprint(), str(shards.location), str(Location(name)))
                for shards, name in zip(sets, mix.sources)
            )
        self.longest = max(int(sets[at].totals["quantiles"].max()) for at in self.mix.active)
        samples = sum(int(shards.totals["samples"].sum()) for shards in sets)
        self._fingerprint = (
            f"{samples} samples, {digest(*(s.fingerprint for s in self.known_sources)):016x}"
        )

    def fingerprint(self) -> str:
        return self._fingerprint

    def choose_fields(self, request: FieldOptions, sampling: Sampling) -> tuple[Field, ...]:
        fields = choose_fields(self._sets, request)
        for number in self.mix.active:
            check_budget(self._sets[number], sampling)
            _check_grouped(self._sets[number], sampling.group_by)
        if sampling.concat and not sampling.group_by:
            _check_has_recordings([self._sets[number] for number in self.mix.active])
        return fields

    def hours(self, options: Options) -> float:
        if self.mix.endless:
            return math.inf
        sets = [self._sets[number] for number in self.mix.active]
        if options.sampling.keep or options.sampling.concat:
            alone = Layout(1, 1, options.sampling.budget, options.sampling.buffer_mb)
            sources = self._run_sources(options, Pipeline(self, options).first_job(0, alone, 0))
            sizes = [sources[number].micros for number in self.mix.active]
        else:
            sizes = [max(int(kept_micros(shards, options.sampling).sum()), 1) for shards in sets]
        timed = [int(s.totals["micros"].sum()) / int(s.totals["weight"].sum()) for s in sets]
        return sum(map(operator.mul, quotas_of(self.mix, sizes), timed)) / MICROS / 3600

    def open(self, options: Options, job: Job, worker: int, counters: Counters) -> IndexedFeed:
        return IndexedFeed(self._run_sources(options, job), options, job, worker, counters)

    def _run_sources(self, options: Options, job: Job) -> RunSources:
        return RunSources(self._sets, self.known_sources, self.mix.active, options, job)


def _check_grouped(shards: SetReader, label: str | None) -> None:
    if label and shards.group_by != label:
        command = ["streamload", "convert", str(shards.location), "NEW_FOLDER", "--group-by", label]
        raise DataError(
            f"{shards.location} was not written in groups by {label!r}, so its samples with one "
            f"value lie too far apart; regroup it with `{shlex.join(command)}`, or with `index` "
            "in place of `convert` to copy no audio"
        )


def _check_has_recordings(sets: list[SetReader]) -> None:
    """The first index that is read usually tells."""
    for shards in sets:
        for number in spread(np.arange(len(shards)), PROBES).tolist():
            with contextlib.suppress(DataError):  # workers report a damaged index
                if shards.shard(number).index.same_recording.any():
                    return
    raise DataError(
        f"concat joins segments of one recording with their pauses, but {sets[0].location} holds "
        "each sample on its own; make the set with `streamload index`, or with `streamload convert "
        "--whole-recordings`. To join utterances end to end instead, pass group_by"
    )
