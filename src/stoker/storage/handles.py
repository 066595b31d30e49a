"""Open handles, kept for their next use."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Handle = TypeVar("Handle")


class _Label(NamedTuple):
    name: str
    version: Hashable
    process: int


class Handles(Generic[Handle]):
    """Keeps up to `most` idle handles, and closes those that have been idle longest. Thread-safe.

    A handle leaves the pool while it is used, so nothing can close it or share it. There is no lock for a fork to
    inherit or a finalizer to wait on: a handle belongs to whoever pops it from the dict.
    """

    def __init__(self, close: Callable[[Handle], object], most: int = 32) -> None:
        self._close, self._most = close, most
        self._idle: dict[int, tuple[_Label, Handle]] = {}
        self._tickets = count()

    @contextmanager
    def use(self, name: str, version: Hashable, open: Callable[[], Handle]) -> Iterator[Handle]:
        """Handles of another version of `name`, or from before a fork, are closed before one is opened."""
        label = _Label(name, version, os.getpid())
        handle = next(self._take(label.__eq__), None)
        if handle is None:
            self._close_all(lambda other: other.process != label.process or (other.name == name and other != label))
            handle = open()
        try:
            yield handle
        finally:
            self._idle[next(self._tickets)] = label, handle
            for ticket in list(self._idle.copy())[: -self._most]:
                if entry := self._idle.pop(ticket, None):
                    self._close(entry[1])

    def close(self, name: str | None = None) -> None:
        """Closes the idle handles of one name, or of all."""
        self._close_all(lambda label: name in (None, label.name))

    def _close_all(self, test: Callable[[_Label], bool]) -> None:
        for handle in self._take(test):
            self._close(handle)

    def _take(self, test: Callable[[_Label], bool]) -> Iterator[Handle]:
        for ticket, (label, handle) in reversed(self._idle.copy().items()):
            if test(label) and self._idle.pop(ticket, None) is not None:
                yield handle
