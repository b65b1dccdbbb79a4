"""When to try a request again, and when to give up.

A store that has answered before is in an outage, which is waited out. One that never has is more
likely misnamed, and fails soon. If the user gives `retries`, that count decides in both cases.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from streamload.errors import StorageError
from streamload.storage.remote.failures import AccessDenied, Failure
from streamload.storage.remote.pin import Replaced
from streamload.storage.remote.reachability import ReachableStores
from streamload.storage.urls import redact, store_of

OUTAGE_SECONDS = 330.0  # five minutes, and a margin
START_SECONDS = 4.0
CONNECT_SECONDS = 5.0  # for one try, so that an address that never answers fails soon too
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0  # seconds, before jitter
ENOUGH_BYTES = 1 << 14  # a try that brought so many is not held against the limits

_FINAL_ERRORS = PermissionError, IsADirectoryError, NotImplementedError, TypeError
_WARNING_SECONDS = 60.0  # between two warnings about one store
_log = logging.getLogger("streamload")
_jitter = random.SystemRandom()  # differs between forked workers, and leaves the user's seed alone
_thread = threading.local()

T = TypeVar("T")


def give_up_when(closed: threading.Event) -> None:
    """Have the calling thread stop waiting for storage once `closed` is set."""
    _thread.closed = closed


class Retrier:
    """Runs requests until they work. Threads share one, so that they share its warnings."""

    def __init__(self, retries: int | None, reachable: ReachableStores) -> None:
        self._retries, self._reachable = retries, reachable
        self._warned_at: dict[str, float] = {}  # by store

    def run(
        self,
        url: str,
        action: Callable[[], T],
        received: Callable[[], int] = lambda: 0,
        waited: float = 0.0,
    ) -> T:
        """`received` grows with each byte. `waited` seconds of any outage have passed."""
        store, failures, has_warned = store_of(url), 0, False
        down_since: float | None = None
        while True:
            before, began = received(), time.monotonic()
            outcome = _try(action)
            if not isinstance(outcome, Failure):
                self._reachable.add(store)
                if has_warned and down_since:
                    _log.warning("%s answers again after %.0f s", store, began - down_since)
                if isinstance(outcome, FileNotFoundError):
                    raise FileNotFoundError(f"{redact(url)} does not exist")
                return outcome

            now = time.monotonic()
            has_progressed = received() - before >= ENOUGH_BYTES
            if has_progressed:
                self._reachable.add(store)
                down_since = now
            elif down_since is None:
                down_since = now - waited
            failures = 0 if has_progressed else failures + 1

            goes_on = self._may_go_on(store, outcome, failures, down_since, began)
            pause = _pause(failures, outcome)
            if goes_on and (failures > 1 or outcome.retry_after):  # one slip is not worth a word
                has_warned |= self._warn(url, outcome, now - down_since, pause)
            closed = getattr(_thread, "closed", threading.Event())
            if not goes_on or closed.wait(pause):
                raise _error(url, outcome, failures)

    def _may_go_on(
        self, store: str, failure: Failure, failures: int, since: float, began: float
    ) -> bool:
        """After a try that `began` then, in a run of `failures` that has lasted `since` then."""
        if failure.is_final:
            return False
        if self._retries is not None:
            return failures <= self._retries
        if failure.is_busy or store in self._reachable:
            return began - since < OUTAGE_SECONDS  # however long a try takes, one begins after that
        return time.monotonic() - since < START_SECONDS

    def _warn(self, url: str, failure: Failure, seconds: float, pause: float) -> bool:
        store, now = store_of(url), time.monotonic()
        if now < self._warned_at.get(store, -_WARNING_SECONDS) + _WARNING_SECONDS:
            return False
        self._warned_at[store] = now
        message = "cannot reach %s for %.0f s (%s); trying again in %.1f s"
        _log.warning(message, redact(url), seconds, redact(failure.cause), pause)
        return True


def _try(action: Callable[[], T]) -> T | Failure | FileNotFoundError:
    """Errors are returned, so that a client's own, which may quote a signed URL, is not chained."""
    try:
        return action()
    except (ImportError, Replaced):
        raise
    except (Failure, FileNotFoundError) as error:
        return error
    except Exception as error:  # every client has its own family of errors
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        return Failure(cause, is_final=isinstance(error, _FINAL_ERRORS))


def _pause(failures: int, failure: Failure) -> float:
    """0, 0.1, 0.3, 0.7 s and so on, or what the server asked for. Jitter only lengthens it."""
    backoff = min(FIRST_PAUSE * (2 ** min(failures, 20) - 1), LONGEST_PAUSE)
    pause = max(backoff, min(failure.retry_after, OUTAGE_SECONDS))
    return pause + _jitter.uniform(0, min(pause, LONGEST_PAUSE) / 2)


def _error(url: str, failure: Failure, tries: int) -> StorageError:
    remedy = "check the address and the credentials"
    if failure.may_be_missing:
        remedy += "; a store that may not be listed also answers so for a missing file"
    if not failure.is_final:
        remedy += ", or raise 'timeout' and 'retries' in storage_options"
    effort = f" after {tries} tries" if tries > 1 else ""
    kind = AccessDenied if failure.may_be_missing else StorageError
    return kind(f"cannot reach {redact(url)}{effort} ({redact(failure.cause)}); {remedy}")
