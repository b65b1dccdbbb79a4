"""What the training process asks of a worker, and what the worker sends back."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, Literal, NamedTuple

import msgspec

from streamload.errors import DataError
from streamload.pipeline.sources.known_sources import KnownSources
from streamload.sampling.dealing import Dealing
from streamload.sampling.plan import CURRENT_PLANNER
from streamload.sampling.resume.history import History, Origin, Stage
from streamload.sampling.resume.version1 import AnyPlanner

Batch = dict[str, Any]
Want = Literal["batches", "remake", "count", "worst"]  # "remake" is for `Loader.batch_at`
Kind = Literal["batch", "replayed", "end"]  # "replayed" stands for a batch that will be dropped

WHOLE_INDEX = (-1,)


class Finding(msgspec.Struct, frozen=True, array_like=True):
    """What a worker could not read of a shard's index. States save these as an array."""

    source: int
    shard: int
    rows: tuple[int, ...]  # those with damaged labels, which may be none; or `WHOLE_INDEX`


class Job(msgspec.Struct, kw_only=True):
    epoch: int
    stages: tuple[Stage, ...]  # the last is the current one
    rank: int
    want: Want = "batches"
    filler: bool = False  # whether to send a filler after the last batch
    filter_hash: int | None = None  # what `keep` and `count_tokens` answered before a resume
    history: History = History()
    known_sources: KnownSources = ()  # gives the sources the numbers that the history uses
    planner: AnyPlanner = CURRENT_PLANNER
    damage: tuple[Finding, ...] = ()  # that the batches so far were planned with
    compares_findings: bool = False  # whether the messages of all of a rank's workers meet
    dealing: Dealing | None = None  # if the stages are those of virtual ranks

    @property
    def ranks(self) -> int:
        """The number of real ones."""
        return self.dealing.ranks if self.dealing else self.stages[-1].layout.ranks

    @property
    def workers(self) -> int:
        """The number of real ones on a rank."""
        return self.dealing.workers if self.dealing else self.stages[-1].layout.workers

    @property
    def planned_ranks(self) -> range:
        """The ranks of the plan whose batches this rank gives, one of each in a step."""
        return (
            self.dealing.streams_of(self.rank) if self.dealing else range(self.rank, self.rank + 1)
        )

    @property
    def is_resume(self) -> bool:
        """Whether batches that were delivered earlier must be replanned."""
        return bool(self.history.past) or any(stage.steps for stage in self.stages)


class Report(NamedTuple):
    """What a worker knows once it has opened its feed."""

    filter_hash: int | None = None  # of what `keep`, `count_tokens` and `cost` answer
    next_origin: Origin | None = None  # all that later epochs need of this one
    # A feed that cannot start at the job's place gives so many of the rank's steps again.
    replayed_steps: int = 0
    warning: str = ""


class Message(NamedTuple):
    kind: Kind
    value: Any  # the batch; at the end, the job's answer or the filler
    counts: dict[str, float]  # what the worker has counted since its last message
    rate: int | None = None  # of the batch's `audio`, which all workers must agree on
    last_skip: str = ""  # the error of the sample that the worker skipped last
    report: Report | None = None  # in the worker's first message
    findings: tuple[Finding, ...] = ()  # since its last message


def without_replayed(messages: Iterable[Message]) -> Iterator[Message]:
    """A rank's messages, in the order of its steps, from the job's place on."""
    replayed = dropped = 0
    for message in messages:
        if message.report:
            replayed = message.report.replayed_steps
        if message.kind != "end" and dropped < replayed:
            dropped += 1
        else:
            yield message


def in_whole_steps(messages: Iterator[Message], dealing: Dealing) -> Iterator[Message]:
    """A rank's messages, with a filler for each turn that an ended worker misses in a step."""
    fillers: dict[int, Batch] = {}  # of the workers that have ended
    given = missed = 0

    def missed_turns(count: int) -> Iterator[Message]:
        for _ in range(count):
            yield Message("batch", copy.deepcopy(next(iter(fillers.values()))), {})

    for worker in itertools.cycle(range(dealing.workers)):
        if len(fillers) == dealing.workers:
            break
        message = None if worker in fillers else next(messages)
        if message and message.kind == "batch":
            yield from missed_turns(missed)
            given, missed = given + missed + 1, 0
        else:
            missed += 1
        if message and message.kind == "end":
            fillers[worker] = message.value
        if message:
            yield message
    yield from messages  # which lets the workers be seen to finish
    yield from missed_turns(-given % dealing.per_step)


_SECONDS_OF = {s: f"{s}_seconds" for s in ("plan", "read", "decode", "transforms", "features")}


class Counters(dict[str, float]):
    """Counts and seconds, gathered in a worker and added up where its messages arrive."""

    _mark = 0.0

    def __missing__(self, name: str) -> float:
        return 0

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self[name] += amount

    def receive(self, message: Message, max_skips: int | None) -> None:
        if message.report and message.report.warning:
            warnings.warn(message.report.warning, stacklevel=1)
        self.add(**message.counts)
        if self["skipped"] > (max_skips or 0):
            raise DataError(
                f"more than max_skips={max_skips} samples were damaged in one epoch; the last was "
                f"{message.last_skip}; run `streamload verify`"
            )

    def drain(self) -> dict[str, float]:
        amounts = dict(self)
        self.clear()
        return amounts

    def lap(self, stage: str | None) -> None:
        """Count the time since the last lap towards a stage, or towards none."""
        began, self._mark = self._mark, perf_counter()
        if stage:
            self[_SECONDS_OF[stage]] += self._mark - began
