"""Shared memory, in which one process lends slots to another.

An arena is one sparse file that has no name, so nothing is left of it however its processes end.
"""

import math
import mmap
import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Lent, owner_of

# Only addresses: a slot takes memory when it is first used.
_ARENA_BYTES = 64 << 30
# Less than this is cheaper to send down the socket.
LEAST_SHARED = 32 << 10
_MOST_IDLE_BYTES, _FEW = 256 << 20, 8


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            return os.memfd_create("stoker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Arena:
    """It has no room at all if the system will not map it."""

    def __init__(self, descriptor: int) -> None:
        self._pid, self.size, self.address = os.getpid(), 0, 0
        self.forked = False
        _ARENAS.add(self)
        with suppress(OSError, OverflowError):
            os.ftruncate(descriptor, _ARENA_BYTES)
            self._map = mmap.mmap(descriptor, _ARENA_BYTES)
            self.size, self.address = _ARENA_BYTES, np.frombuffer(self._map, np.uint8).ctypes.data

    def free(self, start: int, size: int) -> None:
        """Give a slot's memory back, unless this is a forked child.

        A forked child would take the memory from its parent.
        """
        if size and self._pid == os.getpid() and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):
                self._map.madvise(mmap.MADV_REMOVE, start, size)


@dataclass(slots=True)
class _Loans:
    """Apart from its lease, as weak references reach an object during its `__del__`, and one more loan could begin."""

    end: Callable[[int], object]
    count: int = 1

    def __del__(self) -> None:
        self.end(self.count)


