"""Columns as their distance from a mean, in standard deviations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import ragged
from stoker.columns.arrays import BFLOAT16, Array, computable, is_masked
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Field, dense_shape, field_of
from stoker.errors import DataError
from stoker.messages import listing
from stoker.order.keys import digest
from stoker.views.columns import Cast
from stoker.views.request import Request
from stoker.views.view import View, Vocabularies

# While a mean is within so many deviations of 0, rounding it to float32 moves no result by more than 2e-6.
_NEAR = 16
_LEAST_SINGLE, _MOST_SINGLE = 1e-30, 1e30
_MOST_REPEATED = 1 << 20


class Scaling(NamedTuple):
    """A value becomes `(value - mean) / std`, computed in the dtype that these have."""

    mean: Array
    std: Array


def scalings(names: Sequence[str], stats: Any, dtype: np.dtype[Any]) -> dict[str, Scaling]:
    """Check the figures that `describe` gave for some columns, and return how to scale each."""
    if dtype.kind != "f":
        raise TypeError(f'normalize gives floats, so dtype must be one such as "float32", not {Field(dtype)}')
    if not isinstance(stats, Mapping):
        raise TypeError(f"stats must be what describe() returned for the training set, not {stats!r:.80}")
    for name in names:
        if name not in stats:
            raise ValueError(
                f"stats has no column {name!r}, only {listing(map(repr, stats), 20)}; "
                "call describe on the training set once it has that column"
            )
    return {name: _scaling(name, stats[name], dtype) for name in names}


def _scaling(name: str, figures: Any, dtype: np.dtype[Any]) -> Scaling:
    """A feature that was constant is only shifted, and one that had no values becomes NaN."""
    try:
        mean, std, count = np.broadcast_arrays(
            *(np.array(figure, np.float64) for figure in (figures["mean"], figures["std"], figures.get("count", 1)))
        )
    except (KeyError, IndexError, TypeError, ValueError):
        raise ValueError(f'the stats of {name!r} need a "mean" and a "std" of one shape, as describe gives') from None
    is_known = np.isfinite(mean) & np.isfinite(std) & (std >= 0)
    if not is_known.any() or (count[~is_known] > 0).any():
        raise ValueError(
            f"the stats of {name!r} have no finite mean and deviation, so it held an infinity, only nulls or no "
            "numbers; put that right with map, fill_null or cast, and call describe again"
        )
    std = np.where(std > 0, std, 1)
    needs_double = (np.abs(mean) > _NEAR * std) | (std < _LEAST_SINGLE) | (std > _MOST_SINGLE)
    is_single = dtype == np.float32 and not needs_double.any()
    return Scaling(*(np.array(figure, np.float32 if is_single else np.float64) for figure in (mean, std)))


def _over_a_row(scaling: Scaling, field: Field) -> Scaling:
    """Repeat a few figures, such as those of an image's channels, over a whole row. NumPy is slow on a short axis."""
    shape = dense_shape(field)
    if shape is None or scaling.mean.shape[-1:] <= (1,) or math.prod(shape) > _MOST_REPEATED:
        return scaling
    return Scaling._make(np.broadcast_to(figure, shape).copy() for figure in scaling)


class Normalize(Cast):
    """A cast to floats that also shifts and scales. A null becomes NaN."""

    def __init__(self, child: View, scalings: Mapping[str, Scaling], dtype: np.dtype[Any]) -> None:
        super().__init__(child, dict.fromkeys(scalings, dtype))
        self._scalings, self._per_row, self._dtype = dict(scalings), dict(scalings), dtype
        self.recipe = {
            name: (dtype, one.mean.shape, digest(*(np.ravel(part).astype(np.float64).view(np.int64) for part in one)))
            for name, one in scalings.items()
        }
        for name in scalings if child.schema is not None else ():
            self._check(name, field := (child.schema or {})[name])
            self._per_row[name] = _over_a_row(scalings[name], field)

    def _check(self, name: str, field: Field) -> None:
        if field.is_sparse:
            raise DataError(
                f"column {name!r} is sparse, and taking a mean from it would leave no zeros; call dense({name!r}) first"
            )
        if field.dtype.kind not in "biuf" and field.dtype != BFLOAT16:
            raise DataError(f"normalize takes numbers, and column {name!r} is {field}; use cast or encode first")
        shape = self._scalings[name].mean.shape
        pairs = zip(reversed(shape), reversed(field.shape), strict=False)
        if len(shape) > len(field.shape) or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise DataError(
                f"column {name!r} is {field}, and its stats are for rows of the shape {list(shape)}; "
                "call describe on rows like these, or with axis=None"
            )

    def _inner(self, request: Request) -> Request:
        inner = super()._inner(request)
        if self.schema is not None:
            inner.lent |= {name for name in self._scalings if None not in self.schema[name].shape}
        return inner

    def _apply(self, batch: Batch, request: Request) -> Batch:
        if self.schema is None:
            require_columns(self._scalings, batch)
            for name in self._scalings:
                self._check(name, field_of(batch[name]))
        return batch | {name: self._normalized(name, batch[name], request) for name in self._scalings}

    def _normalized(self, name: str, column: Column, request: Request) -> Column:
        if isinstance(column, Ragged):
            out = request.context.allocate(column.values.shape, self._dtype)
            return ragged.unchecked(self._scaled(name, column.values, out), column.offsets, ragged.absent_rows(column))
        assert isinstance(column, np.ndarray)
        return self._scaled(name, column, request.place(name, column.shape, self._dtype))

    def _scaled(self, name: str, values: Array, out: Array) -> Array:
        mean, std = self._per_row[name]
        between = out if mean.dtype == out.dtype else None
        np.divide(np.subtract(computable(np.asarray(values)), mean, out=between, dtype=mean.dtype), std, out=out)
        if is_masked(values):
            out[np.ma.getmaskarray(values)] = np.nan
        return out

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return {name: codes for name, codes in inherited.items() if name not in self._scalings}

    def pruned(self, wanted: frozenset[str]) -> View:
        child, kept = self.child.pruned(wanted), {name: one for name, one in self._scalings.items() if name in wanted}
        return Normalize(child, kept, self._dtype) if kept else child
