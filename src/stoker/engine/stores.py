"""The columns of a window. Threads put pieces into them, each at its own positions; then rows are taken."""

import pickle
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns import arrays, batch, kinds, nulls, ragged
from stoker.columns.arrays import Array, Indices, is_masked
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Field, Schema, dense_bytes, dense_shape, field_of
from stoker.columns.texts import Texts
from stoker.engine.overflow import Allowance, Overflow
from stoker.engine.reading import bytes_of
from stoker.views.request import Request

# A row of a narrower column costs a whole cache line to fetch, so several such are kept together by row.
_NARROW_BYTES, _LEAST_FIELDS = 32, 4
_BYTES = Field(np.dtype(np.uint8), (None,))


class Stores:
    """Holds `count` rows, which are expected to take so many bytes."""

    def __init__(self, schema: Schema, count: int, expected_bytes: int, allowance: Allowance) -> None:
        allowance.expect(expected_bytes, certain=count * dense_bytes(schema))
        narrow = {name: field for name, field in schema.items() if 0 < dense_bytes({name: field}) <= _NARROW_BYTES}
        narrow = narrow if len(narrow) >= _LEAST_FIELDS else {}
        self._schema, self._records = schema, RecordStore(narrow, count, allowance) if narrow else None
        self._dense: dict[str, DenseStore] = {}
        self._columns: dict[str, DenseStore | UnevenStore] = {}
        for name, field in schema.items():
            if field.dtype.hasobject:
                self._columns[name] = ListStore(field, count, allowance, expected_bytes)
            elif (shape := dense_shape(field)) is None:
                self._columns[name] = RaggedStore(kinds.stored_field(field), count, allowance, expected_bytes)
            elif name not in narrow:
                self._columns[name] = self._dense[name] = DenseStore(allowance.allocate((count, *shape), field.dtype))
        # The columns that are copied as they are put.
        self.copied = frozenset(name for name in schema if name not in self._dense)
        self.has_only_arrays = len(self._dense) == len(schema)

    def arrays(self, positions: range) -> dict[str, Array]:
        """Return the memory of some rows, for the columns that can be decoded straight into it."""
        return {name: store.array[positions.start : positions.stop] for name, store in self._dense.items()}

    def lent(self) -> dict[str, Array] | None:
        """Return the memory of all the rows, if every column is a plain array by itself."""
        return {name: store.lent() for name, store in self._dense.items()} if self.has_only_arrays else None

    def put(self, first: int, piece: Batch) -> bool:
        """Store a piece. Return False if its columns are not those of the schema."""
        return (
            piece.keys() == self._schema.keys()
            and (self._records is None or self._records.put(first, piece))
            and all(store.put(first, kinds.stored(piece[name])) for name, store in self._columns.items())
        )

    def take(self, positions: Indices, request: Request) -> Batch:
        taken = {name: kinds.restored(store.take(name, positions, request)) for name, store in self._columns.items()}
        if self._records is None:
            return taken
        taken |= self._records.take(positions, request)
        return {name: taken[name] for name in self._schema}


class RecordStore:
    """Narrow columns side by side, so that a row of them all is one read from memory."""

    def __init__(self, schema: Schema, count: int, allowance: Allowance) -> None:
        # Fields of one size lie together, since the kernels move several of those at once.
        names = sorted(schema, key=lambda name: -dense_bytes({name: schema[name]}))
        self._fields = {name: (schema[name].dtype, dense_shape(schema[name]) or ()) for name in names}
        self._records = allowance.allocate((count, dense_bytes(schema)), np.dtype(np.uint8))
        self._missing: dict[str, Array] = {}

    def put(self, first: int, piece: Batch) -> bool:
        columns: list[Array] = []
        for name, (dtype, shape) in self._fields.items():
            column = piece[name]
            if type(column) is np.ndarray and column.dtype == dtype and column.ndim == 1 and not shape:
                columns.append(column)
                continue
            if not isinstance(column, np.ndarray) or field_of(column) != (dtype, shape):
                return False
            if is_masked(column):
                if name not in self._missing:
                    self._missing.setdefault(name, np.zeros((len(self._records), *shape), bool))
                self._missing[name][first : first + len(column)] = np.ma.getmaskarray(column)
            columns.append(np.ascontiguousarray(column, dtype))
        _kernels.interleave(columns, self._records[first : first + len(columns[0])])
        return True

    def take(self, positions: Indices, request: Request) -> Batch:
        count, allocate = len(positions), request.context.allocate
        outs = {name: allocate((count, *shape), dtype) for name, (dtype, shape) in self._fields.items()}
        _kernels.gather_columns(self._records, positions, list(outs.values()))
        return {
            **outs,
            **{name: np.ma.MaskedArray(outs[name], mask[positions]) for name, mask in list(self._missing.items())},
        }


