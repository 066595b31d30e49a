"""The arguments of `sliding` and `patches`, checked, and the views that they make."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import Array, Indices, is_index, is_masked
from stoker.columns.schema import Batch, dense_shape, is_ragged
from stoker.dataset.scans import summaries
from stoker.engine.lengths import Lengths
from stoker.errors import DataError
from stoker.views.axes import require_same_axes
from stoker.views.columns import select
from stoker.views.combine import Zip
from stoker.views.patches import CORNER, MOST_PATCHES, Patches, RandomPatches
from stoker.views.request import Context, Request
from stoker.views.series import Episodes, Even
from stoker.views.sliding import Sliding
from stoker.views.view import View

_PROBED_ROWS = 64
# Dates that rise over the last so many rows of a file are taken for the series' clock.
_RISING_ROWS = 12


def sliding(view: View, size: Any, stride: Any, by: str | None, offsets: Any, across_files: bool | None) -> View:
    if (size is None) == (offsets is None):
        raise TypeError('sliding needs either a size, as in sliding(16), or offsets={"x": [-1, 0], "y": [1]}')
    stride = arguments.integer("stride", stride, 1)
    steps = None if offsets is None else _checked_offsets(offsets)
    size = arguments.integer("size", size, 1) if steps is None else int(np.ptp(np.hstack([0, *steps.values()]))) + 1
    arguments.one_of("across_files", across_files, (True, False, None))
    view = _with_even_lists(view)
    changes = np.zeros(0, np.int64) if by is None else _changes(view, arguments.column_names("by", [by])[0])
    if across_files is None and len(seams := np.setdiff1d(view.seams, np.union1d(view.gaps, changes))):
        raise ValueError(
            f"{view.locate(int(seams[0]))} begins another file or part, and sliding cannot tell whether it "
            "follows the one before; pass across_files=True if they are one series, or across_files=False if not"
        )
    if by is not None:
        view = Episodes(view, changes if across_files else np.union1d(changes, view.seams))
    if across_files:
        _require_time_order(view)
    across = bool(across_files)
    windows = Sliding(view, size, stride, across) if steps is None else _at_offsets(view, steps, size, stride, across)
    if not windows.count:
        fix = "split by time with shuffle=False" if by is None else f"store the rows of each {by!r} together"
        messages.warn(
            f"sliding({size}) gives no rows, as these {view.count:,} hold no {size} that are consecutive; "
            f"use a smaller size, and {fix}"
        )
    return windows


def _require_time_order(view: View) -> None:
    """Raise if a column of dates rises up to the end of a file, and then goes back: the files are out of order."""
    if not len(seams := np.setdiff1d(view.seams, view.gaps)) or not (clocks := _columns_of_dates(view)):
        return
    # The last rows of each file, and the first of the next.
    starts = np.append(0, view.seams)[view.seams.searchsorted(seams)]
    rows = np.maximum(seams[:, None] + np.arange(-_RISING_ROWS, 1), starts[:, None])
    for name, column in select(view, clocks).read(Request.of(rows.ravel(), Context())).items():
        times = np.array(column).reshape(rows.shape)
        rises = (times[:, 1:] > times[:, :-1]) | (rows[:, 1:] == rows[:, :-1])
        for seam in seams[rises[:, :-1].all(axis=1) & (times[:, -1] <= times[:, -2])][:1].tolist():
            raise DataError(
                f"column {name!r} goes back at {view.locate(seam)}, so these files are not one series in this order; "
                "give open a list of them in the order of time, or drop that column if it is not their clock"
            )


def _columns_of_dates(view: View) -> tuple[str, ...]:
    """Return the columns of NumPy's dates, and of cftime's, which the calendars of climate models need."""
    scalars = {name: field.dtype for name, field in (view.schema or {}).items() if not field.shape}
    dates = [name for name, dtype in scalars.items() if dtype.kind == "M"]
    if objects := tuple(name for name, dtype in scalars.items() if dtype.hasobject):
        first = select(view, objects).read(Request.of(np.zeros(1, np.int64), Context()))
        dates += [name for name in objects if type(first[name][0]).__module__.startswith("cftime")]
    return tuple(dates)


def _checked_offsets(offsets: Any) -> dict[str, tuple[int, ...] | int]:
    if not isinstance(offsets, Mapping) or not offsets:
        raise TypeError(f'offsets must be a dict such as {{"x": [-1, 0], "y": [1]}}, not {offsets!r:.80}')
    steps: dict[str, tuple[int, ...] | int] = {}
    for name in arguments.column_names("offsets", list(offsets)):
        checked, given = partial(arguments.integer, f"an offset of {name!r}"), offsets[name]
        steps[name] = tuple(map(checked, given)) if np.ndim(given) == 1 else checked(given)
        if steps[name] == ():
            raise ValueError(f"column {name!r} has no offsets; give it some, or leave it out with drop")
    return steps


def _at_offsets(view: View, offsets: Mapping[str, tuple[int, ...] | int], size: int, stride: int, across: bool) -> View:
    """Return a window for each set of offsets, side by side. Each reads only its own columns."""
    names = tuple(view.schema or view.stand_in(view.read, Request.of(np.zeros(0, np.int64), Context())))
    arguments.require_columns(offsets, names)
    earliest, groups = int(np.hstack([0, *offsets.values()]).min()), dict[Any, list[str]]()
    for name in names:
        own = offsets.get(name, 0)
        groups.setdefault(own - earliest if isinstance(own, int) else tuple(at - earliest for at in own), []).append(
            name
        )
    # Every column must break where any does.
    view = Episodes(view, view.gaps if across else np.union1d(view.gaps, view.seams))
    parts = [Sliding(select(view, tuple(own)), size, stride, across, steps) for steps, own in groups.items()]
    return select(Zip(parts, [messages.listing(own) for own in groups.values()], ""), names)


def _changes(view: View, name: str) -> Indices:
    """Return the rows at which a column has another value than in the row before."""
    found, done, last = [np.zeros(0, np.int64)], 0, None
    for count, null, changes, ends in summaries(
        select(view, (name,)), partial(_changes_in, name), None, f"Runs of {name}"
    ):
        if null is not None:
            raise DataError(
                f"column {name!r} is null in {view.locate(done + null)}, so sliding cannot tell which series that row "
                "is in; choose one with fill_null, or leave such rows out with where"
            )
        found.append(done + (np.append(0, changes) if done and ends[0] != last else changes))
        done, last = done + count, ends[1]
    return np.concatenate(found)


def _changes_in(name: str, batch: Batch) -> tuple[int, int | None, Indices, Array]:
    """Return a batch's length, its first null, the places of its changes, and its first and last values."""
    column = batch[name]
    values: Any = np.fromiter(column, object, len(column)) if isinstance(column, list) else column
    if getattr(values, "ndim", None) != 1:
        raise ValueError(f"by needs a column with one value a row, such as an episode's number, and {name!r} has more")
    nulls = np.ma.getmaskarray(values) if is_masked(values) else values != values
    if isinstance(column, list):
        nulls |= np.equal(values, None)  # type: ignore[call-overload]
    values = np.asarray(values)
    return (
        len(values),
        int(nulls.argmax()) if nulls.any() else None,
        np.flatnonzero(values[1:] != values[:-1]) + 1,
        values[[0, -1]],
    )


