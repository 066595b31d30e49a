"""Numbers for the rows of a mix or a resample that mean the same row in every epoch.

Row i of such a dataset is another row in each epoch and under each seed, and most rows are not in the one epoch that
indexing shows. So the rows that it draws from have numbers of their own, from `FIRST_UNDRAWN`, which no row reaches.
"""

from typing import Any

import numpy as np

from stoker.columns.arrays import Indices, is_index, offsets_of
from stoker.views.combine import Concat
from stoker.views.limits import MOST_ROWS
from stoker.views.mix import Mix
from stoker.views.subsets import Take
from stoker.views.view import View

FIRST_UNDRAWN = MOST_ROWS


def undrawn(view: View) -> View:
    """Return every row that a dataset draws from, once, with the steps that follow the drawing."""
    if not view.varies:
        return view
    if view.keeps_rows:
        return view.over([undrawn(view.children[0])])
    if isinstance(view, Take):
        return undrawn(view.child)
    if isinstance(view, Concat):
        return Concat.of(view, list(map(undrawn, view.children)))
    raise TypeError(
        f"a {view.kind.lower()} that holds a mix or a resample joins other rows in each epoch, so no number names one; "
        "join the columns first, and mix or resample the result"
    )


def undrawn_rows(view: View, rows: Indices) -> Indices:
    """Return the numbers in `undrawn` of some rows of one epoch's tree."""
    if not view.varies or not len(rows):
        return rows
    if view.keeps_rows:
        return undrawn_rows(view.children[0], rows)
    if isinstance(view, Take):
        return undrawn_rows(view.child, view.source_rows(rows))
    firsts, found = offsets_of(np.array([undrawn(part).count for part in view.children])), np.empty_like(rows)
    if isinstance(view, Mix):
        for part, drawn, places, inner in view.origins_by_part(rows):
            found[places] = firsts[part] + undrawn_rows(drawn, inner)
        return found
    starts = offsets_of(np.array([part.count for part in view.children]))
    owners = starts.searchsorted(rows, "right") - 1
    for part in np.unique(owners).tolist():
        found[owners == part] = firsts[part] + undrawn_rows(view.children[part], rows[owners == part] - starts[part])
    return found


def among_undrawn(key: Any) -> Any:
    """Return an index, or a list of them, counted from `FIRST_UNDRAWN`; or None if it is of the usual kind."""
    if is_index(key):
        return int(key) - FIRST_UNDRAWN if int(key) >= FIRST_UNDRAWN else None
    if not isinstance(key, list | np.ndarray) or (rows := np.asarray(key)).dtype.kind not in "iu" or not rows.size:
        return None
    return rows - FIRST_UNDRAWN if rows.min() >= FIRST_UNDRAWN else None
