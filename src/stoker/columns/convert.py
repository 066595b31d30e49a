"""Users' values as columns."""

from array import array as c_array
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from stoker.columns import ragged, sparse, times
from stoker.columns.arrays import Array, is_masked, is_tensor, offsets_of, tensor_to_array
from stoker.columns.dataclass_rows import fields_of, has_fields
from stoker.columns.floats import lost_values
from stoker.columns.kinds import join_arrays
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column
from stoker.errors import DataError
from stoker.messages import listing

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_SEQUENCES = (list, tuple, range, np.ndarray)
_DEEPEST = 16


class LossyFloats(DataError):
    """Python floats would not be recognisable in float32."""


def as_column(name: str, value: Any, floats: type = np.float32) -> Column:
    """Return a whole column. Arrays and tensors are not copied. `floats` is what Python's floats become."""
    if isinstance(value, Ragged | sparse.Sparse):
        return value
    if sparse.is_scipy(value) or (is_tensor(value) and str(value.layout).startswith("torch.sparse")):
        return _sparse_column(name, value)
    if is_tensor(value):
        value = list(value.unbind()) if value.is_nested else tensor_to_array(value)
    if isinstance(value, list | tuple | range):
        return from_values(name, value, floats)
    if isinstance(value, Mapping | str | bytes) or not hasattr(value, "__len__"):
        raise TypeError(f"column {name!r} must be an array or a list with a value a row, not {type(value).__name__}")
    array: Array = value if is_masked(value) or isinstance(value, np.memmap) else np.asarray(value)
    if array.ndim == 0:
        raise TypeError(f"column {name!r} has no rows to index; give an array or a list with a value a row")
    if array.dtype.kind in "OT" or (is_masked(array) and array.dtype.kind in "SU"):
        return from_values(name, array.tolist(), floats)
    if array.dtype.hasobject:
        return list(array.tolist())
    return settle_mask(array)


def _sparse_column(name: str, matrix: Any) -> Column:
    try:
        if sparse.is_scipy(matrix):
            return sparse.from_scipy(matrix)
        rows = matrix.to_sparse_csr()
        parts = map(tensor_to_array, (rows.values(), rows.col_indices(), rows.crow_indices()))
        return sparse.from_csr(next(parts), next(parts), next(parts), rows.shape[1])
    except ValueError as error:
        raise DataError(f"column {name!r} is not a valid sparse matrix: {error}; build it again") from None


def settle_mask(array: Array) -> Array:
    """Keep a mask only where something is missing and the dtype has no value that says so."""
    if not is_masked(array):
        return array
    settled: Array = np.ma.getdata(array)
    if np.ma.is_masked(array):
        blank = {"f": np.nan, "c": np.nan, "m": "NaT", "M": "NaT"}.get(array.dtype.kind)
        settled = array if blank is None else np.where(np.ma.getmask(array), np.array(blank, array.dtype), settled)
    return settled


def from_values(name: str, items: Sequence[Any], floats: type = np.float32, depth: int = 0) -> Column:
    """Return a column from one value a row: an array if they are even, a `Ragged` if only their lengths differ."""
    kinds = set(map(type, items))
    if any(issubclass(kind, np.ndarray) or hasattr(kind, "__torch_function__") for kind in kinds):
        items = [_plain(item) for item in items]
        kinds = set(map(type, items))
    if kinds - {type(None)} == {str, float} and all(item != item for item in items if type(item) is float):
        return [item if type(item) is str else None for item in items]  # NaN is how pandas spells missing text
    gaps = type(None) in kinds
    kinds.discard(type(None))
    if not items:
        return np.empty(0, np.int64)
    if kinds and all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _from_numbers(name, items, kinds, gaps, floats)
    if not gaps and all(sparse.is_scipy(item) and item.ndim == 1 for item in items):
        return sparse.from_rows(list(items))
    if kinds == {np.void} and not gaps:
        return np.array(items)
    if kinds and depth < _DEEPEST and all(issubclass(kind, _SEQUENCES) for kind in kinds):
        return _from_sequences(name, items, kinds, gaps, floats, depth)
    return list(items)


def _plain(item: Any) -> Any:
    if is_tensor(item):
        item = tensor_to_array(item)
    if not isinstance(item, np.ndarray):
        return item
    if item.dtype.hasobject:
        return item.tolist()
    return item[()] if item.ndim == 0 else settle_mask(item)


def _from_numbers(name: str, items: Sequence[Any], kinds: set[type], gaps: bool, floats: type) -> Column:
    present = [item for item in items if item is not None] if gaps else items
    if any(issubclass(kind, np.datetime64 | np.timedelta64) for kind in kinds):
        if len(kinds) > 1 or times.lack_a_unit(present):
            return list(items)
        values = np.array(present)
    else:
        try:
            values = _numbers(name, present, kinds, floats)
        except OverflowError:
            return list(items)
    if not gaps:
        return values
    missing = np.fromiter((item is None for item in items), bool, len(items))
    spread = np.zeros(len(items), values.dtype)
    spread[~missing] = values
    return settle_mask(np.ma.MaskedArray(spread, missing))


