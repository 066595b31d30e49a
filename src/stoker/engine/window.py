"""Decoded rows, held in memory so that each block is read once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.schema import Batch, Schema, schema_of
from stoker.engine.stores import DenseStore, Store, store_for
from stoker.order.spans import Spans
from stoker.storage.files import Extent
from stoker.storage.remote.reading import current
from stoker.support.meter import Meter
from stoker.views.leaf import Leaf
from stoker.views.request import Context, Request
from stoker.views.view import View

# Loads are large enough to keep a disk's queue full, and many enough to share among threads.
_LEAST_LOAD_BYTES, _MOST_LOAD_BYTES, _LOADS = 1 << 20, 4 << 20, 8


class Window:
    """What some rows of a dataset are made from.

    It is filled by running every one of `loads`, in any order and on any threads. A load that waits for an object
    store gives up once `dropped()`, and the window is then of no use.
    """

    def __init__(
        self, root: View, spans: Spans, allocate: Allocate, scratch: Allocate, dropped: Callable[[], bool] = bool
    ) -> None:
        needed: dict[View, list[Spans]] = {}
        for view, part in _worth_holding(root, spans):
            needed.setdefault(view, []).append(part)
        self.shelves = {
            view: Shelf(view, Spans.chain(parts).merged(), allocate, scratch) for view, parts in needed.items()
        }
        pieces = [(shelf, *piece) for shelf in self.shelves.values() for piece in pairwise(shelf.cuts())]
        self.loads: deque[Callable[[Meter], None]] = deque(partial(Shelf.load, *piece) for piece in pieces)
        if any(shelf.remote for shelf in self.shelves.values()):
            from stoker.storage.remote.ahead import Ahead

            ahead = Ahead([partial(Shelf.extents, *piece) for piece in pieces], dropped)
            self.loads = deque(partial(ahead.run, step, load) for step, load in enumerate(self.loads))


def by_view(windows: Iterable[Window]) -> dict[object, list["Shelf"]]:
    shelves: dict[object, list[Shelf]] = {}
    for window in windows:
        for view, shelf in window.shelves.items():
            shelves.setdefault(view, []).append(shelf)
    return shelves


def _worth_holding(view: View, spans: Spans) -> Iterator[tuple[View, Spans]]:
    """The highest views that can be held, less those that are in memory already."""
    if not view.holdable:
        for child, part in view.below(spans):
            yield from _worth_holding(child, part)
    elif len(spans) and any(isinstance(leaf, Leaf) and leaf.access != "memory" for leaf in view.walk()):
        yield view, spans


def _extents(view: View, spans: Spans) -> Iterator[Extent]:
    if isinstance(view, Leaf):
        yield from view.extents(spans.rows()) if view.remote and len(spans) else ()
    else:
        for child, part in view.below(spans):
            yield from _extents(child, part)


class Shelf:
    """One view's rows in a window. Rows that could not be loaded are left out, so that they fail in their turn."""

    def __init__(self, view: View, spans: Spans, allocate: Allocate, scratch: Allocate) -> None:
        self._view, self.spans, self._allocate, self._scratch = view, spans, allocate, scratch
        self._row_bytes = view.blocks.total / view.count
        self._chunked = any(isinstance(leaf, Leaf) and leaf.access == "chunked" for leaf in view.walk())
        self.remote = any(isinstance(leaf, Leaf) and leaf.remote for leaf in view.walk())
        self._stores: dict[str, Store] | None = None
        self._left_out: Array | None = None
        self._stacked: set[str] = set()
        self._lock = threading.Lock()

    def cuts(self) -> list[int]:
        """Where one load ends and the next begins: on block edges."""
        spans, blocks, count = self.spans, self._view.blocks, len(self.spans)
        size = min(max(count * self._row_bytes / _LOADS, _LEAST_LOAD_BYTES), _MOST_LOAD_BYTES)
        marks = np.arange(0, count, max(int(size / max(self._row_bytes, 8)), 1), dtype=np.int64)
        edges = spans.count_below(blocks.edges[blocks.holding(spans.rows_at(marks, 0, count))])
        return [*dict.fromkeys(edges.tolist()), count]

    def extents(self, first: int, last: int) -> Iterator[Extent]:
        return _extents(self._view, self.spans.cut(first, last))

    def load(self, first: int, last: int, meter: Meter) -> None:
        """Raises only a store's failure, or one that will not happen again and so would be lost."""
        try:
            self._load(first, last, meter)
        except BaseException:
            self._leave_out(first, last)
            raise

    def _load(self, first: int, last: int, meter: Meter) -> None:
        failure = self._try(first, last, meter)
        if failure is None:
            return
        owners = self._view.blocks.holding(self.spans.rows(first, last))
        blocks = pairwise([first, *(np.flatnonzero(np.diff(owners)) + first + 1).tolist(), last])
        failed = [block for block in blocks if self._try(*block, meter) is not None]
        if not failed:
            failure.add_note(f"reading the blocks from {self._view.locate(int(self.spans.rows(first, first + 1)[0]))}")
            raise failure
        for block in failed:
            self._leave_out(*block)

    def _try(self, first: int, last: int, meter: Meter) -> Exception | None:
        request = Request.of(self.spans.rows(first, last), Context(allocate=self._scratch, meter=meter, explains=False))
        if self._view.schema is not None:
            stores = self._stores_for(self._view.schema)
            request.out = {name: s.array[first:last] for name, s in stores.items() if isinstance(s, DenseStore)}
        try:
            piece = self._view.read(request)
        except Exception as error:
            if current().failure:  # it has been tried again already
                raise
            return error
        stores = self._stores_for(schema_of(piece))
        self._stacked |= request.stacked
        if not (piece.keys() == stores.keys() and all(store.put(first, piece[name]) for name, store in stores.items())):
            self._leave_out(first, last)
        return None

    def _stores_for(self, schema: Schema) -> dict[str, Store]:
        with self._lock:
            if self._stores is None:
                count = len(self.spans)
                size = int(count * self._row_bytes)
                self._stores = {name: store_for(field, count, size, self._allocate) for name, field in schema.items()}
            return self._stores

    def _leave_out(self, first: int, last: int) -> None:
        with self._lock:
            if self._left_out is None:
                self._left_out = np.zeros(len(self.spans), bool)
        self._left_out[first:last] = True

    def find(self, rows: Indices) -> tuple[Indices, int]:
        positions, missed = self.spans.find(rows)
        if self._left_out is None:
            return positions, missed
        positions[self._left_out[positions]] = -1
        return positions, int((positions < 0).sum())

    def take(self, positions: Indices, request: Request) -> Batch:
        meter = request.context.meter
        meter.enter("read", "a window")
        request.stacked |= self._stacked
        meter.needed += len(positions) * self._row_bytes * self._chunked
        return {name: store.take(name, positions, request) for name, store in (self._stores or {}).items()}
