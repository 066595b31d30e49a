"""Finding a column of numbers, such as durations, below the steps that decode the rows."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from stoker.columns.probing import probe
from stoker.columns.schema import Batch, Column, Field
from stoker.views.audio import DecodedAudio
from stoker.views.columns import Cast, ColumnView, FillNull, Rename, Select, select
from stoker.views.combine import Concat, Zip
from stoker.views.drop import Drop
from stoker.views.load import Loaded
from stoker.views.mix import Mix
from stoker.views.request import Context, Request, Turns
from stoker.views.subsets import Take
from stoker.views.user_code import Transform
from stoker.views.view import View

# A map may round the numbers that it passes on to a narrower float.
_TOLERANCE = 1e-3


def are_numbers(column: Column | Sequence[Any] | None) -> bool:
    """Say whether a column, or the values of some rows, has one number for each row."""
    if isinstance(column, np.ndarray):
        return column.ndim == 1 and column.dtype.kind in "iuf"
    first = column[0] if isinstance(column, list | tuple) and column else None
    is_scalar = isinstance(first, Real) or getattr(first, "ndim", None) == 0
    return is_scalar and np.asarray(first).dtype.kind in "iuf"


def differing(given: Any, expected: Any) -> Any:
    """Mark the numbers that are not what they were."""
    return ~np.isclose(given, expected, rtol=_TOLERANCE, atol=1e-6, equal_nan=True)


def numbers_in(view: View, name: str) -> View | None:
    """Return the same rows with only a column of numbers, from as low in the tree as it can be had.

    The result is None if the column holds something else, or if only the user's code can tell what it holds.
    """
    if view.schema is not None:
        return select(view, (name,)) if _is_number(view.schema.get(name)) else None
    if isinstance(view, Loaded | DecodedAudio):
        return None if name == view.column else numbers_in(view.child, name) or _if_numbers(view.child, name)
    if isinstance(view, Transform) and view.keeps_rows:
        below = numbers_in(view.child, name)
        return below if below is None or _decodes(view.child) else _past_map(view, below, name)
    if isinstance(view, ColumnView):
        return _past_columns(view, name)
    if isinstance(view, Zip):
        return next(filter(None, (numbers_in(side, name) for side in view.children)), None)
    if isinstance(view, Concat | Take | Mix):
        parts = [part for child in view.children if (part := numbers_in(child, name))]
        if len(parts) == len(view.children):
            return view.of(parts) if isinstance(view, Concat) else view.over(parts)
    return None


def _is_number(field: Field | None) -> bool:
    return field is not None and not field.shape and field.dtype.kind in "iuf"


def _decodes(view: View) -> bool:
    return any(isinstance(inner, Loaded | DecodedAudio) for inner in view.walk())


def _past_columns(view: ColumnView, name: str) -> View | None:
    old = view.old_name(name) if isinstance(view, Rename) else name
    if (below := numbers_in(view.child, old)) is None:
        return None
    if isinstance(view, Rename):
        return Rename(below, {old: name})
    if isinstance(view, Cast | FillNull):
        return view.pruned(frozenset([name])).over([below])
    if isinstance(view, Select | Drop):
        return below
    return _past_map(view, below, name)


def _past_map(view: View, below: View, name: str) -> View | None:
    """Try a step on a few rows. It need not be run if it leaves the numbers alone, drops them, or draws at random."""
    if not view.numbering.can_probe:
        return None
    both = _sampled([below, view])
    if both is None or name not in both[1]:
        return below
    before, after = (batch[name] for batch in both)
    if not are_numbers(after):
        return None
    is_random = isinstance(view, Transform) and view.random
    return below if is_random or not differing(after, before).any() else Select(view, (name,))


def _if_numbers(view: View, name: str) -> View | None:
    sample = _sampled([view])
    return Select(view, (name,)) if sample and are_numbers(sample[0].get(name)) else None


def _sampled(views: Sequence[View]) -> list[Batch] | None:
    """Return a few rows of each view, or None if none can be read."""
    if not (views[0].numbering.can_probe and views[0].count):
        return None
    context = Context(turns=Turns(), explains=False)
    return probe(views[0].count, lambda rows: [view.read(Request.of(rows, context)) for view in views])
