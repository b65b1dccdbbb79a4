"""Pooled connections to web servers, through the proxies that the environment names."""

import base64
import functools
import http.client
import io
import logging
import math
import os
import socket
import ssl
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from streamload.storage.remote.failures import Failure
from streamload.storage.remote.retry import ENOUGH_BYTES
from streamload.storage.urls import redact

_KEPT_HOSTS, _KEPT_CONNECTIONS = 32, 64  # for each host, more than a worker has threads
_locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy a lock while it is held
_thread = threading.local()


def request(
    method: str, url: str, headers: dict[str, str], timeout: urllib3.Timeout, proxy: str | None
) -> Any:
    """One request. The caller reads the body, closes it and releases the connection."""
    # ssl's own hook for a program's default context is PEP 476's, in spite of its underscore.
    make_context = ssl._create_default_https_context  # noqa: SLF001
    trusted = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    needs_tls = url.startswith("https:") or (proxy or "").startswith("https:")
    tls = (make_context, trusted) if needs_tls else None
    with _locks.setdefault(os.getpid(), threading.Lock()):
        pools = _pools(os.getpid(), proxy, tls)
    options: Any = {"headers": headers, "timeout": timeout, "retries": False, "redirect": False}
    send = functools.partial(pools.urlopen, method, url, preload_content=False, **options)
    _thread.is_asking, _thread.has_connected = True, False
    try:
        return send()
    except (urllib3.exceptions.ProtocolError, urllib3.exceptions.SSLError):
        if _thread.has_connected:
            raise
        return send()  # the server closed an idle connection just as we used it
    finally:
        _thread.is_asking = False


class Proxies(dict[tuple[str, str], str | None]):
    """The proxy for each (scheme, host), from http_proxy, https_proxy, all_proxy and no_proxy."""

    def __missing__(self, key: tuple[str, str]) -> str | None:
        scheme, host = key
        if urllib.request.proxy_bypass(host):
            return self.setdefault(key, None)
        named = urllib.request.getproxies()
        variable = scheme if scheme in named else "all"
        if not (proxy := named.get(variable)):
            return self.setdefault(key, None)
        protocol, _, place = proxy.rpartition("://")
        if (protocol := protocol.lower() or "http") not in ("http", "https"):
            raise Failure(
                f"{variable}_proxy names a {protocol} proxy, which streamload cannot use; set "
                f"{scheme}_proxy to an http:// or https:// proxy, or add the host to no_proxy",
                is_final=True,
            )
        return self.setdefault(key, f"{protocol}://{place}")


def without_user(url: str) -> tuple[urllib.parse.SplitResult, str | None]:
    """A URL's parts, and the Authorization header for any user name and password in it."""
    parts = urllib.parse.urlsplit(url)
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
    if not parts.username:
        return plain, None
    pair = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
    return plain, "Basic " + base64.b64encode(pair.encode()).decode()


@functools.cache
def _pools(
    process: int, proxy: str | None, tls: tuple[Callable[[], ssl.SSLContext], Any] | None
) -> urllib3.PoolManager:
    """A forked process makes its own, and leaves the connections of its parent untouched."""
    options: dict[str, Any] = {"num_pools": _KEPT_HOSTS, "maxsize": _KEPT_CONNECTIONS}
    if tls:  # one context for all connections, since loading the certificates takes 40 ms
        context = tls[0]()
        options |= {"ssl_context": context, "cert_reqs": context.verify_mode}
    if proxy:
        parts, login = without_user(proxy)
        headers = {"Proxy-Authorization": login} if login else {}
        if tls and parts.scheme == "https":
            options["proxy_ssl_context"] = tls[0]()
        pools: Any = urllib3.ProxyManager(parts.geturl(), proxy_headers=headers, **options)
    else:
        pools = urllib3.PoolManager(**options)
    if not hasattr(pools, "pool_classes_by_scheme"):  # which urllib3 does not document
        raise ImportError(f"streamload cannot use urllib3 {urllib3.__version__}; install urllib3<3")
    pools.pool_classes_by_scheme = {"http": _HTTPPool, "https": _HTTPSPool}
    return pools


class _PacedSocket(io.RawIOBase):
    """A socket's own timeout starts again with every byte. This one needs 16 kB for that."""

    def __init__(self, sock: socket.socket, file: io.RawIOBase) -> None:
        self._receive, self._file = sock.recv_into, file  # the file keeps the socket open
        self._timeout = sock.gettimeout() or math.inf
        self._owed, self._deadline = ENOUGH_BYTES, time.monotonic() + self._timeout

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._owed <= 0:
            self._owed, self._deadline = ENOUGH_BYTES, time.monotonic() + self._timeout
        elif time.monotonic() > self._deadline:
            raise TimeoutError("timed out")
        count = self._receive(buffer)
        self._owed -= count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class _PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_PacedSocket(sock, self.fp.detach()))


class _HTTPConnection(HTTPConnection):
    response_class = _PacedResponse

    def connect(self) -> None:
        _thread.has_connected = True
        super().connect()


class _HTTPSConnection(_HTTPConnection, HTTPSConnection):
    pass


class _HTTPPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HTTPConnection


class _HTTPSPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HTTPSConnection


def _hide_signatures(record: logging.LogRecord) -> bool:
    """urllib3 logs URLs whole. Its records of other callers' requests are left as they are."""
    if getattr(_thread, "is_asking", False):
        record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("urllib3.connectionpool").addFilter(_hide_signatures)
logging.getLogger("urllib3.connection").addFilter(_hide_signatures)
