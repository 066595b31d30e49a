"""How long each row of a column is, found with as little reading as can be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Array, Indices
from stoker.columns.nulls import refuse
from stoker.columns.schema import Batch, dense_shape
from stoker.columns.shapes import shapes_in
from stoker.engine.builder import is_skippable
from stoker.engine.options import Workers
from stoker.engine.scan import scan
from stoker.order.rules import narrowed
from stoker.support.search import Fault, find_faults
from stoker.views.columns import Cast, Select, select
from stoker.views.combine import Concat
from stoker.views.leaf import Leaf
from stoker.views.listed import Listed
from stoker.views.mix import Mix
from stoker.views.request import Request
from stoker.views.subsets import Part, Take
from stoker.views.view import View


class Lengths:
    """Reads each stored row once, however often it is drawn.

    With `skip_errors`, a row that cannot be read counts as one item, so that it fails again in its turn.
    """

    def __init__(self, column: str, skip_errors: int, workers: Workers) -> None:
        self._column, self._skip_errors, self._workers = column, skip_errors, workers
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
        """Return the shapes as they are under the views `above`, which are highest first and keep the rows."""
        if not view.varies:
            name = (*(outer.original for outer in above), view)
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
        read = partial(_shapes_or_faults if self._skip_errors else _shapes, self._column)
        found, good, bad = [np.zeros((0, 1), np.uint16)], 0, 0
        try:
            for shapes, faults in scan(view, read, workers=self._workers, label=f"Lengths of {self._column}"):
                good, bad = good + len(shapes) - len(faults), bad + len(faults)
                # Where no row at all can be read, the fault is not the rows'.
                if not good and bad > self._skip_errors:
                    raise faults[0].error
                self._noted(np.delete(shapes, [fault.places.start for fault in faults], axis=0))
                found.append(narrowed(shapes))
        except Exception as error:
            error.add_note(f"while finding the lengths of column {self._column!r}")
            raise
        return _joined(found)

    def _stored(self, view: View) -> Indices | None:
        """Return the lengths, where a schema or an index has them."""
        if view.schema is not None and (shape := dense_shape(view.schema[self._column])):
            return self._noted(np.broadcast_to(np.array(shape), (view.count, len(shape))))
        if isinstance(view, Leaf) and view.schema and view.schema[self._column].shape:
            lengths = view.lengths(self._column)
            return None if lengths is None else self._noted(lengths[:, None])
        if type(view) not in (Select, Cast, Take, Part, Listed, Concat):
            return None
        parts = [part for child in view.children if (part := self._stored(child)) is not None]
        if len(parts) < len(view.children):
            return None
        return parts[0][view.source_rows(np.arange(view.count))] if isinstance(view, Take) else _joined(parts)


def _shapes(name: str, view: View, request: Request, bounds: Sequence[int]) -> Iterator[tuple[Indices, list[Fault]]]:
    def measured(batch: Batch, own: Request) -> tuple[Indices, list[Fault]]:
        require_columns([name], batch)
        return shapes_in(name, refuse(batch, partial(view.describe, own), to_pad=True)[name]), []

    found = map(measured, view.batches(request, bounds), request.split(bounds))
    return iter(list(found)) if view.reads_runs else found


def _shapes_or_faults(
    name: str, view: View, request: Request, bounds: Sequence[int]
) -> Iterator[tuple[Indices, list[Fault]]]:
    """Return what `_shapes` does, with a row that cannot be read counted as one item.

    It reads now, as it needs the windows.
    """

    def measured(own: Request) -> tuple[Indices, list[Fault]]:
        parts: dict[int, Indices] = {}

        def attempt(places: range) -> None:
            parts[places.start] = next(_shapes(name, view, own.slice(places.start, places.stop), [0, len(places)]))[0]

        faults = list(find_faults(len(own.rows), attempt, is_fault=_fails_on_every_rank))
        parts |= {fault.places.start: np.ones((1, 1), np.int64) for fault in faults}
        return _joined([parts[start] for start in sorted(parts)]), faults

    return iter(list(map(measured, request.split(bounds))))


def _fails_on_every_rank(error: Exception) -> bool:
    """Say whether an error is the data's own.

    Another rank might read a row that the system or the network refused here, and would then plan other batches.
    """
    is_passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None)
    return is_skippable(error) and not is_passing


def _joined(parts: Sequence[Array]) -> Array:
    """Join the shapes of several parts.

    A part that has fewer axes than another, such as a bad row, counts as 1 on the rest.
    """
    axes = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, axes - part.shape[1])), constant_values=1) for part in parts])


def _beneath(above: tuple[View, ...], view: View) -> View:
    for outer in reversed(above):
        view = outer.over([view])
    return view
