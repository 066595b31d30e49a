"""The parts of a flow as the engine sees them: their orders, their plans, and the reading of one chunk."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.batch import size_of
from stoker.columns.schema import Batch
from stoker.delivery.base import Delivery
from stoker.engine.builder import Result
from stoker.engine.flows.state import PartState, Stretch
from stoker.order.arrangements import Arrangement, WindowSpec
from stoker.order.keys import key
from stoker.order.plans import Plan
from stoker.order.schedule import Drawing, Order
from stoker.order.shuffle import loaded_share, saved_share
from stoker.order.spans import Spans
from stoker.order.state import Position
from stoker.order.steps import Steps
from stoker.views.flow_mix import Part
from stoker.views.flows import Chunk, base_of, chunks
from stoker.views.layout import Arranged, arrange, choose_order
from stoker.views.request import Request
from stoker.views.stream import stream_in
from stoker.views.view import View

# A chunk is enough for a tokenizer to use every core, and little to wait for or to make again after a resume.
_CHUNK_BYTES, _FEWEST_ROWS, _MOST_ROWS, _STREAM_ROWS = 512 << 10, 16, 1024, 128
_NO_ROWS = np.zeros(0, np.int64)
EMPTY = Chunk({}, _NO_ROWS, _NO_ROWS)


class OrderedPart:
    """A part, and the order that its passes have. The orders of passes that a state has begun may be others."""

    def __init__(self, part: Part, order: Order, seed: int) -> None:
        self.name, self.weight, self.view = part
        self.base, self._order = base_of(part.view), order
        self.stream, self.seed = stream_in(self.base), key(seed, "part", part.name) if part.name else seed
        row_bytes = 1 if self.stream or not self.base.count else self.base.blocks.total // self.base.count
        row_bytes += part.view.all_fetched_row_bytes
        self.chunk_rows = min(max(_CHUNK_BYTES // max(row_bytes, 1), _FEWEST_ROWS), _MOST_ROWS)
        self.chunk_rows = _STREAM_ROWS if self.stream else self.chunk_rows
        self.shuffles = order.shuffle is not None
        self._orders = {(ordering := _ordering(order)): order}
        self._ordering = ordering

    def fresh(self, first_pass: int) -> PartState:
        """Return its state at the start of a pass."""
        if self.stream is None:
            return PartState(self.base.count, f"{self.base.fingerprint:016x}", self._ordering, first_pass, first_pass)
        reading = f"a stream with buffer={self.stream.buffer}" if self.shuffles else "a stream"
        return PartState(None, reading + " that splits itself" * self.stream.sharded, (), first_pass, first_pass)

    def order_for(self, ordering: tuple[Any, ...]) -> Order | None:
        """Return the order that a state names, or None if the data's blocks no longer give it."""
        if ordering not in self._orders and self._order.shuffle is not None:
            order = choose_order(self.base, loaded_share(self._order.shuffle, ordering[:-1]))
            self._orders[_ordering(order)] = order
        return self._orders.get(ordering)

    def arranged(self, stretch: Stretch) -> Arranged:
        order = self.order_for(stretch.ordering)
        assert order is not None
        drawing = Drawing(self.seed, stretch.pass_number, order.shuffle)
        return arrange(
            self.base, order, drawing.in_lanes(self.base.count, stretch.lanes) if order.mode == "blocks" else drawing
        )


def _ordering(order: Order) -> tuple[Any, ...]:
    if order.shuffle is None:
        return ()
    return (
        *saved_share(order.shuffle),
        f"{key(order.mode, order.memory, order.digest) if order.mode == 'blocks' else 0:x}",
    )


