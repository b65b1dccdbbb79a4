"""FLAC shards over HTTP with 50 ms added to each request, beside the same shards on local disk."""

from benchmarks import corpus
from benchmarks.generated import repeated
from benchmarks.range_server import web_server
from benchmarks.timing import interleaved, load_streamload, set_cached

_LATENCY = 0.05


def run(args):
    small = corpus.shards(corpus.build(args), "flac")
    for times, buffer_mb in ((1, 2000), (6, 2000), (6, 300)):
        with web_server(source := repeated(small, times), latency=_LATENCY) as server:
            size = sum(path.stat().st_size for path in source.iterdir())
            trials = {at: (load_streamload, at, False, {"buffer_mb": buffer_mb}) for at in (source, server.url)}
            local, remote = interleaved(trials, args.repeats, lambda _: set_cached(small, True)).values()
            yield {
                "Corpus, MB": size / 1e6,
                "buffer_mb": buffer_mb,
                "Local, x real time": local["speed"],
                "Remote, % of local": 100 * remote["speed"] / local["speed"],
                "Bytes read / corpus": server.sent / args.repeats / size,
                "Requests": len(server.requests) // args.repeats,
                "First batch, s": remote["first"],
                "Worker peak, MB": remote["mb"],
            }