def _with_even_lists(view: View) -> View:
    """Make an array of each list column whose rows all have one length. Most that are uneven show it at once."""
    even = {}
    for name in (name for name, field in (view.schema or {}).items() if is_ragged(field) and view.count):
        first: Any = select(view, (name,)).read(Request.of(np.arange(min(view.count, _PROBED_ROWS)), Context()))[name]
        length = int(first.lengths[0])
        if length and (first.lengths == length).all() and (Lengths(name, 0, None).of(view) == length).all():
            even[name] = length
    return Even(view, even) if even else view


def patches(view: View, shape: Any, stride: Any, count: Any, across_files: bool) -> View:
    if np.ndim(shape) != 1 or not len(shape):
        raise TypeError(f"shape must be a size for each leading axis, such as (64, 64, 64), not {shape!r:.80}")
    shape = tuple(arguments.integer("a size in shape", size, 1) for size in shape)
    if stride is not None and count is not None:
        raise TypeError("patches takes stride for a grid, or count for random patches, but not both")
    stride = (1 if count is not None else shape) if stride is None else stride
    steps = tuple(
        arguments.integer("stride", step, 1) for step in ([stride] * len(shape) if is_index(stride) else stride)
    )
    if len(steps) != len(shape):
        raise ValueError(
            f"stride has {len(steps)} values and shape has {len(shape)}; give one for each axis, or just one"
        )
    arguments.one_of("across_files", across_files, (True, False))
    _require_room(view, shape, across_files)
    require_same_axes(view, len(shape))
    grid = Patches(view, shape, steps, across_files)
    if not grid.count:
        raise ValueError(
            f"a patch takes {shape[0]} consecutive rows, and these {view.count:,} have none; split with shuffle=False "
            "before patches, or use a smaller shape"
        )
    wanted = grid.count if count is None else arguments.integer("count", count, 1)
    if wanted > MOST_PATCHES:
        raise ValueError(
            f"that is {wanted:,} patches, and an epoch can have at most {MOST_PATCHES:,}; use a larger stride, or "
            "draw fewer with count"
        )
    return grid if count is None else RandomPatches(grid, wanted)


def _require_room(view: View, shape: tuple[int, ...], across_files: bool) -> None:
    """Raise unless every column is an array with the same leading axes, which hold a patch in every file."""
    if not view.schema:
        raise ValueError(
            "patches must know the columns' shapes, which a map hides; call patches first, or cache the map"
        )
    if CORNER in view.schema:
        raise ValueError(f"patches adds the column {CORNER!r}, and there already is one; rename it")
    axes = {name: (view.count, *own) for name, field in view.schema.items() if (own := dense_shape(field)) is not None}
    for name in view.schema:
        if len(axes.get(name, ())) < len(shape):
            has = f"has the shape {axes[name]}" if name in axes else f"is {view.schema[name]}"
            raise ValueError(
                f"column {name!r} {has}, and a patch of {shape} needs an array of at least {len(shape)} axes; "
                "choose the columns to cut with select"
            )
    (first, lengths), *others = ((name, own[: len(shape)]) for name, own in axes.items())
    for name, own in others:
        if own != lengths:
            raise ValueError(
                f"patches cuts all columns alike, but the leading axes of {first!r} are {lengths} and those of "
                f"{name!r} are {own}; choose columns that agree with select, or give shape fewer axes"
            )
    if any(size > length for size, length in zip(shape, lengths, strict=True)):
        raise ValueError(f"a patch of {shape} is larger than column {first!r}, of {axes[first]}; use a smaller shape")
    edges = np.union1d(view.seams, [0, view.count])
    # A file that a subset has cut short is the user's own choice.
    is_short = (np.diff(edges) < shape[0]) & (
        view.gaps.searchsorted(edges[:-1]) == view.gaps.searchsorted(edges[1:], "right")
    )
    if not across_files and is_short.any():
        start, stop = edges[is_short.argmax() :][:2].tolist()
        raise ValueError(
            f"a patch of {shape} is larger than the {stop - start} rows from {view.locate(start)}; use a smaller "
            "shape, leave that file out, or pass across_files=True if the files are one volume"
        )
