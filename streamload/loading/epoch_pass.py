"""`Pass`: one iteration over a loader, which fetches batches and moves its progress."""

import contextlib
import warnings
from collections.abc import Generator
from time import perf_counter

from streamload.errors import DataError
from streamload.loading.state.progress import Progress
from streamload.loading.stats import StarvationWarning
from streamload.loading.workers.pool import Workers
from streamload.pipeline.job import Batch, Counters, Finding, Job, Report, without_replayed
from streamload.pipeline.selection.items import nothing_left
from streamload.shards.field_choice import mixed_rates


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

    def step(self, is_filler: bool) -> None:
        """Count a batch as delivered."""
        self._check_open()
        self._progress.step(self._report)
        self.counters.add(batches=1, fillers=1 if is_filler else 0)
        self._starvation.check(self.counters)

    def finish(self) -> None:
        """Count the epoch as done."""
        self._check_open()
        if not self._batches:
            return
        self._progress.finish(self._report)
        if self.counters["filtered"] and not self.counters["samples"] and not self.job.is_resume:
            warnings.warn(nothing_left("this rank's share"), stacklevel=3)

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
        with contextlib.closing(self._workers.run(job)) as messages:
            try:
                for message in without_replayed(messages):
                    self._report = message.report or self._report
                    for found in message.findings:
                        self._compare(found)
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
