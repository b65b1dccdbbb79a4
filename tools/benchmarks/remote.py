"""FLAC shards over HTTP with 50 ms added to each request, beside the same shards on local disk."""

import contextlib
import http.server
import re
import threading
import time
from pathlib import PurePath

from benchmarks import corpus
from benchmarks.generated import repeated
from benchmarks.timing import interleaved, load_streamload, set_cached

_LATENCY = 0.05


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(_LATENCY)
        path = self.server.folder / PurePath(self.path).name
        size = path.stat().st_size
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        first, end = int(first), min(int(last or size) + 1, size)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{end - 1}/{size}")
        self.send_header("Content-Length", end - first)
        self.end_headers()
        with open(path, "rb") as file, contextlib.suppress(ConnectionError):
            self.server.sent.append(self.connection.sendfile(file, first, end - first))


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def run(args):
    small = corpus.shards(corpus.build(args), "flac")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for times, buffer_mb in ((1, 2000), (6, 2000), (6, 300)):
            server.folder, server.sent = (source := repeated(small, times)), []
            size = sum(path.stat().st_size for path in source.iterdir())
            trials = {at: (load_streamload, at, False, {"buffer_mb": buffer_mb}) for at in (source, url)}
            local, remote = interleaved(trials, args.repeats, lambda _: set_cached(small, True)).values()
            yield {
                "Corpus, MB": size / 1e6,
                "buffer_mb": buffer_mb,
                "Local, x real time": local["speed"],
                "Remote, % of local": 100 * remote["speed"] / local["speed"],
                "Bytes read / corpus": sum(server.sent) / args.repeats / size,
                "Requests": len(server.sent) // args.repeats,
                "First batch, s": remote["first"],
                "Worker peak, MB": remote["mb"],
            }
        server.shutdown()
