"""How long each row of a column is, found with as little reading as can be."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Array, Indices
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, dense_shape, field_of
from stoker.engine.scan import scan
from stoker.errors import DataError
from stoker.order.rules import narrowed
from stoker.views.columns import Cast, Select, select
from stoker.views.combine import Concat
from stoker.views.leaf import Leaf
from stoker.views.listed import Listed
from stoker.views.mix import Mix
from stoker.views.request import Request
from stoker.views.subsets import Part, Take
from stoker.views.view import View


def shapes_in(name: str, column: Column | Sequence[Any]) -> Indices:
    """Return a matrix with the shape of each row. Rows that are not arrays have just a length."""
    if isinstance(column, Ragged):
        rest = np.array(field_of(column).shape[1:], np.int64)
        return np.column_stack([column.lengths, np.tile(rest, (len(column), 1))])
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return np.tile(column.shape[1:], (len(column), 1))
    if len(axes := {getattr(row, "ndim", 1) for row in column}) == 1 and axes.pop() > 1:
        return np.array([row.shape for row in column], np.int64)
    try:
        return np.fromiter(map(len, column), np.int64, len(column))[:, None]
    except TypeError:
        raise DataError(
            f"column {name!r} has a row that is no sequence, so it has no length; name a column of sequences, "
            "and replace its nulls with fill_null"
        ) from None


class Lengths:
    """Reads each stored row once, however often it is drawn.

    With `skip_errors`, a row that cannot be read counts as one item, so that it fails again in its turn.
    """

    def __init__(self, column: str, skip_errors: int, skippable: Callable[[Exception], bool]) -> None:
        self._column, self._skip_errors, self._skippable = column, skip_errors, skippable
        self._good = self._bad = 0
        self._known: dict[tuple[View, ...], Array] = {}
        # Up to two of the sizes that each axis has been seen with.
        self._sizes: defaultdict[int, set[int]] = defaultdict(set)

    def of(self, view: View) -> Array:
        """Return each row's size on the first axis in which rows differ, such as T in `[80, T]`."""
        shapes = self._shapes(view)
        axis = next((axis for axis in range(shapes.shape[1]) if len(self._sizes[axis]) > 1), 0)
        return np.ascontiguousarray(shapes[:, axis])

    def _noted(self, shapes: Indices) -> Indices:
        for axis, sizes in enumerate(shapes.T if len(shapes) else ()):
            if len(self._sizes[axis]) < 2:
                self._sizes[axis] |= {int(sizes.min()), int(sizes.max())}
        return shapes

    def _shapes(self, view: View, above: tuple[View, ...] = ()) -> Array:
        """`above` lie above the view, highest first, and keep its rows."""
        if not view.varies:
            name = (*(view.original for view in above), view)
            if name not in self._known:
                self._known[name] = self._measure(view, above)
            return self._known[name]
        if view.keeps_rows:
            return self._shapes(view.children[0], (*above, view))
        if isinstance(view, Mix):
            parts = [(at, self._shapes(part, above)[rows]) for part, at, rows in view.origins(np.arange(view.count))]
            found = _joined([shapes for _, shapes in parts])
            shapes = np.empty_like(found)
            shapes[np.concatenate([at for at, _ in parts])] = found
            return shapes
        if isinstance(view, Take):
            return self._shapes(view.child, above)[view.source_rows(np.arange(view.count))]
        if isinstance(view, Concat):
            return _joined([self._shapes(part, above) for part in view.children])
        # Held to this epoch's rows, which a scan would else draw again.
        view = view.over(view.children)
        view.varies = False
        return self._scanned(_beneath(above, view))

    def _measure(self, view: View, above: tuple[View, ...]) -> Array:
        view = select(_beneath(above, view), (self._column,))
        stored = self._stored(view)
        return self._scanned(view) if stored is None else narrowed(stored)

    def _scanned(self, view: View) -> Array:
        return _joined([np.zeros((0, 1), np.uint16), *map(narrowed, scan(view, None, self._read))])

    def _stored(self, view: View) -> Indices | None:
        """The lengths, where a schema or an index has them."""
        if view.schema is not None and (shape := dense_shape(view.schema[self._column])):
            return self._noted(np.broadcast_to(np.array(shape), (view.count, len(shape))))
        if isinstance(view, Leaf) and view.schema and view.schema[self._column].shape:
            if not hasattr(view.source, "lengths"):
                return None
            lengths = np.asarray(view.source.lengths(self._column), np.int64)
            if lengths.shape != (view.count,) or (lengths < 0).any():
                raise DataError(f"{view}.lengths must give a length for each of its {view.count:,} rows")
            return self._noted(lengths[:, None])
        if type(view) not in (Select, Cast, Take, Part, Listed, Concat):
            return None
        parts = [part for child in view.children if (part := self._stored(child)) is not None]
        if len(parts) < len(view.children):
            return None
        return parts[0][view.source_rows(np.arange(view.count))] if isinstance(view, Take) else _joined(parts)

    def _read(self, view: View, request: Request) -> Iterator[Indices]:
        try:
            batch = view.read_whole(request, to_pad=True)
            require_columns([self._column], batch)
            yield self._noted(shapes_in(self._column, batch[self._column]))
            self._good += 1
        except Exception as error:
            hopeless = not self._good and self._bad > self._skip_errors
            # Another rank might read that row, and would then plan other batches.
            passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None)
            if not self._skip_errors or hopeless or passing or not self._skippable(error):
                error.add_note(f"while finding the lengths of column {self._column!r}")
                raise
            if len(request.rows) == 1:
                self._bad += 1
                yield np.ones((1, 1), np.int64)
                return
            for half in np.array_split(np.arange(len(request.rows)), 2):
                yield from self._read(view, request.part(half))


def _joined(parts: Sequence[Array]) -> Array:
    """A part that has fewer axes than another, such as a bad row, counts as 1 on the rest."""
    axes = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, axes - part.shape[1])), constant_values=1) for part in parts])


def _beneath(above: tuple[View, ...], view: View) -> View:
    for view in reversed(above):
        view = view.over([view])
    return view
