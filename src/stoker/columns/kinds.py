"""The kinds of column behind one interface: dense arrays, ragged rows, sparse rows and Python objects.

Code that only moves rows or changes numbers asks `kind_of(column)`, and so needs no branch for each kind.
"""

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import arrays, coded, ragged, sparse, times
from stoker.columns.arrays import Allocate, Array, Indices, is_masked, native, offsets_of
from stoker.columns.coded import Coded
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, Field, field_of, is_ragged
from stoker.columns.sparse import Sparse

# Is given a column's numbers, and a function from a place among those to its row.
Change: TypeAlias = Callable[[Array, Callable[[int], int]], Array]
_MUTABLE = (list, dict, set, tuple, bytearray, np.ndarray)


class Kind:
    """What can be done with any column. These are the ways of a dense array, which the other kinds override."""

    def empty(self, field: Field) -> Column:
        return np.empty((0, *(axis for axis in field.shape if axis is not None)), field.dtype)

    def take(self, column: Any, rows: Indices, allocate: Allocate, later: bool) -> Any:
        """Return the rows in the order asked, sharing nothing that can be written to. `later` allows a `Scattered`."""
        if is_masked(column):
            return column[rows]
        return arrays.gather(column, rows, allocate((len(rows), *column.shape[1:]), native(column.dtype)))

    def join(self, parts: Sequence[Any], allocate: Allocate) -> Any:
        """Return columns one after another. Raise `TypeError` or `ValueError` if no one column can hold them."""
        return join_arrays(parts, allocate)

    def lengthened(self, column: Any, count: int, filler: Callable[[], Array]) -> Column:
        """Return the column with so many blank rows added. Only a dense one needs a value for them."""
        return join_arrays([column, np.full((count, *column.shape[1:]), filler())])

    def changed(self, column: Any, change: Change) -> Column:
        """Return the same rows with other numbers in them."""
        return change(column, int)

    def first_null(self, column: Any) -> int | None:
        """Return the first row with a null that cannot be delivered."""
        if not is_masked(column) or not np.ma.is_masked(column):
            return None
        return int(np.argwhere(np.ma.getmaskarray(column))[0, 0])

    def unmasked(self, column: Any) -> Any:
        return np.asarray(column)

    def contents(self, column: Any) -> Iterator[bytes]:
        """Yield bytes that differ if any value does."""
        yield np.asarray(column).tobytes()
        yield np.ma.getmaskarray(column).tobytes() if is_masked(column) else b""

    def for_users(self, columns: list[Any], allocate: Allocate = np.empty) -> list[Any]:
        """Return some columns that have no nulls as the type that users know."""
        return columns


class _RaggedKind(Kind):
    def empty(self, field: Field) -> Ragged:
        return ragged.unchecked(np.asarray(super().empty(field)), np.zeros(1, np.int64))

    def take(self, column: Ragged, rows: Indices, allocate: Allocate, later: bool) -> Ragged:
        return ragged.take(column, rows, allocate, later)

    def join(self, parts: Sequence[Any], allocate: Allocate) -> Ragged:
        uneven = [part if isinstance(part, Ragged) else ragged.from_even(part) for part in parts]
        marks, absent = [ragged.absent_rows(part) for part in uneven], None
        if any(mark is not None for mark in marks):
            pairs = zip(uneven, marks, strict=True)
            absent = np.concatenate([np.zeros(len(part), bool) if mark is None else mark for part, mark in pairs])
        offsets = offsets_of(np.concatenate([part.lengths for part in uneven]))
        return ragged.unchecked(join_arrays([part.values for part in uneven], allocate), offsets, absent)

    def lengthened(self, column: Ragged, count: int, filler: Callable[[], Array]) -> Ragged:
        return ragged.unchecked(column.values, np.pad(column.offsets, (0, count), "edge"))

    def changed(self, column: Ragged, change: Change) -> Ragged:
        values = change(column.values, _row_holding(column))
        return ragged.unchecked(values, column.offsets, ragged.absent_rows(column))

    def first_null(self, column: Ragged) -> int | None:
        absent, item = ragged.absent_rows(column), super().first_null(column.values)
        rows = [] if absent is None else np.flatnonzero(absent)[:1].tolist()
        return min(rows if item is None else [*rows, _row_holding(column)(item)], default=None)

    def unmasked(self, column: Ragged) -> Ragged:
        return ragged.unchecked(np.asarray(column.values), column.offsets)

    def contents(self, column: Ragged) -> Iterator[bytes]:
        absent = ragged.absent_rows(column)
        yield column.offsets.tobytes()
        yield from super().contents(column.values)
        yield b"" if absent is None else absent.tobytes()


class _SparseKind(Kind):
    def empty(self, field: Field) -> Sparse:
        return Sparse(RAGGED.empty(stored_field(field)))

    def take(self, column: Sparse, rows: Indices, allocate: Allocate, later: bool) -> Sparse:
        return Sparse(ragged.take(column.entries, rows, allocate, later))

    def join(self, parts: Sequence[Any], allocate: Allocate) -> Sparse:
        if not all(isinstance(part, Sparse) and part.width == parts[0].width for part in parts):
            raise TypeError("sparse rows can be joined only to others of the same width")
        dtype = join_arrays([np.zeros(1, part.dtype) for part in parts]).dtype
        alike = [part if part.dtype == dtype else part.with_values(part.values.astype(dtype)) for part in parts]
        return Sparse(RAGGED.join([part.entries for part in alike], allocate))

    def lengthened(self, column: Sparse, count: int, filler: Callable[[], Array]) -> Sparse:
        return Sparse(RAGGED.lengthened(column.entries, count, filler))

    def changed(self, column: Sparse, change: Change) -> Sparse:
        values = column.values
        other = change(values, _row_holding(column.entries))
        return column if other is values else column.with_values(other)

    def unmasked(self, column: Sparse) -> Sparse:
        return column

    def contents(self, column: Sparse) -> Iterator[bytes]:
        return RAGGED.contents(column.entries)

    def for_users(self, columns: list[Sparse], allocate: Allocate = np.empty) -> list[Any]:
        return [column.to_scipy(allocate) for column in columns]


