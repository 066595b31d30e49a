"""An epoch as a sequence of groups: batches by length, or packed rows.

The places of an arrangement are cut into pools, each inside one window and one lane, and groups are made within a
pool. Their number is fixed once, and so is the same in every epoch. An epoch permutes the pools of each lane, the
groups of each pool and the sequences of each class, and regroups sequences whose classes are small.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.order.arrangements import Arrangement, WindowSpec
from stoker.order.keys import Indices, key, permuted
from stoker.order.rules import Rule, Shape, divided, narrowed
from stoker.order.spans import Spans

# `size` items from `start`, of a row that was found to have `length`. `group` tells neighbouring groups apart.
PIECE = np.dtype([(name, np.int64) for name in ("row", "length", "start", "size", "group")])


class _Pool(NamedTuple):
    rows: NDArray[Any]
    shape: Shape
    specs: list[WindowSpec]
    places: range


class Groups:
    """`lengths` are by row, and `cuts` are the places at which lanes begin, after the first."""

    def __init__(
        self, arrangement: Arrangement, lengths: NDArray[Any], rule: Rule, cuts: Sequence[int], regroups: bool
    ) -> None:
        self.regroups = regroups
        self.most_windows, self.lengths, self.rule = arrangement.most_windows, lengths, rule
        self.lanes = [list(self._pools(arrangement, *lane)) for lane in pairwise([0, *cuts, arrangement.count])]
        # With as many groups in each, lanes end where pools do, and no window is decoded for two.
        most = max(map(_groups_in, self.lanes))
        for pools in self.lanes:
            for at, pool in enumerate(pools):
                more = -((_groups_in(pools) - most) // (len(pools) - at))
                pools[at] = pool._replace(shape=pool.shape._replace(bounds=divided(pool.shape.bounds, more)))
        self.count = sum(map(_groups_in, self.lanes))

    def _pools(self, arrangement: Arrangement, start: int, stop: int) -> Iterator[_Pool]:
        specs = list(arrangement.windows_for(start, stop))
        edges = sorted({start, stop, *(spec.span.start for spec in specs if not (spec.persistent or spec.continues))})
        edges = self._pool_edges(edges)
        needs: list[list[WindowSpec]] = [[] for _ in edges[1:]]
        for spec in specs:
            for need in needs[bisect_right(edges, spec.span.start) - 1 : bisect_left(edges, spec.span.stop)]:
                need.append(spec)
        for (low, high), need in zip(pairwise(edges), needs, strict=True):
            rows = arrangement.rows(np.arange(low, high, dtype=np.int64))
            lengths = self.lengths[rows].astype(np.int64)
            if not self.rule.keeps_empty and not lengths.all():
                rows, lengths = rows[lengths > 0], lengths[lengths > 0]
            if len(rows):
                shape = self.rule.shape(lengths)
                spare = self.rule.spare_groups(lengths, len(shape.bounds) - 1) if self.regroups else 0
                yield _Pool(narrowed(rows), shape._replace(bounds=divided(shape.bounds, spare)), need, range(low, high))

    def _pool_edges(self, edges: list[int]) -> list[int]:
        """Return where a lane's pools begin and end, given where its windows do."""
        return edges


def _groups_in(pools: Sequence[_Pool]) -> int:
    return sum(len(pool.shape.bounds) - 1 for pool in pools)


def even_cuts(costs: NDArray[Any], lanes: int) -> list[int]:
    """Return the places that cut these costs into lanes of equal work."""
    ends = np.cumsum(costs, dtype=np.float64)
    cuts: list[int] = ends.searchsorted(np.arange(1, lanes) * ends[-1] / lanes, "right").tolist()
    return cuts


def _moved(pools: list[_Pool], draw: int) -> list[_Pool]:
    """Permute a lane's pools. Those that go through strands are only rotated, to keep the same blocks on the disk."""
    if any(spec.spill and spec.spill.strands for spec in pools[0].specs):
        return pools[(first := draw % len(pools)) :] + pools[:first]
    return [pools[at] for at in permuted(0, len(pools), len(pools), draw)]


class _Filled(NamedTuple):
    rows: NDArray[Any]  # by slot, or in their turn if slots are tokens
    offsets: Indices | None  # of those rows' tokens
    groups: Indices  # in their turn
    bounds: Indices


