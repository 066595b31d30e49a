"""Mixing blocks that are too large for a window, and too many for the disk.

A lane's blocks are laid end to end in strands, one for each stratum of the data, and every window takes the next piece
of each strand. So only one block a strand need be on the disk. Each strand starts at a point of its own and wraps
round, so that the strands do not all need a new block at once, nor all stand at the same depth in sorted files.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from stoker.order.arrangements import Spill
from stoker.order.blocks import Blocks
from stoker.order.keys import Indices, key, permuted
from stoker.order.spans import Spans
from stoker.order.windows import Deck


class _Lane:
    """`spans` are the lane's blocks in the order of their dealing, and `sizes` their bytes."""

    def __init__(self, spans: Spans, sizes: Indices, strands: int, room: int, lane_key: int) -> None:
        # A strand decodes its first block twice, so it needs two, unless the disk has room for the whole lane.
        strands = len(sizes) if 2 * len(sizes) <= 3 * strands else max(min(strands, len(sizes) // 2), 1)
        stored, total = np.argsort(spans.starts), int(sizes.sum())
        owners = np.empty(len(sizes), np.int64)
        owners[stored] = (np.cumsum(sizes[stored]) - sizes[stored] // 2 - 1) // -(-total // strands)
        order = np.argsort(owners, kind="stable")
        self._spans = Spans(spans.starts[order], spans.stops[order])
        self._laid = Blocks(self._spans.offsets, sizes[order], sizes[order])
        firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
        self._sizes = np.add.reduceat(sizes[order], firsts)
        self._before = np.cumsum(self._sizes) - self._sizes
        self.windows, count = -(-total // room), len(firsts)
        self._phases = permuted(0, count, count, lane_key) * self.windows // count

    def _edges(self, strand: int | slice, pieces: Indices) -> Indices:
        """Return where some pieces of a strand begin, or one piece of every strand."""
        whole, odd = np.divmod(self._sizes[strand], self.windows)
        return self._laid.position_at(self._before[strand] + whole * pieces + odd * pieces // self.windows)

    def counts(self) -> Indices:
        """Return the number of rows in each window."""
        counts, pieces = np.zeros(self.windows, np.int64), np.arange(self.windows + 1)
        for strand, phase in enumerate(self._phases.tolist()):
            counts += np.roll(np.diff(self._edges(strand, pieces)), -phase)
        return counts

    def positions(self, window: int) -> Spans:
        pieces = (self._phases + window) % self.windows
        starts, stops = (self._edges(slice(None), pieces + end).tolist() for end in (0, 1))
        return Spans.chain(
            [self._spans.cut(*piece) for piece in zip(starts, stops, strict=True) if piece[0] < piece[1]]
        )


class Strands(Deck):
    """One epoch. Whole blocks are dealt into lanes as in any deck, and only a lane's windows are made otherwise."""

    def __init__(
        self, blocks: Blocks, memory: int, lanes: int, cuts: Sequence[int], epoch_key: int, spill: Spill
    ) -> None:
        super().__init__(blocks, memory, max(len(blocks) // lanes, 1), cuts, epoch_key, spill)
        self._strands, self._room = spill.strands, max(memory - spill.strands * blocks.overlap, memory // 2, 1)
        self._lanes: dict[int, tuple[_Lane, list[int]]] = {}

    def _window_edges(self, start: int, stop: int) -> list[int]:
        spans = self._spans.cut(start, stop)
        sizes = np.maximum(np.diff(self._dealt.bytes_before(spans.offsets + start)), 1)
        lane = _Lane(spans, sizes, self._strands, self._room, key(self._key, "strands", start))
        ends: list[int] = (start + np.cumsum(lane.counts())).tolist()
        self._lanes[start] = lane, ends
        return list(dict.fromkeys([start, *ends]))

    def _positions(self, window: range) -> Spans:
        lane, ends = self._lanes[self._cuts[bisect_right(self._cuts, window.start) - 1]]
        return lane.positions(bisect_left(ends, window.stop))
