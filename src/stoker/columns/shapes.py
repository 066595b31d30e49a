"""The shape of each row of a column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, field_of
from stoker.columns.sparse import Sparse
from stoker.errors import DataError


def shapes_in(name: str, column: Column | Sequence[Any]) -> Indices:
    """Return a matrix with the shape of each row. Rows that are not arrays have just a length."""
    if isinstance(column, Ragged):
        rest = np.array(field_of(column).shape[1:], np.int64)
        return np.column_stack([column.lengths, np.tile(rest, (len(column), 1))])
    if isinstance(column, np.ndarray | Sparse) and (shape := field_of(column).shape):
        return np.tile(np.array(shape, np.int64), (len(column), 1))
    if len(axes := {getattr(row, "ndim", 1) for row in column}) == 1 and axes.pop() > 1:
        return np.array([row.shape for row in column], np.int64)
    try:
        return np.fromiter(map(len, column), np.int64, len(column))[:, None]
    except TypeError:
        raise DataError(
            f"column {name!r} has a row that is no sequence, so it has no length; name a column of sequences, "
            "and replace its nulls with fill_null"
        ) from None
