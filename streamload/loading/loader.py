"""`Loader`: epochs, saved state and statistics around worker processes."""

import contextlib
import dataclasses
import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from streamload.checks import check_positive
from streamload.errors import DataError
from streamload.loading.batch_at import check_goes_on_unchanged, remake_batch
from streamload.loading.dataset import ShardDataset, check_epoch
from streamload.loading.epoch_pass import Pass
from streamload.loading.options import check_virtual_ranks
from streamload.loading.state.matching import describe_steering
from streamload.loading.state.place import Place
from streamload.loading.state.progress import Progress, Run
from streamload.loading.stats import StarvationWarning, report
from streamload.loading.workers.pool import WorkerOptions, Workers
from streamload.pipeline.job import Batch, Counters, Job, Want
from streamload.printing import PrintsAsCall, call_text
from streamload.sampling.dealing import Dealing
from streamload.sampling.layout import Layout

_log = logging.getLogger("streamload")
_SAME_SAMPLES_AGAIN = (
    "two passes over epoch {epoch} were cut short, and each new one starts over with the same "
    "samples. Call loader.set_epoch with a new epoch before each pass, or give Lightning a "
    "streamload DataModule. For short epochs that go through all the data in turn, read "
    "Mix([shards], hours=...). If the same samples are meant, as in validation, pass shuffle=False"
)


