"""Object stores, through their fsspec clients, and what each of those needs to behave."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from streamload.errors import missing_extra
from streamload.storage.remote.failures import Failure
from streamload.storage.remote.retry import CONNECT_SECONDS

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "hf": "hf"}
_PIECE = 16 << 20


class ObjectStores:
    """The clients of one process. They make single tries, unless the user gave `retries`.

    Left to itself, a client may retry for a minute, which hides the cause behind our timeout.
    """

    def __init__(self, options: dict[str, Any], timeout: float, retries: int | None) -> None:
        self._options, self._timeout, self._keeps_retries = options, timeout, retries is not None
        self._clients: dict[str, Any] = {}  # by protocol
        self._lock = threading.Lock()

    def call(self, url: str, method: str, *arguments: Any) -> Any:
        with self._using(url) as client:
            return getattr(client, method)(*arguments)

    def size(self, url: str) -> int:
        with self._using(url) as client:
            return client.info(url, **self._limit(client))["size"]

    def pieces(self, url: str, offset: int, size: int | None, cuts: object) -> Iterator[bytes]:
        """`size` bytes, or all up to the end. Unlike a web server's, they arrive uncut."""
        end = sys.maxsize if size is None else offset + size
        for start in range(offset, end, _PIECE):
            stop = min(start + _PIECE, end)
            yield (piece := self._read(url, start, stop))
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

    def _read(self, url: str, start: int, stop: int) -> bytes:
        with self._using(url) as client:
            try:
                return client.cat_file(url, start=start, end=stop, **self._limit(client))
            except Exception as error:
                if _answer(error)[0] == 416:
                    return b""
                # Other stores may refuse a range past the end with any error.
                is_known = url.partition("://")[0] in _EXTRAS or isinstance(error, TimeoutError)
                if is_known or start < self.size(url):
                    raise
                return b""

    def _limit(self, client: Any) -> dict[str, float]:
        return {"timeout": self._timeout} if client.async_impl else {}

    @contextlib.contextmanager
    def _using(self, url: str) -> Iterator[Any]:
        """The client for a URL. One that found no credentials never looks again, so it goes."""
        protocol = url.partition("://")[0]
        with _translated():
            with self._lock:
                if protocol not in self._clients:
                    self._clients[protocol] = self._make_client(protocol)
                client = self._clients[protocol]
            try:
                yield client
            except Exception as error:
                if type(error).__name__ == "NoCredentialsError" or _answer(error)[0] == 401:
                    with self._lock:
                        if self._clients.get(protocol) is client:
                            del self._clients[protocol]
                raise

    def _make_client(self, protocol: str) -> Any:
        extra = _EXTRAS.get(protocol, "")
        options = {"skip_instance_cache": True, "use_listings_cache": False} | self._options
        try:
            if make := {"s3": _s3, "gs": _gcs, "az": _azure}.get(extra):
                return make(options, self._keeps_retries)
            return _filesystem(protocol, options)
        except ImportError as error:
            if not extra:
                raise
            raise ImportError(missing_extra(f"{protocol}://", extra)) from error
        except ValueError as error:  # a wrong option, unless it wraps a failed request for a token
            raise Failure(str(error), is_final=not error.__cause__) from None


def _filesystem(protocol: str, options: dict[str, Any]) -> Any:
    return importlib.import_module("fsspec").filesystem(protocol, **options)


def _s3(options: dict[str, Any], keeps_retries: bool) -> Any:
    from botocore.config import Config

    # Some S3-compatible servers send the whole object's checksum with a range. Each sample has its
    # own CRC anyway.
    wanted = {"response_checksum_validation": "when_required", "max_pool_connections": 32}
    config = {name: value for name, value in wanted.items() if name in Config.OPTION_DEFAULTS}
    if not keeps_retries:
        config["retries"] = {"total_max_attempts": 1}
    config |= options.get("config_kwargs") or {}
    client = _filesystem("s3", options | {"config_kwargs": config})
    if not keeps_retries:
        client.retries = 1  # s3fs's own count, of all tries
    return client


def _gcs(options: dict[str, Any], keeps_retries: bool) -> Any:
    # gcsfs's default class opens a gRPC channel, which crashes processes that are forked later.
    plain = importlib.import_module("gcsfs.core").GCSFileSystem
    if keeps_retries:
        return plain(**options)
    from aiohttp import ClientTimeout

    limits = ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=60)
    session = {"raise_for_status": _raise_with_headers, "timeout": limits}
    session |= options.get("session_kwargs") or {}
    client = plain(**options | {"session_kwargs": session})
    try:  # gcsfs has no setting for its retries
        client._request = functools.partial(plain._request.__wrapped__, client)  # noqa: SLF001
    except AttributeError:
        remedy = "install gcsfs<2027, or keep them by setting 'retries' in storage_options"
        raise Failure(f"gcsfs's retries cannot be turned off; {remedy}", is_final=True) from None
    return client


async def _raise_with_headers(response: Any) -> None:
    """gcsfs's own errors have no Retry-After."""
    if response.status == 429 or response.status >= 500:
        response.raise_for_status()


def _azure(options: dict[str, Any], keeps_retries: bool) -> Any:
    if keeps_retries:
        return _filesystem("az", options)
    client = _filesystem("az", {"connection_timeout": CONNECT_SECONDS} | options)
    service = client.service_client  # adlfs passes on no setting for the retries
    client.service_client = type(service)(service.url, service.credential, retry_total=0)
    return client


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
        if status == 401:  # also what gcsfs raises while the service that renews tokens is down
            failure.is_final = False
        raise failure from None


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
