"""Which rank this process is."""

import inspect
import operator
import os
import sys
import warnings

import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detect_rank(inherited: tuple[int, int] | None = None) -> tuple[int, int]:
    """(rank, world size) from torch.distributed, a spawned worker's parent, or the launcher."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    # A process also inherits the variables of the launchers around its own, so the innermost is
    # asked first. Under Slurm, mpirun starts one task on each node, which then starts the ranks.
    return inherited or _read("RANK", "WORLD_SIZE") or _from_mpirun() or _from_srun() or (0, 1)


def _read(rank: str, size: str) -> tuple[int, int] | None:
    if rank in os.environ and size in os.environ:
        return int(os.environ[rank]), int(os.environ[size])
    return None


def _from_mpirun() -> tuple[int, int] | None:
    if open_mpi := _read("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return open_mpi
    is_mpich = "MPI_LOCALRANKID" in os.environ  # `srun --mpi=pmi2` sets PMI_RANK too
    return _read("PMI_RANK", "PMI_SIZE") if is_mpich else None


def _from_srun() -> tuple[int, int] | None:
    # The job's SLURM_NTASKS would not do: it is also set in a batch script that runs one process.
    task = _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if task is None or "SLURM_PTY_PORT" not in os.environ:
        return task

    # `srun -n 4 --pty bash` gives task 0 a terminal, and the other three shells exit at once. But
    # `srun -n 4 --pty python train.py` sets the same variables, and all of its tasks do run.
    rank, size = task
    if rank == 0 and size > 1:
        if _was_typed_into_a_shell():
            return None
        warnings.warn(
            f"this process reads 1/{size} of the data, as task 0 of a Slurm step with {size} "
            "tasks. That step comes from `srun --pty`, whose other tasks may have exited. If the "
            "process runs alone, pass rank=0 and world_size=1, or set RANK=0 and WORLD_SIZE=1",
            stacklevel=1,
        )
    return task


def _was_typed_into_a_shell() -> bool:
    """An interactive shell has a terminal, and gives each command a process group of its own."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


# Accelerate's two ways to share out an iterable, and where each keeps its number of processes.
_SPLITTERS = {
    "DataLoaderDispatcher": operator.attrgetter("state.num_processes"),  # reads on rank 0 only
    "IterableDatasetShard": operator.attrgetter("num_processes"),  # each rank keeps every nth item
}


def check_not_split_again(ranks: int) -> None:
    """Raise if one of Accelerate's splitters is reading a dataset that is split for `ranks`.

    Accelerate tells a dataset nothing, so this looks for it among the callers. A forked worker
    still has its parent's callers. For a spawned one, call this while the dataset is pickled.
    """
    accelerate = sys.modules.get("accelerate.data_loader")
    if ranks == 1 or accelerate is None:
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not vars(accelerate):
            continue
        caller = frame.f_locals.get("self")
        for name, processes in _SPLITTERS.items():
            if isinstance(caller, getattr(accelerate, name, ())) and processes(caller) > 1:
                raise RuntimeError(
                    f"this ShardDataset is already split for {ranks} ranks, and Accelerate's "
                    f"{name} would split it again and lose samples. With Hugging Face's Trainer, "
                    "use streamload.integrations.transformers.Trainer. With Accelerate, pass "
                    "prepare() streamload.lockstep(streamload.Loader(dataset)), not a DataLoader"
                )
