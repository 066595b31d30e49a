"""Runs of consecutive rows as rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.nulls import refuse
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECTS, Batch, Column, Field, dense_shape
from stoker.columns.sparse import Sparse
from stoker.order.blocks import WASTE, Blocks
from stoker.order.keys import key
from stoker.order.spans import Spans
from stoker.order.starts import Starts
from stoker.support.lazy import cached_property
from stoker.support.meter import Meter
from stoker.views.request import Request
from stoker.views.view import View

# The most that is decoded of a block that streams, to get its first rows.
_STREAMED_BYTES = 8 << 20
# Blocks that are joined to more than this would mix poorly, so fewer are, and a larger share is decoded twice.
_LARGE_BYTES, _MOST_WASTE = 2 << 20, 0.45


def unbroken(view: View, across_files: bool) -> Indices:
    """Return the edges of the stretches of rows that a window may not leave."""
    breaks = view.gaps if across_files else np.union1d(view.gaps, view.seams)
    return np.union1d(breaks, [0, view.count]).astype(np.int64)


class Sliding(View):
    """Each stretch of the child that has no gap gives rows of its own. Windows hold the child's rows, once each.

    `steps` are the places in a window that are taken, if not all are. A lone integer gives a column no new axis.
    """

    holdable = False

    def __init__(
        self, child: View, size: int, stride: int, across_files: bool, steps: tuple[int, ...] | int | None = None
    ) -> None:
        self.starts, self.across_files = Starts(unbroken(child, across_files), size, stride), across_files
        self.offsets, stride = self.starts.offsets, self.starts.stride
        self._stops_at_files = not across_files and bool(len(np.setdiff1d(child.seams, child.gaps)))
        super().__init__(int(self.offsets[-1]), [child])
        self.child, self.size, self.stride, self.steps = child, size, stride, steps
        self._taken = size if steps is None else np.size(steps)
        self.recipe = (size, stride, "within files") if self._stops_at_files else (size, stride)
        self.recipe += () if steps is None else (steps,)
        self.schema = child.schema
        if child.schema is not None and not isinstance(steps, int):
            self.schema = {
                name: OBJECTS if dense_shape(field) is None else Field(field.dtype, (self._taken, *field.shape))
                for name, field in child.schema.items()
            }

    def of(self, child: View) -> "Sliding":
        """Return the same windows over another series."""
        return Sliding(child, self.size, self.stride, self.across_files, self.steps)

    def _inner(self, request: Request) -> Request:
        steps = np.arange(self.size if len(request.rows) else 0) if self.steps is None else np.ravel(self.steps)
        rows = (self.starts.at(request.rows)[:, None] + steps).ravel()
        return Request(rows, request.context, (request.ids[:, None] * self.size + steps).ravel(), request.path)

    @contextmanager
    def _counting_once(self, meter: Meter) -> Iterator[None]:
        """Adjust the count of needed bytes. A stored row counts as needed once, however many windows it is in."""
        needed = meter.needed
        yield
        meter.needed = needed + (meter.needed - needed) * min(self.stride / self._taken, 1)

    def _read(self, request: Request) -> Batch:
        with self._counting_once(request.context.meter):
            return self._as_windows(self.child.read(inner := self._inner(request)), inner)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        inner, edges = self._inner(request), [bound * self._taken for bound in bounds]
        with self._counting_once(request.context.meter):
            return map(self._as_windows, self.child.batches(inner, edges), inner.split(edges))

    def _as_windows(self, batch: Batch, inner: Request) -> Batch:
        if isinstance(self.steps, int):
            return batch
        uneven = {name: column for name, column in batch.items() if isinstance(column, Ragged)}
        batch |= refuse(uneven, partial(self.child.describe, inner))
        return {name: self._folded(column) for name, column in batch.items()}

    def _folded(self, column: Column) -> Column:
        size = self._taken
        if isinstance(column, np.ndarray):
            return column.reshape(len(column) // size, size, *column.shape[1:])
        if isinstance(column, Sparse):
            return [column[at : at + size].to_scipy() for at in range(0, len(column), size)]
        items: list[Any] = list(column)
        return [items[at : at + size] for at in range(0, len(items), size)]

    def pruned(self, wanted: frozenset[str]) -> View:
        pruned = self.of(self.child.pruned(wanted))
        # A column that is left out may be the one with the gaps or the seams.
        same = np.array_equal(pruned.child.gaps, self.child.gaps) and np.array_equal(pruned.offsets, self.offsets)
        return pruned if same else self

    def locate(self, row: int) -> str:
        return f"the {self.size} rows from {self.child.locate(int(self.starts.at(np.array([row]))[0]))}"

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        inner = self.offsets[spans.find(self.offsets)[0] >= 0]
        positions = np.union1d(spans.offsets, spans.count_below(inner))
        firsts = spans.rows_at(positions[:-1].copy(), 0, len(spans))
        lasts = firsts + np.diff(positions) - 1
        taken = Spans.between(0, self.size) if self.steps is None else Spans.of_rows(np.ravel(self.steps))
        stretches, found = Spans(self.starts.at(firsts), self.starts.at(lasts) + 1), Spans.between(0, 0)
        for start, stop in zip(taken.starts.tolist(), taken.stops.tolist(), strict=True):
            if self.steps is None or stop - start >= self.stride:
                own = Spans(stretches.starts + start, stretches.stops - 1 + stop)
            else:  # these steps leave out rows between one window and the next
                own = Spans((anchors := self.starts.at(spans.rows())) + start, anchors + stop)
            found = Spans.chain([found, own]).merged()
        yield self.child, found

    @cached_property
    def gaps(self) -> Indices:
        return self.offsets if len(self.child.gaps) or self._stops_at_files else self.offsets[:0]

    @cached_property
    def seams(self) -> Indices:
        return self.offsets[:0]

    @cached_property
    def overlaps(self) -> bool:
        return self.stride < self.size or self.child.overlaps

    @cached_property
    def blocks(self) -> Blocks:
        """A block's last rows reach into the next, so enough are joined to make that a small share."""
        inner = self.child.blocks
        if self.count and inner.rows is None:
            blocks = inner.thinned(self.starts.before(inner.edges))
        else:
            blocks = inner.subset(self.starts.at(np.arange(self.count)))
        if not len(blocks):
            return blocks
        joined, reach = 1, max(self.size - self.stride, 0)
        if len(blocks) > 1 and inner.rows is None:
            lasts = self.starts.at(blocks.edges[1:-1] - 1)
            beyond = np.maximum(lasts + self.size - inner.edges[inner.holding(lasts) + 1], 0) * len(inner) / inner.count
            extra = np.ceil(beyond) if inner.costs.any() else beyond
            if inner.streams:
                extra = np.minimum(extra, beyond + _STREAMED_BYTES * len(inner) / int(inner.costs.sum()))
            overhang = np.rint(extra * 1024).mean() / 1024
            joined = max(math.ceil(overhang / WASTE), 1)
            if not self.has_old_blocks:
                joined = min(joined, max(math.ceil(overhang / _MOST_WASTE), _LARGE_BYTES // inner.typical, 1))
        starts = np.arange(0, len(blocks), joined)
        reach = reach if self.steps is None else int(np.ptp(self.steps)) * (self.stride < self.size)
        overlap = reach * (inner.total // inner.count)
        sizes = (
            np.add.reduceat(blocks.sizes, starts)
            * (self.stride if self.steps is None else min(self.stride, self._taken))
            + overlap
        )
        edges = np.append(blocks.edges[starts], self.count)
        return Blocks(edges, sizes, np.add.reduceat(blocks.costs, starts), blocks.rows, blocks.streams, overlap)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.child.fingerprint, "sliding", *self.recipe)