class _Lease(Lent):
    """The `base` of every array and tensor over a slot, so it dies with the last of them."""

    __slots__ = ("__array_interface__", "__weakref__", "_arena", "loans")

    def __init__(self, arena: _Arena, start: int, size: int, end: Callable[[int], object]) -> None:
        self._arena, self.loans = arena, _Loans(end)
        data = (arena.address + start, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


@dataclass(slots=True)
class _Slot:
    start: int
    size: int
    backed: int = 0
    users: int = 0


class Lender:
    """The end that writes. A slot is used again once neither process can see it. Thread-safe."""

    def __init__(self, descriptor: int) -> None:
        self._arena, self._descriptor = _Arena(descriptor), descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.room = self._arena.size
        self._slots: list[_Slot] = []
        self._idle: list[_Slot] = []
        # Starts, and how many uses of each have ended. A lease may die anywhere, so it takes no lock.
        self.returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an array in shared memory, or in ordinary memory if it is small or that is full."""
        size = math.prod(shape) * dtype.itemsize
        slot = None if size < LEAST_SHARED or dtype.hasobject else self._reserve(size)
        if slot is None:
            return np.empty(shape, dtype)
        lease = _Lease(self._arena, slot.start, size, partial(_note, self.returned, slot.start))
        return np.ndarray(shape, dtype, np.asarray(lease))

    def lend(self, data: Array) -> tuple[int, int, int] | None:
        """Return the start and size of the slot that holds these bytes, if any, and where they begin in it.

        The borrower must return it.
        """
        at = data.ctypes.data - self._arena.address
        if not 0 <= at < self._arena.size or not len(data):
            return None
        with self._lock:
            slot = self._holding(at)
            slot.users += 1
        return slot.start, slot.size, at - slot.start

    def _holding(self, at: int) -> _Slot:
        return self._slots[bisect_right(self._slots, at, key=lambda slot: slot.start) - 1]

    def _reserve(self, size: int) -> _Slot | None:
        rounded = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        with self._lock:
            self._take_back()
            slot = max(
                (slot for slot in self._idle if slot.size == rounded), key=lambda slot: slot.backed, default=None
            )
            if slot is None:
                slot = _Slot(self._slots[-1].start + self._slots[-1].size if self._slots else 0, rounded)
                if slot.start + rounded > self.room:
                    return None
                self._slots.append(slot)
                self._idle.append(slot)
            if slot.backed < size:
                try:
                    _back(self._descriptor, slot.start + slot.backed, size - slot.backed)
                except OSError:
                    return None
                slot.backed = size
            self._idle.remove(slot)
            slot.users = 1
            return slot

    def _take_back(self) -> None:
        while self.returned:
            start, uses = self.returned.popleft()
            slot = self._holding(start)
            slot.users -= uses
            if not slot.users:
                self._idle.append(slot)
        backed = [slot for slot in self._idle if slot.backed]
        excess = sum(slot.backed for slot in backed) - _MOST_IDLE_BYTES
        for slot in backed[:-_FEW]:
            if excess > 0:
                self._arena.free(slot.start, slot.size)
                excess, slot.backed = excess - slot.backed, 0


def is_shared(array: Array) -> bool:
    return isinstance(owner_of(array), _Lease)


def _note(returned: deque[tuple[int, int]], start: int, uses: int) -> None:
    returned.append((start, uses))


def _back(descriptor: int, start: int, size: int) -> None:
    """Take the memory now, when failing is an error. Later it would be a bus error."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, size)
    elif os.pwrite(descriptor, bytes(size), start) < size:
        raise OSError("the disk is full")


class Borrower:
    """The end that reads. One thread borrows at a time."""

    def __init__(self, descriptor: int) -> None:
        self._arena = _Arena(descriptor)
        os.close(descriptor)
        self.room = self._arena.size
        self._leases: weakref.WeakValueDictionary[tuple[int, int], _Lease] = weakref.WeakValueDictionary()
        self._ended: deque[tuple[int, int]] = deque()
        self._alone = threading.Event()
        self._kept: list[tuple[_Child, list[_Lease]]] = []
        _BORROWERS.add(self)

    def keep_for(self, child: Callable[[], "_Child"]) -> None:
        """Hold what is borrowed until a forked child has ended.

        A forked child sees the same memory, so what is borrowed now must not change until it has ended.
        """
        if leases := [lease for reference in self._leases.valuerefs() if (lease := reference()) is not None]:
            self._kept.append((child(), leases))

    def borrow(self, start: int, size: int) -> Array:
        if (lease := self._leases.get((start, size))) is None:
            end = partial(_end_loan, self._arena, self._ended, self._alone, start, size)
            lease = self._leases[start, size] = _Lease(self._arena, start, size, end)
        else:
            lease.loans.count += 1
        return np.asarray(lease)

    def ended(self) -> Iterable[tuple[int, int]]:
        """Return the ended loans of which the lender has not yet been told."""
        for entry in [entry for entry in self._kept if entry[0].has_ended()]:
            self._kept.remove(entry)
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def outlive(self) -> None:
        """Free the slots once the lender has gone. Those that are still seen are freed as their leases end."""
        self._alone.set()
        _BORROWERS.discard(self)
        at = 0
        for start, size in sorted(self._leases):
            self._arena.free(at, start - at)
            at = start + size
        self._arena.free(at, self._arena.size - at)
        self._kept.clear()


def _end_loan(
    arena: _Arena, ended: deque[tuple[int, int]], alone: threading.Event, start: int, size: int, loans: int
) -> None:
    if not alone.is_set():
        ended.append((start, loans))
    elif not arena.forked:
        arena.free(start, size)


class _Child:
    """A process that is being forked. It holds one end of a pipe until it exits."""

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        weakref.finalize(self, os.close, self._ours).atexit = False

    def has_ended(self) -> bool:
        try:
            return not os.read(self._ours, 1)
        except BlockingIOError:
            return False


_ARENAS: weakref.WeakSet[_Arena] = weakref.WeakSet()
_BORROWERS: weakref.WeakSet[Borrower] = weakref.WeakSet()
# By the thread that forks, as two may at once.
_FORKING: dict[int, _Child] = {}


def _before_fork() -> None:
    def child() -> _Child:
        if (thread := threading.get_ident()) not in _FORKING:
            _FORKING[thread] = _Child()
        return _FORKING[thread]

    for arena in list(_ARENAS):
        arena.forked = True
    for borrower in list(_BORROWERS):
        borrower.keep_for(child)


def _after_fork() -> None:
    if child := _FORKING.pop(threading.get_ident(), None):
        os.close(child.theirs)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_FORKING.clear)
