"""The rows of one read among a column's arrays. Columns that are cut alike share the search."""

from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Indices

# All reads share a dictionary of up to so many values. Each read of a larger one gets just the values that it uses, as
# `encode` copies a dictionary's translation for every read.
MOST_SHARED = 1 << 16


class Picks(NamedTuple):
    """Some rows, as the array that holds each and its place there."""

    owners: Indices
    rows: Indices
    # The array that holds them all, if there is one.
    only: int | None


class Located:
    def __init__(self, rows: Indices) -> None:
        self.rows = rows
        self._picks: dict[bytes, Picks] = {}

    def among(self, edges: bytes) -> Picks:
        """`edges` are the first row of each array and then the number of rows, as int64. There is at least one row."""
        if (picks := self._picks.get(edges)) is None:
            picks = self._picks[edges] = self._search(np.frombuffer(edges, np.int64))
        return picks

    def _search(self, edges: Indices) -> Picks:
        rows = self.rows
        if len(edges) == 2:
            return Picks(np.zeros(len(rows), np.int64), rows, 0)
        first, last = (edges.searchsorted([rows.min(), rows.max()], "right") - 1).tolist()
        if first == last:
            return Picks(np.full(len(rows), first), rows - edges[first], first)
        owners = edges.searchsorted(rows, "right") - 1
        return Picks(owners, rows - edges[owners], None)
