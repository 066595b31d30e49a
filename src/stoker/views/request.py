"""A request for rows, on its way down the tree."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.schema import Batch
from stoker.messages import name_of
from stoker.support.meter import Meter

_FUNCTION_LOCKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_FUNCTION_LOCKS.clear)
# A weak dictionary's `setdefault` is not atomic.
_adding = threading.Lock()
os.register_at_fork(before=_adding.acquire, after_in_parent=_adding.release, after_in_child=_adding.release)


class Stopped(BaseException):
    """Ends a task whose result nobody wants."""


class Held(Protocol):
    """Decoded rows of one view."""

    def find(self, rows: Indices) -> tuple[Indices, int]: ...
    def take(self, positions: Indices, request: "Request") -> Batch: ...


class Turns:
    """Lets one thread at a time into a loader's user functions.

    Loaders read ahead even while another is being iterated, so each function has a lock of its own too.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int, Any] = {}

    @contextmanager
    def take(self, function: object) -> Iterator[None]:
        owner = id(getattr(function, "__self__", function))
        with self._lock:
            if owner not in self._held:
                with _adding:
                    self._held[owner] = _FUNCTION_LOCKS.setdefault(owner, threading.RLock())
            with self._held[owner]:
                yield


@dataclass(slots=True)
class Context:
    """What all the requests of one task share."""

    seed: int = 0
    epoch: int = 0
    allocate: Allocate = np.empty
    windows: Mapping[object, Sequence[Held]] = field(default_factory=dict)
    meter: Meter = field(default_factory=Meter)
    turns: Turns | None = None
    stopped: Callable[[], bool] = bool
    # Whether a source that fails should be read again to find the row at fault.
    explains: bool = True
    # Which of the loader's processes this is.
    worker: int = 0
    # How many bad rows a batch may lose.
    skip_errors: int = 0
    # Rows that were pulled from a stream, by their numbers.
    given: dict[int, Any] = field(default_factory=dict)

    def check(self) -> None:
        if self.stopped():
            raise Stopped

    @contextmanager
    def calling(self, stage: str, function: object) -> Iterator[None]:
        """Surrounds calls of a user's function."""
        if self.turns is None:
            self.meter.enter(stage, name_of(function))
            yield
            return
        self.meter.enter("queue", name_of(function))
        with self.turns.take(function):
            self.check()
            self.meter.enter(stage, name_of(function))
            yield


@dataclass(slots=True)
class Request:
    rows: Indices
    context: Context
    # What each row is called at the top of the tree, and the way down from there. Together they key draws,
    # so that a row which appears twice gets two.
    ids: Indices
    path: int = 0
    # Where the result had best be put, by column. Only views that leave values alone pass it on.
    out: Mapping[str, Array] | None = None
    # Filled on the way up: the columns that were stacked from Python sequences, and so may be even by chance.
    stacked: set[str] = field(default_factory=set)

    @staticmethod
    def of(rows: Indices, context: Context) -> "Request":
        return Request(rows, context, rows)

    def moved(self, rows: Indices) -> "Request":
        """The same rows, under a child's numbers."""
        return Request(rows, self.context, self.ids, self.path, self.out, self.stacked)

    def part(self, places: Indices, shift: int = 0) -> "Request":
        return Request(self.rows[places] - shift, self.context, self.ids[places], self.path, None, self.stacked)

    def to(self, out: Mapping[str, Array] | None) -> "Request":
        return Request(self.rows, self.context, self.ids, self.path, out, self.stacked)

    def place(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        out = None if self.out is None else self.out.get(name)
        if out is not None and out.shape == shape and out.dtype == dtype:
            return out
        return self.context.allocate(shape, dtype)
