"""One view's rows in a window: loading them, finding the bad ones, and taking some."""

import threading
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from stoker.columns.arrays import Array, Indices, runs_of
from stoker.columns.schema import Batch, Schema, schema_of
from stoker.engine.overflow import Allowance
from stoker.engine.reading import Steps
from stoker.engine.scratch import FULL
from stoker.engine.spill import SpilledBlock
from stoker.engine.stores import Stores
from stoker.order.spans import Spans
from stoker.storage.remote.reading import current
from stoker.support.meter import Meter
from stoker.support.search import find_faults
from stoker.views.combine import Concat
from stoker.views.layout import leaves
from stoker.views.leaf import Leaf
from stoker.views.request import Context, Request
from stoker.views.tiles import Tiles
from stoker.views.view import View

# The search of a block that fails stops at so many faults, and leaves its other rows to fail in their turn.
_MOST_FAULTS = 16


class LoadedRows:
    """One view's rows in a window. Rows that could not be loaded are left out, so that they fail in their turn.

    With `finds_damage`, a block that fails is searched once, and the rows of one that fails throughout are then refused
    without another read. Only a trusted source is relied on to say in an error when it concerns just one row.
    """

    def __init__(self, view: View, spans: Spans, allowance: Allowance, context: Context, finds_damage: bool) -> None:
        self._view, self.spans, self._allowance, self._context = view, spans, allowance, context
        self._steps = Steps(view, allowance.planned)
        sources = leaves(view)
        self._row_bytes = view.blocks.total / view.count
        self._decoded_row_bytes = _decoded_bytes(view) / view.count
        self._finds_damage = finds_damage and all(leaf.is_trusted for leaf in sources)
        self._stores: Stores | None = None
        self._left_out: Array | None = None
        self._damaged: list[tuple[range, Exception]] = []
        self._stacked: set[str] = set()
        self._lock = threading.Lock()

    def load(self, positions: range, spilled: Mapping[int, SpilledBlock], meter: Meter) -> None:
        """Load some positions, from the disk where their blocks are `spilled`.

        Raise only a failure of a store or of the disk, or one that will not happen again and so would be lost.
        """
        try:
            for left in self._from_disk(positions, spilled, meter) if spilled else [positions]:
                self._load(left, meter)
        except BaseException:
            self._leave_out(positions)
            raise

    def _from_disk(self, positions: range, spilled: Mapping[int, SpilledBlock], meter: Meter) -> list[range]:
        """Load the positions that the disk holds, and return the others."""
        context, rows = replace(self._context, meter=meter), self.spans.rows(positions.start, positions.stop)
        numbers, left = self._view.blocks.holding(rows), list[range]()
        for low, high in runs_of(numbers):
            if block := spilled.get(int(numbers[low])):
                block.fill(context)
                request = Request.of(rows[low : low + int(rows[low:high].searchsorted(block.filled_to))], context)
                for count, piece in block.read(request):
                    self._put(positions[low : low + count], piece, request)
                    low += count
            if low < high:
                # Neighbouring blocks that are not on the disk are read together.
                first = left.pop().start if left and left[-1].stop == positions[low] else positions[low]
                left.append(range(first, positions.start + high))
        return left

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
            # A store's request has been tried again already.
            if current().failure or getattr(error, "errno", None) in FULL:
                raise
            return error
        return None

    def _read(self, positions: range, meter: Meter) -> None:
        context, schema = replace(self._context, meter=meter), self._view.schema
        stores = None if schema is None else self._stores_for(schema)
        # A source that decodes straight into the window needs no memory of its own.
        in_place = stores is not None and stores.has_only_arrays and isinstance(self._view, Leaf | Tiles)
        for step in [positions] if in_place else self._steps.over(self.spans, positions):
            request = Request.of(self.spans.rows(step.start, step.stop), context)
            if stores is not None:
                request.out, request.lent = stores.arrays(step), stores.copied
            self._put(step, self._steps.measured(self._view.read(request), len(step)), request)

    def _put(self, positions: range, piece: Batch, request: Request) -> None:
        self._stacked |= request.stacked
        if not (self._stores or self._stores_for(self._view.schema or schema_of(piece))).put(positions.start, piece):
            self._leave_out(positions)

    def _stores_for(self, schema: Schema) -> Stores:
        with self._lock:
            if self._stores is None:
                self._stores = Stores(schema, len(self.spans), int(len(self.spans) * self._row_bytes), self._allowance)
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
        meter.needed += len(positions) * self._decoded_row_bytes
        return self._stores.take(positions, request) if self._stores else {}

    def arrays(self) -> Mapping[str, Array] | None:
        return self._stores.lent() if self._stores else None

    def refuse_damaged(self, request: Request) -> None:
        for damaged, error in self._damaged:
            positions = self.spans.find(request.rows)[0]
            if (hit := (positions >= damaged.start) & (positions < damaged.stop)).any():
                if request.damaged is not None:
                    request.damaged.update((row, _anew(error)) for row in request.ids[hit].tolist())
                raise _anew(error)


def _decoded_bytes(view: View) -> float:
    """Return what a view's rows take as their sources decode them, which may be more than a window holds of them."""
    if isinstance(view, Leaf):
        return view.blocks.total * (view.access == "chunked")
    below = view.count if isinstance(view, Concat) else view.children[0].count
    return sum(map(_decoded_bytes, view.children)) * view.count / max(below, 1)


def _anew(error: Exception) -> Exception:
    """Return a copy of an error, which can take a traceback and notes of its own."""
    other = copy(error)
    other.__cause__, other.__notes__ = error.__cause__, list(getattr(error, "__notes__", ()))
    return other
