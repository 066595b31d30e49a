"""The columns of pandas that lie in NumPy arrays. They need no pyarrow."""

import sys
from functools import partial
from typing import Any, cast

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.coded import Coded, Dictionary
from stoker.columns.convert import as_column, settle_mask
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECT_BYTES, Column, field_of
from stoker.sources.arrow.located import MOST_SHARED, Located


class Plain:
    nested = False

    def __init__(self, column: Column) -> None:
        self._column, self.field = column, field_of(column)

    def __len__(self) -> int:
        return len(self._column)

    @property
    def nbytes(self) -> int:
        return OBJECT_BYTES * len(self) if isinstance(self._column, list) else self._column.nbytes

    def take(self, located: Located, allocate: Allocate) -> Column:
        return batch.take(self._column, located.rows, allocate, later=True)

    def take_coded(self, located: Located, allocate: Allocate) -> Column:
        return self.take(located, allocate)

    def lengths(self) -> Indices | None:
        return self._column.lengths if isinstance(self._column, Ragged) else None


class Categories(Plain):
    """A code of -1 is a null."""

    def __init__(self, codes: Array, categories: Column) -> None:
        super().__init__([*categories, None] if isinstance(categories, list) else categories)
        self._codes = codes
        shared = isinstance(categories, list) and len(categories) <= MOST_SHARED
        self._dictionary = Dictionary(len(categories), partial(list, categories)) if shared else None

    def __len__(self) -> int:
        return len(self._codes)

    def take_coded(self, located: Located, allocate: Allocate) -> Column:
        if self._dictionary is None:
            return self.take(located, allocate)
        return cast(Column, Coded(self._codes[located.rows], [self._dictionary]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Categories, (self._codes, self._column[:-1] if isinstance(self._column, list) else self._column)

    def take(self, located: Located, allocate: Allocate) -> Column:
        codes = self._codes[located.rows].astype(np.int64)
        if not isinstance(self._column, np.ndarray) or codes.min(initial=0) >= 0:
            return batch.take(self._column, codes, allocate)
        values = np.zeros(len(codes), self.field.dtype)
        values[codes >= 0] = self._column[codes[codes >= 0]]
        return settle_mask(np.ma.MaskedArray(values, codes < 0))


def column_name(label: Any) -> str:
    """The levels of a MultiIndex are joined as the fields of a struct are."""
    return ".".join(str(level) for level in label if level != "") if isinstance(label, tuple) else str(label)


def from_pandas(name: str, array: Any) -> Plain:
    """Convert the `array` of a Series or an Index."""
    if not isinstance(array.dtype, sys.modules["pandas"].CategoricalDtype):
        return Plain(_column(name, array))
    categories = _column(name, array.categories.array)
    if not isinstance(categories, np.ndarray) or categories.ndim > 1:
        categories = array.categories.tolist()
    return Categories(array.codes, categories)


def _column(name: str, array: Any) -> Column:
    pandas, dtype = sys.modules["pandas"], array.dtype
    if isinstance(dtype, pandas.DatetimeTZDtype):
        array = array.tz_convert(None)
    elif isinstance(array, pandas.arrays.IntegerArray | pandas.arrays.FloatingArray | pandas.arrays.BooleanArray):
        if not (missing := array.isna()).any():
            return as_column(name, array.to_numpy(dtype.numpy_dtype))
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return settle_mask(np.ma.MaskedArray(values, missing.copy()))
    values = np.asarray(array)
    if values.dtype != object:
        return as_column(name, values)
    # pandas marks a missing object with any of None, NaN, NA and NaT.
    items: list[Any] = np.where(pandas.isna(values), np.array(None), values).tolist()
    return items if not items or isinstance(dtype, pandas.StringDtype) else as_column(name, items)
