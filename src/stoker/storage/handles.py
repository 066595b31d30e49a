"""The one pool that keeps open files and connections for their next use."""

import os
import resource
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.storage.descriptors import open_descriptor
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

Handle = TypeVar("Handle")

_MOST_IDLE = 32
# This is the most that one handle needs: SQLite's three files, and one for a while.
_DESCRIPTORS_A_HANDLE = 4


class _Idle(NamedTuple):
    kind: "Handles[Any]"
    name: Hashable
    version: Hashable
    process: int
    handle: Any


def _evict(ticket: int, _: bool) -> None:
    if idle := _idle.pop(ticket, None):
        idle.kind.close_handle(idle.handle)


# A handle belongs to whoever pops it from here. A forked child must close those that it inherits, so they are not
# kept in the LRU, whose lock it may inherit too.
_idle: dict[int, _Idle] = {}
_recent = PerProcess(lambda: LRU[int, bool](_MOST_IDLE, evicted=_evict))
_tickets = count()


def _most_idle() -> int:
    """Return how many handles may lie idle, so that at least half of the process's descriptors stay free."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_IDLE if limit == resource.RLIM_INFINITY else min(limit // (2 * _DESCRIPTORS_A_HANDLE), _MOST_IDLE)


def require_spare_descriptors(path: str) -> None:
    """Raise the error for too many open files, unless one more handle could be opened.

    SQLite and HDF5 often do not say why they could not open a file.
    """
    with ExitStack() as opened:
        try:
            for _ in range(_DESCRIPTORS_A_HANDLE):
                opened.callback(os.close, open_descriptor(os.devnull))
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None


class Handles(Generic[Handle]):
    """The pool's handles of one kind. When all kinds have too many, those idle longest are closed. Thread-safe.

    A handle leaves the pool while it is used, so nothing can close it or share it.
    """

    def __init__(self, close: Callable[[Handle], object]) -> None:
        self.close_handle = close

    @contextmanager
    def use(self, name: Hashable, version: Hashable, open: Callable[[], Handle]) -> Iterator[Handle]:
        """Lend a handle, which is opened if none is idle."""
        if (handle := self.take(name, version)) is None:
            handle = open()
        try:
            yield handle
        finally:
            self.keep(name, version, handle)

    def take(self, name: Hashable, version: Hashable) -> Handle | None:
        """Remove an idle handle and return it, or else close those of other versions and from before a fork."""
        process = os.getpid()
        for handle in self._remove(lambda idle: (idle.name, idle.version, idle.process) == (name, version, process)):
            return handle
        self._close_all(lambda idle: idle.process != process or (idle.name == name and idle.version != version))
        return None

    def keep(self, name: Hashable, version: Hashable, handle: Handle) -> None:
        """Give the pool a handle that is no longer in use."""
        _idle[ticket := next(_tickets)] = _Idle(self, name, version, os.getpid(), handle)
        recent = _recent.get()
        recent.limit = _most_idle()
        recent.put(ticket, True)

    def close(self, name: Hashable = None) -> None:
        """Close the idle handles of one name, or of all."""
        self._close_all(lambda idle: name in (None, idle.name))

    def close_those(self, test: Callable[[Handle], bool]) -> None:
        """Close the idle handles that pass a test."""
        self._close_all(lambda idle: test(idle.handle))

    def _close_all(self, test: Callable[[_Idle], bool]) -> None:
        for handle in self._remove(test):
            self.close_handle(handle)

    def _remove(self, test: Callable[[_Idle], bool]) -> Iterator[Handle]:
        for ticket, idle in reversed(_idle.copy().items()):
            if idle.kind is self and test(idle) and _idle.pop(ticket, None) is not None:
                _recent.get().pop(ticket)
                yield idle.handle
