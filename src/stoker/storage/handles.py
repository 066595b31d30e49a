"""A pool that keeps open handles for their next use."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

Handle = TypeVar("Handle")


class _Label(NamedTuple):
    name: str
    version: Hashable
    # The cache of the process that opened the handle.
    owner: LRU[int, bool]


class Handles(Generic[Handle]):
    """Keeps up to `most` idle handles, and closes those that have been idle longest. Thread-safe.

    A handle leaves the pool while it is used, so nothing can close it or share it.
    """

    def __init__(self, close: Callable[[Handle], object], most: int = 32) -> None:
        self._close, self._tickets = close, count()
        # A handle belongs to whoever pops it from here. A forked child must close those that it inherits, so they
        # are not kept in the LRU, whose lock it may inherit too.
        self._idle: dict[int, tuple[_Label, Handle]] = {}
        self._recent = PerProcess(lambda: LRU[int, bool](most, evicted=self._evict))

    @contextmanager
    def use(self, name: str, version: Hashable, open: Callable[[], Handle]) -> Iterator[Handle]:
        """Lend a handle. Those of another version of `name`, or from before a fork, are closed before one is opened."""
        label = _Label(name, version, self._recent.get())
        handle = next(self._take(label.__eq__), None)
        if handle is None:
            self._close_all(lambda other: other.owner is not label.owner or (other.name == name and other != label))
            handle = open()
        try:
            yield handle
        finally:
            self._idle[ticket := next(self._tickets)] = label, handle
            self._recent.get().put(ticket, True)

    def close(self, name: str | None = None) -> None:
        """Close the idle handles of one name, or of all."""
        self._close_all(lambda label: name in (None, label.name))

    def _evict(self, ticket: int, _: bool) -> None:
        if entry := self._idle.pop(ticket, None):
            self._close(entry[1])

    def _close_all(self, test: Callable[[_Label], bool]) -> None:
        for handle in self._take(test):
            self._close(handle)

    def _take(self, test: Callable[[_Label], bool]) -> Iterator[Handle]:
        for ticket, (label, handle) in reversed(self._idle.copy().items()):
            if test(label) and self._idle.pop(ticket, None) is not None:
                self._recent.get().pop(ticket)
                yield handle
