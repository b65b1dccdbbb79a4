"""Why a request failed, in the same terms for every client."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from streamload.errors import StorageError

_USED_UP = re.compile(r";\s*r=0\s*;\s*t=(\d+)")  # RateLimit: "resolvers";r=0;t=<seconds to wait>


class AccessDenied(StorageError):
    """A 403 that blames no credential. A store that may not be listed gives it for any name."""


@dataclass
class Failure(Exception):
    """One failed try."""

    cause: str
    is_final: bool = False  # another try would meet the same
    is_busy: bool = False  # the server asks for patience, so its address is right
    may_be_missing: bool = False
    retry_after: float = 0.0  # seconds

    @classmethod
    def of_status(cls, status: int, cause: str, headers: Mapping[str, str], code: str) -> "Failure":
        """From a server's answer. `code` is an object store's own name for the error, if any."""
        retry_after = 0.0
        with contextlib.suppress(InvalidHeader, ValueError, OverflowError):
            retry_after = Retry().parse_retry_after(headers.get("retry-after", "0"))
        if status == 429:
            resets = map(float, _USED_UP.findall(headers.get("ratelimit", "")))
            retry_after = max([retry_after, *resets])
        return cls(
            cause if code in cause else f"{cause}, {code}",
            is_final=300 <= status < 500 and status not in (408, 429) and code != "RequestTimeout",
            is_busy=status in (429, 503) or retry_after > 0,
            may_be_missing=status == 403 and code in ("", "403", "AccessDenied"),
            retry_after=retry_after,
        )
