"""Plain arrays: where their memory comes from, and picking their rows."""

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

# NumPy has no bfloat16, so its bits travel under this name until they are a tensor again.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_LEAST_STREAMED = 64 << 10


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("=")


def is_masked(array: object) -> bool:
    # numpy.ma is slow to import, and no masked array exists until something has imported it.
    return type(array) is not np.ndarray and isinstance(array, np.ndarray) and hasattr(array, "_mask")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def tensor_to_array(tensor: Any) -> Array:
    """Return a tensor as an array, which shares its memory if it is on the CPU."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor_to_array(tensor.detach().view(torch.int16)).view(BFLOAT16)
    array: Array = tensor.numpy(force=True)
    return array


def computable(array: Array) -> Array:
    """Return the array in a dtype that NumPy can do arithmetic on."""
    if array.dtype != BFLOAT16:
        return array
    floats: Array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return floats


def to_bfloat16(array: Array) -> Array:
    """Round to the nearest, and to even on a tie."""
    single = array.astype(np.float32)
    bits = single.view(np.uint32).astype(np.uint64)
    rounded = np.where(np.isnan(single), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded.astype(np.uint16).view(BFLOAT16)


class Lent:
    """The `base` of arrays over Stoker's own buffers, which only those arrays can reach."""

    __slots__ = ()


def owner_of(value: Any) -> Any:
    """Return the object whose memory an array looks into, or None if that is NumPy's own."""
    while isinstance(value, np.ndarray):
        value = value.base
    return value


def gather(array: Array, rows: Indices, out: Array) -> Array:
    """Do `out[:] = array[rows]`, for rows that are not negative."""
    if array.dtype == out.dtype and array[:1].flags.c_contiguous:
        _kernels.gather(array, rows, out)
    else:
        out[...] = array[rows]
    return out


def opaque(array: Array) -> Array:
    """Return a view in which each record is one item, since NumPy copies records field by field, and far slower."""
    return array.view(f"V{array.itemsize}") if array.dtype.names and not array.dtype.hasobject else array


def store(source: Array, out: Array) -> None:
    """Do `out[...] = source`, for memory that will not be read soon, such as a window's."""
    alike = source.dtype == out.dtype and source.shape == out.shape and not out.dtype.hasobject
    if alike and out.nbytes >= _LEAST_STREAMED and source.flags.c_contiguous and out.flags.c_contiguous:
        _kernels.copy(source, out)
    elif alike:
        opaque(out)[...] = opaque(source)
    else:
        out[...] = source


def as_rows(key: object, count: int) -> Indices:
    """Return a slice, a mask or some indices as a new array of row numbers. Negative ones count from the end."""
    if isinstance(key, slice):
        return np.arange(*key.indices(count), dtype=np.int64)
    rows = tensor_to_array(key) if is_tensor(key) else np.asarray(key)
    whole = all(map(is_index, rows.flat)) if rows.dtype.kind == "O" or not rows.size else rows.dtype.kind in "biu"
    if rows.ndim != 1 or isinstance(key, tuple) or not whole:
        raise TypeError(f"rows are chosen by an integer, a slice, or a list of integers or booleans, not {key!r}")
    if rows.dtype.kind == "b":
        if len(rows) != count:
            raise IndexError(f"a mask of {len(rows):,} values cannot choose among {count:,} rows; give one a row")
        return np.flatnonzero(rows).astype(np.int64, copy=False)
    if rows.size:
        as_row(int(rows.max()), count)
        as_row(int(rows.min()), count)
    rows = rows.astype(np.int64)
    rows[rows < 0] += count
    return rows


def as_row(index: int, count: int) -> int:
    if not -count <= index < count:
        fix = f"use {-count} to {count - 1}" if count else "there are none to choose"
        raise IndexError(f"row {index} is out of range for {count} rows; {fix}")
    return index % count


def is_index(key: object) -> bool:
    return hasattr(key, "__index__") and not isinstance(key, bool) and getattr(key, "ndim", 0) == 0


def offsets_of(lengths: Array) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def part_at(starts: Indices, row: int) -> tuple[int, int]:
    """Return which of the parts that begin at `starts` holds a row, and the row's number there."""
    part = int(starts.searchsorted(row, "right")) - 1
    return part, row - int(starts[part])


def runs_of(values: Array) -> Iterator[tuple[int, int]]:
    """Return the start and the stop of each run of equal values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return pairwise([0, *changes.tolist(), len(values)] if len(values) else [])


def spread_rows(count: int, most: int) -> Indices:
    """Return up to `most` rows, evenly from the first to the last.

    Fingerprints, and so saved states, depend on which.
    """
    most = min(most, count)
    return np.arange(most, dtype=np.int64) * (count - 1) // max(most - 1, 1)
