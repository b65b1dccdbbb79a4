"""Cost against corpus size and world size, and the time that a resume takes."""

import itertools
import time

from benchmarks.corpus import BUDGET
from benchmarks.generated import scaled, state_after
from benchmarks.timing import interleaved, set_cached, worker_peak_mb

_BATCHES = 200


def run(args):
    sets = {hours: scaled(args, hours) for hours in (260, 26_000, 1_000_000)}
    set_cached(sets[260].parent / "one-tar", True)
    cases = [(260, 8), (2_600, 8), (26_000, 8), (26_000, 1024), (1_000_000, 1024)]
    sets[2_600] = scaled(args, 2_600)
    for (hours, ranks), result in interleaved({c: (_start, sets[c[0]], c[1]) for c in cases}, args.repeats).items():
        size = (sets[hours] / "manifest.json").stat().st_size / 1e6
        yield {"Hours": hours, "Ranks": ranks, "Manifest, MB": size} | result
    cases = [(26_000, 8, 8, 4), (26_000, 8, 6, 4), (1_000_000, 1024, 1024, 4), (1_000_000, 1024, 768, 4)]
    for (hours, old, new, _), result in interleaved(
        {c: (_resume, sets[c[0]], *c[1:]) for c in cases}, args.repeats
    ).items():
        yield {"Hours": hours, "Saved on": f"{old} x 4", "Resumed at 95% on": f"{new} x 4"} | result


def _loader(source, ranks, workers):
    from streamload import Loader, ShardDataset

    return Loader(ShardDataset(source, max_duration=BUDGET, rank=ranks // 2, world_size=ranks), workers)


def _start(source, ranks):
    from streamload import Loader  # noqa: F401  (imports are not timed)

    began = time.perf_counter()
    loader = _loader(source, ranks, 2)
    times = [time.perf_counter() for _ in itertools.islice(loader, _BATCHES)]
    peak, asked = worker_peak_mb(), time.perf_counter()
    loader.worst_batches()
    return {
        "First batch, s": times[0] - began,
        "ms a batch": 1000 * (times[-1] - times[0]) / (len(times) - 1),
        "Worker peak, MB": peak,
        "worst_batches(), s": time.perf_counter() - asked,
    }


def _resume(source, old_ranks, new_ranks, workers):
    before = _loader(source, old_ranks, workers)
    began = time.perf_counter()
    steps = before.num_batches()
    counting = time.perf_counter() - began
    state = state_after(before, [(old_ranks, workers, int(0.95 * steps))])
    began = time.perf_counter()
    after = _loader(source, new_ranks, workers)
    after.load_state_dict(state)
    for _ in after:
        return {"First batch, s": time.perf_counter() - began, "num_batches(), s": counting}
