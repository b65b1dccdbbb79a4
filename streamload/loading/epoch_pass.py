"""`Pass`: one iteration over a loader, which fetches batches and moves its progress."""

import contextlib
import warnings
from collections.abc import Generator
from time import perf_counter

from streamload.errors import DataError
from streamload.loading.state.progress import Progress
from streamload.loading.stats import StarvationWarning
from streamload.loading.workers.pool import Workers
from streamload.pipeline.job import (
    Batch,
    Counters,
    Finding,
    Job,
    Report,
    in_whole_steps,
    without_replayed,
)
from streamload.pipeline.selection.items import nothing_left
from streamload.shards.field_choice import mixed_rates

_USUALLY_UNGROUPED = 0.25  # the greatest share of an epoch that `group_size` drops in silence


class Pass:
    """One iteration. Fetching a batch is apart from counting it, since `lockstep` looks ahead."""

    def __init__(
        self,
        workers: Workers,
        job: Job,
        progress: Progress,
        starvation: StarvationWarning,
        is_empty: bool,
    ) -> None:
        self.job, self.counters = job, Counters()
        self.filler: Batch | None = None  # arrives after the last batch, if the job asks for one
        self.per_step = len(job.planned_ranks)
        # A pass that begins within a step makes all of it, and sets the delivered batches aside.
        self.delivered_before = (
            progress.place.open_step.delivered if progress.place.open_step else 0
        )
        self.set_aside: list[Batch] = []
        self._workers, self._progress, self._starvation = workers, progress, starvation
        self._batches = None if is_empty else self._fetch()
        self._closed = False
        self._report = Report()
        self._findings: dict[tuple[int, int], Finding] = {}  # by source and shard
        self._began = perf_counter()
        self._first: float | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Batch:
        self._check_open()
        asked = perf_counter()
        batch = next(self._batches, None) if self._batches else None
        if batch is None:
            raise StopIteration
        now = perf_counter()
        if self._first is None:
            self._first, self.counters["first_batch_seconds"] = now, now - self._began
        else:
            self.counters["wait_seconds"] += now - asked
            self.counters["elapsed_seconds"] = now - self._first
        return batch

    def step(self, batch: Batch) -> None:
        """Count a batch as delivered. With virtual ranks, it is told whether it ends its step."""
        self._check_open()
        self._progress.step(self._report, self.per_step)
        if self.job.dealing:
            batch["last_in_step"] = self._progress.place.open_step is None
        self.counters.add(batches=1, fillers=1 if batch["filler"] else 0)
        self._starvation.check(self.counters)

    def finish(self) -> None:
        """Count the epoch as done."""
        self._check_open()
        if not self._batches:
            return
        self._progress.finish(self._report)
        if not self.job.is_resume:
            self._warn_of_left_out()

    def _warn_of_left_out(self) -> None:
        delivered, dropped = self.counters["samples"], self.counters["dropped"]
        share = dropped / max(delivered + dropped, 1)
        if share > _USUALLY_UNGROUPED and self._workers.pipeline.options.sampling.budget.group_size:
            warnings.warn(
                f"{share:.0%} of this rank's samples were dropped. Unless transforms did that, too "
                "few values fill a group for batch_size / group_size of them; lower batch_size",
                stacklevel=4,
            )
        elif dropped and not delivered:
            warnings.warn(
                "every sample of this rank was dropped, by drop_last or by a transform that "
                "returns None",
                stacklevel=4,
            )
        elif self.counters["filtered"] and not delivered:
            warnings.warn(nothing_left("this rank's share"), stacklevel=4)

    def close(self) -> None:
        self._closed = True
        if self._batches:
            self._batches.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "this iterator was ended by a newer one, by set_epoch or by load_state_dict"
            )

    def _compare(self, found: Finding) -> None:
        """All workers must plan on the same rows, and so must a resume."""
        first = self._findings.setdefault((found.source, found.shard), found)
        if first != found:
            name = self.job.known_sources[found.source].name or "the set"
            raise DataError(
                f"the index of shard {found.shard} of {name} was damaged for one worker and not "
                "for another, so their batches do not fit together; mend the storage, and resume "
                "from the loader's state"
            )
        if first is found and found.rows:
            self._progress.note_damage(found)

    def _fetch(self) -> Generator[Batch, None, None]:
        options, job, rates = self._workers.pipeline.options, self.job, set[float]()
        to_set_aside = self.delivered_before
        with contextlib.closing(self._workers.run(job)) as messages:
            try:
                due = in_whole_steps(messages, job.dealing) if job.dealing else messages
                for message in without_replayed(due):
                    self._report = message.report or self._report
                    for found in message.findings:
                        self._compare(found)
                    if message.kind == "batch" and to_set_aside:
                        self.set_aside.append(message.value)
                        to_set_aside -= 1
                        continue
                    self.counters.receive(message, options.reading.max_skips)
                    if message.rate and len(rates := rates | {message.rate}) > 1:
                        raise mixed_rates("the tars", rates)
                    if message.kind == "batch":
                        yield message.value
                    elif message.value:
                        self.filler = message.value
            except RuntimeError as error:  # how DataLoader reports a worker that was killed
                place = f"rank {job.rank}, epoch {job.epoch}, batch {self.counters['batches']:.0f}"
                error.args = (f"{error}\n({place})",)
                raise
