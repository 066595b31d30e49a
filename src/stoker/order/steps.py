"""How many rows each step takes."""

from bisect import bisect_right
from copy import copy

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
        # Where the last step begins, or each of the last few. It borrows if it would leave a rank with no row.
        self.tail = [start + (self.count - 1) * self._size]
        if not drop_last and whole and batch_size > 1 and 0 < tail < world_size:
            self.tail = [total - world_size]

    def ending(self, tail: list[int]) -> "Steps":
        steps = copy(self)
        steps.tail = tail
        return steps

    def edges(self, first: int, last: int) -> list[int]:
        """Return where each of the steps from `first` to `last` begins, and where they end."""
        edges = list(range(self.start + first * self._size, self.start + last * self._size + 1, self._size))
        for step, edge in enumerate([*self.tail, self.stop], self.count - len(self.tail)):
            if first <= step <= last:
                edges[step - first] = edge
        return edges

    def taking(self, position: int) -> int:
        if position < self.tail[0]:
            return (position - self.start) // self._size
        return self.count - len(self.tail) + bisect_right(self.tail, position) - 1

    def slices(self, first: int, last: int, rank: int) -> tuple[Spans, Indices]:
        """Return a rank's positions when each step is cut into consecutive parts, and how many a step gives it."""
        edges = np.array(self.edges(first, last), np.int64)
        share, extra = np.divmod(np.diff(edges), self.world_size)
        starts = edges[:-1] + rank * share + np.minimum(rank, extra)
        counts = share + (rank < extra)
        return Spans(starts, starts + counts), counts
