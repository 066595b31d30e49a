"""Sets of rows, as ranges."""

from collections.abc import Sequence

import numpy as np

from stoker import _kernels
from stoker.order.keys import Indices


class Spans:
    """Ranges of rows laid end to end. A position counts along them."""

    __slots__ = ("offsets", "starts", "stops")

    def __init__(self, starts: Indices, stops: Indices) -> None:
        kept = stops > starts
        self.starts, self.stops = starts[kept], stops[kept]
        self.offsets = np.zeros(len(self.starts) + 1, np.int64)
        np.cumsum(self.stops - self.starts, out=self.offsets[1:])

    @staticmethod
    def between(start: int, stop: int) -> "Spans":
        return Spans(np.array([start], np.int64), np.array([stop], np.int64))

    @staticmethod
    def of_rows(rows: Indices) -> "Spans":
        return Spans(rows, rows + 1).merged()

    @staticmethod
    def along(rows: Indices) -> "Spans":
        """Return the spans that give one or more rows in this very order."""
        firsts = np.flatnonzero(np.append(True, np.diff(rows) != 1))
        return Spans(rows[firsts], rows[firsts] + np.diff(firsts, append=len(rows)))

    @staticmethod
    def chain(parts: Sequence["Spans"]) -> "Spans":
        return Spans(np.concatenate([part.starts for part in parts]), np.concatenate([part.stops for part in parts]))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def merged(self) -> "Spans":
        """Return the same rows once each, in rising order."""
        if len(self.starts) < 2:
            return self
        order = np.argsort(self.starts)
        starts, reach = self.starts[order], np.maximum.accumulate(self.stops[order])
        gap = starts[1:] > reach[:-1]
        return Spans(starts[np.append(True, gap)], reach[np.append(gap, True)])

    def within(self, start: int, stop: int) -> "Spans":
        """Return the rows from `start` to `stop`."""
        return Spans(np.maximum(self.starts, start), np.minimum(self.stops, stop))

    def shifted(self, by: int) -> "Spans":
        return Spans(self.starts + by, self.stops + by)

    def cut(self, first: int, last: int) -> "Spans":
        """Return the positions from `first` to `last`."""
        low, high = self._covering(first, last)
        offsets, starts = self.offsets[low:high], self.starts[low:high]
        return Spans(starts + np.maximum(first - offsets, 0), np.minimum(self.stops[low:high], starts + last - offsets))

    def rows(self, first: int = 0, last: int | None = None) -> Indices:
        last = len(self) if last is None else last
        return self.rows_at(np.arange(first, last, dtype=np.int64), first, last)

    def at(self, positions: Indices) -> Indices:
        """Return the row at each position."""
        return self.rows_at(np.array(positions, np.int64), 0, len(self))

    def picked(self, positions: "Spans") -> "Spans":
        """Return the rows at some positions, which are merged spans."""
        cuts = np.union1d(positions.offsets, positions.count_below(self.offsets))
        starts = self.at(positions.at(cuts[:-1]))
        return Spans(starts, starts + np.diff(cuts))

    def inverse(self) -> "Spans":
        """Return the spans that give each row's position. These must hold every row from 0 once."""
        rising = np.argsort(self.starts)
        return Spans(self.offsets[:-1][rising], self.offsets[1:][rising])

    def rows_at(self, positions: Indices, first: int, last: int) -> Indices:
        """Turn positions, all from `first` to `last`, into rows in place."""
        low, high = self._covering(first, last)
        offsets = self.offsets
        _kernels.translate(positions, offsets[low:high], offsets[low + 1 : high + 1], self.starts[low:high], positions)
        return positions

    def find(self, rows: Indices) -> tuple[Indices, int]:
        """Return the position of each row or -1, and how many are -1. The spans must be merged."""
        positions = np.empty_like(rows)
        return positions, _kernels.translate(rows, self.starts, self.stops, self.offsets[:-1], positions)

    def count_below(self, rows: Indices) -> Indices:
        """Return how many of these rows come before each of `rows`. The spans must be merged."""
        span = np.searchsorted(self.stops, rows, "right")
        inside = rows - np.append(self.starts, np.iinfo(np.int64).max)[span]
        below: Indices = self.offsets[span] + np.maximum(inside, 0)
        return below

    def _covering(self, first: int, last: int) -> tuple[int, int]:
        low = int(self.offsets.searchsorted(first, "right")) - 1
        return low, min(int(self.offsets.searchsorted(last, "left")), len(self.starts))
