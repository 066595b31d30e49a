"""Times that a finer unit cannot hold. NumPy wraps them round, so that the year 9999 in nanoseconds is 1816."""

from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np

from stoker.columns.arrays import Array

_SPELLINGS = {"M": (str, bytes, date, np.datetime64), "m": (timedelta, np.timedelta64)}


def beyond(times: Array, dtype: np.dtype[Any]) -> Array:
    """Mark those that lie outside the range of `dtype`."""
    if times.dtype.kind != dtype.kind or not np.can_cast(times.dtype, dtype):
        return np.zeros(times.shape, bool)
    most = np.array(np.iinfo(np.int64).max).astype(dtype).astype(times.dtype).astype(np.int64)
    return np.asarray(~np.isnat(times) & (np.abs(times.astype(np.int64)) > most))


def values_beyond(values: Iterable[Any], dtype: np.dtype[Any]) -> Array:
    """Mark the single values that lie outside the range of `dtype`. In seconds, any date has room."""
    spellings = _SPELLINGS[dtype.kind]
    return beyond(np.array([one if isinstance(one, spellings) else None for one in values], f"{dtype.kind}8[s]"), dtype)


def lack_a_unit(values: Sequence[Any]) -> bool:
    """Say whether NumPy's scalars of one kind have several units, of which the finest does not hold them all."""
    dtypes = {value.dtype for value in values}
    return len(dtypes) > 1 and bool(values_beyond(values, np.result_type(*dtypes)).any())
