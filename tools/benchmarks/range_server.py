"""A web server on loopback that honours Range requests, for the benchmarks and the tests."""

import contextlib
import http.server
import os
import re
import socket
import struct
import threading
import time
import urllib.parse


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        time.sleep(server.latency)
        with server.lock:
            fault = server.fault(path, len(server.requests))
            server.requests.append((self.path, self.headers["Range"], fault))
        file = server.folder / path.lstrip("/")
        if isinstance(fault, int) or not file.is_file():
            return self.send_error(fault or 404)
        size = file.stat().st_size
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        first, end = (0, size) if fault == "ignore range" else (int(first), min(int(last or size) + 1, size))
        if first >= size:
            return self.send_error(416)
        self.send_response(200 if fault == "ignore range" else 206)
        if fault != "ignore range":
            self.send_header("Content-Range", f"bytes {first}-{end - 1}/{size}")
        self.send_header("Content-Length", end - first)
        self.end_headers()
        with open(file, "rb") as source, contextlib.suppress(ConnectionError):
            count = (end - first) // (2 if fault in ("reset", "close", "stall") else 1)
            with server.lock:
                server.sent += count
            if count:
                self.connection.sendfile(source, first, count)
        if fault == "stall":
            server.closing.wait(10)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up mid-request when a test ends their worker."""


@contextlib.contextmanager
def web_server(folder, fault=lambda path, number: None, latency=0.0):
    """Serves ranges of files. `fault` names what goes wrong with a request: a status, or a way to misbehave."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fault, server.requests, server.sent = folder, fault, [], 0
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.latency = latency
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
