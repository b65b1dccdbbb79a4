"""Ranged reads from web servers and object stores, with timeouts and bounded retries."""

import base64
import http.client
import importlib
import io
import itertools
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from streamload.errors import StorageError, missing_extra

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf"}
_PIECE = 1 << 20
_STORE_PIECE = 16 << 20
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Remove user names, passwords and query strings from the URLs in a text."""
    return _QUERY.sub("", _USER.sub("", text))


class Remote:
    """Reaches remote storage. It can cross a fork or a pickle: each process makes its own clients.

    `options` holds `timeout`, `retries` and `headers`. Its other entries go to fsspec.
    """

    def __init__(self, options: dict[str, Any] | None = None) -> None:
        self._given, self._options = options, dict(options or {})
        self._timeout = self._options.pop("timeout", 30.0)
        self._retries = self._options.pop("retries", 5)
        self._headers = self._options.pop("headers", {})
        self._filesystems: dict[tuple[int, str], Any] = {}  # by process and protocol

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._given,)

    def call(self, url: str, method: str, *arguments: Any) -> Any:
        """Call a method of the fsspec file system that serves `url`."""
        if is_http(url):
            raise StorageError(
                f"{redact(url)}: a web address can be read but not listed or written; "
                "name its files"
            )
        return self._attempt(url, lambda: getattr(self._filesystem(url), method)(*arguments))

    def size(self, url: str) -> int:
        if not is_http(url):
            return self.call(url, "size", url)

        def ask() -> int:
            with self._respond(url, 0, 1) or io.BytesIO() as response:
                sent = getattr(response, "headers", {"Content-Range": "/0"}).get(
                    "Content-Range", ""
                )
            if not (total := sent.rpartition("/")[2]).isdecimal():
                raise StorageError("the server ignores Range requests, or does not tell sizes")
            return int(total)

        return self._attempt(url, ask)

    def read(self, url: str, offset: int, size: int | None) -> bytes:
        """`size` bytes, or all up to the end. Fewer only where the file ends."""
        return b"".join(self._pieces(url, offset, size, []))

    def read_many(self, url: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Several (offset, size) in one request.

        From a web server each arrives as its own piece, and is not copied.
        """
        cuts = sorted({at for offset, size in spans for at in (offset, offset + size)})
        pieces = self._pieces(url, cuts[0], cuts[-1] - cuts[0], cuts)
        starts = list(itertools.accumulate(map(len, pieces), initial=cuts[0]))

        def assemble(begin: int, end: int) -> bytes:
            touched = range(
                bisect_right(starts, begin) - 1, min(bisect_left(starts, end), len(pieces))
            )
            return b"".join(
                [pieces[at][max(begin - starts[at], 0) : end - starts[at]] for at in touched]
            )

        return [assemble(offset, offset + size) for offset, size in spans]

    def _pieces(self, url: str, offset: int, size: int | None, cuts: list[int]) -> list[bytes]:
        """A retry asks only for what has not arrived."""
        pieces: list[bytes] = []

        def rest() -> None:
            got = sum(map(len, pieces))
            at, left = offset + got, None if size is None else size - got
            if left != 0:
                for piece in (
                    self._from_web(url, at, left, cuts)
                    if is_http(url)
                    else self._from_store(url, at, left)
                ):
                    pieces.append(piece)

        self._attempt(url, rest, progress=lambda: sum(map(len, pieces)))
        return pieces

    def _attempt(
        self, url: str, action: Callable[[], Any], progress: Callable[[], int] = lambda: 0
    ) -> Any:
        """Run `action` until it works.

        A try that brought 16 kB or more is not held against the limit.
        """
        failures = 0
        while True:
            before = progress()
            try:
                return action()
            except ImportError:
                raise
            except FileNotFoundError:
                problem = None
            except Exception as error:  # every client has its own family of errors
                problem = f"{type(error).__name__}: {redact(str(error))}"
                failures = 0 if progress() - before >= 1 << 14 else failures + 1
                if failures <= self._retries and not isinstance(
                    error, PermissionError | StorageError
                ):
                    time.sleep(min(0.1 * (2**failures - 1), 10.0))
                    continue
            # Raised out here, so that the client's error, which may quote a signed URL, is not
            # chained to it.
            if problem is None:
                raise FileNotFoundError(f"{redact(url)} does not exist")
            raise StorageError(
                f"cannot reach {redact(url)} after {max(failures, 1)} tries ({problem}); "
                "check the server and the credentials, "
                "or raise 'timeout' and 'retries' in storage_options"
            )

    def _filesystem(self, url: str) -> Any:
        protocol = url.partition("://")[0]
        key = os.getpid(), protocol
        if key not in self._filesystems:
            try:
                self._filesystems[key] = _client_class(protocol)(
                    skip_instance_cache=True,
                    use_listings_cache=False,
                    **_with_defaults(protocol, self._options),
                )
            except ImportError as error:
                if protocol not in _EXTRAS:
                    raise
                raise ImportError(missing_extra(f"{protocol}://", _EXTRAS[protocol])) from error
            except ValueError as error:
                raise StorageError(str(error)) from None
        return self._filesystems[key]

    def _from_store(self, url: str, offset: int, size: int | None) -> Iterator[bytes]:
        filesystem = self._filesystem(url)
        limit = {"timeout": self._timeout} if filesystem.async_impl else {}
        end = filesystem.info(url, **limit)["size"] if size is None else offset + size
        for start in range(offset, end, _STORE_PIECE):
            stop = min(start + _STORE_PIECE, end)
            try:
                piece = filesystem.cat_file(url, start=start, end=stop, **limit)
            except Exception as error:
                # Each store answers a range past the end with an error of its own.
                if isinstance(error, TimeoutError) or start < filesystem.info(url, **limit)["size"]:
                    raise
                return
            yield piece
            if len(piece) < stop - start:
                return

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        return urllib.request.build_opener()

    def _from_web(
        self, url: str, offset: int, size: int | None, cuts: list[int]
    ) -> Iterator[bytes]:
        # Not fsspec's client: it drops a half-received body, and takes a whole file for the range
        # that it asked for.
        if not (response := self._respond(url, offset, size)):
            return
        with response:
            sent = re.match(r"bytes (\d+)-(\d+)", response.headers.get("Content-Range", ""))
            if (int(sent[1]) if sent else 0) != offset:
                raise StorageError(
                    "the server ignores Range requests; serve the shards from one that honours them"
                )
            promised = int(sent[2]) + 1 - offset if sent else response.length
            left = min((n for n in (size, promised) if n is not None), default=1 << 62)
            while left:
                cut = bisect_right(cuts, offset)
                if not (
                    piece := response.read(min(left, _PIECE, cuts[cut] - offset if cuts else left))
                ):
                    break
                offset, left = offset + len(piece), left - len(piece)
                yield piece
            if left and promised is not None:
                raise http.client.IncompleteRead(b"", left)

    def _respond(self, url: str, offset: int, size: int | None) -> Any:
        """The response to a ranged request, or None if the range lies past the end."""
        try:
            return self._opener.open(self._request(url, offset, size), timeout=self._timeout)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == 416:
                return None
            if error.code in (404, 410):
                raise FileNotFoundError from None
            raise (OSError if error.code >= 500 or error.code in (408, 429) else StorageError)(
                str(error)
            ) from None

    def _request(self, url: str, offset: int, size: int | None) -> urllib.request.Request:
        parts = urllib.parse.urlsplit(url)
        plain = parts._replace(
            netloc=parts.netloc.rpartition("@")[2], path=urllib.parse.quote(parts.path, "/%:@=+,")
        )
        last = "" if size is None else offset + size - 1
        request = urllib.request.Request(
            plain.geturl(), headers={"Range": f"bytes={offset}-{last}"}
        )
        headers = dict(self._headers)
        if parts.username:
            pair = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        for name, value in headers.items():
            request.add_unredirected_header(
                name, value
            )  # credentials do not follow a redirect to another host
        return request


def _client_class(protocol: str) -> Any:
    if _EXTRAS.get(protocol) == "gs":  # gcsfs's default class uses gRPC, which crashes after a fork
        return importlib.import_module("gcsfs.core").GCSFileSystem
    return importlib.import_module("fsspec").get_filesystem_class(protocol)


def _with_defaults(protocol: str, options: dict[str, Any]) -> dict[str, Any]:
    if _EXTRAS.get(protocol) != "s3":
        return options
    from botocore.config import Config

    # Some S3-compatible servers send the whole object's checksum with a range. Each sample has its
    # own CRC anyway.
    wanted = {"response_checksum_validation": "when_required", "max_pool_connections": 32}
    known = {name: value for name, value in wanted.items() if name in Config.OPTION_DEFAULTS}
    return options | {"config_kwargs": known | options.get("config_kwargs", {})}
