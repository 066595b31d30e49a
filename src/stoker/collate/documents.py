"""Transforming a document once, though `Packed(split=True)` puts its pieces into many batches."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.batch import interleave, size_of, take
from stoker.columns.schema import Batch, field_of
from stoker.support.lru import LRU
from stoker.views.request import Request
from stoker.views.view import View

_MOST_BYTES = 128 << 20
# What a document costs beside its values.
_ENTRY_BYTES = 1024


@dataclass(slots=True)
class _Document:
    """A document that is cut. `left` counts its items that no batch has been given yet."""

    name: Hashable
    left: int
    batch: Batch | None = None
    stacked: frozenset[str] = frozenset()
    lock: Any = field(default_factory=threading.Lock)


@dataclass(slots=True)
class _Reading:
    """One run's way to a document, with its own means to make it in case no other run has by then."""

    document: _Document
    request: Request
    made: Iterator[Batch]


class Documents:
    """Remembers the transformed documents that still have pieces to give, up to a bound. Thread-safe.

    A document that is cut is always transformed by itself. Its values, and those of the whole documents beside it, then
    never depend on what was remembered, or on which batch came first, even under a random map.
    """

    def __init__(self) -> None:
        self._kept: LRU[Hashable, _Document] = LRU(_MOST_BYTES, lambda kept: size_of(kept.batch) + _ENTRY_BYTES)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Documents, ()

    def batches(self, view: View, request: Request, pieces: Array, bounds: Sequence[int]) -> Iterator[Batch]:
        """Return a row for each piece, between each pair of bounds, and read as `View.batches` does."""
        is_whole = pieces["size"] == pieces["length"]
        whole = np.flatnonzero(is_whole)
        edges = np.unique(whole.searchsorted(bounds)).tolist()
        wholes = view.batches(request.part(whole), edges) if len(whole) else iter(())
        by_row: dict[int, _Reading] = {}
        readings: dict[int, _Reading] = {}
        for place in np.flatnonzero(~is_whole).tolist():
            if (row := int(request.rows[place])) not in by_row:
                by_row[row] = self._reading(view, request.slice(place, place + 1), int(pieces["length"][place]))
            readings[place] = by_row[row]

        def assembled(low: int, high: int) -> Batch:
            """Join the batch's distinct documents, and then point each piece at its own."""
            order = np.cumsum(is_whole[low:high]) - 1
            count = int(order[-1]) + 1
            parts = [(np.arange(count), next(wholes))] if count else []
            numbers: dict[Hashable, int] = {}
            for place in np.flatnonzero(~is_whole[low:high]).tolist():
                document = self._made(readings.pop(low + place), int(pieces["size"][low + place]))
                if document.name not in numbers:
                    numbers[document.name] = number = count + len(numbers)
                    parts.append((np.array([number]), document.batch or {}))
                    request.stacked |= document.stacked
                order[place] = numbers[document.name]
            allocate = request.context.allocate
            joined = interleave(_alike(parts), allocate)
            return {name: take(column, order, allocate, later=True) for name, column in joined.items()}

        return (assembled(low, high) for low, high in pairwise(bounds))

    def _reading(self, view: View, request: Request, length: int) -> _Reading:
        name = (request.context.seed, request.context.epoch, view.drawing, int(request.rows[0]))
        with self._lock:
            document = self._kept.get_or_make(name, lambda: _Document(name, length))
        request = replace(request, stacked=set())
        return _Reading(document, request, view.batches(request, [0, 1]) if document.batch is None else iter(()))

    def _made(self, reading: _Reading, size: int) -> _Document:
        """Return the document, from which a piece of this size is now taken."""
        with (document := reading.document).lock:
            document.left -= size
            if document.batch is None:
                # The copy holds on to no window, and to no buffer of the job's.
                document.batch = {name: take(own, np.zeros(1, np.int64)) for name, own in next(reading.made).items()}
                document.stacked = frozenset(reading.request.stacked)
                self._kept.put(document.name, document)
            if document.left <= 0:
                self._kept.pop(document.name)
        return document


def _alike(parts: list[tuple[Indices, Batch]]) -> list[tuple[Indices, Batch]]:
    """Make lists of the columns whose rows differ past their first axis, as they would be if transformed together."""
    for name in parts[0][1]:
        if len({field_of(batch[name]).shape[1:] for _, batch in parts if name in batch}) > 1:
            parts = [(at, batch | {name: list(batch[name])} if name in batch else batch) for at, batch in parts]
    return parts