class ChunkPlan(Plan):
    """Rising stretches of one pass, with a step for each chunk. `offset` is added to the rows."""

    def __init__(self, arranged: Arranged, stretches: Sequence[Stretch], chunk_rows: int, offset: int) -> None:
        self._arrangement: Arrangement = arranged.arrangement
        self._stretches, self._starts, self._offset = stretches, [stretch.start for stretch in stretches], offset
        self._sizes = [chunk_rows if one.used is None else one.stop - one.start for one in stretches]
        counts = (max(-((one.start - one.stop) // size), 1) for one, size in zip(stretches, self._sizes, strict=True))
        self._firsts = [0, *accumulate(counts)]
        super().__init__(Position(stretches[0].pass_number), Steps(self._firsts[-1], 0, 1, 1, False))
        specs = self._arrangement.windows_for(stretches[0].start, stretches[-1].stop)
        needed = [
            spec._replace(span=span, part=spec.part or arranged.view) for spec in specs if (span := self._steps(spec))
        ]
        self.windows, self.most_windows = (
            sorted(needed, key=lambda spec: spec.span.start),
            self._arrangement.most_windows,
        )

    def _steps(self, spec: WindowSpec) -> range:
        """Return the steps that have some of a window's places."""
        (first, has_first), (last, _) = self._step_at(spec.span[0]), self._step_at(spec.span[-1])
        return range(first + (not has_first), last + 1)

    def _step_at(self, place: int) -> tuple[int, bool]:
        """Return the last step that begins at or before a place, and whether it has that place."""
        at = bisect_right(self._starts, place) - 1
        start, stop = self._stretches[at].start, self._stretches[at].stop
        return self._firsts[at] + (max(min(place, stop - 1), start) - start) // self._sizes[at], place < stop

    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        edges = []
        for step in range(first, last):
            at = bisect_right(self._firsts, step) - 1
            start = self._starts[at] + (step - self._firsts[at]) * self._sizes[at]
            edges.append((start, min(start + self._sizes[at], self._stretches[at].stop)))
        starts, stops = np.array(edges, np.int64).T
        places = Spans(starts, stops).rows() if (stops > starts).any() else _NO_ROWS
        rows = self._arrangement.rows(places) + self._offset if len(places) else places
        return rows, [0, *accumulate((stops - starts).tolist())]


class AllParts(View):
    """The parts' trees under one root, so that they share workers. Part i has the rows from `i * stride`."""

    holdable = False

    def __init__(self, parts: Sequence[OrderedPart]) -> None:
        self.stride = max(1 << 44, *(part.view.count for part in parts))
        super().__init__(self.stride * len(parts), [part.view for part in parts])
        # Random draws follow a part's name, and not its place among the others.
        self._paths = [key(part.name) if part.name else 0 for part in parts]

    def _read(self, request: Request) -> Batch:
        return next(self.chunks(request, [0, len(request.rows)])).columns

    def chunks(self, request: Request, bounds: Sequence[int]) -> Iterator[Chunk]:
        """Return what the rows between each pair of bounds become. They are all of one part."""
        made: Iterator[Chunk] = iter(())
        if len(request.rows):
            part = int(request.rows[0]) // self.stride
            own = Request.of(request.rows - part * self.stride, request.context, request.damaged)
            own.path = self._paths[part]
            made = chunks(self.children[part], own, list(dict.fromkeys(bounds)))
        return (next(made) if low < high else EMPTY for low, high in pairwise(bounds))

    def locate(self, row: int) -> str:
        return self.children[row // self.stride].locate(row % self.stride)

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        for at, part in enumerate(self.children):
            if len(own := spans.within(at * self.stride, (at + 1) * self.stride)):
                yield part, own.shifted(-at * self.stride)


class ChunkCollator:
    """Makes chunks where a loader's collator makes batches."""

    function = None

    def results(
        self, view: View, request: Request, pieces: Array, bounds: Sequence[int], delivery: Delivery
    ) -> Iterator[Result]:
        assert isinstance(view, AllParts)
        return ((chunk, size_of(chunk.columns), ()) for chunk in view.chunks(request, bounds))

    def check(self, view: View, request: Request, pieces: Array) -> None:
        view.read(request)
