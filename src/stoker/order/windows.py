"""Dealing blocks into a sequence, and cutting it into lanes and windows."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from stoker import _kernels
from stoker.order.arrangements import Arrangement, Spill, WindowSpec
from stoker.order.blocks import Blocks
from stoker.order.keys import Indices, key, permuted
from stoker.order.spans import Spans
from stoker.support.lru import LRU


def lane_edge(count: int, lanes: int, lane: int) -> int:
    """Return where a lane begins, when `count` rows are cut into equal lanes. The first ones take the odd rows."""
    return lane * (count // lanes) + min(lane, count % lanes)


def blocks_in_window(blocks: Blocks, memory: int, lanes: int) -> int:
    windows = lanes * max(-(-blocks.total // (lanes * memory)), 1)
    return max((len(blocks) + windows // 2) // windows, 1)


def window_edges(blocks: Blocks, start: int, stop: int, memory: int) -> list[int]:
    """Cut positions into near-equal windows, each of at most `memory` bytes or of one block that cannot stream."""
    inner = blocks.edges[blocks.edges.searchsorted(start, "right") : blocks.edges.searchsorted(stop, "left")]
    edges = np.concatenate([[start], inner, [stop]])
    before = blocks.bytes_before(edges)
    if blocks.streams and len(large := np.flatnonzero(np.diff(before) > memory)):
        pieces = [edges]
        for at in large.tolist():
            count, size = int(edges[at + 1] - edges[at]), int(before[at + 1] - before[at])
            parts = -(-count // max(memory * count // size, 1))
            pieces.append(edges[at] + np.array([count * part // parts for part in range(1, parts)], np.int64))
        edges = np.sort(np.concatenate(pieces))
        before = blocks.bytes_before(edges)
    end, at, chosen = len(edges) - 1, 0, [start]
    while at < end:
        left = int(before[end] - before[at])
        if left <= memory:
            at = end
        else:
            even = before.searchsorted(before[at] + left // -(-left // memory), "left")
            fitting = before.searchsorted(before[at] + memory, "right") - 1
            at = max(int(min(even, fitting)), at + 1)
        chosen.append(int(edges[at]))
    return chosen


def deal(count: int, strata: int, dealing: int) -> Indices:
    """Return an order for blocks that goes round `strata` stretches of them, taking one of each at random."""
    stretch = np.arange(count) * strata // count
    mixed = np.argsort(stretch * count + permuted(0, count, count, key(dealing, "blocks")))
    turn = np.arange(count) - np.searchsorted(stretch, stretch)
    return mixed[np.argsort(turn * strata + permuted(0, strata, strata, key(dealing, "strata"))[stretch])]


class Deck(Arrangement):
    """One epoch in block mode.

    The blocks are dealt by so many `strata`, that sequence is cut at `cuts` and each stretch into windows, and the
    rows of each window are permuted.
    """

    def __init__(
        self, blocks: Blocks, memory: int, strata: int, cuts: Sequence[int], epoch_key: int, spill: Spill | None = None
    ) -> None:
        super().__init__(blocks.count, memory)
        order = deal(len(blocks), strata, epoch_key)
        self._spans = Spans(blocks.edges[order], blocks.edges[order + 1])
        self._dealt = Blocks(self._spans.offsets, blocks.sizes[order], blocks.costs[order], None, blocks.streams)
        self._rows, self._key, self._spill = blocks.rows, epoch_key, spill
        self._cuts = [0, *cuts, blocks.count]
        self._windows: dict[int, list[int]] = {}
        self._recent = LRU[range, Spans](2 * len(self._cuts))

    def _window_edges(self, start: int, stop: int) -> list[int]:
        """Cut a stretch of places into windows."""
        return window_edges(self._dealt, start, stop, self._memory)

    def _positions(self, window: range) -> Spans:
        """Return the positions among the blocks that a window holds."""
        return self._spans.cut(window.start, window.stop)

    def _window(self, place: int) -> range:
        stretch = bisect_right(self._cuts, place) - 1
        if stretch not in self._windows:
            self._windows[stretch] = self._window_edges(*self._cuts[stretch : stretch + 2])
        edges = self._windows[stretch]
        at = bisect_right(edges, place)
        return range(edges[at - 1], edges[at])

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        while start < stop:
            window = self._window(start)
            span = range(start, min(stop, window.stop))
            yield WindowSpec(span, partial(self._contents, window), memory=self._memory, spill=self._spill)
            start = window.stop

    def rows(self, places: Indices) -> Indices:
        left = places
        while len(left):
            window = self._window(int(left[0]))
            count = left.searchsorted(window.stop)
            inside, left = left[:count], left[count:]
            inside -= window.start
            _kernels.permute(inside, len(window), key(self._key, "window", window.start))
            self._recent.get_or_make(window, partial(self._positions, window)).rows_at(inside, 0, len(window))
        return places if self._rows is None else self._rows[places]

    def dealt_rows(self) -> Indices:
        """Return the rows as they lie before they are cut into lanes, which does not depend on the cuts."""
        return self._spans.rows() if self._rows is None else self._rows[self._spans.rows()]

    def _contents(self, window: range) -> Spans:
        spans = self._positions(window)
        return spans.merged() if self._rows is None else Spans.of_rows(self._rows[spans.rows()])


def places_of_lanes(count: int, cuts: Sequence[tuple[int, int]], wanted: Sequence[int]) -> list[Spans]:
    """Return the places in the deck that each wanted lane goes through.

    A cut is a position in the epoch and a number of lanes: what was left there was joined and cut again.
    Position p, counted from the last cut, is taken from lane `p % lanes`.
    """
    row, lanes = cuts[-1]
    left = places_left(count, cuts[:-1], row)
    return [left.cut(lane_edge(len(left), lanes, lane), lane_edge(len(left), lanes, lane + 1)) for lane in wanted]


def places_left(count: int, cuts: Sequence[tuple[int, int]], row: int) -> Spans:
    """Return the places that have not been taken at a position, in rising order. No span runs on into another lane."""
    left = Spans.between(0 if cuts else row, count)
    for (began, lanes), (ended, _) in pairwise([*cuts, (row, 0)]):
        lane = np.arange(lanes + 1)
        edges = lane * (len(left) // lanes) + np.minimum(lane, len(left) % lanes)
        left = left.picked(Spans(edges[:-1] - (lane[:-1] - (ended - began)) // lanes, edges[1:]))
    return left
