"""Rows that are mostly zeros.

They travel as ragged rows of entries, each a record of an index and a value. The records' dtype names the rows' width,
so whatever can hold ragged rows, such as a window or a cache, holds these too. Users get SciPy's CSR arrays.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker import _kernels, arguments
from stoker.columns import ragged
from stoker.columns.arrays import Allocate, Array, Indices, is_index, native
from stoker.columns.field import Field, SparseField
from stoker.columns.ragged import Ragged

MOST_COLUMNS = 2**31 - 1
_INDEX, _VALUE = "index_below_", "value"


class Sparse:
    """Within each row of `entries`, the indices rise and lie inside the width."""

    __slots__ = ("entries",)

    def __init__(self, entries: Ragged) -> None:
        self.entries = entries

    @property
    def field(self) -> Field:
        return field_of_entries(self.entries.dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.entries.dtype[_VALUE]

    @property
    def width(self) -> int:
        return _width(self.entries.dtype)

    @property
    def values(self) -> Array:
        """The values that are stored, row after row."""
        return self.entries.values[_VALUE]

    @property
    def indices(self) -> Array:
        """The place of each of those in its row."""
        return self.entries.values[f"{_INDEX}{self.width}"]

    @property
    def nbytes(self) -> int:
        offsets = self.entries.offsets
        return int(offsets[-1]) * self.entries.dtype.itemsize + offsets.nbytes

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, key: Any) -> Any:
        """Return one row as SciPy does, or several as a `Sparse`."""
        if not is_index(key):
            return Sparse(ragged.cut(self.entries, key) if isinstance(key, slice) else self.entries[key])
        row = Sparse(self.entries[[key]])
        return _scipy().csr_array((row.values.copy(), row.indices.copy(), row.entries.offsets), shape=(self.width,))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def with_values(self, values: Array) -> "Sparse":
        """Return rows that have other values in the same places."""
        return _joined(values, self.indices, self.entries.offsets, self.width)[0]

    def to_scipy(self, allocate: Allocate = np.empty) -> Any:
        if self.dtype.kind not in "biufc" or self.dtype == np.float16:
            raise TypeError(f"a column is {self.field}, which SciPy cannot hold; call dense on it before the cast")
        offsets = self.entries.offsets
        shape = (int(offsets[-1]),)
        indices, values = allocate(shape, np.dtype(np.int32)), allocate(shape, self.dtype)
        _kernels.split_sparse(*ragged.where_rows_lie(self.entries), offsets, indices, values)
        # SciPy's constructor would copy a part of a larger buffer.
        matrix = _scipy().csr_array((len(self), self.width))
        index_type = np.int32 if len(values) <= MOST_COLUMNS else np.int64
        matrix.data, matrix.indptr = values, offsets.astype(index_type)
        matrix.indices = indices.astype(index_type, copy=False)
        matrix.has_canonical_format = True
        return matrix

    def to_dense(self, out: Array) -> Array:
        _kernels.scatter_sparse(*ragged.where_rows_lie(self.entries), self.entries.offsets, out)
        return out


def _scipy() -> Any:
    return arguments.need("scipy.sparse", "sparse", "scipy")


def field(dtype: Any, width: int) -> Field:
    return SparseField(native(np.dtype(dtype)), (int(width),))


def entry_dtype(of: Field) -> np.dtype[Any]:
    return np.dtype([(f"{_INDEX}{of.shape[0]}", np.int32), (_VALUE, of.dtype)])


def are_entries(dtype: np.dtype[Any]) -> bool:
    return dtype.names is not None and dtype.names[0].startswith(_INDEX)


def field_of_entries(dtype: np.dtype[Any]) -> Field:
    return field(dtype[_VALUE], _width(dtype))


def _width(dtype: np.dtype[Any]) -> int:
    assert dtype.names is not None
    return int(dtype.names[0].removeprefix(_INDEX))


def from_csr(values: Array, indices: Array, indptr: Array, width: int) -> Sparse:
    """Return a copy of some rows in CSR form, or raise `ValueError` if they are not that.

    As in SciPy, a row's indices may come in any order, and the values of one that repeats add up.
    """
    offsets = np.array(indptr, np.int64)
    if width > MOST_COLUMNS:
        raise ValueError(f"the rows are {width:,} wide, and sparse rows can be at most {MOST_COLUMNS:,}")
    if len(indices) != len(values) or offsets[0] or offsets[-1] != len(values) or (np.diff(offsets) < 0).any():
        raise ValueError(f"indptr must rise from 0 to the number of values, {len(values):,}, with an index for each")
    if len(indices) and (indices.min() < 0 or indices.max() >= width):
        at = int(np.flatnonzero((indices < 0) | (indices >= width))[0])
        raise IndexOutsideRow(int(offsets.searchsorted(at, "right")) - 1, int(indices[at]), width)
    rows, repeats = _joined(values, indices, offsets, width)
    if not repeats:
        return rows
    matrix = rows.to_scipy()
    matrix.has_canonical_format = False
    matrix.sum_duplicates()
    return from_scipy(matrix)


class IndexOutsideRow(ValueError):
    def __init__(self, row: int, index: int, width: int) -> None:
        super().__init__(row, index, width)
        self.row, self.index, self.width = row, index, width

    def __str__(self) -> str:
        return f"row {self.row} has the index {self.index}, and the rows are only {self.width} wide"


def _joined(values: Array, indices: Array, offsets: Indices, width: int) -> tuple[Sparse, bool]:
    """Return the rows, and whether any has an index twice."""
    entries = np.empty(len(values), entry_dtype(field(values.dtype, width)))
    plain = np.ascontiguousarray(values, native(values.dtype))
    repeats = _kernels.join_sparse(np.ascontiguousarray(indices, np.int32), plain, offsets, entries)
    return Sparse(ragged.unchecked(entries, offsets)), repeats


def is_scipy(value: object) -> bool:
    """Say whether something is one of SciPy's sparse arrays or matrices, without importing SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and hasattr(value, "nnz") and module.issparse(value)


def is_csr_array(value: Any) -> bool:
    """Say whether something is of the type that a batch of sparse rows has."""
    return type(value).__name__ == "csr_array" and is_scipy(value) and value.ndim == 2


def from_scipy(matrix: Any) -> Sparse:
    """Return a copy of a matrix in any of SciPy's formats."""
    if matrix.ndim != 2:
        raise ValueError(f"a sparse column needs two axes, and this has the shape {matrix.shape}; reshape it")
    if matrix.format == "csc":
        # SciPy trusts the indices when it converts a matrix, and would write out of bounds.
        matrix.check_format(full_check=True)
    rows = matrix.tocsr()
    return from_csr(rows.data[: rows.nnz], rows.indices[: rows.nnz], rows.indptr, rows.shape[1])


def from_rows(rows: list[Any]) -> Sparse:
    """Return SciPy's arrays of one axis as a column."""
    return from_scipy(_scipy().vstack([row.reshape(1, -1) for row in rows], format="csr"))
