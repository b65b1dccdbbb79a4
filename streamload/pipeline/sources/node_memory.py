"""Whether the workers of all the ranks on this node fit its memory."""

import contextlib
import os
import re
from pathlib import Path

import torch

from streamload.pipeline.job import Job

# These are low estimates, so that a run that fits draws no warning.
_RANK_BYTES, _WORKER_BYTES = 200e6, 30e6
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "8(x3),4"
)


def memory_warning(job: Job, buffer_bytes: float, batches_bytes: float) -> str:
    """A warning if workers that each hold so many bytes cannot fit, or else an empty text."""
    ranks, limit = min(_ranks_on_node(), job.ranks), memory_limit()
    needed = ranks * (_RANK_BYTES + job.workers * (_WORKER_BYTES + buffer_bytes + batches_bytes))
    if needed <= limit:
        return ""
    return (
        f"{ranks} x {job.workers} workers may need {needed / 1e9:,.1f} GB on this "
        f"node, which gives them {limit / 1e9:,.1f} GB. A worker holds up to "
        f"{buffer_bytes / 1e6:,.0f} MB of stored samples, besides its batches; "
        "lower buffer_mb or num_workers, or ask for more memory"
    )


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's bytes, or the lowest limit of this process's cgroups and those above them."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            stated = _lines(root / "sys/fs/cgroup" / controllers / folder / name)
            limits += [int(value) for value in stated if value.isdecimal()]
    return min(limits)


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().splitlines()
    return []


def _ranks_on_node() -> int:
    """As the launcher tells. Lightning's and `torch.multiprocessing` start one for each GPU."""
    for name in _LOCAL_RANKS:
        if number := re.match(r"\d+", os.environ.get(name, "")):
            return int(number[0])
    return max(torch.cuda.device_count(), 1)
