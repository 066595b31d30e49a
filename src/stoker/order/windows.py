"""Dealing blocks into a sequence, and cutting it into lanes and windows."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from stoker import _kernels
from stoker.order.blocks import Blocks
from stoker.order.keys import Indices, key, permuted
from stoker.order.spans import Spans


def lane_edge(count: int, lanes: int, lane: int) -> int:
    """Where a lane begins, when `count` rows are cut into equal lanes. The first ones take the odd rows."""
    return lane * (count // lanes) + min(lane, count % lanes)


def blocks_in_window(blocks: Blocks, memory: int, lanes: int) -> int:
    windows = lanes * max(-(-blocks.total // (lanes * memory)), 1)
    return max((len(blocks) + windows // 2) // windows, 1)


def window_edges(blocks: Blocks, start: int, stop: int, memory: int) -> list[int]:
    """Cuts positions into near-equal windows, each of at most `memory` bytes or of one block that cannot stream."""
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
    """An order for blocks that goes round `strata` stretches of them, taking one of each at random."""
    stretch = np.arange(count) * strata // count
    mixed = np.argsort(stretch * count + permuted(0, count, count, key(dealing, "blocks")))
    turn = np.arange(count) - np.searchsorted(stretch, stretch)
    return mixed[np.argsort(turn * strata + permuted(0, strata, strata, key(dealing, "strata"))[stretch])]


class Deck:
    """One epoch in block mode: a row for each place from 0 to the number of rows.

    The blocks are dealt, that sequence is cut into lanes and each lane into windows, and the rows of each
    window are permuted.
    """

    def __init__(self, blocks: Blocks, memory: int, lanes: int, epoch_key: int) -> None:
        order = deal(len(blocks), blocks_in_window(blocks, memory, lanes), epoch_key)
        self._spans = Spans(blocks.edges[order], blocks.edges[order + 1])
        self._dealt = Blocks(self._spans.offsets, blocks.sizes[order], blocks.costs[order], None, blocks.streams)
        self._rows, self._memory, self._key = blocks.rows, memory, epoch_key
        self._lanes = [lane_edge(blocks.count, lanes, lane) for lane in range(lanes + 1)]
        self._windows: dict[int, list[int]] = {}

    def windows(self, start: int, stop: int) -> Iterator[tuple[range, range]]:
        """Each window that these places touch, and its share of them."""
        while start < stop:
            lane = bisect_right(self._lanes, start) - 1
            if lane not in self._windows:
                self._windows[lane] = window_edges(self._dealt, self._lanes[lane], self._lanes[lane + 1], self._memory)
            edges = self._windows[lane]
            at = bisect_right(edges, start)
            yield range(edges[at - 1], edges[at]), range(start, min(stop, edges[at]))
            start = edges[at]

    def rows(self, window: range, places: range) -> Indices:
        positions = np.arange(places.start - window.start, places.stop - window.start, dtype=np.int64)
        _kernels.permute(positions, len(window), key(self._key, "window", window.start))
        positions += window.start
        self._spans.rows_at(positions, window.start, window.stop)
        return positions if self._rows is None else self._rows[positions]

    def contents(self, window: range) -> Spans:
        spans = self._spans.cut(window.start, window.stop)
        return spans.merged() if self._rows is None else Spans.of_rows(self._rows[spans.rows()])


def places_of_lanes(count: int, cuts: Sequence[tuple[int, int]], wanted: Sequence[int]) -> list[Spans]:
    """The places in the deck that each wanted lane goes through.

    A cut is a position in the epoch and a number of lanes: what was left there was joined and cut again.
    Position p, counted from the last cut, is taken from lane `p % lanes`.
    """
    left = Spans.between(0, count)
    for (began, lanes), (ended, _) in pairwise(cuts):
        edges = [lane_edge(len(left), lanes, lane) for lane in range(lanes + 1)]
        taken = [len(range(lane, ended - began, lanes)) for lane in range(lanes)]
        left = Spans.chain([left.cut(edges[lane] + taken[lane], edges[lane + 1]) for lane in range(lanes)])
    lanes = cuts[-1][1]
    return [left.cut(lane_edge(len(left), lanes, lane), lane_edge(len(left), lanes, lane + 1)) for lane in wanted]
