"""Decoded rows, held in memory so that each block is read once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import islice, pairwise
from typing import Any, TypeAlias

import numpy as np

from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.schema import Batch, Schema, schema_of
from stoker.engine.stores import DenseStore, Store, store_for
from stoker.order.spans import Spans
from stoker.runner.job import Job
from stoker.storage.files import Extent
from stoker.storage.remote.reading import current
from stoker.support.meter import Meter
from stoker.support.search import find_faults
from stoker.views.layout import leaves
from stoker.views.leaf import Leaf
from stoker.views.request import Context, Request
from stoker.views.view import View

Load: TypeAlias = Callable[[Meter], None]

# Loads are large enough to keep a disk's queue full, and many enough to share among threads.
_LEAST_LOAD_BYTES, _MOST_LOAD_BYTES, _LOADS = 1 << 20, 4 << 20, 8
# The search of a block that fails stops at so many faults, and leaves its other rows to fail in their turn.
_MOST_FAULTS = 16


class LoadJob(Job):
    """Fills a part of a window."""

    clocked = False

    def __init__(self, load: Load) -> None:
        super().__init__(batches=0)
        self._load: Load | None = load

    def work(self) -> None:
        load, self._load = self._load, None
        assert load is not None
        self.meter.enter("read", "a window")
        load(self.meter)
        self.meter.needed = 0  # it is counted when rows are taken from the window


class Window:
    """What some rows of a dataset are made from: for each view that is worth holding, its `rows`.

    It is filled by running every one of its loads, in any order and on any threads.
    """

    def __init__(self, rows: Mapping[View, Any], loads: Iterable[Load]) -> None:
        self.rows, self._waiting = rows, deque(loads)
        self._started: list[LoadJob] = []

    @staticmethod
    def in_memory(
        root: View,
        spans: Spans,
        allocate: Allocate = np.empty,
        scratch: Allocate = np.empty,
        dropped: Callable[[], bool] = bool,
        finds_damage: bool = False,
    ) -> "Window":
        """Return an empty window. A load that waits for an object store gives up once `dropped()`."""
        wanted = needed_rows(root, spans).items()
        rows = {view: LoadedRows(view, own, allocate, scratch, finds_damage) for view, own in wanted}
        pieces = [(held, *cut) for view, held in rows.items() for cut in pairwise(load_cuts(view, held.spans))]
        loads: list[Load] = [partial(LoadedRows.load, *piece) for piece in pieces]
        if any(leaf.remote for view in rows for leaf in leaves(view)):
            from stoker.storage.remote.ahead import Prefetcher

            ahead = Prefetcher([partial(LoadedRows.extents, *piece) for piece in pieces], dropped)
            loads = [partial(ahead.run, step, load) for step, load in enumerate(loads)]
        return Window(rows, loads)

    def next_load(self) -> LoadJob | None:
        if not self._waiting:
            return None
        self._started.append(LoadJob(self._waiting.popleft()))
        return self._started[-1]

    def take_loads(self) -> list[LoadJob]:
        """Return the loads that have not been accounted for yet."""
        started, self._started = self._started, []
        return started

    def fill(self) -> None:
        """Run every load in the caller's thread."""
        while self._waiting:
            self._waiting.popleft()(Meter())

    @property
    def is_full(self) -> bool:
        return not self._waiting and all(load.done for load in self._started)


def by_view(windows: Iterable[Window]) -> dict[object, list[Any]]:
    held: dict[object, list[Any]] = {}
    for window in windows:
        for view, rows in window.rows.items():
            held.setdefault(view, []).append(rows)
    return held


def needed_rows(root: View, spans: Spans) -> dict[View, Spans]:
    """Return the rows that these are made from, of each view that a window would hold."""
    needed: dict[View, list[Spans]] = {}
    for view, part in _worth_holding(root, spans):
        needed.setdefault(view, []).append(part)
    return {view: Spans.chain(parts).merged() for view, parts in needed.items()}


def _worth_holding(view: View, spans: Spans) -> Iterator[tuple[View, Spans]]:
    """Yield the highest views that can be held, less those that are in memory already."""
    if not view.holdable:
        for child, part in view.below(spans):
            yield from _worth_holding(child, part)
    elif len(spans) and any(leaf.access != "memory" for leaf in leaves(view)):
        yield view, spans


def load_cuts(view: View, spans: Spans) -> list[int]:
    """Return the positions at which one load ends and the next begins, which are on the edges of blocks."""
    blocks, count, row_bytes = view.blocks, len(spans), view.blocks.total / view.count
    size = min(max(count * row_bytes / _LOADS, _LEAST_LOAD_BYTES), _MOST_LOAD_BYTES)
    marks = np.arange(0, count, max(int(size / max(row_bytes, 8)), 1), dtype=np.int64)
    edges = spans.count_below(blocks.edges[blocks.holding(spans.rows_at(marks, 0, count))])
    return [*dict.fromkeys(edges.tolist()), count]


