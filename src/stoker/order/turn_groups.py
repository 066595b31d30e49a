"""Batches by length and packed rows over a mix that can change.

A state of such a mix says which rows are still owed, since the lengths of a part that is removed cannot be had when it
is loaded. So the pools are small and stay in place, and only one in each lane is under way.
"""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.arrangements import Arrangement
from stoker.order.groups import GroupOrder, Groups
from stoker.order.keys import Indices
from stoker.order.ledger import Owed, from_steps, to_steps
from stoker.order.rules import Rule
from stoker.order.spans import Spans
from stoker.support.lru import LRU

# A pool has the rows of so many groups, within these limits. A state has a bit for each.
_POOL_GROUPS, _LEAST_ROWS, _MOST_ROWS = 256, 4096, 32768
# A pool ends with a part's pass, so that no row is in it twice, unless a lane's share of a pass fills fewer groups.
_PASS_GROUPS = 16


class TurnGroups(Groups):
    """Of the rows in `items`, only those items are left to give.

    `pass_ends(start, stop, least)` gives the places at which a lane ends a pass that lasts at least so many.
    """

    def __init__(
        self,
        arrangement: Arrangement,
        lengths: NDArray[Any],
        rule: Rule,
        cuts: Sequence[int],
        regroups: bool,
        pass_ends: Callable[[int, int, int], Iterable[int]],
        items: Mapping[int, Spans],
    ) -> None:
        self.whole = {row: int(lengths[row]) for row in items}
        self.items = {row: left.within(0, self.whole[row]) for row, left in items.items()}
        if items:
            lengths = lengths.copy()
            lengths[list(items)] = list(map(len, self.items.values()))
        sample = np.maximum(lengths[:_LEAST_ROWS].astype(np.int64), 1)
        self._rows_in_group = len(sample) / (len(rule.shape(sample).bounds) - 1)
        self._pass_ends = pass_ends
        super().__init__(arrangement, lengths, rule, cuts, regroups)

    def _pool_edges(self, edges: list[int]) -> list[int]:
        if self.rule.cuts:
            # Packed rows then keep the order of the documents, and a state needs no bits.
            return edges
        ends = self._pass_ends(edges[0], edges[-1], int(_PASS_GROUPS * self._rows_in_group))
        size, finer = min(max(int(_POOL_GROUPS * self._rows_in_group), _LEAST_ROWS), _MOST_ROWS), edges[:1]
        for low, high in pairwise(sorted({*edges, *ends})):
            pools = -((low - high) // size)
            finer += [low + (high - low) * pool // pools for pool in range(1, pools + 1)]
        return finer


class TurnOrder(GroupOrder):
    """One epoch, which can say what is left of it."""

    _groups: TurnGroups

    def __init__(self, groups: TurnGroups, epoch_key: int | None) -> None:
        super().__init__(groups, None if groups.rule.cuts else epoch_key, moves_pools=False)
        self._turns = LRU[int, NDArray[Any]](4 * len(groups.lanes))

    def pieces(self, places: Indices) -> tuple[NDArray[Any], Indices]:
        pieces, starts = super().pieces(places)
        if not (items := self._groups.items):
            return pieces, starts
        for at in np.flatnonzero(np.isin(pieces["row"], list(items)))[::-1].tolist():
            row, _, start, size, _ = pieces[at].tolist()
            left = items[row].cut(start, start + size)
            own = np.repeat(pieces[at : at + 1], len(left.starts))
            own["length"], own["start"], own["size"] = self._groups.whole[row], left.starts, left.stops - left.starts
            pieces = np.concatenate([pieces[:at], own, pieces[at + 1 :]])
        return pieces, pieces["group"].searchsorted(np.arange(len(places) + 1))

    def owed(self, left: Spans) -> dict[str, Any]:
        """Return what the groups at these places hold, as JSON for `parsed_owed`."""
        rows, bits, items = list[tuple[int, int]](), list[tuple[int, str]](), list[tuple[int, int, int]]()
        for at, turns, last in self._stretches(left):
            places = self._pools[at].places
            if turns is None:
                rows.append((places.start, self._pools[last].places.stop))
            elif self._groups.rule.cuts:
                whole, parts = self._documents(at, turns)
                rows.append(whole)
                items += parts
            else:
                own = self._turns.get_or_make(at, lambda at=at: self._turn_of_each(at))  # type: ignore[misc]
                bits.append(
                    (places.start, b64encode(np.packbits((own >= turns.start) & (own < turns.stop)).data).decode())
                )
        return {"rows": to_steps(Spans(*np.array(rows, np.int64).reshape(-1, 2).T)), "bits": bits, "items": items}

    def _stretches(self, left: Spans) -> Iterator[tuple[int, range | None, int]]:
        """Yield the first and last pool of each run that is wholly among these places, with None between them.

        A pool that is there in part comes by itself, with its own turns between.
        """
        starts = self._starts
        firsts, lasts = starts.searchsorted(left.starts, "right") - 1, starts.searchsorted(left.stops) - 1
        for low, high, at, last in np.stack([left.starts, left.stops, firsts, lasts], 1).tolist():
            if (start := int(starts[at])) < low:
                yield at, range(low - start, min(high, int(starts[at + 1])) - start), at
                at += 1
            if at <= (whole := last - int(high < starts[last + 1])):
                yield at, None, whole
            if at <= last != whole:
                yield last, range(high - int(starts[last])), last

    def _turn_of_each(self, at: int) -> NDArray[Any]:
        """Return the turn in which each of a pool's places is delivered, or -1 for an empty row."""
        (rows, _, groups, bounds), places = self._filling(at), self._pools[at].places
        turns = np.full(len(places), -1, np.int32)
        turns[rows.astype(np.int64) - places.start] = np.repeat(np.argsort(groups), np.diff(bounds))
        return turns

    def _documents(self, at: int, turns: range) -> tuple[tuple[int, int], list[tuple[int, int, int]]]:
        """Return the span of rows that some packed rows hold whole, and the items that they hold of up to two more."""
        rows, offsets, _, bounds = self._fill(at)
        assert offsets is not None
        low, high = int(bounds[turns.start]), int(bounds[turns.stop])
        first, stop = int(offsets.searchsorted(low)), int(offsets.searchsorted(high, "right")) - 1
        parts = [
            (int(rows[slot]), max(low - int(offsets[slot]), 0), min(high, int(offsets[slot + 1])) - int(offsets[slot]))
            for slot in sorted({first - 1, stop})
            if 0 <= slot < len(rows) and offsets[slot] < high and offsets[slot + 1] > low
        ]
        return (int(rows[first]), int(rows[stop - 1]) + 1) if first < stop else (0, 0), parts


def parsed_owed(saved: Any) -> Owed:
    """Return what `TurnOrder.owed` wrote. Damage raises a `LookupError`, `TypeError` or `ValueError`."""
    rows, items = [from_steps(saved["rows"])], defaultdict[int, list[Spans]](list)
    for start, bits in saved["bits"]:
        rows.append(Spans.of_rows(start + np.flatnonzero(np.unpackbits(np.frombuffer(b64decode(bits), np.uint8)))))
    for row, start, stop in saved["items"]:
        items[int(row)].append(Spans.between(start, stop))
    return Owed(Spans.chain(rows).merged(), {row: Spans.chain(left).merged() for row, left in items.items()})
