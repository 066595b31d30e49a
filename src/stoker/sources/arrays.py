"""Columns that are already in memory."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import partial
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from stoker import messages
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, is_tensor, native, spread_rows
from stoker.columns.boxes import Crops, crop
from stoker.columns.convert import LossyFloats, as_column, is_record, name_parts, transpose
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECT_BYTES, Batch, Column, dense_bytes, field_of, schema_of
from stoker.columns.shapes import shapes_in
from stoker.columns.sparse import Sparse, is_scipy
from stoker.errors import DataError
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place

SAMPLED_ROWS = 16


class Arrays(ColumnSource):
    format = "arrays in memory"
    rows_in_memory = True

    def __init__(self, columns: Mapping[str, Any]) -> None:
        if not columns:
            raise ValueError("there are no columns; give at least one")
        self._columns: Batch = {}
        # The columns of Python floats, in float64.
        self._exact: Batch = {}
        for name, value in columns.items():
            self._add(name, value)
        require_equal_lengths({name: len(column) for name, column in self._columns.items()}, "leave out the odd ones")
        self.schema = schema_of(self._columns)
        self.mapped_row_bytes = dense_bytes(
            {name: self.schema[name] for name, column in self._columns.items() if isinstance(column, np.memmap)}
        )

    def _add(self, name: str, value: Any) -> None:
        try:
            column = self._columns[name] = as_column(name, value)
        except LossyFloats:
            self._columns[name] = self._exact[name] = as_column(name, value, np.float64)
            return
        is_python = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject)
        if is_python and field_of(column).dtype.char in "fF":
            exact = as_column(name, value, np.float64)
            if field_of(exact) != field_of(column):
                self._exact[name] = exact

    def as_given(self, names: Collection[str]) -> "Arrays | None":
        """Return a source in which Python floats in these columns are float64, or None if there are none."""
        if not (exact := {name: self._exact[name] for name in names if name in self._exact}):
            return None
        other = copy(self)
        other._columns = self._columns | exact
        other.schema = schema_of(other._columns)
        return other

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        return {name: batch.take(self._columns[name], rows, partial(place, name), later=True) for name in columns}

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        return () if isinstance(self._columns[column], np.ndarray) else None

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        outs = {name: place(name, crops.shape_of(self.schema[name].shape), self.schema[name].dtype) for name in columns}
        return {name: crop(cast(Array, self._columns[name]), crops, out) for name, out in outs.items()}

    def lengths(self, column: str) -> Indices:
        values = self._columns[column]
        return values.lengths if isinstance(values, Ragged) else shapes_in(column, values)[:, 0]

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return sum(_bytes_of(self._columns[name]) for name in columns) // max(len(self), 1)

    def content_version(self, columns: Sequence[str]) -> str:
        return self.content_digest(columns)

    @property
    def fingerprint(self) -> str:
        rows = spread_rows(len(self), SAMPLED_ROWS)
        summary = blake2b(digest_size=8)
        for name, column in self._columns.items():
            for row in rows.tolist():
                value = column[row : row + 1].values if isinstance(column, Sparse) else column[row]
                summary.update(_sample(_single(value) if name in self._exact else value))
        return summary.hexdigest()


def _bytes_of(column: Column) -> int:
    return OBJECT_BYTES * len(column) if isinstance(column, list) else column.nbytes


def _single(value: Any) -> Any:
    """A state knows Python floats by their float32 values, however they are kept."""
    with np.errstate(all="ignore"):
        return value if value is None else value.astype(np.complex64 if value.dtype.kind == "c" else np.float32)


def _sample(value: Any) -> bytes:
    """Return some bytes of a value, the same in any process. Other objects have nothing that is sure to be."""
    if isinstance(value, str | bytes):
        return ascii(value[:1024]).encode()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        items = np.asarray(value).flat[:: value.size // 256 + 1]
        # A long double has padding bytes, which hold anything.
        return items.astype(np.complex128 if items.dtype.char in "gG" else native(items.dtype)).tobytes()
    return b""


def require_equal_lengths(lengths: Mapping[str, int], fix: str) -> None:
    if len(set(lengths.values())) > 1:
        found = messages.listing((f"{name} has {count} rows" for name, count in lengths.items()), 20)
        raise DataError(f"columns differ in length: {found}; {fix}")


def named_columns(data: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Return the columns of whatever `from_arrays` was given."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(f"from_arrays takes data in memory; to read {data!r:.200} use stoker.open")
    if isinstance(data, np.ndarray) and data.dtype.names and data.ndim:
        columns = {name: data[name] for name in data.dtype.names}
    elif isinstance(data, list) and data and (isinstance(data[0], Mapping) or is_record(data, nested=True)):
        columns = dict(transpose(data))
    elif isinstance(data, list) and names is not None and len(names) > 1:
        columns = (
            name_parts(tuple(data)) if _holds_columns(data, len(names)) else dict(transpose(list(map(tuple, data))))
        )
    else:
        columns = name_parts(data)
    if names is None:
        return columns
    if isinstance(data, Mapping) and set(names) <= set(columns):
        return {name: columns[name] for name in names}
    if len(names) != len(columns):
        raise ValueError(
            f"column_names has {messages.counted(len(names), 'name')} for "
            f"{messages.counted(len(columns), 'column')}; give one for each, and several arrays as a tuple"
        )
    return dict(zip(names, columns.values(), strict=True))


def _holds_columns(data: list[Any], count: int) -> bool:
    """A list with several names is a list of rows if they are tuples, and else must be one of columns."""
    if all(isinstance(item, tuple) for item in data):
        return not data
    if len(data) == count and all(
        isinstance(item, np.ndarray | Ragged) or is_tensor(item) or is_scipy(item) for item in data
    ):
        return True
    raise ValueError(f"a list cannot be split into {count} columns; give a tuple of columns, or a list of tuples")
