"""Ranges of files on web servers.

fsspec's client cannot serve here: it drops a half-received body, and takes a whole file for the
range that it asked for.
"""

import contextlib
import re
import string
import urllib.parse
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any

import urllib3

from streamload.storage.remote import connections
from streamload.storage.remote.failures import Failure
from streamload.storage.urls import is_http

_PIECE = 1 << 20
_SMALL_BODY = 1 << 14  # reading so much that is not wanted is cheaper than a new connection
_MAX_REDIRECTS = 10
_NO_END = 1 << 62
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)(?:/(\d+))?")
_ERROR_CODE = re.compile(rb"<Code>(\w+)</Code>")  # in the XML of an object store
_LONE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")


class HttpClient:
    """Makes single tries, and raises a `Failure` or urllib3's error when one fails."""

    def __init__(
        self,
        headers: Mapping[str, str],
        timeout: float,
        connect_timeout: float,
        proxies: connections.Proxies,
    ) -> None:
        self._headers = {name.title(): value for name, value in headers.items()}
        for name, value in self._headers.items():
            if "\n" in str(value):  # http.client's own error would quote the secret
                raise Failure(f"the header {name} holds a line break", is_final=True)
        self._timeout = urllib3.Timeout(connect=connect_timeout, read=timeout)
        self._proxies = proxies

    def size(self, url: str) -> int:
        with self._respond(url, "0-0") as response:
            if response.status == 416:
                return 0
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if not total.isdecimal():
            raise Failure("the server ignores Range requests, or tells no sizes", is_final=True)
        return int(total)

    def pieces(self, url: str, offset: int, size: int | None, cuts: list[int]) -> Iterator[bytes]:
        """`size` bytes, or all up to the end. No piece reaches across one of the `cuts`."""
        end = _NO_END if size is None else offset + size
        while offset < end:  # a server may send less of a range than it was asked for
            with self._respond(url, f"{offset}-{'' if size is None else end - 1}") as response:
                if response.status == 416:
                    return
                sent_end, file_end = _extent(response, offset)
                while offset < (stop := min(sent_end, end)):
                    cut = cuts[bisect_right(cuts, offset)] if cuts else stop
                    count = min(cut, stop, offset + _PIECE) - offset
                    if not (piece := response.read(count, decode_content=False)):
                        if sent_end == _NO_END:
                            return
                        raise Failure(f"the response ended {stop - offset:,} bytes early")
                    offset += len(piece)
                    yield piece
            end = min(end, file_end)

    @contextlib.contextmanager
    def _respond(self, url: str, byte_range: str) -> Iterator[Any]:
        """The response after any redirects. Its status is one of success, or 416."""
        parts, login = connections.without_user(url)
        path = urllib.parse.quote(_LONE_PERCENT.sub("%25", parts.path), "/%:@=+,")
        parts = parts._replace(path=path)
        headers = self._headers | ({"Authorization": login} if login else {})
        for _ in range(_MAX_REDIRECTS + 1):
            proxy = self._proxies[parts.scheme, parts.netloc]
            ranged = headers | {"Range": f"bytes={byte_range}"}
            response = connections.get(parts.geturl(), ranged, self._timeout, proxy)
            try:
                if 200 <= response.status < 300 or response.status == 416:
                    yield response
                    _small_rest(response)
                    return
                body = _small_rest(response)
            finally:
                response.close()  # the connection stays open only if the body was read to its end
                response.release_conn()
            if not (location := response.get_redirect_location()):
                raise _failure(response, body, through_proxy=bool(proxy) and parts.scheme == "http")
            target = _redirect_target(parts, location)
            if _origin(target) != _origin(parts):
                headers = {}  # any of them may be a credential
            parts = target
        raise Failure(f"the server redirects more than {_MAX_REDIRECTS} times", is_final=True)


def _extent(response: Any, offset: int) -> tuple[int, int]:
    """Where in the file the response ends, and where the file ends, as far as the server tells."""
    sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if not sent and offset == 0:  # the whole file
        length = _NO_END if response.length_remaining is None else response.length_remaining
        return length, length
    if not sent or not int(sent[1]) == offset <= int(sent[2]):
        remedy = "serve the shards from one that honours them"
        raise Failure(f"the server ignores Range requests; {remedy}", is_final=True)
    return int(sent[2]) + 1, int(sent[3] or _NO_END)


def _small_rest(response: Any) -> bytes:
    """What is left of a body, if that is little. Reading it lets the connection serve again."""
    if not response.isclosed() and (response.length_remaining or 0) <= _SMALL_BODY:
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return response.read(_SMALL_BODY, decode_content=False)
    return b""


def _failure(response: Any, body: bytes, through_proxy: bool) -> Exception:
    if response.status in (404, 410):
        return FileNotFoundError()
    code = found[1].decode() if (found := _ERROR_CODE.search(body)) else ""
    cause = f"HTTP Error {response.status}: {response.reason}"
    failure = Failure.of_status(response.status, cause, response.headers, code)
    if through_proxy and response.status == 503 and not failure.retry_after:
        failure.is_busy = False  # a proxy answers so for a host that does not exist
    return failure


def _redirect_target(parts: urllib.parse.SplitResult, location: str) -> urllib.parse.SplitResult:
    # Headers are decoded as Latin-1, so this restores the bytes of a name that was sent unquoted.
    quoted = urllib.parse.quote(location, string.punctuation, "latin-1")
    if not is_http(target := urllib.parse.urljoin(parts.geturl(), quoted)):
        raise Failure(f"the server redirects to {target}, which is no web address", is_final=True)
    return connections.without_user(target)[0]


def _origin(parts: urllib.parse.SplitResult) -> tuple[str, str | None, int]:
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
