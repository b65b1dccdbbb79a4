"""`Source`: where a dataset's samples come from, whether or not its tars have an index.

The training process holds a `Source`, which knows no more than manifests and file names. A worker
opens it as a `Feed`, which plans and reads that worker's batches.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from streamload.errors import DataError
from streamload.pipeline.job import Counters, Finding, Job, Report
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.sources.known_sources import KnownSources
from streamload.pipeline.spec import BatchSpec
from streamload.sampling.layout import Layout
from streamload.sampling.plan import Plan
from streamload.sampling.resume.history import History, MixSettings, Origin, Stage
from streamload.shards.fetcher import StoredSample
from streamload.shards.field_choice import FieldOptions
from streamload.shards.format.fields import Field


class Feed(Protocol):
    report: Report
    findings: list[Finding]  # which the worker takes out and sends on

    def specs(self) -> Iterator[BatchSpec | None]:
        """The worker's batches from the job's place on. None is one from before that place."""

    def read(self, requests: Sequence[Any]) -> Iterator[StoredSample | DataError]:
        """Each sample, read only when it is asked for, so that it is decoded from a warm cache."""

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        """Batches of one sample, any of which can serve as a filler."""

    def worst_specs(self) -> dict[str, BatchSpec]:
        """The batches that need most memory."""

    def plan(self) -> Plan:
        """The plan of the job's stage."""

    def close(self) -> None: ...


class Source(Protocol):
    mix: MixSettings  # with the sources numbered as in `known_sources`
    known_sources: KnownSources  # empty if there is no index
    longest: int  # microseconds of the longest stored sample, or `NO_LIMIT` if that is not known

    def fingerprint(self) -> str:
        """Tells this data from other data. A saved state must match it."""

    def choose_fields(self, request: FieldOptions, sampling: Sampling) -> tuple[Field, ...]:
        """The fields to load. Options that cannot work are refused here, before any worker runs."""

    def hours(self, options: Options) -> float | None:
        """An epoch's length, if it is known."""

    def open(self, options: Options, job: Job, worker: int, counters: Counters) -> Feed: ...


class Pipeline(NamedTuple):
    """All that a worker needs, apart from its job."""

    source: Source
    options: Options

    def first_job(self, epoch: int, layout: Layout, rank: int) -> Job:
        """The job of an epoch in a run without a history."""
        return Job(
            epoch=epoch,
            stages=(Stage(layout, 0),),
            rank=rank,
            history=History(Origin(mix=self.source.mix)),
            known_sources=self.source.known_sources,
        )
