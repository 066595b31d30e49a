"""Missing values.

A float is NaN and an object None, and both are delivered. An integer or a boolean is masked, and a row of a
`Ragged` is absent; these travel as far as `fill_null`, and are refused beyond it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.columns import ragged, times
from stoker.columns.arrays import BFLOAT16, Array, computable, is_masked, to_bfloat16
from stoker.columns.batch import interleave
from stoker.columns.coded import Coded
from stoker.columns.floats import lost_values
from stoker.columns.kinds import kind_of
from stoker.columns.ragged import Ragged, Scattered
from stoker.columns.schema import Batch, Column
from stoker.errors import DataError


def first_null(column: Column) -> int | None:
    """Return the first row with a null that cannot be delivered."""
    return kind_of(column).first_null(column)


def unmasked(column: Column) -> Column:
    plain: Column = kind_of(column).unmasked(column)
    return plain


def refuse(batch: Mapping[str, Column], describe: Callable[[int], str], to_pad: bool = False) -> Batch:
    """Return the batch as users may see it, or as padding may. `describe` names a row from its place in the batch."""
    clean = dict(batch)
    for name, column in batch.items():
        if type(column) is np.ndarray or isinstance(column, list) or (to_pad and type(column) is Scattered):
            continue
        if (place := first_null(column)) is not None:
            items = " (the row, or an item of it, which only a number fills)" if isinstance(column, Ragged) else ""
            raise DataError(
                f"column {name!r} is null in {describe(place)}{items}, and {column.dtype} has no value for that; "
                f"choose one with fill_null({{{name!r}: ...}})"
            )
        clean[name] = unmasked(column)
    return clean


def exactly(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """Return one value as a scalar array of `dtype`, unless that would change it. A float may be rounded."""
    given = np.asarray(value)
    if given.ndim:
        return None
    if dtype == BFLOAT16:
        return to_bfloat16(given.reshape(1)).reshape(()) if given.dtype.kind in "biuf" else None
    numeric = given.dtype.kind in "biufc"
    if numeric != (dtype.kind in "biufc") or (given.dtype.kind == "c" and dtype.kind != "c"):
        return None
    try:
        with np.errstate(all="ignore"):
            made = given.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    if dtype.kind in "fc":
        return made if np.isfinite(made) == np.isfinite(given) else None
    if dtype.kind in "mM":
        return None if times.values_beyond([given[()]], dtype).any() else made
    return made if made.item() == given.item() else None


def filler(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Return a value, or a list of them, that the user chose for a column."""
    items = [exactly(item, dtype) for item in np.ravel(value)]
    if any(item is None for item in items):
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold {value!r}; choose another value, or cast it")
    return np.array(items, dtype).reshape(np.shape(value))


def refuse_lossy(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    """Raise if a number that is to replace nulls would be lost in a float32 column."""
    exact = np.ravel(value)
    if dtype.char not in "fF" or exact.dtype.kind not in "iuf":
        return
    with np.errstate(all="ignore"):
        narrow = exact.astype(dtype)
    if (lost := lost_values(exact, narrow) & np.isfinite(narrow)).any():
        raise ValueError(
            f"column {name!r} is {dtype}, in which {exact[lost][0]} would be {narrow[lost][0].item()}; use "
            f'cast({{"{name}": "float64"}}) before fill_null, or give the value as numpy.float32 to round it'
        )


def fill(name: str, column: Column, value: Any, named: bool) -> Column:
    """Replace nulls. A value given for all columns, not `named` for this one, applies only if it suits it."""
    if isinstance(column, list | Coded):
        if not named and not isinstance(value, str | bytes):
            return column
        if isinstance(column, Coded):
            return column.filled(value)
        return [value if item is None else item for item in column]
    if isinstance(column, Ragged):
        return _fill_ragged(name, column, value, named)
    return kind_of(column).changed(column, lambda numbers, _: _fill_numbers(name, numbers, value, named))


def _fill_numbers(name: str, column: Array, value: Any, named: bool) -> Array:
    if is_masked(column):
        missing = np.ma.getmaskarray(column)
    elif column.dtype.kind in "fcmM" or column.dtype == BFLOAT16:
        missing = np.isnan(computable(column))
    else:
        return column
    if not missing.any():
        return column
    refuse_lossy(name, value, column.dtype)
    chosen = filler(name, value, column.dtype) if named else exactly(value, column.dtype)
    return column if chosen is None else np.where(missing, chosen, np.asarray(column))


def _fill_ragged(name: str, column: Ragged, value: Any, named: bool) -> Column:
    """Replace the nulls of a ragged column.

    A number replaces the nulls inside rows, and leaves a null row empty. A list replaces null rows.
    """
    absent = ragged.absent_rows(column)
    if np.ndim(value) == 0:
        return ragged.unchecked(_fill_numbers(name, column.values, value, named), column.offsets)
    if absent is None or not absent.any():
        return column
    refuse_lossy(name, value, column.dtype)
    row = filler(name, value, column.dtype).reshape(-1, *column.values.shape[1:])
    gaps, kept = np.flatnonzero(absent), np.flatnonzero(~absent)
    rest = ragged.take(ragged.unchecked(column.values, column.offsets), kept, np.empty)
    fillers = ragged.from_even(np.repeat(row[None], len(gaps), axis=0))
    return interleave([(kept, {name: rest}), (gaps, {name: fillers})])[name]
