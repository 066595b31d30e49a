"""Dividing a dataset into parts that share no row."""

from collections.abc import Iterator, Sequence

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.order.spans import Spans
from stoker.views import subsets
from stoker.views.combine import Concat, Zip
from stoker.views.listed import Listed
from stoker.views.patches import Patches, RandomPatches
from stoker.views.series import Episodes
from stoker.views.sliding import Sliding
from stoker.views.subsets import Part
from stoker.views.tiles import Tiles
from stoker.views.unlisted import unlisted
from stoker.views.view import View

_OVERLAP = (
    "these rows overlap, so split would put one stored row or token on both sides; split first, with "
    "shuffle=False or groups=, and then call sliding or patches on each part, or give tokens a file for each part "
    "or no stride="
)


def split(view: View, counts: Sequence[int], seed: int | None) -> list[View]:
    """Return parts of so many rows, which are consecutive if there is no seed."""
    refuse_overlaps(view, counts)
    return parts_of(view, subsets.split(counts, seed), None if seed is None else unlisted(view).order)


def parts_of(view: View, parts: Sequence[range | Array], order: Spans | None) -> list[View]:
    """Return a part for each set of rising rows. With an `order`, they are rows of the view that `unlisted` gives."""
    if order is not None:
        back = order.inverse()
        parts = [np.sort(back.at(np.asarray(rows, np.int64))) for rows in parts]
    return [subsets.take(view, rows, lambda child, index: Part(child, index, order is not None)) for rows in parts]


def refuse_overlaps(view: View, counts: Sequence[int]) -> None:
    if view.overlaps and np.count_nonzero(counts) > 1:
        raise ValueError(_OVERLAP)


def refuse_shared_rows(view: View, parts: Sequence[Indices]) -> None:
    """Raise unless it is certain that no stored row lies under two of these parts."""
    if not view.overlaps or len(parts := [rows for rows in parts if len(rows)]) < 2:
        return
    used: dict[View, list[Spans]] = {}
    for rows in parts:
        own: dict[View, list[Spans]] = {}
        for base, spans in _stored_rows(view, Spans.along(rows)):
            own.setdefault(base, []).append(spans)
        for base, found in own.items():
            used.setdefault(base, []).append(Spans.chain(found).merged())
    if any(len(joined := Spans.chain(found)) > len(joined.merged()) for found in used.values()):
        raise ValueError(_OVERLAP)


def _stored_rows(view: View, spans: Spans) -> Iterator[tuple[View, Spans]]:
    """Yield the rows that some rows are made of, in the highest views whose own rows do not overlap."""
    if not view.overlaps:
        yield view, spans
    elif not view.children or isinstance(view, Patches) or (view.keeps_rows and not view.children[0].overlaps):
        raise ValueError(_OVERLAP)  # tokens, patches or a cache, which do not show what their rows were made of
    else:
        for child, inner in view.below(spans):
            if len(inner):
                yield from _stored_rows(child, inner)


def is_part(view: View) -> bool:
    """Say whether the view's rows are those of a part of a split."""
    return isinstance(view, Part) or view.hides_split or (_keeps_parts(view) and any(map(is_part, view.children)))


def _keeps_parts(view: View) -> bool:
    return view.keeps_rows or isinstance(view, Concat | Zip | Sliding | Listed | Patches | Tiles)


def before_split(view: View) -> View:
    """Return the same columns over the dataset that was split, or the view itself if it is no part of one."""
    if isinstance(view, Part) or (isinstance(view, Episodes | Patches | Tiles) and is_part(view)):
        return before_split(view.children[0])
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
        return view.of(children[0])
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
    drawn = [own for view in views if isinstance(own := view.numbering, RandomPatches)]
    if len({own.identity for own in drawn}) > 1:
        raise ValueError("these random patches are drawn apart, and do not match; zip first, and then call patches")
    parts = [part for view in views if isinstance(part := view.numbering, Part)]
    if any(part.by_name for part in parts) and len({part.recipe for part in parts}) > 1:
        raise ValueError("these parts were split apart, and their rows do not match; zip first, and then split")