def _extents(view: View, spans: Spans) -> Iterator[Extent]:
    if isinstance(view, Leaf):
        yield from view.extents(spans.rows()) if view.remote and len(spans) else ()
    else:
        for child, part in view.below(spans):
            yield from _extents(child, part)


class LoadedRows:
    """One view's rows in a window. Rows that could not be loaded are left out, so that they fail in their turn.

    With `finds_damage`, a block that fails is searched once, and the rows of one that fails throughout are then refused
    without another read. Only a trusted source is relied on to say in an error when it concerns just one row.
    """

    def __init__(self, view: View, spans: Spans, allocate: Allocate, scratch: Allocate, finds_damage: bool) -> None:
        self._view, self.spans, self._allocate, self._scratch = view, spans, allocate, scratch
        sources = leaves(view)
        self._row_bytes = view.blocks.total / view.count
        self._chunked = any(leaf.access == "chunked" for leaf in sources)
        self._finds_damage = finds_damage and all(leaf.is_trusted for leaf in sources)
        self._stores: dict[str, Store] | None = None
        self._left_out: Array | None = None
        self._damaged: list[tuple[range, Exception]] = []
        self._stacked: set[str] = set()
        self._lock = threading.Lock()

    def extents(self, first: int, last: int) -> Iterator[Extent]:
        return _extents(self._view, self.spans.cut(first, last))

    def load(self, first: int, last: int, meter: Meter) -> None:
        """Load some positions. Raise only a store's failure, or one that will not happen again and so would be lost."""
        try:
            self._load(range(first, last), meter)
        except BaseException:
            self._leave_out(range(first, last))
            raise

    def _load(self, positions: range, meter: Meter) -> None:
        if (failure := self._failure(positions, meter)) is None:
            return
        rows = self.spans.rows(positions.start, positions.stop)
        edges = [0, *(np.flatnonzero(np.diff(self._view.blocks.holding(rows))) + 1).tolist(), len(rows)]
        blocks = (positions[low:high] for low, high in pairwise(edges))
        if not (failed := [block for block in blocks if self._failure(block, meter) is not None]):
            failure.add_note(f"reading the blocks from {self._view.locate(int(rows[0]))}")
            raise failure
        for block in failed:
            self._leave_out(self._salvage(block, meter) if self._finds_damage else block)

    def _salvage(self, block: range, meter: Meter) -> range:
        """Load the good rows of a block, and return those that are left unsearched."""

        def attempt(places: range) -> None:
            self._read(block[places.start : places.stop], meter)

        search = find_faults(len(block), attempt, is_fault=lambda error: not current().failure, whole_ranges=True)
        faults = list(islice(search, _MOST_FAULTS))
        for places, error in faults:
            self._leave_out(bad := block[places.start : places.stop])
            if len(bad) > 1:
                self._damaged.append((bad, error.with_traceback(None)))
        return block[faults[-1].places.stop :] if len(faults) == _MOST_FAULTS else block[:0]

    def _failure(self, positions: range, meter: Meter) -> Exception | None:
        try:
            self._read(positions, meter)
        except Exception as error:
            if current().failure:  # it has been tried again already
                raise
            return error
        return None

    def _read(self, positions: range, meter: Meter) -> None:
        first, last = positions.start, positions.stop
        request = Request.of(self.spans.rows(first, last), Context(allocate=self._scratch, meter=meter, explains=False))
        if self._view.schema is not None:
            stores = self._stores_for(self._view.schema)
            request.out = {name: s.array[first:last] for name, s in stores.items() if isinstance(s, DenseStore)}
        piece = self._view.read(request)
        stores = self._stores_for(schema_of(piece))
        self._stacked |= request.stacked
        if not (piece.keys() == stores.keys() and all(store.put(first, piece[name]) for name, store in stores.items())):
            self._leave_out(positions)

    def _stores_for(self, schema: Schema) -> dict[str, Store]:
        with self._lock:
            if self._stores is None:
                count = len(self.spans)
                size = int(count * self._row_bytes)
                self._stores = {name: store_for(field, count, size, self._allocate) for name, field in schema.items()}
            return self._stores

    def _leave_out(self, positions: range) -> None:
        with self._lock:
            if self._left_out is None:
                self._left_out = np.zeros(len(self.spans), bool)
        self._left_out[positions.start : positions.stop] = True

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

    def refuse_damaged(self, request: Request) -> None:
        for damaged, error in self._damaged:
            positions = self.spans.find(request.rows)[0]
            if (hit := (positions >= damaged.start) & (positions < damaged.stop)).any():
                if request.damaged is not None:
                    request.damaged.update((row, _anew(error)) for row in request.ids[hit].tolist())
                raise _anew(error)


def _anew(error: Exception) -> Exception:
    """Return a copy of an error, which can take a traceback and notes of its own."""
    other = copy(error)
    other.__cause__, other.__notes__ = error.__cause__, list(getattr(error, "__notes__", ()))
    return other
