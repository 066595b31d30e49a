"""Batches under one budget for several columns, each of which is padded to its own longest row.

A plan knows one integer for each row, so a row's lengths share the bits of one. Each is kept as a small float that is
rounded up: it is exact to 2**27 with two columns, 2**17 with three, 2**11 with four and 64 with six.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.keys import Indices
from stoker.order.rules import Budget, Rule, Shape

MOST_COLUMNS = 6
_BITS, _EXPONENT_BITS = 63, 5
# A cell is not divided once it holds so few batches, or once padding takes under one in so many of its places.
_CELL_BATCHES, _LITTLE_PADDING = 4, 64


def to_codes(lengths: Indices, columns: int) -> Indices:
    """Return each length as it is kept beside those of so many columns. Codes rise with lengths."""
    fraction = _BITS // columns - _EXPONENT_BITS
    shifts = np.maximum(np.frexp(lengths)[1].astype(np.int64) - fraction - 1, 0)
    codes: Indices = (shifts << fraction) - (-lengths >> shifts)
    return codes


def from_codes(codes: Indices, columns: int) -> Indices:
    """Return the greatest length that has each code."""
    fraction = _BITS // columns - _EXPONENT_BITS
    shifts: NDArray[Any] = np.maximum((codes >> fraction) - 1, 0)
    lengths: NDArray[Any] = (codes - (shifts << fraction)) << shifts
    return lengths


def combined(lengths: NDArray[Any]) -> NDArray[Any]:
    """Return one number for each row, given a row of lengths for each column. With one column, that is its length."""
    if (columns := len(lengths)) == 1:
        return np.ascontiguousarray(lengths[0])
    numbers = np.zeros(lengths.shape[1], np.int64)
    for own in lengths:
        numbers = numbers << _BITS // columns | to_codes(own.astype(np.int64), columns)
    return numbers


def codes_in(numbers: NDArray[Any], columns: int) -> Indices:
    """Return a row of codes for each of the columns that were `combined`."""
    bits = _BITS // columns
    return numbers.astype(np.int64) >> np.arange(columns)[::-1, None] * bits & (1 << bits) - 1


@dataclass(frozen=True)
class JointBudget(Rule):
    """Batches of rows that are of like length in every column. Its lengths are `combined`.

    `parts` say how each column is padded, and agree on the rest. A class is a cell of a k-d tree over the rows of one
    pool, so `classes` and `shape` must be given the same rows. A row that is over the budget gets a batch to itself.
    """

    parts: tuple[Budget, ...]
    keeps_empty = True

    def _lengths(self, numbers: Indices) -> Indices:
        return from_codes(codes_in(numbers, len(self.parts)), len(self.parts))

    def widths(self, lengths: Indices) -> Indices:
        """Return what these lengths are padded to. Both have a row for each column."""
        pairs = zip(self.parts, lengths, strict=True)
        return np.array([np.full_like(own, one.least) if one.least else one.rounded(own) for one, own in pairs])

    def _fitting(self, width: int) -> int:
        budget = self.parts[0]
        return max(min(budget.max_tokens // max(width, 1), budget.max_rows), 1)

    def costs(self, lengths: Indices) -> NDArray[Any]:
        budget, widths = self.parts[0], self.widths(self._lengths(lengths)).sum(0)
        costs: NDArray[Any] = 1 / (budget.max_tokens // widths.clip(1)).clip(1, budget.max_rows)
        return costs

    def classes(self, lengths: Indices) -> Indices:
        classes = np.empty(len(lengths), np.int64)
        for number, (rows, _) in enumerate(reversed(list(self._cells(lengths)))):
            classes[rows] = number
        return classes

    def shape(self, lengths: Indices) -> Shape:
        """Fill batches cell by cell. Without boundaries, a cell's first rows fill up the batch before them."""
        firsts, start, done, widest = [np.zeros(0, np.int64)], 0, 0, np.zeros(len(self.parts), np.int64)
        for rows, own in self._cells(lengths):
            both, end = np.maximum(widest, own), done + len(rows)
            if done and not self.parts[0].boundaries:
                done = max(start + self._fitting(int(both.sum())), done)
            if done < end:
                firsts.append(np.arange(done, end, min(self._fitting(int(own.sum())), len(rows))))
                start, both = int(firsts[-1][-1]), own
            done, widest = end, both
        return Shape(np.append(np.concatenate(firsts), done))

    def _cells(self, numbers: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield the rows of each cell, and its greatest widths. They do not depend on the order of the rows."""
        if not len(numbers):
            return
        lengths = self._lengths(numbers)
        widths = self.widths(lengths)
        if boundaries := self.parts[0].boundaries:
            buckets = combined(np.searchsorted(boundaries, lengths, "right"))
            order = np.argsort(buckets, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
                yield rows, widths[:, rows].max(1)
            return
        waiting, last = [(np.arange(len(numbers)), widths)], widths.max(1)
        while waiting:
            rows, own = waiting.pop()
            widest, sums = own.max(1), own.sum(1)
            padding, width = widest * len(rows) - sums, int(widest.sum())
            is_small = len(rows) <= _CELL_BATCHES * self._fitting(width)
            if is_small or int(padding.sum()) * _LITTLE_PADDING <= width * len(rows):
                yield rows, (last := widest)
                continue
            axis = padding.argmax()
            middle = sums[axis] // len(rows)
            # The half that is nearer to the last cell comes next, since a batch may take rows from both.
            is_near = (own[axis] > middle) == (last[axis] > middle)
            waiting += [(rows[half], own.compress(half, axis=1)) for half in (~is_near, is_near)]
