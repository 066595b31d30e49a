"""Rows of uneven length."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stoker import _kernels
from stoker.columns.arrays import Allocate, Array, Indices, as_row, as_rows, is_index, native, offsets_of
from stoker.columns.floats import lost_values


class Ragged:
    """Rows of uneven length, stored end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`.

        rows = stoker.Ragged(values=[1, 2, 3, 4], offsets=[0, 1, 4])
        assert rows[1].tolist() == [2, 3, 4] and rows.lengths.tolist() == [1, 3]

    A `map` gets each uneven column in this form. `Ragged.from_rows` makes one of a list of sequences.
    """

    __slots__ = ("_absent", "offsets", "values")
    values: Array
    offsets: Indices
    _absent: Array | None  # marks the rows that are null; users never receive any

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        flat, edges = np.asanyarray(values), np.asarray(offsets)
        if flat.ndim == 0 or flat.dtype.hasobject:
            raise TypeError("values must be an array of numbers, with the rows laid end to end")
        if edges.ndim != 1 or edges.size == 0 or edges.dtype.kind not in "iu":
            raise TypeError("offsets must be integers, one more than there are rows")
        edges = edges.astype(np.int64, copy=False)
        if edges[0] < 0 or edges[-1] > len(flat) or (edges[1:] < edges[:-1]).any():
            raise ValueError(f"offsets must never fall, and must lie between 0 and len(values), {len(flat)}")
        self.values = flat[edges[0] : edges[-1]]
        self.offsets = edges - edges[0] if edges[0] else np.ascontiguousarray(edges)
        self._absent = None

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike], dtype: DTypeLike | None = None) -> "Ragged":
        """Return the rows as a `Ragged`, even if they are of one length.

        Without `dtype`, Python floats become float32, and one that would be lost in it is an error.
        """
        rows = list(rows)
        parts = [np.asarray(row, dtype) for row in rows]
        values = np.concatenate([part for part in parts if len(part)] or parts or [np.empty(0, dtype or np.int64)])
        if dtype is None and values.dtype == np.float64:
            if (np.abs(values) >= 2.0**53).any() and all(map(_are_integers, rows)):
                values = _wide_integers(rows)  # float64 is NumPy's answer to int64 beside uint64
            elif not any(hasattr(row, "dtype") for row in rows):
                values = _as_float32(values) if len(values) else values.astype(np.int64)
        return cls(values, offsets_of(np.array(list(map(len, parts)), np.int64)))

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, key: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, key: slice | list[int] | list[bool]) -> "Ragged": ...
    def __getitem__(self, key: Any) -> "Array | Ragged":
        if is_index(key):
            row = as_row(int(key), len(self))
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        if isinstance(key, slice) and key.step in (None, 1):
            first, last, _ = key.indices(len(self))
            edges = self.offsets[first : max(first, last) + 1]
            absent = None if self._absent is None else self._absent[key]
            return unchecked(self.values[edges[0] : edges[-1]], edges - edges[0], absent)
        return take(self, as_rows(key, len(self)), np.empty)

    def __repr__(self) -> str:
        rows = [f"{str(row[:6].tolist())[:-1]}{', ...' * (len(row) > 6)}]" for row in self[:4]]
        return f"Ragged([{', '.join(rows)}{', ...' * (len(self) > 4)}], dtype={self.dtype})"


class Scattered(Ragged):
    """Rows that still lie at `starts` in `source`, which does not change. They are copied out if `values` is read.

    Padding reads them where they lie, and so saves a pass. Users never receive one.
    """

    __slots__ = ("_allocate", "source", "starts")

    def __init__(self, source: Array, starts: Indices, lengths: Indices, allocate: Allocate) -> None:
        self.source, self.starts, self._allocate = source, starts, allocate
        self.offsets, self._absent = offsets_of(lengths), None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the rest of the source behind."""
        return unchecked, (self.values, self.offsets)

    def __getattr__(self, name: str) -> Array:
        if name != "values":
            raise AttributeError(name)
        out = self._allocate((int(self.offsets[-1]), *self.source.shape[1:]), self.source.dtype)
        _kernels.gather_ragged(self.source, self.starts, self.offsets, out)
        self.values = out
        return out


def _as_float32(exact: Array) -> Array:
    with np.errstate(all="ignore"):
        narrow = exact.astype(np.float32)
    if (lost := lost_values(exact, narrow)).any():
        raise ValueError(
            f"the rows hold {exact[lost][0]}, which would be {narrow[lost][0].item()} in the float32 that Python "
            'floats become; pass dtype="float64", or dtype="float32" to round them'
        )
    return narrow


def _are_integers(row: Any) -> bool:
    return all(map(is_index, np.asarray(row, object).flat))


def _wide_integers(rows: list[Any]) -> Array:
    whole = np.concatenate([np.asarray(row, object) for row in rows if len(row)])
    try:
        return whole.astype(np.uint64 if whole.min() >= 0 else np.int64)
    except OverflowError:
        raise ValueError(
            f"the rows hold {whole.min()} and {whole.max()}, and no integer dtype holds both; pass dtype= to round them"
        ) from None


def unchecked(values: Array, offsets: Indices, absent: Array | None = None) -> Ragged:
    """Return a `Ragged` over offsets that are known to rise from 0 to `len(values)`."""
    ragged = object.__new__(Ragged)
    ragged.values, ragged.offsets, ragged._absent = values, offsets, absent
    return ragged


def absent_rows(ragged: Ragged) -> Array | None:
    return ragged._absent


def where_rows_lie(ragged: Ragged, skipped: Indices | int = 0) -> tuple[Array, Indices]:
    """Return the array that holds the items, and where each row starts there once so many are skipped."""
    if isinstance(ragged, Scattered):
        return ragged.source, ragged.starts + skipped
    return np.ascontiguousarray(ragged.values), ragged.offsets[:-1] + skipped


def cut(ragged: Ragged, rows: slice) -> Ragged:
    """Return a slice. That of a `Scattered` is one too, so nothing is copied yet."""
    if isinstance(ragged, Scattered):
        return Scattered(ragged.source, ragged.starts[rows], ragged.lengths[rows], ragged._allocate)
    return ragged[rows]


def from_even(array: Array) -> Ragged:
    """Return the same rows, sharing memory where they can."""
    rows, length, *item = array.shape
    return unchecked(array.reshape(rows * length, *item), np.arange(rows + 1, dtype=np.int64) * length)


def take(ragged: Ragged, rows: Indices, allocate: Allocate, later: bool = False) -> Ragged:
    """Return some rows. With `later`, the copy may be put off, so the values must not change meanwhile."""
    offsets, values = np.asarray(ragged.offsets), ragged.values
    starts = offsets.take(rows)
    lengths = offsets[1:].take(rows) - starts
    if type(values) in (np.ndarray, np.memmap) and values.flags.c_contiguous and values.dtype.isnative:
        scattered = Scattered(values, starts, lengths, allocate)
        if later and ragged._absent is None:
            return scattered
        values, offsets = scattered.values, scattered.offsets
    else:
        offsets = offsets_of(lengths)
        values = values[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])]
        if isinstance(values, np.ndarray):
            values = np.require(values, native(values.dtype), "C")
    return unchecked(values, offsets, None if ragged._absent is None else ragged._absent[rows])
