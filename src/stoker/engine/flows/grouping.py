"""Cutting a pool of rows into batches: so many rows each, by length, or packed."""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

import numpy as np

from stoker.collate.fitting import Fitting
from stoker.collate.grouping import Packed
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import Batch
from stoker.engine.flows.state import DONE
from stoker.order.groups import PIECE
from stoker.order.keys import permuted
from stoker.order.rules import Rule, narrowed
from stoker.order.spans import Spans

# So many packed rows are filled together, or fewer if they would hold more tokens than this.
_MOST_PACKED_ROWS, _FEWEST_PACKED_ROWS, _POOL_TOKENS = 256, 48, 1 << 20
# So many batches by length are made together, or fewer if they would hold more rows than this.
_POOL_BATCHES, _POOL_ROWS = 64, 8192
# A pool that ends early with a pass is at least this part of a whole one.
_SHORTEST = 16


class Pool(NamedTuple):
    """Rows in their turn. `used` counts each one's items that have been delivered."""

    lengths: Indices
    used: Indices
    # Whether an earlier pool left it for later.
    waited: Array
    # Whether the epoch ends with it, so that none may be left.
    is_last: bool
    # What its groups are permuted by, if they are.
    key: int | None


class Batches(NamedTuple):
    """Batch i is `pieces[bounds[i]:bounds[i + 1]]`. After a piece, its row in `rows` has had `used` items delivered."""

    pieces: Array
    bounds: list[int]
    rows: Indices
    used: Indices


class Grouper(ABC):
    """A pool is full once the costs of its rows reach `target`."""

    target: float
    # If it permutes a pool's rows, the least that a pool may be cut to so that it holds no row twice.
    least = inf
    keeps_empty = True

    @abstractmethod
    def lengths(self, columns: Batch, count: int) -> Indices: ...

    @abstractmethod
    def costs(self, lengths: Indices) -> Array: ...

    @abstractmethod
    def batches(self, pool: Pool) -> Batches:
        """Return batches of most of the rows. The others are left for the next pool."""

    def is_full(self, pieces: Array) -> bool:
        """Return whether a batch has as many rows as the others, for `drop_last`."""
        return True


def grouper_for(fitting: Fitting | None, size: int, chunk_rows: int) -> Grouper:
    if fitting is None:
        return _ByCount(size, chunk_rows)
    if isinstance(packed := fitting.grouping, Packed):
        return (_Split if packed.split else _Whole)(fitting, packed)
    return _ByLength(fitting)