class GroupOrder(Arrangement):
    """One epoch. Its rows are its places, which `pieces` explains. Without a key, groups follow the data's order."""

    def __init__(self, groups: Groups, epoch_key: int | None, moves_pools: bool) -> None:
        super().__init__(groups.count)
        self.most_windows, self._groups, self._key = groups.most_windows, groups, epoch_key
        self._pools: list[_Pool] = []
        for lane, pools in enumerate(groups.lanes):
            if moves_pools and epoch_key is not None and pools:
                pools = _moved(pools, key(epoch_key, "pools", lane))
            self._pools += pools
        self._starts = np.cumsum([0, *(_groups_in([pool]) for pool in self._pools)])
        self._filled: dict[int, _Filled] = {}
        self._lock = threading.Lock()

    def rows(self, places: Indices) -> Indices:
        return places

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        found: dict[int, WindowSpec] = {}
        first, last = int(self._starts.searchsorted(start, "right")) - 1, int(self._starts.searchsorted(stop))
        for at in range(first, last if start < stop else first):
            low, high = max(int(self._starts[at]), start), min(int(self._starts[at + 1]), stop)
            for spec in self._pools[at].specs:
                begun = found.get(id(spec))
                found[id(spec)] = spec._replace(span=range(low if begun is None else begun.span.start, high))
        yield from found.values()

    def pieces(self, places: Indices) -> tuple[NDArray[Any], Indices]:
        """Return what the groups at these places hold, and where each begins among that."""
        owners, parts = self._starts.searchsorted(places, "right") - 1, [np.empty(0, PIECE)]
        for at in np.unique(owners).tolist():
            chosen = np.flatnonzero(owners == at)
            parts.append(self._pieces(at, places[chosen] - self._starts[at], chosen))
        pieces = np.concatenate(parts)
        ties = () if self._groups.rule.cuts else (pieces["row"],)
        pieces = pieces[np.lexsort((*ties, pieces["group"]))]
        return pieces, pieces["group"].searchsorted(np.arange(len(places) + 1))

    def _pieces(self, at: int, turns: Indices, labels: Indices) -> NDArray[Any]:
        rows, offsets, groups, bounds = self._fill(at)
        lows, highs = firsts, ends = bounds[groups[turns]], bounds[groups[turns] + 1]
        if offsets is not None:
            firsts, ends = offsets.searchsorted(lows, "right") - 1, offsets.searchsorted(highs)
        slots, counts = Spans(firsts, ends).rows(), ends - firsts
        pieces = np.zeros(len(slots), PIECE)
        pieces["row"], pieces["group"] = rows[slots], np.repeat(labels, counts)
        pieces["length"] = pieces["size"] = self._groups.lengths[pieces["row"]]
        if offsets is not None:
            pieces["start"] = np.maximum(np.repeat(lows, counts) - offsets[slots], 0)
            pieces["size"] = np.minimum(np.repeat(highs, counts) - offsets[slots], pieces["length"]) - pieces["start"]
        return pieces

    def _fill(self, at: int) -> _Filled:
        with self._lock:
            if at not in self._filled:
                self._filled[at] = self._filling(at)
            return self._filled[at]

    def _filling(self, at: int) -> _Filled:
        rows, (bounds, takes), _, _ = self._pools[at]
        rule, lengths, count = self._groups.rule, self._groups.lengths, len(bounds) - 1
        if self._key is not None:
            rows = rows[permuted(0, len(rows), len(rows), key(self._key, "ties", at))]
        classes = rule.classes(lengths[rows].astype(np.int64))
        rows = rows[np.argsort(narrowed(classes.max() - classes), kind="stable")]
        if self._key is not None and self._groups.regroups:
            draw = key(self._key, "regrouping", at)
            bounds, takes = rule.regrouped(lengths[rows].astype(np.int64), Shape(bounds, takes), draw)
        rows = rows if takes is None else rows[takes]
        offsets = np.append(0, np.cumsum(lengths[rows], dtype=np.int64)) if rule.cuts else None
        if self._key is not None:
            return _Filled(rows, offsets, permuted(0, count, count, key(self._key, "groups", at)), bounds)
        firsts = bounds[:-1] if rule.cuts else np.minimum.reduceat(rows, bounds[:-1])
        return _Filled(rows, offsets, np.argsort(firsts, kind="stable"), bounds)
