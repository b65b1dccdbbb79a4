"""FLAC shards over HTTPS and HTTP with 50 ms added to each request, beside the same shards on local disk."""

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
_CASES = (("https", 1, _DEFAULT_MB), ("https", 6, _DEFAULT_MB), ("https", 6, 300), ("http", 6, _DEFAULT_MB))


def run(args):
    small = corpus.shards(corpus.build(args), "flac")
    tls = certified(trusted := args.work / "trusted.pem")
    if usual := ssl.get_default_verify_paths().cafile:  # loading these is part of a worker's start
        trusted.write_bytes(trusted.read_bytes() + Path(usual).read_bytes())
    for scheme, times, buffer_mb in _CASES:
        source = repeated(small, times)
        size = sum(path.stat().st_size for path in source.iterdir())
        with (
            mock.patch.dict(os.environ, SSL_CERT_FILE=str(trusted)),
            web_server(source, latency=_LATENCY, tls=tls if scheme == "https" else None) as server,
        ):
            began = time.process_time()
            trials = {at: (load_counting_cpu, at, {"buffer_mb": buffer_mb}) for at in (source, server.url)}
            set_cached(small, True)
            local, remote = interleaved(trials, args.repeats).values()
            yield {
                "Scheme": scheme,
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


def load_counting_cpu(source, options):
    """With the workers' processor time, which is what remote reading costs where the server has its own machine."""
    figures = load_streamload(source, False, options)
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return figures | {"cpu": workers.ru_utime + workers.ru_stime}
