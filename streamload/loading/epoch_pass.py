"""`Pass`: one iteration over a loader, which fetches batches and moves its progress."""

import contextlib
import dataclasses
import warnings
from collections.abc import Generator
from time import perf_counter

from streamload.loading.state.progress import Progress
from streamload.loading.stats import bottleneck, is_starved, report
from streamload.loading.workers.pool import Workers
from streamload.pipeline.job import Batch, Job, Tally
from streamload.sampling.resume.history import Origin
from streamload.shards.field_choice import mixed_rates


@dataclasses.dataclass
class Shared:
    """What outlasts a pass, and is changed by both the loader and its passes."""

    progress: Progress
    has_warned: bool = False


class Pass:
    """One iteration. Fetching a batch is apart from counting it, since `lockstep` looks ahead."""

    def __init__(self, workers: Workers, job: Job, shared: Shared, is_empty: bool) -> None:
        self.job, self.tally = job, Tally()
        self.filler: Batch | None = None  # arrives after the last batch, if the job asks for one
        self._workers, self._shared = workers, shared
        self._batches = None if is_empty else self._fetch()
        self._closed = False
        self._told: tuple[int | None, Origin | None] = None, None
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
            self._first, self.tally["first_batch_seconds"] = now, now - self._began
        else:
            self.tally["wait_seconds"] += now - asked
            self.tally["elapsed_seconds"] = now - self._first
        return batch

    def step(self, is_filler: bool) -> None:
        """Count a batch as delivered."""
        self._check_open()
        self._shared.progress = self._shared.progress.told(*self._told).advance()
        self.tally.add(batches=1, fillers=is_filler)
        if not self._shared.has_warned and is_starved(self.tally):
            self._shared.has_warned, stats = True, report(self.tally)
            warnings.warn(
                f"the training loop waits for data {stats['wait_share']:.0%} of its time: "
                f"{bottleneck(stats)[1]}",
                stacklevel=3,
            )

    def finish(self) -> None:
        """Count the epoch as done."""
        self._check_open()
        if self._batches:
            self._workers.pipeline.source.after_epoch(self.tally)
            self._shared.progress = self._shared.progress.told(*self._told).finish()

    def close(self) -> None:
        self._closed = True
        if self._batches:
            self._batches.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "this iterator was ended by a newer one, by set_epoch or by load_state_dict"
            )

    def _fetch(self) -> Generator[Batch, None, None]:
        (source, options), job = self._workers.pipeline, self.job
        to_replay, rates = source.batches_to_replay(job), set[float]()
        with contextlib.closing(self._workers.run(job)) as messages:
            try:
                for message in messages:
                    self._told = message.filter_hash, message.next_origin or self._told[1]
                    if message.kind != "end" and to_replay:
                        to_replay -= 1
                        continue
                    self.tally.receive(message, options.reading.max_skips)
                    if message.rate and len(rates := rates | {message.rate}) > 1:
                        raise mixed_rates("the tars", rates)
                    if message.kind == "batch":
                        yield message.value
                    elif message.value:
                        self.filler = message.value
            except RuntimeError as error:  # how DataLoader reports a worker that was killed
                place = f"rank {job.rank}, epoch {job.epoch}, batch {self.tally['batches']:.0f}"
                error.args = (f"{error}\n({place})",)
                raise
