"""Which stores have answered. That tells an outage from a wrong address.

Workers start afresh in each epoch, and may be the only ones to read a store, as with a local index
of remote tars. What one of them learns is therefore noted in memory that it shares with its parent.
"""

import mmap
import os
import uuid
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from zlib_ng.zlib_ng import crc32

from streamload.storage.anonymous_file import anonymous_file

_FLAGS = 1 << 15  # of a byte each; few, as a limit on file sizes applies to this memory too


class _SharedFlags:
    """Memory that a process shares with those that it forks or spawns."""

    def __init__(self, inherited: Any = None) -> None:
        self._descriptor = inherited.detach() if inherited else anonymous_file()
        os.ftruncate(self._descriptor, _FLAGS)
        self.flags = mmap.mmap(self._descriptor, _FLAGS)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen():
            return _SharedFlags, (DupFd(self._descriptor),)
        return _flags_of_this_process, ()


_shared = _SharedFlags()


def _flags_of_this_process() -> _SharedFlags:
    return _shared


class ReachableStores:
    """A set of stores, of which all copies in related processes see the additions.

    A copy that goes elsewhere, such as to a Dask worker, keeps what was known by then.
    """

    def __init__(self) -> None:
        self._identity, self._shared = uuid.uuid4().hex, _shared
        self._known: frozenset[str] = frozenset()

    def add(self, store: str) -> None:
        if store not in self._known:
            self._known |= {store}
            self._shared.flags[self._place(store)] = 1

    def __contains__(self, store: str) -> bool:
        return store in self._known or self._shared.flags[self._place(store)] == 1

    def _place(self, store: str) -> int:
        """Should two stores share a place, a wrong address takes longer to fail. That is all."""
        return crc32(ascii((self._identity, store)).encode()) % _FLAGS