class Loader(PrintsAsCall):
    """Iterates over a `ShardDataset` with worker processes, and knows its place in the data.

    >>> loader = Loader(ShardDataset("shards/train", max_duration=600), num_workers=4)
    >>> for epoch in range(loader.epoch, 10):
    ...     loader.set_epoch(epoch)
    ...     for batch in loader: ...

    Each full pass moves to the next epoch. A pass that is abandoned starts over, from the place
    that `load_state_dict` set if there is one. Only an endless `Mix` carries on. So a loop that
    cuts its passes short must call `set_epoch`, and draws a warning if it does not.

    Args:
        dataset: Defines the batches.
        num_workers: Processes on this rank. 0 runs everything in the calling one, for debugging.
        pin_memory: Deliver tensors in page-locked memory, for faster copies to a GPU.
        persistent_workers: Keep the workers between passes.
        prefetch_factor: Batches that each worker makes ahead.
        multiprocessing_context: How workers start, such as "fork" or "forkserver".
        timeout: Seconds to wait for a batch before a `TimeoutError`. With or without it, a wait of
            a minute draws a warning that names the worker and what it is doing.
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
        timeout: float | None = None,
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise TypeError(f"Loader takes a ShardDataset, not {type(dataset).__name__}")
        if num_workers < 0:
            raise ValueError(f"num_workers must be 0 or more, not {num_workers}")
        check_positive(prefetch_factor=prefetch_factor, timeout=timeout or None)
        if timeout and not num_workers:
            raise ValueError("timeout needs workers, since this process cannot interrupt itself")
        self.dataset, self._call = dataset, call_text(Loader, locals())
        self._worker_options = WorkerOptions(
            count=int(num_workers),
            persistent=persistent_workers,
            pin_memory=pin_memory,
            prefetch=int(prefetch_factor),
            context=multiprocessing_context,
            timeout=timeout,
        )
        self._workers = Workers(dataset.pipeline, self._worker_options)
        # It counts batches and makes the worst ones, also while the others are in a pass.
        one = dataclasses.replace(self._worker_options, count=min(num_workers, 1), persistent=True)
        self._side_worker = Workers(dataset.pipeline, one)
        source = dataset.pipeline.source
        self._progress = Progress(Run(source.known_sources, source.mix))
        self._starvation = StarvationWarning()
        self._pass: weakref.ref[Pass] | None = None
        self._counters = Counters()
        self._counted: tuple[Job, int] | None = None
        self._dataset_epoch = [0, 0]  # `dataset.shared_epoch` as it was last seen

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one between passes."""
        return self._progress.place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its place."""
        self._dataset_epoch = self.dataset.shared_epoch.tolist()
        before = self.epoch
        self._progress.set_epoch(check_epoch(epoch))
        if self.epoch != before:
            self._end_pass()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as small JSON. One rank's copy resumes all."""
        return self._progress.to_state(self.dataset.state_fingerprint())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Have the next pass carry on from a saved place, on any number of ranks and workers.

        The weights and sources of a `Mix` may differ from the saved ones. Each change is logged.
        """
        progress = Progress.from_state(saved, self.dataset.state_fingerprint())
        place, run = progress.place, progress.run
        for change in describe_steering(place.mix, run.mix, run.known_sources):
            _log.warning(
                "the mix changes at epoch %d, step %d: %s", place.epoch, place.step, change
            )
        saved_workers = place.stages[-1].layout.workers if place.stages else 1
        if saved_workers > 1 and not self._worker_options.count:
            warnings.warn(
                f"the state was saved with {saved_workers} workers, so with "
                "num_workers=0 the rest of the epoch comes in other batches; to see a batch of the "
                "saved run again, call batch_at(state, rank=..., step=...)",
                stacklevel=2,
            )
        self._end_pass()
        self._progress = progress

    def batch_at(
        self, saved: Mapping[str, Any], *, rank: int | None = None, step: int | None = None
    ) -> Batch:
        """Make a batch of a saved run again, in the calling process, where a debugger can follow.

        The loader's own place does not change.

        Args:
            saved: A state from the epoch of that batch. The number of ranks and workers and the
                batch limits are taken from it or, if it has no steps yet, from this loader.
            rank: Whose batch. The default is this process's rank.
            step: Its number in the epoch, from 0. The default is the first after the state.
                With `virtual_ranks`, both are those of the plan: a virtual rank, and a whole step.
        """
        progress = Progress.from_state(saved, self.dataset.state_fingerprint())
        own_rank, layout, dealing = self._layout()
        if not progress.place.stages:
            progress.begin(layout)
        if step is not None and not (int(step) == step >= 0):
            raise ValueError(f"step must be a whole number from 0, not {step!r}")
        due = progress.place.before_open_step()
        place = due.rewound_to(due.step if step is None else int(step))
        if dealing:
            delivered = progress.place.open_step.delivered if progress.place.open_step else 0
            own_rank = dealing.streams_of(own_rank).start + (delivered if step is None else 0)
        if place.step >= progress.place.step > 0:
            check_goes_on_unchanged(progress, layout)
        job = progress.run.job(place, own_rank if rank is None else int(rank), "remake")
        return remake_batch(self.dataset.pipeline, job)

    def num_batches(self, epoch: int | None = None) -> int:
        """This rank's exact number of batches in an epoch. The loader's place does not change.

        Args:
            epoch: The default is the current one, whose count includes any steps from before a
                resume. Others are counted with today's ranks, workers and mix.
        """
        if self.dataset.pipeline.source.mix.endless:
            raise TypeError("an endless Mix has no number of batches")
        self._follow_dataset()
        job = self._next_job("count", epoch=None if epoch is None else check_epoch(epoch))
        if not self._counted or self._counted[0] != job:
            # A schedule counts epoch after epoch, and one worker can do them all.
            self._counted = job, self._ask(job, keep_worker=epoch is not None)
        steps = sum(stage.steps for stage in job.stages[:-1]) + self._counted[1]
        return steps * len(job.planned_ranks)

    def worst_batches(self) -> dict[str, Batch]:
        """Real batches for an out-of-memory check: "longest", "most_items" and "most_tokens".

        The rows of `concat` are drawn anew in each epoch. These are the worst of many such draws,
        so a rare batch may still have a few more rows or tokens.
        """
        return self._ask(self._next_job("worst"))

    def stats(self) -> dict[str, float]:
        """What this rank's current or last pass delivered, and where its time went.

        `wait_share` is the share of the loop's time that it waited for batches. The workers' time
        is under `plan_seconds`, `read_seconds`, `decode_seconds` and so on. For a `Mix`,
        `audio_seconds/<name>` is the time delivered from each source.
        """
        names = [known.name for known in self.dataset.pipeline.source.known_sources if known.name]
        return report(self._counters, names)

    def __iter__(self) -> Iterator[Batch]:
        with contextlib.closing(self.start_pass()) as current:
            for batch in current:
                current.step(batch)
                yield batch
            current.finish()

    def start_pass(self, filler: bool = False) -> "Pass":
        """Internal, for `lockstep`. With `filler`, workers end by sending one."""
        self._end_pass()
        self._follow_dataset()
        is_empty, job = self._progress.next_pass_is_empty, self._next_job("batches", filler)
        self._side_worker.close()
        self._progress.begin(job.stages[-1].layout)
        if self._progress.abandoned_passes == 2 and self.dataset.pipeline.options.sampling.shuffle:
            warnings.warn(_SAME_SAMPLES_AGAIN.format(epoch=self.epoch), stacklevel=3)
        current = Pass(self._workers, job, self._progress, self._starvation, is_empty)
        self._pass, self._counters = weakref.ref(current), current.counters
        return current

    def _follow_dataset(self) -> None:
        """A loop that was written for a stock DataLoader calls the dataset's `set_epoch`."""
        seen, (epoch, calls) = self._dataset_epoch, self.dataset.shared_epoch.tolist()
        self._dataset_epoch = [epoch, calls]
        # Some trainers call set_epoch(0) after a resume, which must not undo the resume.
        if epoch != seen[0] or (calls != seen[1] and not self._progress.just_loaded):
            self.set_epoch(epoch)

    def _end_pass(self) -> None:
        if self._pass and (current := self._pass()):
            current.close()

    def _next_job(self, want: Want, filler: bool = False, epoch: int | None = None) -> Job:
        """A job from where the next pass would begin, or that over another epoch."""
        rank, layout, dealing = self._layout()
        start = self._progress.next_start(layout, epoch)
        if start.open_step:
            _check_step_can_be_finished(start, dealing)
        return self._progress.run.job(start, rank, want, filler, dealing)

    def _layout(self) -> tuple[int, Layout, Dealing | None]:
        """This process's rank, the layout that is planned for, and how that is dealt out."""
        rank, real = self.dataset.rank_and_layout(max(self._worker_options.count, 1))
        if not (virtual := self.dataset.virtual_ranks):
            return rank, real, None
        check_virtual_ranks(virtual, real.ranks)
        dealing = Dealing(real.ranks, real.workers, per_step=virtual // real.ranks)
        return rank, replace(real, ranks=virtual, workers=1), dealing

    def _ask(self, job: Job, keep_worker: bool = False) -> Any:
        (answer,) = self._side_worker.run(job)
        if not keep_worker:
            self._side_worker.close()
        return answer.value


def _check_step_can_be_finished(start: Place, dealing: Dealing | None) -> None:
    assert start.open_step
    per_step, delivered = start.open_step.per_step, start.open_step.delivered
    if not dealing or dealing.per_step != per_step or not start.stages[-1].steps:
        ranks = [stage for stage in start.stages if stage.steps][-1].layout.ranks // per_step
        raise DataError(
            f"the loader state was saved within a step, after {delivered} of each rank's "
            f"{per_step} batches, so it resumes only on {ranks} ranks with the same options. To "
            'change those, load a state that was saved after a batch marked "last_in_step"'
        )
