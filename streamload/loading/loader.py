"""`Loader`: epochs, saved state and statistics around worker processes."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping
from time import perf_counter
from typing import Any, Literal

from msgspec.structs import replace

from streamload.checks import check_positive
from streamload.loading.dataset import ShardDataset, check_epoch
from streamload.loading.progress import Progress
from streamload.loading.stats import bottleneck, is_starved, report
from streamload.loading.workers import WorkerOptions, Workers
from streamload.pipeline.job import Batch, Job, Tally
from streamload.shards.choosing import mixed_rates


class Loader:
    """Iterates over a `ShardDataset` with worker processes, and knows its place in the data.

    >>> loader = Loader(ShardDataset("shards/train", max_duration=600), num_workers=4)
    >>> for epoch in range(loader.epoch, 10):
    ...     loader.set_epoch(epoch)
    ...     for batch in loader: ...

    Each full pass moves to the next epoch. A pass that is abandoned starts over, from the place
    that `load_state_dict` set if there is one. Only an endless `Mix` carries on.

    Args:
        dataset: Defines the batches.
        num_workers: Processes on this rank. 0 runs everything in the calling one, for debugging.
        pin_memory: Deliver tensors in page-locked memory, for faster copies to a GPU.
        persistent_workers: Keep the workers between passes.
        prefetch_factor: Batches that each worker makes ahead.
        multiprocessing_context: How workers start, such as "fork" or "forkserver".
    """

    def __init__(
        self,
        dataset: ShardDataset,
        num_workers: int = 1,
        *,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int = 2,
        multiprocessing_context: Any = None,
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise TypeError(f"Loader takes a ShardDataset, not {type(dataset).__name__}")
        if num_workers < 0:
            raise ValueError(f"num_workers must be 0 or more, not {num_workers}")
        check_positive(prefetch_factor=prefetch_factor)
        self.dataset = dataset
        self._how = WorkerOptions(
            count=int(num_workers),
            persistent=persistent_workers,
            pin_memory=pin_memory,
            prefetch=int(prefetch_factor),
            context=multiprocessing_context,
        )
        self._workers = Workers(dataset.pipeline, self._how)
        self._shared = _Shared(Progress())
        self._pass: weakref.ref[Pass] | None = None
        self._tally = Tally()
        self._counted: tuple[Job, int] | None = None
        self._dataset_epoch = 0

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one between passes."""
        return self._shared.progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its place."""
        progress = self._shared.progress.set_epoch(check_epoch(epoch))
        if progress.epoch != self.epoch:
            self._end_pass()
        self._shared.progress = progress

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as small JSON. One rank's copy resumes all."""
        return self._shared.progress.to_state(self.dataset.state_fingerprint())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Have the next pass carry on from a saved place, on any number of ranks and workers."""
        progress = Progress.from_state(saved, self.dataset.state_fingerprint())
        self._end_pass()
        self._shared.progress = progress

    def num_batches(self) -> int:
        """This rank's exact number of steps in the current epoch, with any from before a resume."""
        if self.dataset.pipeline.source.endless:
            raise TypeError("an endless Mix has no number of batches")
        job, _ = self._next_job("count")
        if not self._counted or self._counted[0] != job:
            self._counted = job, self._ask(job)
        return sum(stage.steps for stage in job.stages[:-1]) + self._counted[1]

    def worst_batches(self) -> dict[str, Batch]:
        """Real batches for an out-of-memory check: "longest", "most_items" and "most_tokens"."""
        return self._ask(self._next_job("worst")[0])

    def stats(self) -> dict[str, float]:
        """What this rank's current or last pass delivered, and where its time went.

        `wait_share` is the share of the loop's time that it waited for batches. The workers' time
        is under `plan_seconds`, `read_seconds`, `decode_seconds` and so on.
        """
        return report(self._tally)

    def __iter__(self) -> Iterator[Batch]:
        with contextlib.closing(self.start_pass()) as current:
            for batch in current:
                current.step(batch["filler"])
                yield batch
            current.finish()

    def start_pass(self, filler: bool = False) -> "Pass":
        """Internal, for `lockstep`. With `filler`, workers end by sending one."""
        self._end_pass()
        if (epoch := int(self.dataset.shared_epoch)) != self._dataset_epoch:
            self._dataset_epoch = epoch  # the loop was written for a stock DataLoader
            self.set_epoch(epoch)
        is_empty = self._shared.progress.next_pass_is_empty
        job, self._shared.progress = self._next_job("batches", filler)
        current = Pass(self._workers, job, self._shared, is_empty)
        self._pass, self._tally = weakref.ref(current), current.tally
        return current

    def _end_pass(self) -> None:
        if self._pass and (current := self._pass()):
            current.close()

    def _next_job(
        self, want: Literal["batches", "count", "worst"], filler: bool = False
    ) -> tuple[Job, Progress]:
        """A job from where the next pass would begin, and the progress if that pass does begin."""
        source = self.dataset.pipeline.source
        rank, layout = self.dataset.rank_and_layout(max(self._how.count, 1))
        begun = self._shared.progress.begin(layout, carry_on=source.endless)
        job = Job(begun.epoch, begun.reached, rank, want, filler, begun.filter_hash)
        source.before_job(job)
        return job, begun

    def _ask(self, job: Job) -> Any:
        how = dataclasses.replace(self._how, count=min(self._how.count, 1), persistent=False)
        (answer,) = Workers(self.dataset.pipeline, how).run(job)
        return answer.value


@dataclasses.dataclass
class _Shared:
    """What outlasts a pass, and is changed by both the loader and its passes."""

    progress: Progress
    has_warned: bool = False


class Pass:
    """One iteration. Fetching a batch is apart from counting it, since `lockstep` looks ahead."""

    def __init__(self, workers: Workers, job: Job, shared: _Shared, is_empty: bool) -> None:
        self.job, self.tally = job, Tally()
        self.filler: Batch | None = None  # arrives after the last batch, if the job asks for one
        self._workers, self._shared = workers, shared
        self._batches = None if is_empty else self._fetch()
        self._closed = False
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
        self._shared.progress = self._shared.progress.advance()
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
            self._shared.progress = self._shared.progress.finish()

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
                    progress = self._shared.progress
                    self._shared.progress = replace(progress, filter_hash=message.filter_hash)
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
