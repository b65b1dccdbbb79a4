"""Ranges of files on web servers.

fsspec's client cannot serve here: it drops a half-received body, and takes a whole file for the
range that it asked for.
"""

import contextlib
import re
import string
import sys
import urllib.parse
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import urllib3

from streamload.storage.remote import connections
from streamload.storage.remote.failures import Failure
from streamload.storage.remote.pin import Pin, Replaced
from streamload.storage.urls import is_http

MAX_REDIRECTS = 10

_PIECE = 1 << 20
_SMALL_BODY = 1 << 14  # reading so much that is not wanted is cheaper than a new connection
_MAX_RANGE = 1 << 30  # every range has an end, since Azure's older API ignores one without
_NO_END = sys.maxsize
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)(?:/(\d+))?")
_ERROR_CODE = re.compile(rb"<Code>(\w+)</Code>")  # in the XML of an object store
_LONE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_HASH_IN_NAME = re.compile(r"#(?!\w+=)")  # unlike a fragment, such as #t=10


class Address(NamedTuple):
    """A URL, with the headers that may go there."""

    parts: urllib.parse.SplitResult
    headers: dict[str, str]

    @property
    def origin(self) -> tuple[str, str | None, int]:
        scheme, host, port = self.parts.scheme, self.parts.hostname, self.parts.port
        return scheme, host, port or (443 if scheme == "https" else 80)

    def redirected(self, location: str) -> "Address":
        # Headers are decoded as Latin-1, so this restores the bytes of a name that came unquoted.
        quoted = urllib.parse.quote(location, string.punctuation, "latin-1")
        if not is_http(url := urllib.parse.urljoin(self.parts.geturl(), quoted)):
            raise Failure(f"the server redirects to {url}, which is no web address", is_final=True)
        target = Address(connections.without_user(url)[0], {})  # any header may be a credential
        return Address(target.parts, self.headers) if target.origin == self.origin else target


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
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._proxies = proxies

    def size(self, url: str) -> int:
        with self._respond(url, "0-0", Pin()) as response:
            if response.status == 416:
                return 0
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if not total.isdecimal():
            raise Failure("the server ignores Range requests, or tells no sizes", is_final=True)
        return int(total)

    def pieces(self, url: str, offset: int, end: int, cuts: list[int], pin: Pin) -> Iterator[bytes]:
        """The bytes up to `end`, or the file's end. No piece reaches across one of the `cuts`."""
        while offset < end:  # a server may send less of a range than it was asked for
            last = min(end, offset + _MAX_RANGE) - 1
            with self._respond(url, f"{offset}-{last}", pin) as response:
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
    def _respond(self, url: str, byte_range: str, pin: Pin) -> Iterator[Any]:
        """The response after any redirects. Its status is one of success, or 416."""
        file, mark, query = url.partition("?")
        parts, login = connections.without_user(_HASH_IN_NAME.sub("%23", file) + mark + query)
        # What is legal in a path stays as it is, since a signature may cover its spelling.
        path = urllib.parse.quote(_LONE_PERCENT.sub("%25", parts.path), "/%:@!$&'()*+,;=")
        headers = self._headers | ({"Authorization": login} if login else {})
        response = self._get(Address(parts._replace(path=path), headers), byte_range, pin)
        try:
            yield response
            _small_rest(response)
        finally:
            _release(response)

    def _get(self, address: Address, byte_range: str, pin: Pin) -> Any:
        """Go where the read's earlier requests were sent, for as long as that works."""
        redirect, pin.redirect = pin.redirect, None
        if redirect:
            with contextlib.suppress(Failure, OSError, urllib3.exceptions.HTTPError):
                response, pin.redirect = self._follow(redirect, byte_range, pin)
                return response
        response, reached = self._follow(address, byte_range, pin)
        pin.redirect = None if reached is address else reached
        return response

    def _follow(self, address: Address, byte_range: str, pin: Pin) -> tuple[Any, Address]:
        """A response of the pinned version, and the address that gave it."""
        headers = {"Range": f"bytes={byte_range}"}
        if pin.if_match:
            headers["If-Match"] = pin.if_match
        for _ in range(MAX_REDIRECTS + 1):
            response, target = self._send("GET", address, headers)
            if not target:
                break
            address = target
        else:
            raise Failure(f"the server redirects more than {MAX_REDIRECTS} times", is_final=True)
        if response.status != 416:
            whole_size = response.length_remaining if response.status == 200 else None
            try:
                pin.check(response.headers, whole_size)
            except Replaced:
                _release(response)
                raise
        return response, address

    def _send(
        self, method: str, address: Address, headers: dict[str, str]
    ) -> tuple[Any, Address | None]:
        """One response, which is still open if it holds data, and the target if it redirects."""
        parts = address.parts
        proxy = self._proxies[parts.scheme, parts.netloc]
        timeout = urllib3.Timeout(connect=self._connect_timeout, read=self._timeout)
        response = connections.request(
            method, parts.geturl(), address.headers | headers, timeout, proxy
        )
        if method == "GET" and (200 <= response.status < 300 or response.status == 416):
            return response, None
        body = _small_rest(response)
        _release(response)
        if location := response.get_redirect_location():
            return response, address.redirected(location)
        if response.status >= 300:
            raise _failure(response, body, through_proxy=bool(proxy) and parts.scheme == "http")
        return response, None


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
    if response.status == 412:
        return Replaced()
    found = _ERROR_CODE.search(body)
    code = found[1].decode() if found else response.headers.get("X-Error-Code", "")  # the Hub's
    reason = response.headers.get("X-Error-Message", response.reason)
    cause = f"HTTP Error {response.status}: {reason}"
    failure = Failure.of_status(response.status, cause, response.headers, code)
    if through_proxy and response.status == 503 and not failure.retry_after:
        failure.is_busy = False  # a proxy answers so for a host that does not exist
    return failure


def _release(response: Any) -> None:
    """Return the connection to its pool. It stays open only if the body was read to its end."""
    response.close()
    response.release_conn()
