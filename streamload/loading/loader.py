"""`Loader`: epochs, saved state and statistics around a DataLoader."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping
from time import perf_counter
from typing import Any, Literal

from streamload.checks import check_positive
from streamload.errors import DataError
from streamload.loading import state
from streamload.loading.collate import Batch, check_skips
from streamload.loading.dataset import ShardDataset, check_epoch
from streamload.loading.options import mixed_rates, nothing_left
from streamload.loading.state import Job, State
from streamload.loading.stats import Tally, bottleneck, is_starved, report
from streamload.loading.workers import WorkerOptions, Workers
from streamload.sampling.plan import Stage


class Loader:
    """Iterates over a `ShardDataset` with worker processes.

    Each full pass moves to the next epoch. A pass that is abandoned starts over, from the point that
    `load_state_dict` set if there is one. Only an endless `Mix` carries on.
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
            int(num_workers), persistent_workers, pin_memory, int(prefetch_factor), multiprocessing_context
        )
        self._workers = Workers(dataset._sources, dataset._options, self._how)
        self._epoch = 0
        self._origin: list[Stage] = []  # where a pass over this epoch starts
        self._reached: list[Stage] = []
        self._after_epoch = False
        self._loaded_after_epoch = self._repeats_finished_epoch = False
        self._pass: weakref.ref[Pass] | None = None
        self._tally = Tally()
        self._counted: tuple[Job, int] | None = None
        self._verdicts: int | None = None
        self._dataset_epoch = 0
        self._warned = False

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one between passes."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its place."""
        self._repeats_finished_epoch = self._loaded_after_epoch and check_epoch(epoch) == self._epoch - 1
        if epoch != self._epoch and not self._repeats_finished_epoch:
            self._move_to(check_epoch(epoch), [], after_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as small JSON. One rank's copy resumes all ranks."""
        stages = [stage for stage in self._reached if stage.steps]
        steps = sum(stage.steps for stage in stages)
        ended = self._after_epoch and not stages
        return state.to_json(
            State(state.VERSION, self._epoch, steps, stages, ended, *self.dataset._fingerprint(), self._verdicts)
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Have the next pass carry on from a saved place, on any number of ranks and workers."""
        loaded = state.parse_state(saved, *self.dataset._fingerprint())
        self._move_to(loaded.epoch, loaded.stages, loaded.after_epoch)
        self._loaded_after_epoch = loaded.after_epoch
        self._verdicts = loaded.verdicts

    def num_batches(self) -> int:
        """This rank's exact number of steps in the current epoch, counting any from before a resume."""
        if self.dataset._sources.endless:
            raise TypeError("an endless Mix has no number of batches")
        job = self._job("count")
        if not self._counted or self._counted[0] != job:
            self._counted = job, self._ask(job)
        return sum(stage.steps for stage in job.stages[:-1]) + self._counted[1]

    def worst_batches(self) -> dict[str, Batch]:
        """Real batches for an out-of-memory check, under the keys "longest", "most_items" and "most_tokens"."""
        return self._ask(self._job("worst"))

    def stats(self) -> dict[str, float]:
        """Plain numbers on this rank's current or last pass."""
        return report(self._tally)

    def __iter__(self) -> Iterator[Batch]:
        with self._begin() as current:
            for batch in current:
                current.step(batch["filler"])
                yield batch
            current.finish()

    def _begin(self, spare: bool = False) -> contextlib.closing["Pass"]:
        self._end_pass()
        if int(self.dataset._epoch) != self._dataset_epoch:  # a loop written for a stock DataLoader
            self._dataset_epoch = int(self.dataset._epoch)
            self.set_epoch(self._dataset_epoch)
        if self.dataset._sources.endless:
            self._origin = [stage for stage in self._reached if stage.steps]
        job = self._job("batches", spare)
        if job.rank == 0:
            self.dataset._warn_of_idle_workers(job.stages[-1].layout)
        current = Pass(self, None if self._repeats_finished_epoch else job)
        self._pass, self._tally = weakref.ref(current), current.tally
        self._loaded_after_epoch = self._repeats_finished_epoch = False
        self._reached = list(job.stages)
        return contextlib.closing(current)

    def _end_pass(self) -> None:
        if self._pass and (current := self._pass()):
            current.close()

    def _move_to(self, epoch: int, stages: list[Stage], after_epoch: bool) -> None:
        self._end_pass()
        self._epoch, self._origin, self._reached, self._after_epoch = epoch, stages, list(stages), after_epoch
        self._loaded_after_epoch = self._repeats_finished_epoch = False

    def _job(self, want: Literal["batches", "count", "worst"], spare: bool = False) -> Job:
        rank, layout = self.dataset._place(max(self._how.count, 1))
        stages = state.under(self._origin, layout)
        if self.dataset._sources.tars and want != "batches":
            raise TypeError("tars without an index cannot be planned ahead; run `streamload index` on them")
        if self.dataset._sources.tars and len(stages) > 1:
            raise DataError(
                f"tars without an index resume only as they were saved, with {stages[0].layout}, not {layout}; "
                "restore that, or run `streamload index` on them and start the epoch afresh"
            )
        return Job(self._epoch, stages, rank, want, spare, self._verdicts)

    def _ask(self, job: Job) -> Any:
        how = dataclasses.replace(self._how, count=min(self._how.count, 1), persistent=False)
        (answer,) = Workers(self.dataset._sources, self.dataset._options, how).run(job)
        return answer.value


class Pass:
    """One iteration. Fetching a batch and counting it as a step are apart, since `lockstep` looks one ahead."""

    def __init__(self, loader: Loader, job: Job | None) -> None:
        self._loader, self._job = loader, job
        self.tally = Tally()
        self.spare: Batch | None = None
        self._batches = self._fetch(job) if job else None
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

    def step(self, filler: bool) -> None:
        self._check_open()
        loader = self._loader
        stage = loader._reached[-1]
        loader._reached[-1] = Stage(stage.layout, stage.steps + 1)
        self.tally.add(batches=1, fillers=filler)
        if not loader._warned and is_starved(self.tally):
            loader._warned, stats = True, report(self.tally)
            message = f"the training loop waits for data {stats['wait_share']:.0%} of its time: {bottleneck(stats)[1]}"
            warnings.warn(message, stacklevel=3)

    def finish(self) -> None:
        self._check_open()
        if self._job:
            if self.tally["filtered"] and not self.tally["samples"] and self._loader.dataset._sources.tars:
                warnings.warn(str(nothing_left("this rank's tars")), stacklevel=3)
            self._loader._move_to(self._job.epoch + 1, [], after_epoch=True)

    def close(self) -> None:
        self._closed = True
        if self._batches:
            self._batches.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this iterator was ended by a newer one, by set_epoch or by load_state_dict")

    def _fetch(self, job: Job) -> Generator[Batch, None, None]:
        dataset = self._loader.dataset
        to_replay = job.stages[-1].steps if dataset._sources.tars else 0
        rates: set[int] = set()
        with contextlib.closing(self._loader._workers.run(job)) as messages:
            try:
                for kind, value, amounts, rate, verdicts in messages:
                    self._loader._verdicts = verdicts
                    if kind != "end" and to_replay:
                        to_replay -= 1
                        continue
                    self.tally.add(**amounts)
                    check_skips(self.tally["skipped"], dataset._options.max_skips or 0)
                    if rate and len(rates := rates | {rate}) > 1:
                        raise mixed_rates("the tars", rates)
                    if kind == "batch":
                        yield value
                    elif value:
                        self.spare = value
            except RuntimeError as error:  # how DataLoader reports a worker that was killed
                error.args = (f"{error}\n(rank {job.rank}, epoch {job.epoch}, batch {self.tally['batches']:.0f})",)
                raise
