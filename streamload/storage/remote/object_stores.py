"""Object stores, through their fsspec clients."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from streamload.storage.remote import clouds
from streamload.storage.remote.failures import Failure
from streamload.storage.remote.hub import Download
from streamload.storage.remote.pin import Pin, Replaced

_PIECE = 16 << 20
_KEPT_DOWNLOADS = 4096
# S3's codes under the status 400. The answer to a HEAD request has no body, and so no code.
_STALE_TOKEN = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "400")


class ObjectStores:
    """The clients of one process. They make single tries, unless the user gave `retries`.

    Left to itself, a client may retry for a minute, which hides the cause behind our timeout.
    """

    def __init__(self, options: dict[str, Any], timeout: float, retries: int | None) -> None:
        self._options, self._timeout, self._keeps_retries = options, timeout, retries is not None
        self._clients: dict[str, Any] = {}  # by protocol
        self._lock = threading.Lock()
        self.hub_download = functools.lru_cache(_KEPT_DOWNLOADS)(lambda address: Download())

    def call(self, url: str, method: str, *arguments: Any) -> Any:
        with self._using(url) as client:
            return getattr(client, method)(*arguments)

    def size(self, url: str) -> int:
        with self._using(url) as client:
            return client.info(url, **self._limit(client))["size"]

    def pieces(self, url: str, offset: int, end: int, cuts: object, pin: Pin) -> Iterator[bytes]:
        """The bytes up to `end`, or the file's end. Unlike a web server's, they arrive uncut."""
        for start in range(offset, end, _PIECE):
            stop = min(start + _PIECE, end)
            yield (piece := self._read(url, start, stop, pin))
            if len(piece) < stop - start:
                return

    def hub_address(self, url: str) -> tuple[str, dict[str, str]]:
        """The web address of an hf:// file, and the headers that it takes.

        The Hub's own file objects read 5 MiB ahead, and list the file's folder first.
        """
        with self._using(url) as client:
            try:
                path = client.resolve_path(url)
            except FileNotFoundError as error:  # which is also its answer to a wrong token
                raise Failure(str(error), is_final=True) from None
            from huggingface_hub import hf_hub_url
            from huggingface_hub.utils import build_hf_headers

            if hasattr(path, "repo_id"):
                where = {"repo_type": path.repo_type, "revision": path.revision}
                address = hf_hub_url(
                    path.repo_id, path.path_in_repo, endpoint=client.endpoint, **where
                )
            else:  # a bucket
                address = client.url(url)
            return address, build_hf_headers(token=client.token)

    def _read(self, url: str, start: int, stop: int, pin: Pin) -> bytes:
        get_range = clouds.range_getter(url.partition("://")[0])
        with self._using(url) as client:
            try:
                if not get_range:
                    return client.cat_file(url, start=start, end=stop, **self._limit(client))
                data, headers = get_range(client, url, start, stop, pin, self._timeout)
            except Exception as error:
                if (status := _answer(error)[0]) == 416:
                    return b""
                if status == 412 or isinstance(error, FileExistsError):  # gcsfs's word for it
                    raise Replaced from None
                # Other stores may refuse a range past the end with any error.
                if get_range or isinstance(error, TimeoutError) or start < self.size(url):
                    raise
                return b""
        pin.check(headers)
        return data

    def _limit(self, client: Any) -> dict[str, float]:
        return {"timeout": self._timeout} if client.async_impl else {}

    @contextlib.contextmanager
    def _using(self, url: str) -> Iterator[Any]:
        """The client for a URL. It looks for credentials once, so it goes if they do not work."""
        protocol = url.partition("://")[0]
        with _translated():
            with self._lock:
                if protocol not in self._clients:
                    self._clients[protocol] = clouds.make_client(
                        protocol, self._options, self._keeps_retries
                    )
                client = self._clients[protocol]
            try:
                yield client
            except Exception as error:
                if _needs_new_credentials(error):
                    with self._lock:
                        if self._clients.get(protocol) is client:
                            del self._clients[protocol]
                raise


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Turn a client's error into a `Failure`, if it holds a server's answer."""
    try:
        yield
    except Exception as error:
        status, headers, code = _answer(error)
        is_missing_file = isinstance(error, FileNotFoundError) or status == 404
        if is_missing_file and code not in ("NoSuchBucket", "ContainerNotFound"):
            raise FileNotFoundError from None
        if not status:
            raise
        cause = f"HTTP Error {status}: {' '.join(str(error).split())[:300]}"
        failure = Failure.of_status(status, cause, headers, code)
        if _needs_new_credentials(error):
            failure.is_final = False
        raise failure from None


def _needs_new_credentials(error: Exception) -> bool:
    """401 is also what gcsfs raises while the service that renews tokens is down."""
    status, _, code = _answer(error)
    return status == 401 or code in _STALE_TOKEN or type(error).__name__ == "NoCredentialsError"


def _answer(error: BaseException | None) -> tuple[int, Any, str]:
    """The status, headers and error code behind a client's error, or a status of 0."""
    while error and not _is_broken_response(error):
        response: Any = getattr(error, "response", None)
        if isinstance(response, dict) and (meta := response.get("ResponseMetadata")):  # botocore
            code = response.get("Error", {}).get("Code") or ""
            return meta.get("HTTPStatusCode", 0), meta.get("HTTPHeaders", {}), code
        if status := getattr(response, "status_code", None):  # Azure and the Hub
            return status, response.headers, response.headers.get("x-ms-error-code", "")
        if isinstance(status := getattr(error, "status", getattr(error, "code", None)), int):
            return status, getattr(error, "headers", None) or {}, ""  # aiohttp and gcsfs
        if isinstance(error, OSError) and str(error).startswith("Forbidden:"):  # gcsfs
            return 403, {}, ""
        error = error.__cause__
    return 0, {}, ""


def _is_broken_response(error: BaseException) -> bool:
    """aiohttp gives a cut or garbled response the status 400, which no server sent."""
    return any(type(e).__module__ == "aiohttp.http_exceptions" for e in (error, error.__cause__))


def _forget_event_loop() -> None:
    """The thread that runs fsspec's loop is gone after a fork. Up to 2025.3.0, it waits for it."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()  # which forgets the loop too


os.register_at_fork(after_in_child=_forget_event_loop)
