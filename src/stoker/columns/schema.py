"""What a column holds."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from stoker.columns.arrays import Array, native
from stoker.columns.field import Field as Field
from stoker.columns.ragged import Ragged, Scattered
from stoker.columns.sparse import Sparse

Column: TypeAlias = Array | Ragged | Sparse | list[Any]
Batch: TypeAlias = dict[str, Column]


Schema: TypeAlias = dict[str, Field]
OBJECTS = Field(np.dtype(object))
# What a Python object counts for, beyond its contents. Blocks, and so saved states, depend on it.
OBJECT_BYTES = 64


def field_of(column: Column) -> Field:
    if isinstance(column, Ragged):
        values = column.source if isinstance(column, Scattered) else column.values
        return Field(native(values.dtype), (None, *values.shape[1:]))
    if isinstance(column, Sparse):
        return column.field
    return OBJECTS if isinstance(column, list) else Field(native(column.dtype), column.shape[1:])


def schema_of(batch: Mapping[str, Column]) -> Schema:
    return {name: field_of(column) for name, column in batch.items()}


def is_ragged(field: Field) -> bool:
    return field.shape[:1] == (None,)


def dense_shape(field: Field) -> tuple[int, ...] | None:
    """Return the shape of a row, if the column is a plain array."""
    shape = tuple(axis for axis in field.shape if axis is not None)
    return None if shape != field.shape or field.dtype.hasobject or field.is_sparse else shape


def dense_bytes(schema: Schema) -> int:
    """Return the bytes that a row has in those columns that are plain arrays."""
    shapes = ((field, dense_shape(field)) for field in schema.values())
    return sum(field.dtype.itemsize * math.prod(shape) for field, shape in shapes if shape is not None)


def common_field(first: Field, second: Field) -> Field | None:
    """Return the field that holds rows of both without changing a value, if there is one."""
    if first.is_sparse or second.is_sparse:
        return first if first == second else None
    dtype = first.dtype
    if dtype.kind == second.dtype.kind and dtype.kind in "SU":
        dtype = np.promote_types(dtype, second.dtype)
    elif dtype != second.dtype:
        texts = {dtype.kind, second.dtype.kind} in ({"O", "U"}, {"O", "S"})
        return OBJECTS if texts and first.shape == second.shape == () else None
    if first.shape == second.shape:
        return Field(dtype, first.shape)
    if first.shape and second.shape and first.shape[1:] == second.shape[1:]:
        return Field(dtype, (None, *first.shape[1:]))
    return None
