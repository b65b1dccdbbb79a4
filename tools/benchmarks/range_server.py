"""A web server on loopback that honours Range requests, for the benchmarks and the tests."""

import contextlib
import http.server
import os
import re
import socket
import ssl
import struct
import threading
import time
import urllib.parse

import trustme

SHORT = 30_000  # the most bytes in a response with the fault "short"
_BLOCK = 1 << 18


class RangeHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        with self.server.lock:
            self.server.connections += 1
        super().setup()

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        time.sleep(server.latency)
        with server.lock:
            fault = server.fault(path, len(server.requests))
            server.requests.append((self.path, self.headers["Range"], fault))
            server.headers.append(self.headers)
        if isinstance(fault, int | tuple):
            self.reply(*fault) if isinstance(fault, tuple) else self.reply(fault)
        elif fault == "hang up":
            self.close_connection = True
        elif fault == "garble":
            self.close_connection = True
            self.wfile.write(b"not HTTP\r\n\r\n")
        elif fault == "drip headers":
            self.drip(b"HTTP/1.1 206 Partial Content\r\nPadding: " + b"x" * 1000)
        else:
            self.serve(path, fault)

    do_HEAD = do_GET

    def serve(self, path, fault):
        file = self.server.folder / path.lstrip("/")
        self.send_file(file, fault) if file.is_file() else self.reply(404)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, file, fault=None, headers=None):
        size, headers = file.stat().st_size, dict(headers or {})
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or self.headers["x-ms-range"] or "")
        first, end, status = 0, size, 200
        if wanted and fault != "ignore range":
            first, end, status = int(wanted[1]), min(int(wanted[2] or size) + 1, size), 206
            if first >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            if fault in ("short", "short, size unknown"):
                end = min(end, first + SHORT)
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{'*' if fault == 'short, size unknown' else size}"
        self.reply(status, headers | {"Content-Length": end - first})
        if self.command == "HEAD":
            return None
        if fault == "drip":
            return self.drip(file.read_bytes()[first:end])
        is_cut = fault in ("reset", "close", "stall")
        self.close_connection |= is_cut
        with open(file, "rb") as source, contextlib.suppress(ConnectionError):
            count = (end - first) // (2 if is_cut else 1)
            with self.server.lock:
                self.server.sent += count
            self.send_part(source, first, count)
        if fault == "stall":
            self.server.closing.wait(10)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())

    def send_part(self, source, first, count):
        if isinstance(self.connection, ssl.SSLSocket):  # whose own sendfile goes 8 kB at a time
            for at in range(first, first + count, _BLOCK):
                self.connection.sendall(os.pread(source.fileno(), min(_BLOCK, first + count - at), at))
        elif count:
            self.connection.sendfile(source, first, count)

    def drip(self, data):
        self.close_connection = True
        for byte in data:
            self.wfile.write(bytes([byte]))
            if self.server.closing.wait(0.02):
                return


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up mid-request when a test ends their worker."""


def certified(authority_file):
    """A server's SSL context for 127.0.0.1. Clients trust it if SSL_CERT_FILE names `authority_file`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)
    return context


@contextlib.contextmanager
def web_server(folder, fault=lambda path, number: None, latency=0.0, tls=None, handler=RangeHandler):
    """Serves ranges of files, over HTTPS if `tls` is a server's SSL context.

    `fault` names what goes wrong with a request: a status, (status, headers), or a way to misbehave.
    """
    with _Server(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.folder, server.fault, server.latency = folder, fault, latency
        server.requests, server.headers, server.sent, server.connections = [], [], 0, 0
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.fault = lambda path, number: "hang up"  # on connections that clients have kept
            server.shutdown()
