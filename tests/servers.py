"""Real servers on loopback for the remote tests."""

import contextlib
import http.server
import os
import re
import socket
import struct
import subprocess
import threading
import urllib.parse

from support import free_port, wait_until


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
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
            body = os.pread(source.fileno(), (end - first) // (2 if fault in ("reset", "close", "stall") else 1), first)
            with server.lock:
                server.sent += len(body)
            self.wfile.write(body)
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
def web_server(folder, fault=lambda path, number: None):
    """Serves ranges of files. `fault` names what goes wrong with a request: a status, or a way to misbehave."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fault, server.requests, server.sent = folder, fault, [], 0
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextlib.contextmanager
def s3_server(rclone, folder):
    """Serves the folders in `folder` as buckets, and yields the storage options for them."""
    port, key, secret = free_port(), "test-key", "test-secret-value"
    command = [rclone, "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--auth-key", f"{key},{secret}"]
    process = subprocess.Popen([*command, "--config", os.devnull, "--quiet"], stderr=subprocess.DEVNULL)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        assert wait_until(listening)
        yield {
            "key": key,
            "secret": secret,
            "endpoint_url": f"http://127.0.0.1:{port}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
    finally:
        process.kill()
        process.wait()
