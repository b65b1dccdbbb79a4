"""`Remote`: ranged reads from web servers and object stores, tried until they work."""

import itertools
import logging
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from streamload.errors import StorageError
from streamload.storage.remote.connections import Proxies
from streamload.storage.remote.http import HttpClient
from streamload.storage.remote.object_stores import ObjectStores
from streamload.storage.remote.reachability import ReachableStores
from streamload.storage.remote.retry import CONNECT_SECONDS, Retrier
from streamload.storage.urls import is_http, redact, store_of

_SMALL_SPAN = 1 << 14  # copying so many bytes is cheaper than a read of their own
_MAX_DENIAL_WARNINGS = 20
_log = logging.getLogger("streamload")


class Remote:
    """Reaches remote storage. It can cross a fork or a pickle: each process makes its own clients.

    `options` holds `timeout`, `retries` and `headers`. Its other entries go to fsspec.
    """

    def __init__(
        self, options: dict[str, Any] | None = None, reachable: ReachableStores | None = None
    ) -> None:
        self._given, self._options = options, dict(options or {})
        self._first_connect = self._options.get("timeout", CONNECT_SECONDS)
        self._timeout = self._options.pop("timeout", 30.0)
        self._retries = self._options.pop("retries", None)
        self._headers = self._options.pop("headers", {})
        self._reachable = reachable or ReachableStores()
        self._retrier = Retrier(self._retries, self._reachable)
        self._stores_by_process: dict[int, ObjectStores] = {}
        self._proxies = Proxies()
        self._denied: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._given, self._reachable)

    def call(self, url: str, method: str, *arguments: Any) -> Any:
        """Call a method of the fsspec file system that serves `url`."""
        if is_http(url):
            raise StorageError(
                f"{redact(url)}: a web address can be read but not listed or written; "
                "name its files"
            )
        return self._retrier.run(url, lambda: self._stores().call(url, method, *arguments))

    def size(self, url: str) -> int:
        def ask() -> int:
            client, address = self._route(url)
            return client.size(address)

        return self._retrier.run(url, ask)

    def read(self, url: str, offset: int, size: int | None, waited: float = 0.0) -> bytes:
        """`size` bytes, or all up to the end. Fewer only where the file ends.

        Seconds that the caller has `waited` for another reader count towards an outage.
        """
        return b"".join(self._pieces(url, offset, size, [], waited))

    def read_many(self, url: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Several (offset, size) in one request.

        From a web server, large ones arrive as pieces of their own, and are not copied.
        """
        cuts = sorted({at for offset, size in spans for at in (offset, offset + size)})
        total = cuts[-1] - cuts[0]
        are_large = total > len(spans) * _SMALL_SPAN
        pieces = self._pieces(url, cuts[0], total, cuts if are_large else [])
        starts = list(itertools.accumulate(map(len, pieces), initial=cuts[0]))

        def assemble(begin: int, end: int) -> bytes:
            first, stop = bisect_right(starts, begin) - 1, bisect_left(starts, end)
            touched = zip(starts[first:stop], pieces[first:stop])
            return b"".join([piece[max(begin - at, 0) : end - at] for at, piece in touched])

        return [assemble(offset, offset + size) for offset, size in spans]

    def warn_of_denial(self, url: str) -> None:
        """Say, once, that a file that was refused is taken to be missing."""
        if url not in self._denied and len(self._denied) < _MAX_DENIAL_WARNINGS:
            self._denied.add(url)
            _log.warning(
                "%s is taken to be missing: the server answers 403, as a store that may not be "
                "listed does for a missing file. If the file is there, allow reading it.",
                redact(url),
            )

    def _pieces(
        self, url: str, offset: int, size: int | None, cuts: list[int], waited: float = 0.0
    ) -> list[bytes]:
        """A retry asks only for what has not arrived."""
        pieces: list[bytes] = []
        received = 0

        def fetch_the_rest() -> None:
            nonlocal received
            client, address = self._route(url)
            left = None if size is None else size - received
            for piece in client.pieces(address, offset + received, left, cuts):
                pieces.append(piece)
                received += len(piece)

        self._retrier.run(url, fetch_the_rest, lambda: received, waited)
        return pieces

    def _route(self, url: str) -> tuple[HttpClient | ObjectStores, str]:
        """The client that reads a file, and the file's address for it."""
        if is_http(url):
            address, headers = url, self._headers
        elif url.startswith("hf://"):
            address, headers = self._stores().hub_address(url)
        else:
            return self._stores(), url
        connect = self._timeout if store_of(url) in self._reachable else self._first_connect
        return HttpClient(headers, self._timeout, connect, self._proxies), address

    def _stores(self) -> ObjectStores:
        """Those of a parent process are kept but never used, as closing them could disturb it."""
        if (process := os.getpid()) not in self._stores_by_process:
            stores = ObjectStores(self._options, self._timeout, self._retries)
            self._stores_by_process.setdefault(process, stores)
        return self._stores_by_process[process]
