"""Which rank this process is."""

import os

import torch.distributed as dist

# Slurm's are the variables of an srun step. Those of the job also appear in a batch script that
# runs one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detect_rank(inherited: tuple[int, int] | None = None) -> tuple[int, int]:
    """(rank, world size) from torch.distributed, a spawned worker's parent, or the launcher."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    if inherited:
        return inherited
    for rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1
