"""What the training process asks of a worker, and what the worker sends back."""

from time import perf_counter
from typing import Any, Literal, NamedTuple

import msgspec

from streamload.errors import DataError
from streamload.pipeline.sources.known_sources import Roster
from streamload.sampling.resume.history import History, Origin, Stage

Batch = dict[str, Any]
Want = Literal["batches", "again", "count", "worst"]  # "again" is for `Loader.batch_at`


class Job(msgspec.Struct):
    epoch: int
    stages: tuple[Stage, ...]  # the last is the current one
    rank: int
    want: Want = "batches"
    filler: bool = False  # whether to send a filler after the last batch
    filter_hash: int | None = None  # what `keep` and `count_tokens` answered before a resume
    history: History = History()
    roster: Roster = ()  # gives the sources the numbers that the history uses

    @property
    def is_resume(self) -> bool:
        """Whether batches that were delivered earlier must be replanned."""
        return bool(self.history.past) or any(stage.steps for stage in self.stages)


class Message(NamedTuple):
    kind: Literal["batch", "replayed", "end"]
    value: Any  # the batch; at the end, the job's answer or the filler
    amounts: dict[str, float]  # what the worker has counted since its last message
    rate: int | None = None  # of the batch's `audio`, which all workers must agree on
    filter_hash: int | None = None
    last_skip: str = ""  # the error of the sample that the worker skipped last
    next_origin: Origin | None = None  # all that later epochs need of this one; sent once


class Tally(dict[str, float]):
    """Counts and seconds, gathered in a worker and added up where its messages arrive."""

    _mark = 0.0

    def __missing__(self, name: str) -> float:
        return 0

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self[name] += amount

    def receive(self, message: Message, max_skips: int | None) -> None:
        self.add(**message.amounts)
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
            self[f"{stage}_seconds"] += self._mark - began