class DenseStore:
    def __init__(self, array: Array) -> None:
        self.array = array
        self._missing: Array | None = None
        self._lock = threading.Lock()

    def put(self, first: int, piece: Column) -> bool:
        if not isinstance(piece, np.ndarray) or field_of(piece) != field_of(self.array):
            return False
        span = slice(first, first + len(piece))
        if not np.may_share_memory(piece, self.array):  # it may have been read into place
            arrays.store(np.asarray(piece), self.array[span])
        if is_masked(piece):
            with self._lock:
                if self._missing is None:
                    self._missing = np.zeros(self.array.shape, bool)
            self._missing[span] = np.ma.getmaskarray(piece)
        return True

    def lent(self) -> Array:
        return self.array if self._missing is None else np.ma.MaskedArray(self.array, self._missing)

    def take(self, name: str, positions: Indices, request: Request) -> Column:
        out = request.place(name, (len(positions), *self.array.shape[1:]), self.array.dtype)
        arrays.gather(self.array, positions, out)
        return out if self._missing is None else np.ma.MaskedArray(out, self._missing[positions])


class UnevenStore(ABC):
    """A column whose size is known only as it comes. What its window has no memory for goes to the disk."""

    def __init__(self, field: Field, count: int, allowance: Allowance) -> None:
        self._field, self._count, self._allowance = field, count, allowance
        self._overflow: Overflow | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def put(self, first: int, piece: Column) -> bool: ...

    @abstractmethod
    def _from_memory(self, positions: Indices, request: Request) -> Column: ...

    def _to_disk(self, first: int, piece: Ragged | list[Any]) -> None:
        with self._lock:
            self._overflow = self._overflow or Overflow(self._field, self._count, self._allowance.file)
        self._overflow.put(first, piece)

    def take(self, name: str, positions: Indices, request: Request) -> Column:
        if self._overflow is None or not (on_disk := self._overflow.holds(positions)).any():
            return self._from_memory(positions, request)
        far, near = np.flatnonzero(on_disk), np.flatnonzero(~on_disk)
        pieces = [(far, self._overflow.take(positions[far])), (near, self._from_memory(positions[near], request))]
        return batch.interleave([(at, {name: piece}) for at, piece in pieces if len(at)], request.context.allocate)[
            name
        ]


class RaggedStore(UnevenStore):
    """Pieces lie in the order they came. Memory that is never touched costs nothing, so it asks for plenty."""

    def __init__(self, field: Field, count: int, allowance: Allowance, expected_bytes: int) -> None:
        super().__init__(field, count, allowance)
        self._starts, self._lengths = np.zeros((2, count), np.int64)
        self._values = np.empty((0, *(axis or 0 for axis in field.shape[1:])), field.dtype)
        self._used, self._expected_bytes = 0, expected_bytes
        self._writers, self._changed = 0, threading.Condition()

    def put(self, first: int, piece: Column) -> bool:
        if isinstance(piece, np.ndarray) and piece.ndim > 1:
            piece = ragged.from_even(piece)
        if not isinstance(piece, Ragged) or field_of(piece) != self._field or nulls.first_null(piece) is not None:
            return False
        if not self._allowance.claim(piece.values.nbytes):
            self._to_disk(first, piece)
            return True
        with self._changed:
            start = self._used
            stop = self._used = start + len(piece.values)
            self._changed.wait_for(lambda: stop <= len(self._values) or not self._writers)
            if stop > len(self._values):
                self._grow(piece.values[:1].nbytes)
            self._writers += 1
        try:
            arrays.store(piece.values, self._values[start:stop])
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()
        self._starts[first : first + len(piece)] = piece.offsets[:-1] + start
        self._lengths[first : first + len(piece)] = piece.lengths
        return True

    def _grow(self, item_bytes: int) -> None:
        count = 2 * max(self._used, self._expected_bytes // max(item_bytes, 1))
        grown = self._allowance.allocate((count, *self._values.shape[1:]), self._field.dtype)
        arrays.opaque(grown)[: len(self._values)] = arrays.opaque(self._values)
        self._values = grown

    def _from_memory(self, positions: Indices, request: Request) -> Column:
        starts, lengths = self._starts.take(positions), self._lengths.take(positions)
        return ragged.Scattered(self._values, starts, lengths, request.context.allocate)


class ListStore(UnevenStore):
    """Pieces that come as `Texts` stay bytes until they are taken."""

    def __init__(self, field: Field, count: int, allowance: Allowance, expected_bytes: int) -> None:
        super().__init__(field, count, allowance)
        self._items: list[object] = [None] * count
        self._encoded = RaggedStore(_BYTES, count, allowance, expected_bytes)
        self._is_encoded: Array | None = None
        self._are_strings = True

    def put(self, first: int, piece: Column | Texts) -> bool:
        if isinstance(piece, Texts):
            with self._lock:
                self._is_encoded = np.zeros(self._count, bool) if self._is_encoded is None else self._is_encoded
            self._is_encoded[first : first + len(piece)], self._are_strings = True, piece.are_strings
            return self._encoded.put(first, piece.encoded)
        if not isinstance(piece, list):
            return False
        if not self._allowance.claim(bytes_of(piece)):
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # objects that only memory can hold
                self._to_disk(first, piece)
                return True
        self._items[first : first + len(piece)] = piece
        return True

    def _from_memory(self, positions: Indices, request: Request) -> Column:
        items = kinds.unshared(list(map(self._items.__getitem__, positions.tolist())))
        if self._is_encoded is not None and len(places := np.flatnonzero(self._is_encoded[positions])):
            encoded = self._encoded.take("", positions[places], request)
            assert isinstance(encoded, Ragged)
            for place, text in zip(places.tolist(), Texts(encoded, self._are_strings).tolist(), strict=True):
                items[place] = text
        return items
