"""`Remote`: ranged reads from web servers and object stores, tried until they work."""

import contextlib
import itertools
import logging
import os
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from streamload.errors import StorageError
from streamload.storage.remote.connections import Proxies
from streamload.storage.remote.http import HttpClient
from streamload.storage.remote.hub import HubClient
from streamload.storage.remote.object_stores import ObjectStores
from streamload.storage.remote.pin import Pin, Replaced
from streamload.storage.remote.reachability import ReachableStores
from streamload.storage.remote.retry import CONNECT_SECONDS, Retrier
from streamload.storage.urls import is_http, redact, store_of

_SMALL_SPAN = 1 << 14  # copying so many bytes is cheaper than a read of their own
_MAX_DENIAL_WARNINGS = 20
_VERSION_TRIES = 8  # the servers behind one address may each have their own ETag for a file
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
            client, address = self._route(url, 0)
            return client.size(address)

        return self._retrier.run(url, ask)

    def read(
        self, url: str, offset: int, size: int | None, waited: float = 0.0, pin: Pin | None = None
    ) -> bytes:
        """`size` bytes, or all up to the end, of one version. Fewer only where the file ends.

        Seconds that the caller has `waited` for another reader count towards an outage. Reads that
        share a `pin` get the same version, or raise `Replaced`.
        """
        end = sys.maxsize if size is None else offset + size
        return b"".join(self._pieces(url, offset, end, [], waited, pin))

    def read_many(self, url: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Several (offset, size) in one request.

        From a web server, large ones arrive as pieces of their own, and are not copied.
        """
        cuts = sorted({at for offset, size in spans for at in (offset, offset + size)})
        are_large = cuts[-1] - cuts[0] > len(spans) * _SMALL_SPAN
        pieces = self._pieces(url, cuts[0], cuts[-1], cuts if are_large else [], 0.0, None)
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
        self, url: str, offset: int, end: int, cuts: list[int], waited: float, pin: Pin | None
    ) -> list[bytes]:
        """A read that meets another version starts again."""
        for _ in range(_VERSION_TRIES):
            with contextlib.suppress(Replaced):
                return self._pinned_pieces(url, offset, end, cuts, waited, pin or Pin())
        raise Replaced(
            f"{redact(url)} was replaced while it was read, or its servers disagree on its ETag; "
            "run again when it has stopped changing, or read a local copy"
        )

    def _pinned_pieces(
        self, url: str, offset: int, end: int, cuts: list[int], waited: float, pin: Pin
    ) -> list[bytes]:
        """A retry asks only for what has not arrived."""
        pieces: list[bytes] = []

        def fetch_the_rest() -> None:
            nonlocal offset
            client, address = self._route(url, offset)
            for piece in client.pieces(address, offset, min(end, pin.size or end), cuts, pin):
                pieces.append(piece)
                offset += len(piece)

        self._retrier.run(url, fetch_the_rest, lambda: offset, waited)
        if offset < min(end, pin.size or 0):  # the file has become shorter
            raise Replaced
        return pieces

    def _route(self, url: str, offset: int) -> tuple[HttpClient | ObjectStores, str]:
        """The client that reads a file from there, and the file's address for it."""
        connect = self._timeout if store_of(url) in self._reachable else self._first_connect
        settings = self._timeout, connect, self._proxies
        if is_http(url):
            return HttpClient(self._headers, *settings), url
        stores = self._stores()
        if not url.startswith("hf://"):
            return stores, url
        address, headers = stores.hub_address(url)
        if offset == 0:  # many files are read in one request, and resolving would add another
            return HttpClient(headers, *settings), address
        return HubClient(stores.hub_download(address), headers, *settings), address

    def _stores(self) -> ObjectStores:
        """Those of a parent process are kept but never used, as closing them could disturb it."""
        if (process := os.getpid()) not in self._stores_by_process:
            stores = ObjectStores(self._options, self._timeout, self._retries)
            self._stores_by_process.setdefault(process, stores)
        return self._stores_by_process[process]