class _ObjectsKind(Kind):
    def empty(self, field: Field) -> Column:
        return []

    def take(self, column: list[Any] | Coded, rows: Indices, allocate: Allocate, later: bool) -> Any:
        return column[rows] if isinstance(column, Coded) else unshared(list(map(column.__getitem__, rows.tolist())))

    def join(self, parts: Sequence[Any], allocate: Allocate) -> Any:
        if all(isinstance(part, Coded) for part in parts):
            return coded.join(parts)
        flat = (isinstance(part, Coded) or (isinstance(part, np.ndarray) and part.ndim == 1) for part in parts)
        return [row for part, is_flat in zip(parts, flat, strict=True) for row in (part.tolist() if is_flat else part)]

    def lengthened(self, column: list[Any], count: int, filler: Callable[[], Array]) -> Column:
        return column + [None] * count

    def changed(self, column: Any, change: Change) -> Column:
        raise TypeError("a column of Python objects holds no numbers to change")

    def unmasked(self, column: Any) -> Any:
        return column

    def contents(self, column: list[Any]) -> Iterator[bytes]:
        pickler = pickle.Pickler(stream := io.BytesIO(), 5)
        pickler.fast = True  # so that it does not matter which values are the same object
        pickler.dump(column)
        yield stream.getvalue()


DENSE, RAGGED, SPARSE, PYTHON_OBJECTS = Kind(), _RaggedKind(), _SparseKind(), _ObjectsKind()


def kind_of(column: object) -> Kind:
    if isinstance(column, Ragged):
        return RAGGED
    return SPARSE if isinstance(column, Sparse) else PYTHON_OBJECTS if isinstance(column, list | Coded) else DENSE


def kind_of_field(field: Field) -> Kind:
    if field.dtype.hasobject:
        return PYTHON_OBJECTS
    return SPARSE if field.is_sparse else RAGGED if is_ragged(field) else DENSE


def common_kind(parts: Sequence[Any]) -> Kind:
    """Return the kind that joins these columns. Arrays whose rows differ in shape can only be ragged together."""
    found = set(map(kind_of, parts))
    if found & {SPARSE, PYTHON_OBJECTS}:
        return SPARSE if SPARSE in found else PYTHON_OBJECTS
    dtypes, shapes = map(set, zip(*map(field_of, parts), strict=True))
    # Images of several sizes differ on more than their first axis.
    if len({shape[1:] for shape in shapes}) > 1 and len(dtypes) == len(set(map(len, shapes))) == 1:
        return PYTHON_OBJECTS
    return DENSE if RAGGED not in found and len(shapes) == 1 else RAGGED


def stored(column: Column) -> Array | Ragged | list[Any]:
    """Return a column in one of the three forms that windows and caches hold."""
    return column.entries if isinstance(column, Sparse) else column


def stored_field(field: Field) -> Field:
    return Field(sparse.entry_dtype(field), (None,)) if field.is_sparse else field


def restored(column: Column) -> Column:
    """Undo `stored`."""
    return Sparse(column) if isinstance(column, Ragged) and sparse.are_entries(column.dtype) else column


def restored_field(field: Field) -> Field:
    return sparse.field_of_entries(field.dtype) if sparse.are_entries(field.dtype) else field


def unshared(items: list[Any]) -> list[Any]:
    if not any(issubclass(kind, _MUTABLE) for kind in set(map(type, items))):
        return items
    return [copy.deepcopy(item) if isinstance(item, _MUTABLE) else item for item in items]


def join_arrays(parts: Sequence[Array], allocate: Allocate = np.empty) -> Array:
    if any(map(is_masked, parts)):
        joined: Array = np.ma.concatenate(parts)  # type: ignore[no-untyped-call]
        return joined
    dtypes = {part.dtype for part in parts if part.size} or {parts[0].dtype}
    dtype = native(np.result_type(*dtypes) if len(dtypes) > 1 else next(iter(dtypes)))  # result_type drops padding
    kinds = {given.kind for given in dtypes}
    wraps = len(dtypes) > 1 and dtype.kind in "mM" and any(times.beyond(part, dtype).any() for part in parts)
    if wraps or (kinds <= set("iu") and dtype.kind == "f") or (len(kinds) > 1 and dtype.kind in "SU"):
        raise TypeError(f"no dtype holds {' and '.join(sorted(map(str, dtypes)))} unchanged")
    out = allocate((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
    if dtype.names and all(part.dtype == dtype for part in parts):
        np.concatenate(list(map(arrays.opaque, parts)), out=arrays.opaque(out))
        return out
    return np.concatenate(parts, out=out, casting="unsafe")


def _row_holding(column: Ragged) -> Callable[[int], int]:
    return lambda item: int(column.offsets.searchsorted(item, "right")) - 1
