"""Everything that one worker does for one job, from top to bottom."""

import contextlib
import gc
from collections.abc import Generator
from typing import Any, Literal, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

from streamload.loading.collate import Allocate, Collator
from streamload.loading.indexed import IndexedFeed
from streamload.loading.options import Options
from streamload.loading.sources import Sources
from streamload.loading.state import Job
from streamload.loading.stats import Tally
from streamload.loading.streamed import StreamedFeed


class Message(NamedTuple):
    kind: Literal["batch", "replayed", "end"]
    value: Any  # the batch; at the end, the job's answer or the spare filler
    amounts: dict[str, float]  # what the worker has counted since its last message
    rate: int = 0
    verdicts: int | None = None


def fresh(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.float32)


def work(sources: Sources, options: Options, job: Job, allocate: Allocate = fresh) -> Generator[Message, None, None]:
    worker = 0
    if info := get_worker_info():
        worker = info.id
        threadpool_limits(1)
        gc.freeze()  # a collection would walk, and so copy, all that was inherited from the training process

    tally = Tally()
    tally.lap(None)
    feed = (
        StreamedFeed(sources.tars, options, job, worker, tally)
        if sources.tars
        else IndexedFeed(sources.sets, sources.mix, options, job, worker, tally)
    )
    collator = Collator(options, job, tally, allocate if job.want == "batches" else fresh)
    with contextlib.closing(feed):
        answer: Any = None
        if job.want == "batches":
            for order in feed.orders():
                tally.lap("read" if sources.tars else "plan")
                if order is None:
                    yield Message("replayed", None, {})
                else:
                    yield Message("batch", collator.batch(order, feed), tally.drain(), order.rate, feed.verdicts)
                tally.lap(None)  # idle until the loader asked for more
            if job.spare and worker == 0:
                answer = collator.filler(feed)
        elif isinstance(feed, IndexedFeed) and job.want == "count":
            answer = feed.plan.count(job.rank)
        elif isinstance(feed, IndexedFeed):
            answer = {name: collator.batch(order, feed) for name, order in feed.worst().items()}
        yield Message("end", answer, tally.drain(), 0, feed.verdicts)
