"""Changing a column's dtype without changing what it says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import times
from stoker.columns.arrays import BFLOAT16, Array, computable, is_masked, native, to_bfloat16
from stoker.columns.convert import settle_mask
from stoker.columns.kinds import kind_of
from stoker.columns.schema import Column
from stoker.errors import DataError


def as_dtype(value: Any) -> np.dtype[Any]:
    """Return a NumPy or torch dtype, or the name of one."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and value == "bfloat16":
        return BFLOAT16
    try:
        dtype = None if value is None else np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or (dtype.kind not in "biufcmM" and dtype != BFLOAT16):
        raise TypeError(f'{value!r} is not a numeric dtype; use one such as "float32" or "int64"')
    return native(dtype)


def cast(name: str, column: Column, dtype: np.dtype[Any], describe: Callable[[int], str]) -> Column:
    """Return a column in another dtype.

    Floats are rounded, or cut to integers. A value outside the new dtype's range is an error.
    """
    if isinstance(column, list):
        if any(map(_has_several_axes, column)) and all(item is None or _has_several_axes(item) for item in column):
            return [_cast_row(name, item, dtype, partial(describe, at)) for at, item in enumerate(column)]
        return _cast_array(name, _parse(name, column, dtype, describe), dtype, describe)
    return kind_of(column).changed(
        column, lambda numbers, row_of: _cast_array(name, numbers, dtype, lambda at: describe(row_of(at)))
    )


def _has_several_axes(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.ndim > 1


def _cast_row(name: str, row: Array | None, dtype: np.dtype[Any], describe: Callable[[], str]) -> Array | None:
    """Cast one of a list of arrays that differ in shape, such as images."""
    return None if row is None else _cast_array(name, row.ravel(), dtype, lambda _: describe()).reshape(row.shape)


def _cast_array(name: str, column: Array, dtype: np.dtype[Any], describe: Callable[[int], str]) -> Array:
    if column.dtype.kind in "SU":
        column = _parse(name, column.tolist(), dtype, describe)
    if column.dtype == dtype:
        return settle_mask(column)
    masked = is_masked(column)
    source = computable(np.ma.filled(column, 0) if masked else column)
    if source.dtype.kind == "V" or (source.dtype.kind == "c" and dtype.kind != "c"):
        raise DataError(f"column {name!r} is {source.dtype}, which has no cast to {dtype}; convert it with map")
    with np.errstate(all="ignore"):
        if dtype.kind in "mM":
            _refuse(name, source, _no_times(source, dtype), dtype, describe)
        result = to_bfloat16(source) if dtype == BFLOAT16 else source.astype(dtype)
        _refuse(name, source, _out_of_range(source, result), dtype, describe)
    return settle_mask(np.ma.MaskedArray(result, np.ma.getmaskarray(column))) if masked else result


def _refuse(name: str, values: Array, wrong: Array, dtype: np.dtype[Any], describe: Callable[[int], str]) -> None:
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0])
        fix = "replace it with fill_null first" if values[at] != values[at] else "choose a wider dtype"
        raise DataError(f"column {name!r} holds {values[at]} in {describe(int(at[0]))}, which {dtype} cannot; {fix}")


def _no_times(source: Array, dtype: np.dtype[Any]) -> Array:
    """Mark what `dtype` cannot hold. A number counts the unit, and NaN becomes NaT."""
    if source.dtype.kind in "mM":
        return times.beyond(source, dtype)
    wrong: Array = _out_of_range(source, source.astype(np.int64)) & (source == source)
    return wrong


def _out_of_range(source: Array, result: Array) -> Array:
    wrong: Array
    if source.dtype.kind in "mM" and result.dtype.kind not in "mM":
        wrong = np.isnat(source) | _out_of_range(source.view(np.int64), result)
    elif result.dtype.kind in "mM" or np.can_cast(source.dtype, result.dtype):
        return np.zeros((), bool)
    elif result.dtype.kind == "b":
        wrong = source != source
    elif result.dtype.kind not in "iu":
        wrong = np.isinf(computable(result)) & np.isfinite(source)
    elif source.dtype.kind == "f":
        limits, whole = np.iinfo(result.dtype), np.trunc(source.astype(np.float64))
        wrong = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    else:
        wrong = (result.astype(source.dtype) != source) | ((result < 0) != (source < 0))
    return wrong


def _parse(name: str, items: list[Any], dtype: np.dtype[Any], describe: Callable[[int], str]) -> Array:
    """Parse strings, decimals and other objects as the widest dtype of the wanted kind."""
    wide = {"i": np.int64, "u": np.uint64, "b": np.int64, "f": np.float64, "V": np.float64}.get(dtype.kind, dtype)
    values = np.zeros(len(items), wide)
    for place, item in enumerate(items):
        try:
            if item is not None:
                values[place] = item
        except (TypeError, ValueError, OverflowError):
            raise DataError(
                f"column {name!r} holds {item!r:.60} in {describe(place)}, which is no {dtype}; convert it with map"
            ) from None
    if values.dtype.kind in "fc" and (wrong := np.isinf(values)).any():
        wrong[wrong] = ["inf" not in str(items[place]).lower() for place in np.flatnonzero(wrong)]
        _refuse(name, np.fromiter(items, object), wrong, dtype, describe)
    if dtype.kind in "mM":
        _refuse(name, np.fromiter(items, object), times.values_beyond(items, dtype), dtype, describe)
    return settle_mask(np.ma.MaskedArray(values, [item is None for item in items]))
