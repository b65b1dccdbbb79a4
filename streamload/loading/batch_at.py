"""Making one batch of a run again, in the calling process."""

import contextlib
import warnings
from collections.abc import Iterator

from streamload.loading.state.progress import Progress
from streamload.pipeline.job import Batch, Job, Message, without_replayed
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.worker import work
from streamload.sampling.layout import Layout


def remake_batch(pipeline: Pipeline, job: Job) -> Batch:
    """A job's first batch. The workers take their turns here, one after another."""
    rank, layout = job.rank, job.stages[-1].layout
    if not 0 <= rank < layout.ranks:
        raise ValueError(f"the run had {layout.ranks} ranks at that step, so it has no rank {rank}")
    with contextlib.ExitStack() as stack:
        workers = [work(pipeline, job, number) for number in range(layout.workers)]
        in_turn = _in_turn([stack.enter_context(contextlib.closing(one)) for one in workers])
        if message := next(without_replayed(in_turn), None):
            return message.value
    step = sum(stage.steps for stage in job.stages)
    raise ValueError(
        f"rank {rank} has no step {step} in epoch {job.epoch}: its share had ended, so it "
        "got a filler from lockstep, or waited in join"
    )


def check_goes_on_unchanged(saved: Progress, layout: Layout) -> None:
    """A state cannot tell what a run changed when it was resumed from that state."""
    remedy = "if the run made this change at that state, pass a state that it saved afterwards"
    if saved.place.mix != saved.run.mix:
        raise ValueError(f"the dataset's mix is not the state's; {remedy}")
    old = saved.place.stages[-1].layout
    is_for_debugging = layout.ranks * layout.workers == 1 and layout.budget == old.budget
    if layout != old and not is_for_debugging:
        warnings.warn(f"this is the batch of {old}, not of {layout}; {remedy}", stacklevel=3)


def _in_turn(workers: list[Iterator[Message]]) -> Iterator[Message]:
    while workers:
        worker = workers.pop(0)
        if (message := next(worker)).kind != "end":
            workers.append(worker)
            yield message
