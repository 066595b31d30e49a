"""The records of many files, by number."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.sources.tfrecord.framing import Shard
from stoker.storage.files import Extent, expecting

# Records are read about this much at a time, as the features that are not wanted may be nearly all of them.
_PIECE_BYTES = 4 << 20
_MOST_AHEAD_BYTES = 32 << 20


class Table:
    """Record i is the bytes `edges[i]:edges[i + 1]` of all the files laid end to end. Thread-safe."""

    def __init__(self, shards: Sequence[Shard], sizes: Sequence[Array]) -> None:
        self.shards = shards
        self.starts = offsets_of(np.array(list(map(len, sizes))))
        self.edges = np.zeros(self.starts[-1] + 1, np.int64)
        np.concatenate(sizes, out=self.edges[1:])
        np.cumsum(self.edges, out=self.edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def pieces(self, rows: Indices) -> Iterator[tuple[slice, Array, Indices, Indices]]:
        """Yield each stretch's place among the rows, some bytes, and each record's start and size in those."""
        sizes = self._sizes(rows)
        ends = offsets_of(sizes)
        count = -(-ends[-1] // _PIECE_BYTES)
        cuts = ends.searchsorted(np.arange(count) * (ends[-1] // max(count, 1))).tolist()
        for low, high in pairwise(dict.fromkeys([*cuts, len(rows)])):
            yield slice(low, high), *self._read(rows[low:high], sizes[low:high]), sizes[low:high]

    def _read(self, rows: Indices, sizes: Indices) -> tuple[Array, Indices]:
        order: Indices | slice = slice(None)
        if not (rows[1:] > rows[:-1]).all():
            rows, firsts, order = np.unique(rows, return_index=True, return_inverse=True)
            sizes = sizes[firsts]
        ends = offsets_of(sizes)
        data, shares = np.empty(ends[-1], np.uint8), list(self._by_shard(rows, sizes))
        with expecting(extent for _, _, extent in shares):
            for shard, span, extent in shares:
                shard.read(extent.offsets, extent.sizes, data[ends[span.start] : ends[span.stop]])
        return data, ends[:-1][order]

    def extents(self, rows: Indices) -> list[Extent]:
        """Return where some rising rows lie, or the first of them, since whatever is named may be fetched at once."""
        sizes = self._sizes(rows)
        count = np.cumsum(sizes).searchsorted(_MOST_AHEAD_BYTES, "right")
        return [extent for _, _, extent in self._by_shard(rows[:count], sizes[:count])]

    def _sizes(self, rows: Indices) -> Indices:
        return self.edges[1:].take(rows) - self.edges.take(rows)

    def _by_shard(self, rising: Indices, sizes: Indices) -> Iterator[tuple[Shard, slice, Extent]]:
        offsets, bounds = self.edges.take(rising), rising.searchsorted(self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            shard, span = self.shards[number], slice(*bounds[number : number + 2])
            yield shard, span, Extent(shard.plain, offsets[span] - self.edges[self.starts[number]], sizes[span])

    def locate(self, row: int) -> tuple[Shard, str]:
        number = int(self.starts[1:-1].searchsorted(row, "right"))
        shard, first = self.shards[number], int(self.starts[number])
        return shard, shard.place(row - first, int(self.edges[row] - self.edges[first]))
