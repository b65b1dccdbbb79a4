"""Keeping the requests of one read to one version of a file, so that two are never spliced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamload.errors import StorageError


class Replaced(StorageError):
    """A response is of another version of the file than an earlier one."""


@dataclass
class Pin:
    """The validators of the first response. A server may leave any of them out."""

    etag: str | None = None
    last_modified: str | None = None
    size: int | None = None
    redirect: Any = None  # where the URL led; mirrors need not agree on their validators

    @property
    def if_match(self) -> str | None:
        """The ETag, if a server can match it. A weak or unquoted one can only be compared."""
        return self.etag if self.etag and self.etag.startswith('"') else None

    def check(self, headers: Mapping[str, str], size: int | None = None) -> None:
        """Compare a response with those before it. `size` stands in for a Content-Range."""
        etag, last_modified = headers.get("etag"), headers.get("last-modified")
        if (total := headers.get("content-range", "").rpartition("/")[2]).isdecimal():
            size = int(total)
        if etag and self.etag:  # a cache on the way may weaken it
            differs = etag.removeprefix("W/") != self.etag.removeprefix("W/")
        else:
            differs = _differ(last_modified, self.last_modified)
        if differs or _differ(size, self.size):
            raise Replaced
        self.etag, self.last_modified = self.etag or etag, self.last_modified or last_modified
        if size is not None:
            self.size = size


def _differ(one: object, other: object) -> bool:
    return None not in (one, other) and one != other
