"""What a resume costs as a run gets older, and what many sources cost."""

import resource
import time

import streamload
from benchmarks.corpus import BUDGET
from benchmarks.generated import many_sets, scaled, state_after
from benchmarks.timing import interleaved, worker_peak_mb

_WORKERS = 4


def run(args):
    large, sets = scaled(args, 24_000), many_sets(args, 1000)
    changes = [64, 60, 56, 62, 58, 64, 57, 61, 56, 63, 59, 64, 60]
    endless = streamload.Mix([large], endless=True)
    trials = {
        "24,000 h, after 12 changes among 56 to 64 ranks": (_resume, large, changes, 150),
        "Endless on 64 ranks, at step 100,000": (_resume, endless, [64, 64], 100_000),
        "Endless on 64 ranks, at step 1,000,000": (_resume, endless, [64, 64], 1_000_000),
        "Endless, from 64 to 56 ranks at step 100,000": (_resume, endless, [64, 56], 100_000),
        "1,000 sources with one_source_per_batch": (_start, streamload.Mix(sets, one_source_per_batch=True), None),
        "200 sources with keep": (_start, streamload.Mix(sets[:200]), _has_text),
    }
    for name, result in interleaved(trials, args.repeats).items():
        yield {"Run": name} | result


def _has_text(sample):
    return bool(sample["text"])


def _loader(source, ranks, **options):
    dataset = streamload.ShardDataset(source, max_duration=BUDGET, rank=ranks // 2, world_size=ranks, **options)
    return streamload.Loader(dataset, _WORKERS)


def _start(source, keep):
    return _first_batches(_loader(source, 8, keep=keep))


def _resume(source, ranks, steps):
    """The state is that of a run which took so many steps on each number of ranks but the last."""
    loader = _loader(source, ranks[-1])
    loader.load_state_dict(state_after(loader, [(count, _WORKERS, steps) for count in ranks[:-1]]))
    return _first_batches(loader)


def _first_batches(loader):
    """The workers share the cores, so each one's processor time is what it would take on a core of its own."""
    began, batches = time.perf_counter(), iter(loader)
    for _ in range(_WORKERS):
        next(batches)
    wall = time.perf_counter() - began
    batches.close()
    return {
        "CPU of a worker, s": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / _WORKERS,
        "Wall, s": wall,
        "Worker peak, MB": worker_peak_mb(),
    }
