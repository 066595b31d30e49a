"""Dealing whole groups of rows to the parts of a split, as near to their sizes and their classes' shares as can be."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.dataset.tables.strata import shuffled
from stoker.messages import counted
from stoker.order.keys import key, permuted

# Bounds the search for a better split, to about a quarter of a second. It counts the classes of the groups tried.
_MOST_WORK = 100_000
# Stands for the rows of all classes together.
_ALL = -1
_TURN = 1 << 20


def parts_by_group(groups: Array, classes: Array | None, counts: Sequence[int], seed: int | None) -> Array:
    """Return the part of each row. Without a seed, the groups that come first go to the first part."""
    members = _Members(groups, np.zeros(len(groups), np.uint8) if classes is None else classes)
    wanted = np.flatnonzero(counts)
    if len(members.sizes) < len(wanted):
        raise ValueError(
            f"the rows form only {counted(len(members.sizes), 'group')}, which cannot fill {len(wanted)} parts; "
            "ask for fewer parts, or choose a column with more values for groups="
        )
    sizes = [count for count in counts if count]
    parts = _dealt(members, sizes, seed)
    if seed is not None:
        _Balance(members, parts, sizes).improve(seed)
    elif len(np.unique(parts)) < len(sizes):
        raise ValueError(
            f"the {len(members.sizes):,} groups, taken in their order, leave a part with no rows; "
            "make the smallest part larger, or leave out shuffle=False"
        )
    of_rows: Array = wanted.astype(np.min_scalar_type(len(counts)))[parts][groups]
    return of_rows


class _Members:
    """How many rows of each class every group has. Only the pairs that occur are listed, by group."""

    def __init__(self, groups: Array, classes: Array) -> None:
        self.sizes, self.class_sizes = np.bincount(groups), np.bincount(classes)
        pairs, self.rows = np.unique(groups.astype(np.int64) * len(self.class_sizes) + classes, return_counts=True)
        self.groups, self.classes = np.divmod(pairs, len(self.class_sizes))
        self._starts = self.groups.searchsorted(np.arange(len(self.sizes) + 1))

    def of(self, group: int) -> Counter[int]:
        pairs = slice(self._starts[group], self._starts[group + 1])
        rows = dict(zip(self.classes[pairs].tolist(), self.rows[pairs].tolist(), strict=True))
        return Counter(rows | {_ALL: int(self.sizes[group])})

    def strata(self) -> Indices:
        """Return, for each group, the class of which it holds the largest share."""
        best = np.lexsort((-self.rows / self.class_sizes[self.classes], self.groups))
        strata: Indices = self.classes[best[self._starts[:-1]]]
        return strata


def _dealt(members: _Members, counts: Sequence[int], seed: int | None) -> Indices:
    """Lay each stratum's groups in a line, cut it in the parts' proportions, and return the part of each group."""
    strata = members.strata()
    order = shuffled(len(strata), seed, "groups")
    order = order[np.argsort(strata[order], kind="stable")]
    strata, sizes = strata[order], members.sizes[order]
    lengths = np.bincount(strata, sizes)
    middles = (np.cumsum(sizes) - sizes / 2 - (np.cumsum(lengths) - lengths)[strata]) / lengths[strata]
    if seed is not None:
        # Each line starts at a random place, or the strata of few groups would all miss the same small part.
        turns = permuted(0, min(len(lengths), _TURN), _TURN, key("split", "turns", seed))
        middles = (middles + turns[strata % _TURN] / _TURN) % 1
    parts = np.empty(len(order), np.int64)
    parts[order] = (np.cumsum(counts[:-1]) / sum(counts)).searchsorted(middles, "right")
    return parts


class _Balance:
    """Moves and swaps groups, in `parts`, while that lowers the chi-square distance of the parts from their shares."""

    def __init__(self, members: _Members, parts: Indices, counts: Sequence[int]) -> None:
        self._members, self._parts, self._work = members, parts, 0
        self._groups_in = np.bincount(parts, minlength=len(counts))
        while not self._groups_in.all():
            spare = np.flatnonzero(self._groups_in[parts] > 1)
            self._assign(spare[members.sizes[spare].argmin()], int(self._groups_in.argmin()))
        held = np.zeros((len(counts), len(members.class_sizes) + 1))
        np.add.at(held, (parts[members.groups], members.classes), members.rows)
        held[:, _ALL] = held.sum(axis=1)
        shares = np.outer(counts, np.append(members.class_sizes, sum(counts))) / sum(counts)
        self._excess = (held - shares).tolist()
        # A part's size weighs as much as all its classes together, or small classes would keep out of small parts.
        shares[:, _ALL] /= len(members.class_sizes)
        self._shares = shares.tolist()

    def improve(self, seed: int) -> None:
        """Try random pairs of groups, until none helps or the work is spent."""
        count, has_improved = len(self._parts), True
        pairs = permuted(0, min(count**2, _MOST_WORK), count**2, key("split", "pairs", seed)).tolist()
        while has_improved:
            has_improved = False
            for pair in pairs:
                if self._work > _MOST_WORK:
                    return
                has_improved |= self._exchange(*divmod(pair, count))

    def _exchange(self, one: int, other: int) -> bool:
        """Move one group to the other's part, or else swap the two, if that helps. Say whether it did."""
        giver, taker = int(self._parts[one]), int(self._parts[other])
        if giver == taker:
            return False
        rows = self._members.of(one)
        if self._groups_in[giver] == 1 or not self._pass_on(rows, giver, taker):
            rows.subtract(self._members.of(other))
            if not self._pass_on(rows, giver, taker):
                return False
            self._assign(other, giver)
        self._assign(one, taker)
        return True

    def _pass_on(self, rows: Mapping[int, int], giver: int, taker: int) -> bool:
        """Count so many rows of each class for another part, if that helps. Say whether it did."""
        self._work += len(rows) + 2
        given, taken, change = self._excess[giver], self._excess[taker], 0.0
        for label, count in rows.items():
            change += count * (count - 2 * given[label]) / self._shares[giver][label]
            change += count * (count + 2 * taken[label]) / self._shares[taker][label]
        if change > -1e-9:
            return False
        for label, count in rows.items():
            given[label] -= count
            taken[label] += count
        return True

    def _assign(self, group: int, part: int) -> None:
        self._groups_in[self._parts[group]] -= 1
        self._groups_in[part] += 1
        self._parts[group] = part
