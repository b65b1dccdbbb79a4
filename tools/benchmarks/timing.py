"""One way of timing, for the peers and for streamload."""

import multiprocessing
import os
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.corpus import BUDGET, RATE, TOKEN_RATE


def isolated(function, *arguments, with_torch=False):
    """Call in a fresh process with one compute thread, so that no run warms or fills the memory of another.

    `with_torch` forks that process from one that has imported torch, which saves seconds before each run.
    """
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["torch"])
    context = multiprocessing.get_context("forkserver" if with_torch else "spawn")
    with ProcessPoolExecutor(1, context, _as_a_plain_script) as pool:
        return pool.submit(function, *arguments).result()


def _as_a_plain_script():
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")


def interleaved(trials, repeats, before=lambda name: None, with_torch=False):
    """Run the named trials in turn, several times over, and give the median of each figure."""
    runs = {name: [] for name in trials}
    for _ in range(repeats):
        for name, trial in trials.items():
            before(name)
            runs[name].append(isolated(*trial, with_torch=with_torch))
    return {name: {key: statistics.median(run[key] for run in done) for key in done[0]} for name, done in runs.items()}


def drain(build, tensors):
    """Build a loader and consume one epoch. `tensors` maps a batch to its data and its lengths."""
    began, cpu_before, first, real, padded, samples = time.perf_counter(), cpu_seconds(), None, 0, 0, 0
    for batch in build():
        first = first or time.perf_counter() - began
        data, lengths = tensors(batch)
        page = 4096 // data.element_size()
        data.as_strided([data.numel() // page], [page]).sum()  # touch every page, as a copy to the GPU would
        if data.is_floating_point():  # padded features or audio
            rate, steps = 100 if data.ndim == 3 else RATE, data.shape[0] * data.shape[1]
        else:  # a pack of tokens
            rate, steps = TOKEN_RATE, len(data)
        real, padded, samples = real + int(lengths.sum()) / rate, padded + steps / rate, samples + len(lengths)
    return {
        "speed": real / (time.perf_counter() - began),
        "core_speed": real / (cpu_seconds() - cpu_before),
        "first": first,
        "padding": 1 - real / padded,
        "samples": samples,
        "hours": real / 3600,
        "mb": worker_peak_mb(),
    }


def cpu_seconds():
    """The processor time of this process, and of its workers that have ended."""
    return sum(os.times()[:4])


def worker_peak_mb():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def load_streamload(source, fbank=False, options=None):
    from streamload import Fbank, Loader, ShardDataset

    def build():
        return Loader(
            ShardDataset(source, max_duration=BUDGET, features=Fbank() if fbank else None, **options or {}), 2
        )

    def tensors(batch):
        name = "audio" if "audio" in batch else "features"
        return batch[name], batch[f"{name}_lens"]

    return drain(build, tensors)


def set_cached(folder, cached):
    """Bring a folder's files into the page cache, or drop them from it."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            while cached and file.read(1 << 24):
                pass
            if not cached:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
