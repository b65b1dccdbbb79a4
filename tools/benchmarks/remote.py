"""FLAC shards over HTTPS and HTTP with 50 ms added to each request, beside the same shards on local disk.

A real server takes none of the loader's processor time. Where this one has a core of its own, the local and the remote
loader both run on the other cores.
"""

import contextlib
import os
import resource
import ssl
import time
from pathlib import Path
from unittest import mock

from benchmarks import corpus
from benchmarks.generated import repeated
from benchmarks.range_server import certified, web_server
from benchmarks.timing import interleaved, load_streamload, set_cached

_LATENCY = 0.05
_DEFAULT_MB = 2000
_CASES = (  # the scheme, the server's core, copies of the corpus, and buffer_mb
    ("https", "own", 1, _DEFAULT_MB),
    ("https", "own", 6, _DEFAULT_MB),
    ("https", "shared", 1, _DEFAULT_MB),
    ("https", "shared", 6, _DEFAULT_MB),
    ("https", "shared", 6, 300),
    ("http", "shared", 6, _DEFAULT_MB),
)


def run(args):
    small = corpus.shards(corpus.build(args), "flac")
    tls = certified(trusted := args.work / "trusted.pem")
    if usual := ssl.get_default_verify_paths().cafile:  # loading these is part of a worker's start
        trusted.write_bytes(trusted.read_bytes() + Path(usual).read_bytes())
    cores = sorted(os.sched_getaffinity(0))
    for scheme, core, times, buffer_mb in _CASES:
        source = repeated(small, times)
        size = sum(path.stat().st_size for path in source.iterdir())
        for_server, for_loader = (cores[-1:], cores[:-1] or cores) if core == "own" else (cores, cores)
        set_cached(small, True)
        with (
            mock.patch.dict(os.environ, SSL_CERT_FILE=str(trusted)),
            _pinned(for_server),
            web_server(source, latency=_LATENCY, tls=tls if scheme == "https" else None) as server,
        ):
            began = time.process_time()
            trials = {at: (_load, at, buffer_mb, for_loader) for at in (source, server.url)}
            local, remote = interleaved(trials, args.repeats).values()
            yield {
                "Scheme": scheme,
                "Server's core": core,
                "Corpus, MB": size / 1e6,
                "buffer_mb": buffer_mb,
                "Local, x real time": local["speed"],
                "Remote, % of local": 100 * remote["speed"] / local["speed"],
                "Local CPU, s": local["cpu"],
                "Remote CPU, s": remote["cpu"],
                "Server CPU, s": (time.process_time() - began) / args.repeats,
                "Bytes read / corpus": server.sent / args.repeats / size,
                "Requests": len(server.requests) // args.repeats,
                "First batch, s": remote["first"],
                "Worker peak, MB": remote["mb"],
            }


@contextlib.contextmanager
def _pinned(cores):
    """Keep this thread, and the threads and processes that it starts, on some cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _load(source, buffer_mb, cores):
    with _pinned(cores):
        figures = load_streamload(source, False, {"buffer_mb": buffer_mb})
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return figures | {"cpu": workers.ru_utime + workers.ru_stime}
