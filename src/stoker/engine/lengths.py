"""How long each row of some columns is, found with as little reading as can be."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic

import numpy as np

from stoker.arguments import require_columns
from stoker.collate.fitting import Describe
from stoker.collate.given_lengths import OneColumn, refuse_invalid, ticks_in
from stoker.columns.arrays import Array, Indices
from stoker.columns.nulls import refuse
from stoker.columns.schema import Batch, Column, dense_shape
from stoker.columns.shapes import shapes_in
from stoker.engine.builder import is_skippable
from stoker.engine.options import Workers
from stoker.engine.scan import scan
from stoker.errors import DataError
from stoker.messages import listing
from stoker.order.joint_budget import combined
from stoker.order.rules import narrowed
from stoker.support.search import Fault, find_faults
from stoker.views.columns import Cast, Select, select
from stoker.views.combine import Concat
from stoker.views.given_lengths import are_numbers, numbers_in
from stoker.views.leaf import Leaf
from stoker.views.listed import Listed
from stoker.views.mix import Mix
from stoker.views.request import Request
from stoker.views.subsets import Part, Take
from stoker.views.view import View

log = logging.getLogger("stoker")
_LONG_SECONDS = 5.0
# Returns the shape of each row of the column that has a name.
Measure = Callable[[str, Column, Describe], Indices]


class HoldsNumbers(DataError):
    """A column that was taken for sequences holds numbers."""


class _Unfit(ValueError):
    """A column that was taken for numbers holds something else."""


def _of_sequences(name: str, column: Column, describe: Describe) -> Indices:
    if are_numbers(column):
        raise HoldsNumbers(f"column {name!r} has a number in each row, and here needs sequences; name a column of them")
    return shapes_in(name, column)


def _of_numbers(objection: str, name: str, column: Column, describe: Describe) -> Indices:
    if not are_numbers(column):
        raise _Unfit(objection)
    refuse_invalid(name, ticks := ticks_in(column), describe)
    return ticks[:, None]


class Lengths:
    """Reads each stored row once, however often it is drawn.

    With `skip_errors`, a row that cannot be read counts as one item, so that it fails again in its turn.
    Shapes are kept as `[rows, columns, axes]`.
    """

    def __init__(self, columns: str | tuple[str, ...], skip_errors: int, workers: Workers) -> None:
        self._columns = (columns,) if isinstance(columns, str) else columns
        self._skip_errors, self._workers = skip_errors, workers
        self._named = f"column{'s' * (len(self._columns) > 1)} {listing(map(repr, self._columns))}"
        self._has_advised = False
        self._measure_column: Measure = _of_sequences
        self._known: dict[tuple[View, ...], Array] = {}
        # Up to two of the sizes that each axis of each column has been seen with.
        self._sizes: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)

    def of(self, view: View) -> Array:
        """Return each row's size on the first axis in which rows differ, such as T in `[80, T]`.

        The sizes of several columns are `combined`.
        """
        shapes = self._shapes(view)
        uneven = [place for place in np.ndindex(shapes.shape[1:]) if len(self._sizes[place]) > 1]
        axes = [min((axis for own, axis in uneven if own == at), default=0) for at in range(len(self._columns))]
        return combined(shapes[:, range(len(axes)), axes].T)

    def _noted(self, shapes: Indices, column: int) -> Indices:
        for axis, sizes in enumerate(shapes.T if len(shapes) else ()):
            if len(self._sizes[column, axis]) < 2:
                self._sizes[column, axis] |= {int(sizes.min()), int(sizes.max())}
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
        view = select(_beneath(above, view), self._columns)
        stored = [narrowed(own) for at in range(len(self._columns)) if (own := self._stored(view, at)) is not None]
        return _side_by_side(stored) if len(stored) == len(self._columns) else self._scanned(view)

    def _scanned(self, view: View) -> Array:
        read = partial(_shapes_or_faults if self._skip_errors else _shapes, self._measure_column, self._columns)
        found, good, bad = [np.zeros((0, len(self._columns), 1), np.uint16)], 0, 0
        began = monotonic()
        try:
            for shapes, faults in scan(view, read, workers=self._workers, label=f"Lengths of {listing(self._columns)}"):
                good, bad = good + len(shapes) - len(faults), bad + len(faults)
                # Where no row at all can be read, the fault is not the rows'.
                if not good and bad > self._skip_errors:
                    raise faults[0].error
                sound = np.delete(shapes, [fault.places.start for fault in faults], axis=0)
                for at in range(len(self._columns)):
                    self._noted(sound[:, at], at)
                found.append(narrowed(shapes))
                self._advise(monotonic() - began, good + bad, view.count)
        except Exception as error:
            error.add_note(f"while finding the lengths of {self._named}")
            raise
        return _joined(found)

    def _advise(self, seconds: float, done: int, rows: int) -> None:
        """Say once how a long scan can be avoided."""
        if seconds > _LONG_SECONDS and not self._has_advised:
            self._has_advised = True
            log.warning(
                f"Finding the lengths of {self._named} has taken {seconds:.0f} s for {done:,} of {rows:,} rows. Each "
                "rank reads them all, and runs their maps, at every start. To avoid that, prepare them once with "
                "data.cache(folder), batch them on the fly with data.stream(), or give ByLength a stored column of "
                "their lengths"
            )

    def _stored(self, view: View, at: int) -> Indices | None:
        """Return the shapes in one of the columns, where a schema or an index has them."""
        name = self._columns[at]
        if view.schema is not None and (shape := dense_shape(view.schema[name])):
            return self._noted(np.broadcast_to(np.array(shape), (view.count, len(shape))), at)
        if isinstance(view, Leaf) and view.schema and view.schema[name].shape:
            lengths = view.lengths(name)
            return None if lengths is None else self._noted(lengths[:, None], at)
        if type(view) not in (Select, Cast, Take, Part, Listed, Concat):
            return None
        parts = [part for child in view.children if (part := self._stored(child, at)) is not None]
        if len(parts) < len(view.children):
            return None
        return parts[0][view.source_rows(np.arange(view.count))] if isinstance(view, Take) else _joined(parts)


class GivenLengths(Lengths):
    """Lengths that a column holds as numbers. They are read from below the steps that decode the rows."""

    def __init__(self, fitting: OneColumn, skip_errors: int, workers: Workers) -> None:
        super().__init__(fitting.column, skip_errors, workers)
        self._measure_column = partial(_of_numbers, fitting.objection)

    def _measure(self, view: View, above: tuple[View, ...]) -> Array:
        return self._scanned(select(_beneath(above, view), self._columns))

    def _scanned(self, view: View) -> Array:
        return super()._scanned(numbers_in(view, self._columns[0]) or view)


def _shapes(
    measure: Measure, names: Sequence[str], view: View, request: Request, bounds: Sequence[int]
) -> Iterator[tuple[Indices, list[Fault]]]:
    def measured(batch: Batch, own: Request) -> tuple[Indices, list[Fault]]:
        require_columns(names, batch)
        batch = refuse(batch, describe := partial(view.describe, own), to_pad=True)
        return _side_by_side([measure(name, batch[name], describe) for name in names]), []

    found = map(measured, view.batches(request, bounds), request.split(bounds))
    return iter(list(found)) if view.reads_runs else found


def _shapes_or_faults(
    measure: Measure, names: Sequence[str], view: View, request: Request, bounds: Sequence[int]
) -> Iterator[tuple[Indices, list[Fault]]]:
    """Return what `_shapes` does, with a row that cannot be read counted as one item.

    It reads now, as it needs the windows.
    """

    def measured(own: Request) -> tuple[Indices, list[Fault]]:
        parts: dict[int, Indices] = {}

        def attempt(places: range) -> None:
            part = own.slice(places.start, places.stop)
            parts[places.start] = next(_shapes(measure, names, view, part, [0, len(places)]))[0]

        faults = list(find_faults(len(own.rows), attempt, is_fault=_fails_on_every_rank))
        parts |= {fault.places.start: np.ones((1, len(names), 1), np.int64) for fault in faults}
        return _joined([parts[start] for start in sorted(parts)]), faults

    return iter(list(map(measured, request.split(bounds))))


def _fails_on_every_rank(error: Exception) -> bool:
    """Say whether an error is the data's own.

    Another rank might read a row that the system or the network refused here, and would then plan other batches.
    """
    if isinstance(error, DataError | _Unfit):
        return not isinstance(error, HoldsNumbers | _Unfit)
    is_passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None)
    return is_skippable(error) and not is_passing


def _joined(parts: Sequence[Array]) -> Array:
    return np.concatenate(_with_equal_axes(parts))


def _side_by_side(columns: Sequence[Array]) -> Array:
    return np.stack(_with_equal_axes(columns), axis=1)


def _with_equal_axes(parts: Sequence[Array]) -> list[Array]:
    """Return shapes in which a part that has fewer axes than another, such as a bad row, counts as 1 on the rest."""
    axes = max(part.shape[-1] for part in parts)
    return [
        np.concatenate([part, np.ones((*part.shape[:-1], axes - part.shape[-1]), part.dtype)], axis=-1)
        for part in parts
    ]


def _beneath(above: tuple[View, ...], view: View) -> View:
    for outer in reversed(above):
        view = outer.over([view])
    return view
