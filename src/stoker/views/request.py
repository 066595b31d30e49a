"""A request for rows, on its way down the tree."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.boxes import Crops
from stoker.columns.schema import Batch
from stoker.messages import name_of
from stoker.support.forks import PerProcess
from stoker.support.meter import Meter

_FUNCTION_LOCKS = PerProcess(lambda: (weakref.WeakValueDictionary[int, Any](), threading.Lock()))


class Stopped(BaseException):
    """Ends a job whose result nobody wants."""


class WindowRows(Protocol):
    """The decoded rows that a window holds of one view."""

    def find(self, rows: Indices) -> tuple[Indices, int]:
        """Return the position of each row or -1, and how many are -1."""

    def take(self, positions: Indices, request: "Request") -> Batch: ...

    def arrays(self) -> Mapping[str, Array] | None:
        """Return the window's own memory for each column, or None if some are not plain arrays here."""

    def refuse_damaged(self, request: "Request") -> None:
        """Raise if some of these rows are in a block that is known to be damaged."""


class Turns:
    """Lets one thread at a time into a loader's user functions.

    Loaders read ahead even while another is being iterated, so each function has a lock of its own too.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int, Any] = {}

    def locks_for(self, function: object) -> tuple[Any, Any]:
        owner = id(getattr(function, "__self__", function))
        if owner not in self._held:
            locks, adding = _FUNCTION_LOCKS.get()
            with adding:  # a weak dictionary's `setdefault` is not atomic
                self._held[owner] = locks.setdefault(owner, threading.RLock())
        return self._lock, self._held[owner]


@dataclass(slots=True)
class Context:
    """What all the requests of one job share."""

    seed: int = 0
    epoch: int = 0
    allocate: Allocate = np.empty
    windows: Mapping[object, Sequence[WindowRows]] = field(default_factory=dict)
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
    # The batch that a flow has made, while the views above the flow read it.
    flowing: Batch | None = None
    # While `patches` reads: by the id of each row, the origin of the box that is wanted of it; and the boxes' shape.
    crop: tuple[Indices, tuple[int, ...]] | None = None
    # Asks up to so many of the loader's idle threads to call a function.
    offer: Callable[[Callable[[], None], int], None] | None = None

    def check(self) -> None:
        if self.stopped():
            raise Stopped

    def locks_for(self, function: object) -> tuple[Any, Any]:
        """Return the two locks to hold, in this order, while a user's function runs."""
        return (threading.Lock(), threading.Lock()) if self.turns is None else self.turns.locks_for(function)

    @contextmanager
    def calling(self, stage: str, function: object) -> Iterator[None]:
        """Surround calls of a user's function."""
        turn, own_turn = self.locks_for(function)
        self.meter.enter("queue", name_of(function))
        with turn, own_turn:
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
    # Filled on the way up too, by id: the error of each row that lies in a damaged block.
    damaged: dict[int, Exception] | None = None
    # The columns of strings that may come as `Coded`. Only views that can handle those pass it on.
    coded: frozenset[str] = frozenset()
    # The columns that whoever asks copies at once, so that they may be views of a source's own memory.
    lent: frozenset[str] = frozenset()

    @staticmethod
    def of(rows: Indices, context: Context, damaged: dict[int, Exception] | None = None) -> "Request":
        return Request(rows, context, rows, damaged=damaged)

    def moved(self, rows: Indices) -> "Request":
        """Return the request for the same rows, under a child's numbers."""
        return Request(
            rows, self.context, self.ids, self.path, self.out, self.stacked, self.damaged, self.coded, self.lent
        )

    def part(self, places: Indices, rows: Indices | None = None) -> "Request":
        """Return the request for some of the rows, under a child's numbers if those are given."""
        rows = self.rows[places] if rows is None else rows
        return Request(rows, self.context, self.ids[places], self.path, None, self.stacked, self.damaged, self.coded)

    def slice(self, low: int, high: int) -> "Request":
        rows, ids = self.rows[low:high], self.ids[low:high]
        return Request(rows, self.context, ids, self.path, None, self.stacked, self.damaged)

    def split(self, bounds: Sequence[int], skip_empty: bool = False) -> Iterator["Request"]:
        """Return the request of each batch of a run."""
        edges = list(dict.fromkeys(bounds)) if skip_empty else bounds
        return map(self.slice, edges, edges[1:])

    def to(self, out: Mapping[str, Array] | None) -> "Request":
        return Request(self.rows, self.context, self.ids, self.path, out, self.stacked, self.damaged)

    def coding(self, names: Iterable[str]) -> "Request":
        """Return the same request, with these as the columns that may come as `Coded`."""
        inner = self.to(self.out)
        inner.coded = frozenset(names)
        return inner

    @property
    def crops(self) -> Crops | None:
        """The boxes that are wanted of the rows, or None if they are wanted whole."""
        crop = self.context.crop
        return None if crop is None else Crops(self.rows, crop[0][self.ids], crop[1])

    def place(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        out = None if self.out is None else self.out.get(name)
        if out is not None and out.shape == shape and out.dtype == dtype:
            return out
        return self.context.allocate(shape, dtype)