def _numbers(name: str, items: Sequence[Any], kinds: set[type], floats: type) -> Array:
    python: dict[type, Any] = {
        bool: np.bool_,
        int: np.int64,
        float: floats,
        complex: np.result_type(floats, np.complex64),
    }
    dtypes = [
        np.dtype(kind if issubclass(kind, np.generic) else next(v for k, v in python.items() if issubclass(kind, k)))
        for kind in kinds
    ]
    inexact = [dtype for dtype in dtypes if dtype.kind in "fc"]
    if inexact:
        dtype = np.result_type(*inexact, *([floats] if len(inexact) < len(dtypes) else []))
        if dtype.char not in "fF" or all(issubclass(kind, np.inexact) for kind in kinds):
            return np.array(items, dtype)
        return _narrowed(name, np.array(items, np.result_type(dtype, np.float64)), dtype)
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f":  # NumPy's answer to int64 beside uint64
        items, dtype = list(map(int, items)), np.dtype(np.int64)
    try:
        return np.array(items, dtype)
    except OverflowError:
        if min(items) < 0:
            raise
        return np.array(items, np.uint64)


def _narrowed(name: str, exact: Array, dtype: np.dtype[Any]) -> Array:
    """Return Python floats as float32, or raise.

    Rounding is expected of float32, but not that times and counts collapse, or that a value vanishes.
    """
    with np.errstate(all="ignore"):
        narrow = exact.astype(dtype)
    if (lost := lost_values(exact, narrow)).any():
        raise LossyFloats(
            f"column {name!r} holds {exact[lost][0]}, which would be {narrow[lost][0].item()} in the float32 that "
            f'Python floats become; give it as numpy.float64, or use cast({{"{name}": "float64"}})'
        )
    return narrow


def _from_sequences(name: str, items: Sequence[Any], kinds: set[type], gaps: bool, floats: type, depth: int) -> Column:
    present = [item for item in items if item is not None] if gaps else items
    values: Column
    if all(issubclass(kind, np.ndarray) for kind in kinds):
        if len({item.shape[1:] for item in present}) > 1:
            return list(items)
        try:
            values = join_arrays(present)
        except TypeError as error:
            raise DataError(f"the rows of column {name!r} differ in dtype: {error}; give them one") from None
    elif kinds == {list} and (tokens := _tokens(present)) is not None:
        values = tokens
    else:
        values = from_values(name, list(chain.from_iterable(present)), floats, depth + 1)
    if not isinstance(values, np.ndarray):
        return list(items)
    lengths = [0 if item is None else len(item) for item in items] if gaps else list(map(len, items))
    if not gaps and len(set(lengths)) == 1:
        return values.reshape(len(items), lengths[0], *values.shape[1:])
    absent = np.fromiter((item is None for item in items), bool, len(items)) if gaps else None
    return ragged.unchecked(values, offsets_of(np.array(lengths)), absent)


def _tokens(rows: Sequence[list[Any]]) -> Array | None:
    """Return lists of integers end to end, several times as fast as NumPy can. Negative or other values give None."""
    first = next(filter(None, rows), None)
    if first is None or type(first[0]) is not int:
        return None
    values = c_array("L")
    try:
        for row in rows:
            values.fromlist(row)
    except (TypeError, OverflowError):
        return None
    signed = np.frombuffer(values, "l")
    return signed.astype(np.int64) if signed.min() >= 0 else None


def position_name(position: int) -> str:
    return f"column_{position}"


def name_parts(value: Any) -> dict[str, Any]:
    """Return the named parts of a row or of a batch: a mapping's, a tuple's, a dataclass's, or else `data`."""
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or map(position_name, range(len(value)))
        return dict(zip(names, value, strict=True))
    return fields_of(value) if has_fields(value) else {"data": value}


def is_record(rows: Sequence[Any], nested: bool = False) -> bool:
    """Say whether tuples or lists hold the fields of a row, and not a sequence of like values."""
    first = rows[0]
    if not isinstance(first, tuple | list) or not first:
        return False
    if not all(isinstance(row, tuple | list) and len(row) == len(first) for row in rows):
        return False
    kinds = set(map(type, first))
    if isinstance(first, tuple):
        numbers = len(kinds) == 1 and issubclass(kinds.pop(), _NUMBERS)
        return not nested or hasattr(first, "_fields") or not numbers
    alike = any(all(issubclass(kind, group) for kind in kinds - {type(None)}) for group in (_NUMBERS, str, list))
    return not nested and not alike


def transpose(rows: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Return each named part of the rows, with its value in every row."""
    first = rows[0]
    if isinstance(first, Mapping):
        for row in rows:
            if not isinstance(row, Mapping) or row.keys() != first.keys():
                other = f"the keys {listing(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
                raise DataError(
                    f"one row has the keys {listing(first)} and another has {other}; "
                    "give every row the same keys, with None for what is missing"
                )
        return {str(key): [row[key] for row in rows] for key in first}
    if has_fields(first):
        if len(kinds := set(map(type, rows))) > 1:
            raise DataError(
                f"the rows are of the classes {listing(sorted(kind.__qualname__ for kind in kinds))}, and a batch "
                "can have only one; give every row the same class, or pass a collate_fn"
            )
        return {name: [getattr(row, name) for row in rows] for name in fields_of(first)}
    if is_record(rows):
        names = name_parts(first if isinstance(first, tuple) else tuple(first))
        return dict(zip(names, zip(*rows, strict=True), strict=True))
    return {"data": rows}
