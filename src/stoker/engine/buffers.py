"""Memory that is used again once nothing can see it."""

import math
import mmap
import threading
from collections import deque
from time import monotonic
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Lent

# The C allocator already reuses small pieces. Larger ones it hands back, to be faulted in again page by page.
_LEAST_POOLED = 64 << 10
_LEAST_MAPPED = 1 << 20
_HUGE_PAGE = 2 << 20
_FEW = 4
# A buffer that has lain idle this long, while so many others came back, is left from a peak or an ended thread.
_STALE_SECONDS, _STALE_RETURNS = 2.0, 16
# Jobs vary in size. A large buffer has addresses to grow into, so that the pages it has are used again.
_ROOMY = 16 << 20


class _Buffer:
    """`size` is the most that has been asked of it, and `room` the most that may be."""

    __slots__ = ("address", "idle_since", "memory", "returned", "room", "size", "writer")

    def __init__(self, size: int) -> None:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 64
        self.size, self.room = size, max(size, _ROOMY) if size >= _HUGE_PAGE else size
        if size < _LEAST_MAPPED:
            self.memory: Array = np.empty(size + alignment, np.uint8)
        else:
            try:
                mapped = mmap.mmap(-1, self.room + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except (OSError, OverflowError) as error:
                raise MemoryError(f"cannot allocate {size:,} bytes; use smaller batches or windows") from error
            if _HAS_HUGE_PAGES:
                mapped.madvise(mmap.MADV_HUGEPAGE)
            self.memory = np.frombuffer(mapped, np.uint8)
        start = self.memory.__array_interface__["data"][0]
        self.address = start + -start % alignment
        self.writer, self.returned, self.idle_since = threading.get_ident(), 0, 0.0


def _has_huge_pages() -> bool:
    try:
        with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as trial:
            trial.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        return False
    return True


_HAS_HUGE_PAGES = _has_huge_pages()


class _Lease(Lent):
    """The `base` of every array and tensor over a buffer, so it dies with the last of them."""

    __slots__ = ("__array_interface__", "_buffer", "_pool")

    def __init__(self, pool: "Pool", buffer: _Buffer, size: int) -> None:
        self._pool, self._buffer = pool, buffer
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (buffer.address, False)}

    def __del__(self) -> None:
        self._pool.give_back(self._buffer)


class Pool:
    """An empty pool allocates.

    It keeps `most_idle` bytes of idle buffers, and a few whatever their size. With None it keeps them all, but
    frees one for each that it has to allocate, so that it never holds more than were once in use together.
    Either way, a buffer that has not been wanted for long is freed.
    """

    def __init__(self, most_idle: int | None) -> None:
        self._most_idle, self._closed = most_idle, False
        self._idle: deque[_Buffer] = deque()
        self._idle_bytes = self._returns = 0
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_POOLED or dtype.hasobject:
            return np.empty(shape, dtype)
        # Pages past `size` are never touched, so rounding up costs only addresses.
        buffer = self._reuse(1 << (size - 1).bit_length())
        return np.ndarray(shape, dtype, np.asarray(_Lease(self, buffer, size)))

    def _reuse(self, size: int) -> _Buffer:
        with self._lock:
            # A small one is in the cache of the core that wrote it last, and costs another core twice as much to fill.
            writer = None if self._most_idle is None or size >= _LEAST_MAPPED else threading.get_ident()
            if (buffer := self._fitting(size, writer)) is not None:
                self._idle.remove(buffer)
                self._idle_bytes -= buffer.size
                buffer.size = max(buffer.size, size)
                return buffer
            if self._most_idle is None and self._idle:
                self._idle_bytes -= self._idle.popleft().size
        return _Buffer(size)

    def _fitting(self, size: int, writer: int | None) -> _Buffer | None:
        """Return the latest buffer of this size, or else the largest roomy one that is at most twice as large."""
        for buffer in reversed(self._idle):
            if buffer.size == size and writer in (None, buffer.writer):
                return buffer
        if size < _HUGE_PAGE:
            return None
        near = (buffer for buffer in self._idle if size <= buffer.room <= _ROOMY and buffer.size <= 2 * size)
        return max(near, key=lambda buffer: buffer.size, default=None)

    def give_back(self, buffer: _Buffer) -> None:
        # The collector may end a lease in the very thread that holds the lock. Then the buffer is just freed.
        if self._closed or not self._lock.acquire(timeout=0.01):
            return
        try:
            self._idle.append(buffer)
            self._idle_bytes += buffer.size
            self._returns += 1
            buffer.returned, buffer.idle_since = self._returns, monotonic()
            while self._has_too_many():
                self._idle_bytes -= self._idle.popleft().size
        finally:
            self._lock.release()

    def _has_too_many(self) -> bool:
        oldest, newest = self._idle[0], self._idle[-1]
        # A batch of many columns gives back many at once, and the next one needs them all.
        passed_over = newest.returned - oldest.returned > _STALE_RETURNS + 2 * len(self._idle)
        if passed_over and newest.idle_since - oldest.idle_since >= _STALE_SECONDS:
            return True
        return self._most_idle is not None and self._idle_bytes > self._most_idle and len(self._idle) > _FEW

    def close(self) -> None:
        """Free the idle buffers now, and the others as their leases end."""
        self._closed = True
        if self._lock.acquire(timeout=0.01):
            self._idle.clear()
            self._lock.release()
