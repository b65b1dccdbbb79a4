"""`Source`: where a dataset's samples come from, whether or not its tars have an index.

The training process holds a `Source`, which knows no more than manifests and file names. A worker
opens it as a `Feed`, which plans and reads that worker's batches.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from streamload.errors import DataError
from streamload.pipeline.job import Job, Tally
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.sources.known_sources import Roster
from streamload.pipeline.spec import BatchSpec, Stored
from streamload.sampling.layout import Layout
from streamload.sampling.plan import Plan
from streamload.sampling.resume.history import History, MixSettings, Origin, Stage
from streamload.shards.field_choice import Request
from streamload.shards.format.fields import Field


class Feed(Protocol):
    filter_hash: int | None  # of what `keep` and `count_tokens` answer, where that can be checked
    next_origin: Origin | None

    def specs(self) -> Iterator[BatchSpec | None]:
        """The worker's batches from the job's place on. None is one from before that place."""

    def read(self, spec: BatchSpec) -> Iterator[Stored | DataError]:
        """Each sample, read only when it is asked for, so that it is decoded from a warm cache."""

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        """Batches of one sample, any of which can serve as a filler."""

    def worst_specs(self) -> dict[str, BatchSpec]:
        """The batches that need most memory."""

    def plan(self) -> Plan:
        """The plan of the job's stage."""

    def close(self) -> None: ...


class Source(Protocol):
    mix: MixSettings  # with the sources numbered as in `roster`
    roster: Roster  # empty if there is no index

    def fingerprint(self) -> str:
        """Tells this data from other data. A saved state must match it."""

    def choose_fields(self, request: Request, sampling: Sampling) -> tuple[Field, ...]:
        """The fields to load. Options that cannot work are refused here, before any worker runs."""

    def hours(self, options: Options) -> float | None:
        """An epoch's length, if it is known."""

    def before_job(self, job: Job) -> None:
        """Refuse a job that this source cannot do, or warn of one that it will do badly."""

    def batches_to_replay(self, job: Job) -> int:
        """How many of a job's first batches were already delivered, and must be dropped."""

    def after_epoch(self, tally: Tally) -> None:
        """Warn of what shows only once a rank has read its whole share."""

    def open(self, options: Options, job: Job, worker: int, tally: Tally) -> Feed: ...


class Pipeline(NamedTuple):
    """All that a worker needs, apart from its job."""

    source: Source
    options: Options

    def first_job(self, epoch: int, layout: Layout, rank: int) -> Job:
        """The job of an epoch in a run without a history."""
        history = History(Origin(mix=self.source.mix))
        return Job(epoch, (Stage(layout, 0),), rank, history=history, roster=self.source.roster)
