"""A bounded cache that drops what was used longest ago."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRU(Generic[K, V]):
    """Keeps values whose sizes total at most `limit`, and always the latest. Thread-safe.

    `evicted` is called, outside the lock, with each value that is dropped for want of room or by `clear`.
    """

    def __init__(
        self, limit: int, size: Callable[[V], int] = lambda value: 1, evicted: Callable[[K, V], object] | None = None
    ) -> None:
        self.limit, self._size, self._evicted = limit, size, evicted
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._total = 0
        # The garbage collector may run a finalizer that uses the cache inside any of its methods.
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Return the key's value. `make` runs outside the lock, so threads that race may each make one."""
        if (value := self.get(key)) is None:
            self.put(key, value := make())
        return value

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self.pop(key)
            self._entries[key] = value, (size := self._size(value))
            self._total += size
        self._shrink(self.limit, least=1)

    def pop(self, key: K) -> V | None:
        """Remove the key's value and return it, without calling `evicted`."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._total -= entry[1]
            return entry[0]

    def items(self) -> list[tuple[K, V]]:
        """Return the entries, from the one that was used longest ago."""
        with self._lock:
            return [(key, value) for key, (value, _) in list(self._entries.items())]

    def clear(self) -> None:
        self._shrink(-1, least=0)

    def _shrink(self, limit: int, least: int) -> None:
        while True:
            with self._lock:
                if self._total <= limit or len(self._entries) <= least:
                    return
                key, (value, size) = self._entries.popitem(last=False)
                self._total -= size
            if self._evicted is not None:
                self._evicted(key, value)
