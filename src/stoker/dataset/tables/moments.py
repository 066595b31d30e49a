"""Statistics of one column, which are taken of each batch and then merged."""

import math
from typing import NamedTuple

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, computable, is_masked
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, field_of
from stoker.columns.sparse import Sparse
from stoker.errors import DataError

MOST_FEATURES = 1 << 20
# Outside these bounds, squares would overflow or vanish in float64.
_TINY, _HUGE = 1e-140, 1e140
Axes = tuple[int, ...] | None


class Moments(NamedTuple):
    """Each has an entry for every feature. Times have no mean or deviation, and text has no range either.

    A feature without values has the mean 0, and a range that any value replaces.
    """

    counted: Array
    nulls: Array
    low: Array | None = None
    high: Array | None = None
    mean: Array | None = None
    std: Array | None = None


def moments_of(name: str, column: Column, axes: Axes) -> Moments:
    """Reduce a batch's column along some of its axes, of which the first is that of the rows, or along all."""
    if isinstance(column, list):
        nulls = sum(item is None for item in column)
        return Moments(np.array(len(column) - nulls), np.array(nulls))
    if isinstance(column, Sparse):
        return _of_sparse(name, column, pooled=axes is None or 1 in axes)
    if not isinstance(column, Ragged):
        return _of_array(name, column, axes)
    found = _of_array(name, column.values, axes and tuple({max(axis - 1, 0) for axis in axes}))
    absent = ragged.absent_rows(column)
    return found if absent is None else found._replace(nulls=found.nulls + np.count_nonzero(absent))


def _require_few(name: str, column: Column, features: int) -> None:
    if features > MOST_FEATURES:
        raise ValueError(
            f"column {name!r} is {field_of(column)}, and describe gives figures for at most {MOST_FEATURES:,} "
            "features; pass axis=None for one figure over all of them, or name the other columns"
        )


def _of_array(name: str, array: Array, axes: Axes) -> Moments:
    kept = [axis for axis in range(array.ndim) if axes is not None and axis not in axes]
    shape = tuple(array.shape[axis] if axis in kept else 1 for axis in range(min(kept, default=array.ndim), array.ndim))
    _require_few(name, array, features := math.prod(shape))
    length = math.prod(size for axis, size in enumerate(array.shape) if axis not in kept)

    def by_feature(values: Array) -> Array:
        """NumPy is fast only along a long axis that is contiguous."""
        lines = np.moveaxis(values, kept, range(len(kept))).reshape(features, length)
        return np.ascontiguousarray(lines) if length > features else lines

    values = by_feature(computable(np.asarray(array)))
    missing = by_feature(np.ma.getmaskarray(array)) if is_masked(array) else None
    if missing is None and values.dtype.kind in "fcmM":
        missing = np.isnan(values)
    found = _of_lines(values, missing if missing is not None and missing.any() else None)
    return Moments._make(None if figure is None else figure.reshape(shape) for figure in found)


def _of_lines(values: Array, missing: Array | None) -> Moments:
    """Return the moments of each line of a matrix."""
    nulls = np.zeros(len(values), np.int64) if missing is None else np.count_nonzero(missing, axis=1)
    count = values.shape[1] - nulls
    if values.dtype.kind not in "biufmM":
        return Moments(count, nulls)
    values = values.view(np.uint8) if values.dtype.kind == "b" else values
    least, most = _limits(values.dtype)
    low = (values if missing is None else np.where(missing, most, values)).min(axis=1, initial=most)
    high = (values if missing is None else np.where(missing, least, values)).max(axis=1, initial=least)
    if values.dtype.kind in "mM":
        return Moments(count, nulls, low, high)
    with np.errstate(all="ignore"):
        origin, unit = _frame(count, low, high)
        shifted = np.subtract(values, origin[:, None], dtype=np.float64)
        if (unit != 1).any():
            shifted /= unit[:, None]
        if missing is not None:
            shifted[missing] = 0
        mean = shifted.sum(axis=1) / np.maximum(count, 1)
        shifted -= mean[:, None]
        if missing is not None:
            shifted[missing] = 0
        squares = np.square(shifted, out=shifted).sum(axis=1)
        return Moments(count, nulls, low, high, origin + mean * unit, np.sqrt(squares / np.maximum(count, 1)) * unit)


