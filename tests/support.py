"""Generated corpora, and real process groups, for the tests."""

import hashlib
import json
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

import numpy as np
import soundfile
import torch
import torch.distributed as dist

import streamload

ROOT = Path(__file__).resolve().parents[1]
RATE = 16000

_ranks = multiprocessing.get_context("forkserver")
_ranks.set_forkserver_preload(["torch", "torch._dynamo", "streamload.distributed.stepping"])


def signal(name, seconds, rate=RATE):
    """The audio of a generated sample: noise on the 16-bit grid that only this id has."""
    rng = np.random.default_rng(list(name.encode()))
    return (rng.integers(-3000, 3000, round(seconds * rate)) / 32768).astype(np.float32)


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_corpus(folder, durations, prefix="utt", suffix="wav", rate=RATE):
    """Audio files `<prefix><n>` of `signal`, and their manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, seconds in enumerate(durations):
        name = f"{prefix}{number:04d}"
        soundfile.write(folder / f"{name}.{suffix}", signal(name, seconds, rate), rate, "PCM_16")
        text = " ".join(["word"] * (1 + number % 7))
        rows.append({"id": name, "audio_filepath": f"{name}.{suffix}", "text": text, "speaker": f"s{number % 5}"})
    return write_manifest(folder / "manifest.jsonl", rows)


def make_shards(folder, durations, prefix="utt", suffix="wav", rate=RATE, **options):
    manifest = make_corpus(folder / "corpus", durations, prefix, suffix, rate)
    streamload.convert(manifest, folder / "shards", **{"shard_size": 0.5, "jobs": 1, **options})
    return folder / "shards"


def lengths(count, low=0.1, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count).round(3).tolist()


def ids(batches):
    return [name for batch in batches if not batch["filler"] for name in batch["id"]]


def imprint(batch):
    """Equal only for batches that are equal bit for bit."""
    plain = {key: value.numpy().tobytes() if torch.is_tensor(value) else value for key, value in batch.items()}
    return batch["id"], hashlib.md5(repr(sorted(plain.items())).encode()).hexdigest()


def loader(source, workers=0, loader_options=None, **options):
    dataset = streamload.ShardDataset(source, **{"max_duration": 8, **options})
    return streamload.Loader(dataset, workers, **(loader_options or {}))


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
