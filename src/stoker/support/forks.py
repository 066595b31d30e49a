"""State that belongs to one process, and that a forked child must not share."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_watchers: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def after_fork(owner: T, call: Callable[[T], None]) -> None:
    """Call `call(owner)` in each forked child, for as long as the owner lives. `call` must not hold the owner."""
    _watchers[owner] = call


def abandon(value: object) -> None:
    """Never finalize something that a child has inherited, even at exit, as that might end the parent's connection."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _tell_watchers() -> None:
    for owner, call in list(_watchers.items()):
        call(owner)


os.register_at_fork(after_in_child=_tell_watchers)


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use, such as a lock, a connection or a cache of handles.

    A forked child and an unpickled copy start without one. If two threads ask first at once, both get the same
    value and the other is dropped, so making one must have no lasting effect.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        try:
            return self._values[os.getpid()]
        except KeyError:
            if inherited := [value for pid, value in self._values.copy().items() if pid != os.getpid()]:
                abandon(inherited)
            return self._values.setdefault(os.getpid(), self._make())

    def peek(self) -> T | None:
        """Return this process's value, if it has made one."""
        return self._values.get(os.getpid())

    def take(self) -> T | None:
        """Remove this process's value and return it, so that the next `get` makes another."""
        return self._values.pop(os.getpid(), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)