def _of_sparse(name: str, column: Sparse, pooled: bool) -> Moments:
    """The zeros count as values, and are never laid out."""
    width, cells = (1, len(column) * column.width) if pooled else (column.width, len(column))
    _require_few(name, column, width)
    values = computable(column.values)
    values = values.view(np.uint8) if values.dtype.kind == "b" else values
    places = np.zeros(len(values), np.intp) if pooled else column.indices.astype(np.intp)
    zeros, missing = cells - np.bincount(places, minlength=width), values != values
    nulls = np.bincount(places[missing], minlength=width)
    count, found = cells - nulls, Moments(cells - nulls, nulls)
    if values.dtype.kind in "iuf":
        values, places = values[~missing], places[~missing]
        high, low = (np.where(zeros > 0, 0, limit).astype(values.dtype) for limit in _limits(values.dtype))
        np.minimum.at(low, places, values)
        np.maximum.at(high, places, values)
        with np.errstate(all="ignore"):
            origin, unit = _frame(count, low, high)
            shifted, zero = (values - origin[places]) / unit[places], np.where(zeros > 0, -origin / unit, 0)
            mean = (np.bincount(places, shifted, width) + zeros * zero) / np.maximum(count, 1)
            squares = np.bincount(places, np.square(shifted - mean[places]), width) + zeros * np.square(zero - mean)
            std = np.sqrt(squares / np.maximum(count, 1))
        found = Moments(count, nulls, low, high, origin + mean * unit, std * unit)
    return Moments._make(None if figure is None else figure.reshape(()) for figure in found) if pooled else found


def _limits(dtype: np.dtype[np.generic]) -> Array:
    """Return the least and the greatest value of a dtype."""
    if dtype.kind == "f":
        return np.array([-np.inf, np.inf], dtype)
    if dtype.kind in "mM":
        return np.array([1 - 2**63, 2**63 - 1]).view(dtype)
    return np.array([np.iinfo(dtype.name).min, np.iinfo(dtype.name).max], dtype)


def _frame(count: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the origin and the unit in which to add up each feature's values.

    The origin is the number in their range that is nearest to 0. So a large offset costs no digits, and equal values
    have exactly no deviation.
    """
    low, high = (np.where(count > 0, end, 0).astype(np.float64) for end in (low, high))
    origin = np.clip(0, low, high)
    reach = np.maximum(high - origin, origin - low)
    return origin, np.where((reach > _HUGE) | ((reach > 0) & (reach < _TINY)), reach, 1)


def merged(name: str, one: Moments, other: Moments) -> Moments:
    """Return the moments of two sets of rows together, by Chan's formula."""
    for blank, rest in ((one, other), (other, one)):
        if blank.low is None and not blank.counted.any():  # the user's code gave only None, which has no type
            return rest._replace(nulls=rest.nulls + blank.nulls)
    if one.counted.shape != other.counted.shape or [it is None for it in one] != [it is None for it in other]:
        raise DataError(
            f"column {name!r} has another type or shape in some rows than in others; make them agree with map, or "
            "if only their lengths differ, pass axis=None"
        )
    count, nulls = one.counted + other.counted, one.nulls + other.nulls
    if one.low is None or one.high is None or other.low is None or other.high is None:
        return Moments(count, nulls)
    low, high = np.minimum(one.low, other.low), np.maximum(one.high, other.high)
    if one.mean is None or one.std is None or other.mean is None or other.std is None:
        return Moments(count, nulls, low, high)
    with np.errstate(all="ignore"):
        first, second = one.counted / np.maximum(count, 1), other.counted / np.maximum(count, 1)
        step = other.mean - one.mean
        within = np.hypot(one.std * np.sqrt(first), other.std * np.sqrt(second))
        std = np.hypot(within, step * np.sqrt(first * second))
        return Moments(count, nulls, low, high, one.mean + step * second, std)
