"""The statistics of a dataset's columns, from one scan."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns.arrays import Array, is_index
from stoker.columns.batch import empty
from stoker.columns.schema import Batch
from stoker.dataset.scans import summaries
from stoker.dataset.tables.display import Grid, Printable, cell, heading
from stoker.dataset.tables.moments import Axes, Moments, merged, moments_of
from stoker.engine.options import Workers
from stoker.engine.scan import batch_rows
from stoker.views.columns import select
from stoker.views.unlisted import unlisted
from stoker.views.view import View

FIGURES = ("count", "nulls", "mean", "std", "min", "max")
# Each column of each batch costs some calls, so the batches of a wide table grow, by at most a factor, to these rows.
_WIDE_COLUMNS, _ENOUGH_ROWS, _MOST_GROWTH = 32, 8192, 8
_MOST_FEATURES_SHOWN = 20


class Description(Printable, dict[str, dict[str, Any]]):
    """The `count`, `nulls`, `mean`, `std`, `min` and `max` of each column, as plain values that `json.dump` takes."""

    def _grid(self) -> Grid:
        lines = [line for name, figures in self.items() for line in _lines(heading(name), figures)]
        return Grid([["", *FIGURES]], lines, labelled=True)


def _lines(label: str, figures: dict[str, Any]) -> Iterator[list[str]]:
    """Yield a line for each of a column's first features."""
    shape = np.shape(figures["count"])
    for number, place in enumerate(np.ndindex(shape)):
        if number == _MOST_FEATURES_SHOWN:
            yield [f"and {int(np.prod(shape)) - number:,} more of {label}", *[""] * len(FIGURES)]
            return
        values = [figures[figure] for figure in FIGURES]
        for index in place:
            values = [value and value[index] for value in values]
        texts = ("" if value is None else value if isinstance(value, str) else cell(value) for value in values)
        yield [f"{label}{list(place) or ''}", *texts]


def describe(view: View, columns: Any, axis: Any, workers: Workers) -> Description:
    """Merge the batches in the order of their rows, so that no digit depends on the workers."""
    axes = _checked_axes(axis)
    if columns is not None:
        view = select(view, arguments.column_names("columns", columns))
    view = unlisted(view).view
    totals = _moments_in(axes, empty(view.schema or {}))
    size = batch_rows(view)
    if len(totals) > _WIDE_COLUMNS:
        size = max(size, min(_MOST_GROWTH * size, _ENOUGH_ROWS))
    for found in summaries(view, partial(_moments_in, axes), workers, "Describing", size):
        totals |= {name: merged(name, totals[name], one) if name in totals else one for name, one in found.items()}
    return Description({name: _figures(moments) for name, moments in totals.items()})


def _checked_axes(axis: Any) -> Axes:
    if axis is None:
        return None
    axes = tuple(arguments.integer("axis", one, 0) for one in ([axis] if is_index(axis) else np.ravel(axis).tolist()))
    if 0 not in axes:
        raise ValueError(f"axis must include 0, which is that of the rows, as in axis={(0, *axes)}; got {axis!r}")
    return axes


def _moments_in(axes: Axes, batch: Batch) -> dict[str, Moments]:
    return {name: moments_of(name, column, axes) for name, column in batch.items()}


def _figures(moments: Moments) -> dict[str, Any]:
    count, nulls, low, high, mean, std = moments
    is_finite = count > 0
    if mean is not None and low is not None and high is not None:
        is_finite = is_finite & np.isfinite(low) & np.isfinite(high)
    values = _plain(mean, is_finite), _plain(std, is_finite), _plain(low, count > 0), _plain(high, count > 0)
    return dict(zip(FIGURES, (count.tolist(), nulls.tolist(), *values), strict=True))


def _plain(figure: Array | None, is_known: Array) -> Any:
    """Return Python's numbers, or text for times, with None for what is not known."""
    if figure is None:
        return None
    figure = np.asarray(figure)
    if figure.dtype.kind in "fmM":
        figure = figure.astype(np.float64 if figure.dtype.kind == "f" else "U64")
    return np.where(is_known, figure.astype(object), np.array(None)).tolist()
