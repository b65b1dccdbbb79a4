"""One of a node's 8 ranks reads FLAC shards over HTTPS, with 50 ms added to each request, and then from local disk.

The loop pauses now and then until the workers' buffers are full, as they would be behind a model. Memory is read then,
and processor time counts from the first pause to the last.
Each case runs once, on enough links to the corpus that every worker passes the edge of a window.
"""

import itertools
import math
import os
import ssl
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from benchmarks import corpus
from benchmarks.generated import repeated
from benchmarks.range_server import certified, web_server
from benchmarks.timing import isolated

_LATENCY, _RANKS = 0.05, 8
_BATCHES, _PAUSE_EVERY = 140, 20  # of each worker
_SHARE_BYTES = 4e9  # of each worker's epoch
_CASES = (  # workers, buffer_mb, and whether there is a disk cache
    (8, None, False),
    (8, 650, False),
    (2, None, False),
    (1, 400, False),
    (1, 400, True),
)


def run(args):
    small = corpus.shards(corpus.build(args), "flac")
    size = sum(path.stat().st_size for path in small.iterdir())
    source = repeated(small, 64 if args.quick else math.ceil(_RANKS * 8 * _SHARE_BYTES / size))
    tls = certified(trusted := args.work / "trusted.pem")
    if usual := ssl.get_default_verify_paths().cafile:  # loading these is part of a worker's start
        trusted.write_bytes(trusted.read_bytes() + Path(usual).read_bytes())
    for workers, buffer_mb, has_cache in _CASES:
        options = {"buffer_mb": buffer_mb} if buffer_mb else {}
        with (
            mock.patch.dict(os.environ, SSL_CERT_FILE=str(trusted)),
            web_server(source, latency=_LATENCY, tls=tls) as server,
            tempfile.TemporaryDirectory(dir=args.work) as cache,
        ):
            remote = isolated(_load, server.url, workers, options | {"cache_dir": cache if has_cache else None})
        local = isolated(_load, source, workers, options, 2 * _PAUSE_EVERY)
        yield {
            "Workers on a rank": workers,
            "buffer_mb": buffer_mb or "default",
            "Disk cache": "yes" if has_cache else "no",
            "Worker beyond a local one, MB": (remote["worker"] - local["worker"]) / 1e6,
            "Node of 8 ranks, GB": _RANKS * remote["rank"] / 1e9,
            "Padding, %": 100 * remote["padding"],
            "First batch, s": remote["first"],
            "MB a request": server.sent / len(server.requests) / 1e6,
            "x real time a core": remote["core_speed"],
            "The same from local disk": local["core_speed"],
        }


def _load(source, workers, options, batches=_BATCHES):
    from streamload import Loader, ShardDataset

    began, first, rank_bytes, worker_bytes = time.perf_counter(), None, 0, 0
    dataset = ShardDataset(source, max_duration=corpus.BUDGET, rank=0, world_size=_RANKS, **options)
    loader, me = Loader(dataset, workers), psutil.Process()
    audio_seconds, pauses = 0, []
    for step, batch in enumerate(itertools.islice(loader, batches * workers)):
        first = first or time.perf_counter() - began
        audio_seconds += int(batch["audio_lens"].sum()) / corpus.RATE
        if step % (_PAUSE_EVERY * workers) == workers:
            _wait_until_full(children := me.children())
            pauses.append((audio_seconds, sum(sum(process.cpu_times()[:2]) for process in [me, *children])))
            memory = [child.memory_full_info() for child in children]
            rank_bytes = max(rank_bytes, me.memory_full_info().pss + sum(one.pss for one in memory))
            worker_bytes = max(worker_bytes, *(one.rss - one.shared for one in memory))
    (first_audio, first_cpu), (last_audio, last_cpu) = pauses[0], pauses[-1]
    return {
        "first": first,
        "rank": rank_bytes,
        "worker": worker_bytes,
        "padding": loader.stats()["padding"],
        "core_speed": (last_audio - first_audio) / (last_cpu - first_cpu) if len(pauses) > 1 else None,
    }


def _wait_until_full(workers):
    before = 0
    while (now := sum(worker.memory_info().rss for worker in workers)) > before + 1e6:
        before = now
        time.sleep(0.5)