class _ByCount(Grouper):
    def __init__(self, size: int, chunk_rows: int) -> None:
        self._size, self.target = size, size * max(chunk_rows // size, 1)

    def lengths(self, columns: Batch, count: int) -> Indices:
        return np.ones(count, np.int64)

    def costs(self, lengths: Indices) -> Array:
        return lengths

    def is_full(self, pieces: Array) -> bool:
        return len(pieces) == self._size

    def batches(self, pool: Pool) -> Batches:
        rows = np.arange(len(pool.lengths))
        return Batches(rows, [*range(0, len(rows), self._size), len(rows)], rows, np.full(len(rows), DONE))


class _Fitted(Grouper):
    def __init__(self, fitting: Fitting) -> None:
        self._fitting = fitting

    @property
    def _rule(self) -> Rule:
        """The fitting's rule, which may change when its column is first seen to hold numbers."""
        return self._fitting.rule

    def lengths(self, columns: Batch, count: int) -> Indices:
        return self._fitting.lengths_in(columns)

    def _groups(self, lengths: Indices) -> tuple[Indices, Indices]:
        """Return the rows group by group, and the bounds of the groups among them."""
        classes, (bounds, takes) = self._rule.classes(lengths), self._rule.shape(lengths)
        rows = np.argsort(narrowed(classes.max() - classes), kind="stable")
        return rows if takes is None else rows[takes], bounds

    def _delivered(self, pool: Pool, rows: Indices, bounds: Indices, groups: Indices, in_batch: int) -> Batches:
        """Return some of the groups, so many to a batch: in the order of their first rows, or at random after
        those that have waited.
        """
        if pool.key is None:
            groups = groups[np.argsort(np.minimum.reduceat(rows, bounds[:-1])[groups])]
        else:
            groups = groups[permuted(0, len(groups), len(groups), pool.key)]
            groups = groups[np.argsort(~np.logical_or.reduceat(pool.waited[rows], bounds[:-1])[groups], kind="stable")]
        slots, sizes = Spans(bounds[groups], bounds[groups + 1]), np.diff(bounds)[groups]
        labels, rows = np.repeat(np.arange(len(groups)), sizes), rows[slots.rows()]
        rows = rows[np.lexsort((rows, labels))]
        pieces = _pieces(rows, pool.lengths[rows], 0, pool.lengths[rows], labels)
        return Batches(pieces, [*slots.offsets[:-1:in_batch].tolist(), len(rows)], rows, np.full(len(rows), DONE))


def _pieces(*fields: Indices | int) -> Array:
    pieces = np.zeros(np.size(fields[0]), PIECE)
    for name, values in zip(PIECE.names or (), fields, strict=True):
        pieces[name] = values
    return pieces


class _ByLength(_Fitted):
    target, least = _POOL_BATCHES, _POOL_BATCHES / _SHORTEST

    def costs(self, lengths: Indices) -> Array:
        # A power of two, so that the sums are exact and a pool of equal batches holds a whole number of them.
        costs: Array = np.ceil(np.maximum(self._rule.costs(lengths), _POOL_BATCHES / _POOL_ROWS) * 2**30) / 2**30
        return costs

    def batches(self, pool: Pool) -> Batches:
        rows, bounds = self._groups(pool.lengths)
        return self._delivered(pool, rows, bounds, np.arange(len(bounds) - 1), 1)


class _Packing(_Fitted):
    keeps_empty = False

    def __init__(self, fitting: Fitting, packed: Packed) -> None:
        super().__init__(fitting)
        self._seq_len, self._in_batch = packed.seq_len, packed.rows
        rows = min(max(_POOL_TOKENS // packed.seq_len, _FEWEST_PACKED_ROWS), _MOST_PACKED_ROWS)
        self.target = packed.seq_len * max(rows, 2 * packed.rows)

    def costs(self, lengths: Indices) -> Array:
        return self._rule.costs(lengths)

    def is_full(self, pieces: Array) -> bool:
        return len(np.unique(pieces["group"])) == self._in_batch


class _Whole(_Packing):
    def __init__(self, fitting: Fitting, packed: Packed) -> None:
        super().__init__(fitting, packed)
        self.least = max(self.target / _SHORTEST, (packed.rows + 1) * packed.seq_len)

    def batches(self, pool: Pool) -> Batches:
        """The emptiest packed rows are left for the next pool to fill, but those with a document that has waited go."""
        rows, bounds = self._groups(pool.lengths)
        count = len(bounds) - 1
        filled, waited = (
            np.add.reduceat(values[rows], bounds[:-1]) for values in (self.costs(pool.lengths), pool.waited)
        )
        kept = count if pool.is_last else max((count - 1) // self._in_batch, 1) * self._in_batch
        return self._delivered(pool, rows, bounds, np.sort(np.lexsort((-filled, waited == 0))[:kept]), self._in_batch)


class _Split(_Packing):
    def batches(self, pool: Pool) -> Batches:
        offsets, in_batch = offsets_of(pool.lengths - pool.used), self._seq_len * self._in_batch
        # The rest of a long document waits for the next pool, so that a pool's batches take bounded memory.
        total = int(offsets[-1]) if pool.is_last else int(min(offsets[-1], self.target)) // in_batch * in_batch
        starts = np.union1d(offsets[offsets < total], np.arange(0, total, self._seq_len))
        rows, sizes = offsets.searchsorted(starts, "right") - 1, np.diff(starts, append=total)
        firsts, lengths = starts - offsets[rows] + pool.used[rows], pool.lengths[rows]
        pieces = _pieces(rows, lengths, firsts, sizes, starts // self._seq_len)
        bounds = [*starts.searchsorted(np.arange(0, total, in_batch)).tolist(), len(rows)]
        return Batches(pieces, bounds, rows, np.where(firsts + sizes == lengths, DONE, firsts + sizes))
