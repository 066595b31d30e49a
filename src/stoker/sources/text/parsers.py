"""What both of Arrow's parsers are given, and a look into the arrays that they give."""

from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.schema import Column, Field
from stoker.sources.arrow.convert import ArrowArray, pa, to_coded, to_column


def reader_of(data: bytes) -> Any:
    """Return a copy that Arrow owns.

    Its threads would need the GIL to let go of Python's, which aborts a closing process.
    """
    buffer = pa.allocate_buffer(len(data))
    np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(data, np.uint8)
    return pa.BufferReader(buffer)


def column_of(array: ArrowArray, field: Field, coded: bool) -> Column:
    return to_coded(array) if coded and field.dtype.hasobject else to_column(array, field)


def whole(column: ArrowArray) -> ArrowArray:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def offsets(array: ArrowArray) -> Array:
    """Return the offsets of an array of strings or lists."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def flags(array: ArrowArray) -> Array:
    """Return booleans without nulls."""
    return np.asarray(to_column(array, Field(np.dtype(bool))))


def present(array: ArrowArray) -> Array:
    return flags(array.is_valid()) if array.null_count else np.ones(len(array), bool)
