"""Real processes for the tests: commands, process groups and torchrun."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

_ranks = multiprocessing.get_context("forkserver")
_ranks.set_forkserver_preload(["torch", "torch._dynamo", "streamload.distributed.lockstep"])


def cli(*arguments, **options):
    command = [sys.executable, "-m", "streamload", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def run_ranks(function, world_size, *arguments, timeout=120, init=True):
    """Call `function(rank, *arguments)` on real gloo ranks, and return what each returned.

    With `init=False` the function gets a callable that makes the process group, as its second argument.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _ranks.Process(target=_rank_main, args=(function, rank, world_size, folder, arguments, init))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        try:
            wait_until(lambda: all(p.exitcode == 0 for p in processes) or any(p.exitcode for p in processes), timeout)
        finally:
            codes = [process.exitcode for process in processes]
            for process in processes:
                process.kill()
                process.join()
        errors = "".join(path.read_text() for path in Path(folder).glob("*.error"))
        assert codes == [0] * world_size, f"exit codes {codes} (None is a hang)\n{errors}"
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def _rank_main(function, rank, world_size, folder, arguments, init):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback

    def start():
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=60), world_size, rank)

    try:
        if init:
            start()
        torch.save(function(rank, *([] if init else [start]), *arguments), f"{folder}/{rank}.pt")
        dist.barrier()
    except BaseException:
        Path(f"{folder}/{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise
    os._exit(0)


@contextlib.contextmanager
def torchrun(*arguments, prefix=(), interface="lo"):
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
        process.communicate()


def output(process):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == 0, text
    return text
