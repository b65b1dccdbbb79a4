"""Keeping the indexes of a few shards in memory."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class IndexCache(Generic[T]):
    """Holds the `size` entries that were used last, and finds older ones while others hold them.

    An entry is an open shard, or something that refers to open shards. A pickled cache is empty.
    """

    def __init__(self, size: int = 0) -> None:
        self._size = size
        self._held: dict[Hashable, T] = {}  # the latest is last
        self._alive = WeakValueDictionary[Hashable, T]()

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexCache, (self._size,)

    def get(self, key: Hashable) -> T | None:
        entry = self._alive.get(key)
        return entry and self.add(key, entry)

    def add(self, key: Hashable, entry: T) -> T:
        self._held.pop(key, None)
        self._held[key] = self._alive[key] = entry
        if len(self._held) > self._size:
            del self._held[next(iter(self._held))]
        return entry
