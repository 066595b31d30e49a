"""Which views a window holds, and in what portions their rows are read."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from stoker.columns.batch import size_of
from stoker.columns.schema import OBJECT_BYTES, Batch, dense_shape
from stoker.order.spans import Spans
from stoker.storage.files import Extent
from stoker.views.layout import leaves
from stoker.views.leaf import Leaf
from stoker.views.tiles import Box, Tiles
from stoker.views.view import View

# Loads are large enough to keep a disk's queue full, and many enough to share among threads.
_LEAST_LOAD_BYTES, _MOST_LOAD_BYTES, _LOADS = 1 << 20, 4 << 20, 8
_STEP_BYTES, _COLUMN_BYTES, _MOST_STEP_BYTES = 8 << 20, 256 << 10, 32 << 20
# Rows whose size is only estimated are first read so few at a time, and then so many times more.
_FIRST_ROWS, _GROWTH = 64, 16


def held_views(view: View) -> set[View]:
    """Return the highest views that a window can hold."""
    return {view} if view.holdable else set().union(*map(held_views, view.children))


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


def extents(view: View, spans: Spans, box: Box | None = None) -> Iterator[Extent]:
    """Yield the remote bytes that some rows need, or one box in each of them."""
    if isinstance(view, Leaf):
        if view.remote and len(spans):
            yield from view.extents(spans.rows() if box is None else box.in_rows(spans.rows()))
    elif isinstance(view, Tiles):
        for rows, inner in view.boxes(spans):
            yield from extents(view.child, rows, inner)
    else:
        for child, part in view.below(spans):
            yield from extents(child, part, box)


def load_cuts(view: View, spans: Spans, entered: Collection[int] = ()) -> list[int]:
    """Return the positions at which one load ends and the next begins.

    They are on the edges of blocks, except in those whose numbers are among `entered`.
    """
    blocks, count, row_bytes = view.blocks, len(spans), view.blocks.total / view.count
    size = min(max(count * row_bytes / _LOADS, _LEAST_LOAD_BYTES), _at_least_for_columns(view, _MOST_LOAD_BYTES))
    marks = np.arange(0, count, max(int(size / max(row_bytes, 8)), 1), dtype=np.int64)
    owners = blocks.holding(spans.rows_at(marks.copy(), 0, count))
    if blocks.streams and owners[0] == owners[-1] and count * row_bytes >= 2 * _MOST_STEP_BYTES and not entered:
        # The loads share the one block's decoder, and store what it has given while it goes on.
        return [*range(0, count, Steps(view, count * row_bytes).rows_of_full_step), count]
    edges = np.where(np.isin(owners, list(entered)), marks, spans.count_below(blocks.edges[owners]))
    return [*dict.fromkeys(edges.tolist()), count]


def _at_least_for_columns(view: View, size: int) -> int:
    """Return a size for one read, which is larger where each column would otherwise get too little for its calls."""
    columns = sum(len(leaf.schema or ()) for leaf in leaves(view))
    return min(max(size, _COLUMN_BYTES * columns), _MOST_STEP_BYTES)


class Steps:
    """Cuts a read into steps of bounded memory, going by the size that its rows have turned out to have.

    A step is a small part of the `window` that it is for, in bytes.
    """

    def __init__(self, view: View, window: float) -> None:
        self._blocks, schema = view.blocks, view.schema or {}
        self._bytes = min(_at_least_for_columns(view, _STEP_BYTES), max(window / _LOADS, _LEAST_LOAD_BYTES))
        self._estimate = self._seen = max(view.blocks.total / view.count, 1)
        self._is_known = bool(schema) and all(dense_shape(field) is not None for field in schema.values())
        self._rows = (
            self._fitting(self._estimate) if self._is_known else min(self._fitting(self._estimate), _FIRST_ROWS)
        )
        # A decoder can lend its memory only for rows of one block.
        self._ends_with_blocks = view.blocks.streams and view.blocks.typical >= _LEAST_LOAD_BYTES
        self._is_cheap_to_cut = view.blocks.streams or not view.blocks.costs.any()

    @property
    def rows_of_full_step(self) -> int:
        return self._fitting(self._estimate)

    def _fitting(self, row_bytes: float) -> int:
        return max(int(self._bytes / row_bytes), 1)

    def over(self, spans: Spans, positions: range) -> Iterator[range]:
        """Yield consecutive parts of some positions. A block that would be decoded again is not cut."""
        start, stop = positions.start, positions.stop
        while start < stop:
            end = start + -((start - stop) // max(round((stop - start) / self._rows), 1))
            if self._ends_with_blocks:
                block = self._blocks.holding(spans.at(np.array([start])))
                end = min(int(spans.count_below(self._blocks.edges[block + 1])[0]), end)
            elif end < stop and not self._is_cheap_to_cut:
                block = self._blocks.holding(spans.at(np.array([end - 1])))
                end = min(int(spans.count_below(self._blocks.edges[block + 1])[0]), stop)
            yield range(start, end)
            start = end

    def measured(self, piece: Batch, rows: int) -> Batch:
        """Take note of what a step has read, and return it."""
        if not self._is_known:
            # Large rows are forgotten only slowly, as they tend to come in runs.
            self._seen = max(sum(map(bytes_of, piece.values())) / rows, 0.9 * self._seen, self._estimate)
            self._rows = min(self._fitting(self._seen), max(self._rows, rows * _GROWTH))
        return piece


def bytes_of(column: Any) -> int:
    """Return a column's size. Strings are all counted, since a sample would miss a few that are very long."""
    if isinstance(column, list) and column and isinstance(column[0], str | bytes | None):
        try:
            return sum(map(len, filter(None, column))) + OBJECT_BYTES * len(column)
        except TypeError:
            pass
    return size_of(column)
