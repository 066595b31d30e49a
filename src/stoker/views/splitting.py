"""Dividing a dataset into parts that share no row."""

from collections.abc import Sequence

import numpy as np

from stoker.views import subsets
from stoker.views.combine import Concat, Zip
from stoker.views.listed import Listed
from stoker.views.sliding import Sliding
from stoker.views.subsets import Part
from stoker.views.unlisted import unlisted
from stoker.views.view import View


def split(view: View, counts: Sequence[int], seed: int | None) -> list[View]:
    """Return parts of so many rows, which are consecutive if there is no seed."""
    if view.overlaps and np.count_nonzero(counts) > 1:
        raise ValueError(
            "these rows overlap, so split would put one stored row or token on both sides; split first, with "
            "shuffle=False, and then call sliding on each part, or give tokens a file for each part or no stride="
        )
    parts = subsets.split(counts, seed)
    order = None if seed is None else unlisted(view).order
    if order is not None:
        back = order.inverse()
        parts = [np.sort(back.at(np.asarray(rows, np.int64))) for rows in parts]
    return [subsets.take(view, rows, lambda child, index: Part(child, index, order is not None)) for rows in parts]


def is_part(view: View) -> bool:
    """Say whether the view's rows are those of a part of a split."""
    return isinstance(view, Part) or view.hides_split or (_keeps_parts(view) and any(map(is_part, view.children)))


def _keeps_parts(view: View) -> bool:
    return view.keeps_rows or isinstance(view, Concat | Zip | Sliding | Listed)


def before_split(view: View) -> View:
    """Return the same columns over the dataset that was split, or the view itself if it is no part of one."""
    if isinstance(view, Part):
        return before_split(view.child)
    if view.hides_split:
        raise ValueError(
            "this is a cached part of a split, and the other parts' values are not in its cache; "
            "call encode before cache, or pass values="
        )
    if not _keeps_parts(view):
        return view
    children = list(map(before_split, view.children))
    if children == list(view.children):
        return view
    if isinstance(view, Sliding):
        return Sliding(children[0], view.size, view.stride, view.across_files)
    if isinstance(view, Concat):
        return view.of(children)
    if isinstance(view, Zip) and len({child.count for child in children}) > 1:
        raise ValueError(
            "this is a part of a split zipped with other rows, so the other parts' values are not known; "
            "zip before split, call encode before zip, or pass values="
        )
    return view.over(children)


def require_same_split(views: Sequence[View]) -> None:
    """Raise unless the datasets' rows line up.

    A random split of a list goes by the files' names, so its rows do not line up with another dataset's.
    """
    parts = [part for view in views if isinstance(part := view.numbering, Part)]
    if any(part.by_name for part in parts) and len({part.recipe for part in parts}) > 1:
        raise ValueError("these parts were split apart, and their rows do not match; zip first, and then split")
