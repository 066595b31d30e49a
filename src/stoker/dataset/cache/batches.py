"""How a dataset is cut into batches and parts for `cache`, and what those batches become.

A batch stays within one shard, and its size follows from that shard alone. So the user's function is given the same
batches whichever other shards there are, and whoever calls it.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import nulls
from stoker.columns.arrays import Indices
from stoker.columns.schema import dense_bytes
from stoker.engine.options import Workers
from stoker.engine.scan import scan
from stoker.order.blocks import Blocks
from stoker.order.spans import Spans
from stoker.sources.protocol import file_starts_of
from stoker.support.lazy import cached_property
from stoker.views.flows import Chunk, FlatMap, base_of, chunks, flow_in
from stoker.views.leaf import Leaf
from stoker.views.request import Context, Request, Turns
from stoker.views.stream import stream_in
from stoker.views.user_code import UserCode
from stoker.views.view import View

# The keys of stored parts depend on all of these. The user's functions are given so many rows or bytes at most.
_USER_ROWS, _USER_BYTES = 1024, 64 << 20
_PLAIN_ROWS, _PLAIN_BYTES = 1 << 16, 4 << 20
# A shard is cut into so many parts, or into more if they would have over so many batches or rows.
_PARTS_A_SHARD, _PART_BATCHES, _PART_ROWS = 16, 64, 1 << 16


class Task(NamedTuple):
    """The rows of the base that make one part, and the size of their batches."""

    start: int
    stop: int
    size: int

    @property
    def batches(self) -> range:
        return range(self.start, self.stop, self.size)


class Batching:
    """A stream counts as one shard of one batch, since no other can be reached without pulling all before it."""

    def __init__(self, root: View) -> None:
        self.root, self.base = root, base_of(root)
        self.is_stream = stream_in(self.base) is not None
        # Whether each row is known to come from one row of the base.
        self.is_exact = not any(isinstance(view, FlatMap) for view in root.walk())
        # The arrays that say where its rows came from.
        self.origins = [] if root.numbering.has_length else ["first"] if self.is_exact else ["first", "last"]

    @cached_property
    def shards(self) -> Indices:
        """The first row of each shard, and then the number of rows."""
        if self.is_stream:
            return np.array([0, _USER_ROWS])
        seams = self.base.seams
        files = sum(len(file_starts_of(view.source)) if isinstance(view, Leaf) else 1 for view in self.base.walk())
        # Rows that jump between the files are one shard, and so are files of one row each.
        edges = np.union1d(seams if len(seams) <= files else seams[:0], [0, self.base.count]).astype(np.int64)
        is_single = np.diff(edges) == 1
        return np.delete(edges, np.flatnonzero(is_single[:-1] & is_single[1:]) + 1)

    def _size(self, start: int, stop: int) -> int:
        """Return the size of a shard's batches. It is a power of two, so that it seldom moves with an estimate."""
        if self.is_stream:
            return _USER_ROWS
        row_bytes = max(_row_bytes(self.base, Spans.between(start, stop)), dense_bytes(self.base.schema or {}), 1)
        row_bytes += self.root.all_fetched_row_bytes
        if self.root.schema is None or self.origins:
            rows = min(_USER_BYTES // row_bytes, _USER_ROWS)
        else:
            rows = min(_PLAIN_BYTES // (row_bytes + 64), _PLAIN_ROWS)
        return 1 << (max(rows, 1).bit_length() - 1)

    def tasks(self) -> Iterator[Task]:
        for start, stop in zip(self.shards[:-1].tolist(), self.shards[1:].tolist(), strict=True):
            size = self._size(start, stop)
            step = size * min(-((start - stop) // (size * _PARTS_A_SHARD)), _PART_BATCHES, _PART_ROWS // size)
            yield from (Task(first, min(first + step, stop), size) for first in range(start, stop, step))

    def batch_of(self, row: int) -> Indices:
        """Return the rows of the batch that one row of the base is in."""
        shard = int(self.shards.searchsorted(row, "right")) - 1
        start, stop = self.shards[shard : shard + 2].tolist()
        first = row - (row - start) % (size := self._size(start, stop))
        return np.arange(first, min(first + size, stop))

    def run(self, rows: Indices) -> Chunk:
        """Return what one batch becomes, in this thread. A stream has only its first rows to give."""
        if not self.is_stream:
            return next(_chunks(self.root, Request.of(rows, Context(turns=Turns())), [0, len(rows)]))
        with closing(self._pulled(len(rows), workers=0)) as made:
            return next(made, (rows, Chunk({}, rows[:0], rows[:0])))[1]

    def made(self, tasks: Sequence[Task], workers: Workers) -> Generator[tuple[Indices, Chunk], None, None]:
        """Yield the first and last row of each batch of the tasks, and what it becomes."""
        if self.is_stream:
            yield from self._pulled(_USER_ROWS, workers)
            return
        starts = np.array([first for task in tasks for first in task.batches])
        stops = np.array([min(first + task.size, task.stop) for task in tasks for first in task.batches])
        yield from scan(_Batches(self.root, Spans(starts, stops)), _read_batches, 1, workers=workers)

    def _pulled(self, size: int, workers: Workers) -> Generator[tuple[Indices, Chunk], None, None]:
        yield from scan(self.base, partial(_read_stream, self.root), size, workers=workers)


def _row_bytes(view: View, spans: Spans) -> int:
    """Return the size that these rows have in the source where they are largest."""
    if not isinstance(view, Leaf):
        return max((_row_bytes(*below) for below in view.below(spans)), default=0) if view.children else 0
    if not len(spans):
        return 0
    return int((view.blocks.bytes_before(spans.stops) - view.blocks.bytes_before(spans.starts)).sum()) // len(spans)


def _chunks(root: View, request: Request, bounds: Sequence[int]) -> Iterator[Chunk]:
    """A cache sees every row, so it needs no probe to tell which columns are even only by chance."""
    if flow_in(root) is not None:
        return chunks(root, request, bounds)
    return map(partial(_whole, root), root.batches(request, bounds), request.split(bounds))


def _whole(root: View, columns: Any, request: Request) -> Chunk:
    return Chunk(nulls.refuse(columns, partial(root.describe, request)), request.rows, request.ids)


def _with_ends(root: View, request: Request, bounds: Sequence[int]) -> Iterator[tuple[Indices, Chunk]]:
    ends = (batch.rows[[0, -1]] for batch in request.split(bounds))
    return zip(ends, _chunks(root, request, bounds), strict=True)


def _read_stream(root: View, base: View, request: Request, bounds: Sequence[int]) -> Iterator[tuple[Indices, Chunk]]:
    return _with_ends(root, request, bounds)


class _Batches(UserCode):
    """Each of its rows is a whole batch of its child's, so that a scan can give batches of any sizes."""

    def __init__(self, child: View, spans: Spans) -> None:
        super().__init__(len(spans.starts), [child])
        self.spans = spans

    def chosen(self, numbers: Indices) -> Spans:
        return Spans(self.spans.starts[numbers], self.spans.stops[numbers])

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        yield self.children[0], self.chosen(spans.rows()).merged()

    def locate(self, row: int) -> str:
        return self.children[0].locate(int(self.spans.starts[row]))

    @cached_property
    def blocks(self) -> Blocks:
        inner, starts = self.children[0].blocks, self.spans.starts
        sizes = np.maximum(inner.bytes_before(self.spans.stops) - inner.bytes_before(starts), 1)
        # Batches that start in one block of the child stay together.
        holding = inner.holding(starts)
        firsts = np.flatnonzero(np.diff(holding, prepend=-1))
        edges, costs = np.append(firsts, self.count), inner.costs[holding[firsts]]
        return replace(inner, edges=edges, sizes=np.add.reduceat(sizes, firsts), costs=costs, rows=None)


def _read_batches(view: View, request: Request, bounds: Sequence[int]) -> Iterator[tuple[Indices, Chunk]]:
    assert isinstance(view, _Batches)
    spans = view.chosen(request.rows)
    return _with_ends(view.children[0], Request.of(spans.rows(), request.context), spans.offsets.tolist())
