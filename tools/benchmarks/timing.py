"""One way of timing, for the peers and for streamload."""

import multiprocessing
import os
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.corpus import BUDGET, RATE


def isolated(function, *arguments):
    """Call in a fresh process with one compute thread, so that runs share neither memory nor imports."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _as_a_plain_script) as pool:
        return pool.submit(function, *arguments).result()


def _as_a_plain_script():
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")


def interleaved(trials, repeats, before=lambda name: None):
    """Run the named trials in turn, several times over, and give the median of each figure."""
    runs = {name: [] for name in trials}
    for _ in range(repeats):
        for name, trial in trials.items():
            before(name)
            runs[name].append(isolated(*trial))
    return {name: {key: statistics.median(run[key] for run in done) for key in done[0]} for name, done in runs.items()}


def drain(build, tensors):
    """Build a loader and consume one epoch. `tensors` maps a batch to its padded data and its lengths."""
    began, first, real, padded, samples = time.perf_counter(), None, 0, 0, 0
    for batch in build():
        first = first or time.perf_counter() - began
        data, lengths = tensors(batch)
        data.view(-1)[::1024].sum()  # touch every page, as a copy to the GPU would
        rate = 100 if data.ndim == 3 else RATE
        real, padded = real + int(lengths.sum()) / rate, padded + data.shape[0] * data.shape[1] / rate
        samples += len(lengths)
    speed = real / (time.perf_counter() - began)
    return {"speed": speed, "first": first, "padding": 1 - real / padded, "samples": samples, "mb": worker_peak_mb()}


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
