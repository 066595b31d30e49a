"""A dataset's rows in units that are cheap to read whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.keys import Indices
from stoker.support.lazy import cached_property

VIRTUAL_BYTES = 64 << 10
# Virtual blocks grow past their usual size rather than outnumber this.
_MOST_VIRTUAL = 1 << 20
# The share of decoding that may be repeated because blocks do not end where chunks do.
WASTE = 0.1


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block i is the positions `edges[i]:edges[i + 1]`, and is never empty.

    `sizes` are the bytes that its rows take in memory, and `costs` the bytes that are decoded twice if it is
    read in two parts. A position is a row, unless `rows` maps one to the other. If it `streams`, a block that is
    read in consecutive parts is decoded only once. Any part of a block holds `overlap` bytes beyond its share.
    """

    edges: Indices
    sizes: Indices
    costs: Indices
    rows: Indices | None = None
    streams: bool = False
    overlap: int = 0
    # How many stretches of the data a window needs to draw from, if that is fewer than usual.
    strata: int | None = None

    @staticmethod
    def virtual(count: int, row_bytes: int) -> "Blocks":
        """Return blocks for data that can be read from any row."""
        step = max(VIRTUAL_BYTES // max(row_bytes, 1), -(-count // _MOST_VIRTUAL), 1)
        edges = np.append(np.arange(0, count, step, dtype=np.int64), count)
        return Blocks(edges, np.diff(edges) * row_bytes, np.zeros(len(edges) - 1, np.int64))

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def count(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def total(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def typical(self) -> int:
        """The size of the block that holds the middle byte, when they are sorted by size."""
        rising = np.sort(self.sizes)
        return max(int(rising[np.cumsum(rising).searchsorted(self.total // 2)]), 1)

    @cached_property
    def _before(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    def holding(self, positions: Indices) -> Indices:
        return np.searchsorted(self.edges, positions, "right") - 1

    def bytes_before(self, positions: Indices) -> Indices:
        block = np.minimum(self.holding(positions), len(self) - 1)
        share = (positions - self.edges[block]) / (self.edges[block + 1] - self.edges[block])
        before: Indices = self._before[block] + (self.sizes[block] * share).astype(np.int64)
        return before

    def position_at(self, offsets: Indices) -> Indices:
        """Return the position that so many bytes come before."""
        block = np.minimum(self._before.searchsorted(offsets, "right") - 1, len(self) - 1)
        share = (offsets - self._before[block]) / np.maximum(self.sizes[block], 1)
        positions: Indices = self.edges[block] + (np.diff(self.edges)[block] * share).astype(np.int64)
        return positions

    def split(self, parts: Indices) -> "Blocks":
        """Return these blocks, each cut into its number of near-equal parts, or into rows if it has fewer."""
        counts = np.diff(self.edges)
        parts = parts.clip(1, counts)
        owners = np.repeat(np.arange(len(self)), parts)
        turns = np.arange(len(owners)) - np.repeat(np.cumsum(parts) - parts, parts)
        whole, odd = np.divmod(counts[owners], parts[owners])
        edges = np.append(self.edges[owners] + turns * whole + np.minimum(turns, odd), self.count)
        own = np.maximum(self.sizes[owners] - self.overlap, 0) * (np.diff(edges) / counts[owners])
        return replace(self, edges=edges, sizes=np.ceil(own).astype(np.int64) + self.overlap, costs=self.costs[owners])

    def grown(self, row_bytes: int) -> "Blocks":
        """Return the same blocks with so many more bytes in each row, or fewer."""
        return replace(self, sizes=np.maximum(self.sizes + np.diff(self.edges) * row_bytes, 0))

    def subset(self, index: range | NDArray[Any]) -> "Blocks":
        """Return the blocks of the dataset whose row i is this one's row `index[i]`."""
        rows = None
        if isinstance(index, range) and index.step > 0 and self.rows is None:
            edges = np.clip(-((index.start - self.edges) // index.step), 0, len(index))
        else:
            positions = np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index
            if self.rows is not None:
                positions = np.argsort(self.rows)[positions]
            if (positions[1:] < positions[:-1]).any():
                rows = np.argsort(positions, kind="stable")
                positions = positions[rows]
            edges = np.searchsorted(positions, self.edges.astype(positions.dtype))
        return replace(self.thinned(edges), rows=rows)

    def thinned(self, edges: Indices) -> "Blocks":
        """Return the blocks of a subset that has `edges[i]` of its rows before block i, and then all of them."""
        counts = np.diff(edges)
        kept = counts > 0
        sizes = np.ceil(self.sizes * (counts / np.diff(self.edges))).astype(np.int64)
        return replace(self, edges=np.append(edges[:-1][kept], edges[-1]), sizes=sizes[kept], costs=self.costs[kept])


def one_after_another(parts: Sequence[Blocks]) -> Blocks:
    starts = np.cumsum([0, *(part.count for part in parts)])
    pairs = list(zip(parts, starts[:-1], strict=True))
    rows = None
    if any(part.rows is not None for part in parts):
        rows = np.concatenate([(np.arange(p.count) if p.rows is None else p.rows) + start for p, start in pairs])
    return Blocks(
        np.concatenate([*(part.edges[:-1] + start for part, start in pairs), starts[-1:]]),
        np.concatenate([part.sizes for part in parts]),
        np.concatenate([part.costs for part in parts]),
        rows,
        _all_stream(parts),
        max(part.overlap for part in parts),
        None if any(part.strata is None for part in parts) else max(part.strata or 0 for part in parts),
    )


def side_by_side(parts: Sequence[Blocks]) -> Blocks:
    """Return the smallest blocks that cut through few of the parts' own."""
    leader = max(parts, key=lambda part: (int(part.costs.sum()), part.total))
    if not leader.count:
        return leader
    aligned = [part for part in parts if _same_rows(part, leader)]
    strays = sum(part.total for part in parts if not _same_rows(part, leader))
    allowed = WASTE * sum(int(part.costs.sum()) for part in aligned)
    best = leader.edges[[0, -1]]
    for candidate in {part.edges.tobytes(): part.edges for part in aligned}.values():
        step = 1
        while len(edges := np.append(candidate[:-1:step], leader.count)) > len(best):
            if sum(_cost_of_cutting(part, edges[1:-1]) for part in aligned) <= allowed:
                best = edges
            step += -(-step // 4)
    sizes = sum(np.diff(part.bytes_before(best)) for part in aligned) + np.diff(best) * (strays // leader.count)
    costs = sum((part.costs[part.holding(best[:-1])] for part in aligned), np.zeros(len(sizes), np.int64))
    return Blocks(best, sizes, costs, leader.rows, _all_stream(parts), sum(part.overlap for part in parts))


def _all_stream(parts: Sequence[Blocks]) -> bool:
    chunked = [part for part in parts if part.costs.any()]
    return bool(chunked) and all(part.streams for part in chunked)


def _same_rows(first: Blocks, second: Blocks) -> bool:
    if first.rows is None or second.rows is None:
        return first.rows is second.rows
    return np.array_equal(first.rows, second.rows)


def _cost_of_cutting(part: Blocks, at: Indices) -> int:
    block = part.holding(at)
    return int(part.costs[block[part.edges[block] != at]].sum())
