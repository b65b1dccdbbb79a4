"""Waiting and main-process CPU with a training step twice as long as the loader needs for a batch."""

import itertools
import time

import numpy as np

from benchmarks.corpus import BUDGET
from benchmarks.generated import scaled
from benchmarks.timing import interleaved, set_cached

_BATCHES = 400  # each of the two workers passes two window edges


def run(args):
    source = scaled(args, 2_600)
    set_cached(source.parent / "one-tar", True)
    yield interleaved({"flac": (_train, source)}, args.repeats)["flac"]


def _train(source):
    from streamload import Loader, ShardDataset

    loader = Loader(ShardDataset(source, max_duration=BUDGET), 2)
    times = [time.perf_counter() for _ in itertools.islice(loader, 81)]
    step, waits = 2 * (times[-1] - times[0]) / 80, []
    batches = iter(loader)
    next(batches)
    began, cpu = time.perf_counter(), time.process_time()
    for _ in range(_BATCHES):
        time.sleep(step)
        asked = time.perf_counter()
        batch = next(batches)  # noqa: F841  (held during the step, as in a loop)
        waits.append(time.perf_counter() - asked)
    return {
        "Step, ms": 1000 * step,
        "Waiting, %": 100 * sum(waits) / (time.perf_counter() - began),
        "Median wait, ms": 1000 * float(np.median(waits)),
        "Longest wait, ms": 1000 * max(waits),
        "Main CPU a batch, ms": 1000 * (time.process_time() - cpu) / _BATCHES,
    }
