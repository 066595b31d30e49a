"""One column of a window. Threads put pieces into it, each at its own positions; then rows are taken."""

import threading
from typing import Protocol

import numpy as np

from stoker.columns import arrays, batch, nulls, ragged
from stoker.columns.arrays import Allocate, Array, Indices, is_masked
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, Field, dense_shape, field_of
from stoker.views.request import Request


class Store(Protocol):
    def put(self, first: int, piece: Column) -> bool:
        """Store a piece. Return False if it is not of this store's kind."""

    def take(self, name: str, positions: Indices, request: Request) -> Column: ...


def store_for(field: Field, count: int, expected_bytes: int, allocate: Allocate) -> Store:
    if field.dtype.hasobject:
        return ListStore(count)
    if (shape := dense_shape(field)) is not None:
        return DenseStore(allocate((count, *shape), field.dtype))
    return RaggedStore(field, count, expected_bytes, allocate)


class DenseStore:
    def __init__(self, array: Array) -> None:
        self.array = array
        self._missing: Array | None = None
        self._lock = threading.Lock()

    def put(self, first: int, piece: Column) -> bool:
        if not isinstance(piece, np.ndarray) or field_of(piece) != field_of(self.array):
            return False
        span = slice(first, first + len(piece))
        self.array[span] = np.asarray(piece)  # NumPy skips this if the piece was read into place
        if is_masked(piece):
            with self._lock:
                if self._missing is None:
                    self._missing = np.zeros(self.array.shape, bool)
            self._missing[span] = np.ma.getmaskarray(piece)
        return True

    def take(self, name: str, positions: Indices, request: Request) -> Column:
        out = request.place(name, (len(positions), *self.array.shape[1:]), self.array.dtype)
        arrays.gather(self.array, positions, out)
        return out if self._missing is None else np.ma.MaskedArray(out, self._missing[positions])


class RaggedStore:
    """Pieces lie in the order they came. Memory that is never touched costs nothing, so it asks for plenty."""

    def __init__(self, field: Field, count: int, expected_bytes: int, allocate: Allocate) -> None:
        self._field, self._allocate = field, allocate
        self._starts, self._lengths = np.zeros((2, count), np.int64)
        self._values = np.empty((0, *(axis or 0 for axis in field.shape[1:])), field.dtype)
        self._used, self._expected_bytes = 0, expected_bytes
        self._lock = threading.Lock()

    def put(self, first: int, piece: Column) -> bool:
        if isinstance(piece, np.ndarray) and piece.ndim > 1:
            piece = ragged.from_even(piece)
        if not isinstance(piece, Ragged) or field_of(piece) != self._field or nulls.first_null(piece) is not None:
            return False
        with self._lock:
            start, stop = self._used, self._used + len(piece.values)
            if stop > len(self._values):
                expected = self._expected_bytes // max(piece.values[:1].nbytes, 1)
                grown = self._allocate((2 * max(stop, expected), *self._values.shape[1:]), self._field.dtype)
                grown[:start] = self._values[:start]
                self._values = grown
            self._values[start:stop], self._used = piece.values, stop
        self._starts[first : first + len(piece)] = piece.offsets[:-1] + start
        self._lengths[first : first + len(piece)] = piece.lengths
        return True

    def take(self, name: str, positions: Indices, request: Request) -> Column:
        starts, lengths = self._starts.take(positions), self._lengths.take(positions)
        return ragged.Scattered(self._values, starts, lengths, request.context.allocate)


class ListStore:
    def __init__(self, count: int) -> None:
        self._items: list[object] = [None] * count

    def put(self, first: int, piece: Column) -> bool:
        if isinstance(piece, list):
            self._items[first : first + len(piece)] = piece
        return isinstance(piece, list)

    def take(self, name: str, positions: Indices, request: Request) -> Column:
        return batch.take(self._items, positions)
