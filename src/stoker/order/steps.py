"""How many rows each step takes."""

import numpy as np

from stoker.order.keys import Indices
from stoker.order.spans import Spans


class Steps:
    """The steps that take an epoch's positions from `start` to `total`, over all ranks.

    What a step takes depends only on what is left, so a resumed run takes the same steps.
    """

    def __init__(self, total: int, start: int, batch_size: int, world_size: int, drop_last: bool) -> None:
        self.start, self.world_size = start, world_size
        self._size = batch_size * world_size
        whole, tail = divmod(total - start, self._size)
        self.count = whole + (tail > 0 and not drop_last)
        self.stop = total - tail if drop_last else total
        # Where the last step begins. It borrows if it would leave a rank with no row.
        self._last = start + (self.count - 1) * self._size
        if not drop_last and whole and batch_size > 1 and 0 < tail < world_size:
            self._last = total - world_size

    def edges(self, first: int, last: int) -> list[int]:
        """Where each of the steps from `first` to `last` begins, and where they end."""
        edges = list(range(self.start + first * self._size, self.start + last * self._size + 1, self._size))
        for step, edge in ((self.count - 1, self._last), (self.count, self.stop)):
            if first <= step <= last:
                edges[step - first] = edge
        return edges

    def taking(self, position: int) -> int:
        return self.count - 1 if position >= self._last else (position - self.start) // self._size

    def slices(self, first: int, last: int, rank: int) -> tuple[Spans, Indices]:
        """A rank's positions when each step is cut into consecutive parts, and how many a step gives it."""
        edges = np.array(self.edges(first, last), np.int64)
        share, extra = np.divmod(np.diff(edges), self.world_size)
        starts = edges[:-1] + rank * share + np.minimum(rank, extra)
        counts = share + (rank < extra)
        return Spans(starts, starts + counts), counts
