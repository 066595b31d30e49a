"""How sequences are grouped by their lengths: into batches under a budget, or into packed rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.order.keys import Indices, key, permuted

ENDLESS = 1 << 62
# Neighbouring batches trade rows, within about this share of a pool's batches.
_NEIGHBOURHOODS = 256
# Where a length is shared by fewer sequences than this on average, trading places among equals changes little.
_FEW_EQUALS = 4


class Shape(NamedTuple):
    """Group g is the slots `bounds[g]:bounds[g + 1]`.

    Sequences are sorted by falling class, and slot s takes number `takes[s]` of them, or number s.
    """

    bounds: Indices
    takes: NDArray[Any] | None = None


class Rule(ABC):
    # Whether slots are tokens and not sequences.
    cuts = False
    keeps_empty = False

    @abstractmethod
    def classes(self, lengths: Indices) -> Indices:
        """Return sequences of one class can trade places, and leave the shape as it is."""

    @abstractmethod
    def costs(self, lengths: Indices) -> NDArray[Any]:
        """Return about how much of a group each sequence takes, in any unit."""

    @abstractmethod
    def shape(self, lengths: Indices) -> Shape: ...

    def spare_groups(self, lengths: Indices, groups: int) -> int:
        """Return how many more groups than the least `regrouped` needs, to have room for other ways of grouping."""
        return 0

    def regrouped(self, lengths: Indices, shape: Shape, draw: int) -> Shape:
        """Return as many groups, drawn afresh. The lengths are those of the sequences, sorted by falling class."""
        return shape


@dataclass(frozen=True)
class Budget(Rule):
    """Batches of sequences of like length. `least` and `most` bound the width that one is padded or cut to."""

    max_tokens: int
    max_rows: int
    boundaries: tuple[int, ...]
    multiple_of: int
    least: int
    most: int
    keeps_empty = True

    def rounded(self, lengths: Indices) -> Indices:
        return lengths + -lengths % self.multiple_of if self.multiple_of > 1 else lengths

    def _widths(self, lengths: Indices) -> Indices:
        return self.rounded(lengths).clip(max(self.least, 1), self.most)

    def _fitting(self, lengths: Indices) -> Indices:
        return np.minimum(self.max_tokens // self._widths(lengths), self.max_rows)

    def classes(self, lengths: Indices) -> Indices:
        return np.searchsorted(self.boundaries, lengths, "right") if self.boundaries else self._widths(lengths)

    def costs(self, lengths: Indices) -> NDArray[Any]:
        return 1 / self._fitting(lengths)

    def shape(self, lengths: Indices) -> Shape:
        falling = _falling(lengths)
        if self.boundaries:
            starts = np.flatnonzero(np.diff(self.classes(falling), prepend=-1)).tolist()
            ends, sizes = [*starts[1:], len(falling)], self._fitting(falling[starts]).tolist()
            firsts = np.concatenate([np.arange(*run) for run in zip(starts, ends, sizes, strict=True)])
        else:
            firsts = np.empty(len(falling), np.int64)
            firsts = firsts[: _kernels.follow(self._fitting(falling), firsts)]
        return Shape(np.append(firsts, len(falling)))

    def regrouped(self, lengths: Indices, shape: Shape, draw: int) -> Shape:
        """Within each run of neighbouring batches, the rows that would fit any of them trade places."""
        sizes = np.diff(shape.bounds)
        if self.boundaries or _has_many_equals(self.classes(lengths), max(_FEW_EQUALS, 2 * len(lengths) // len(sizes))):
            return shape
        span = max(len(sizes) // _NEIGHBOURHOODS, 2)
        runs = (np.arange(len(sizes)) + key(draw, "offset") % span) // span
        largest = np.maximum.reduceat(sizes, np.flatnonzero(np.diff(runs, prepend=-1)))
        runs = np.repeat(runs, sizes)
        free = np.flatnonzero(self._fitting(lengths) >= largest[runs])
        mixed, takes = free[permuted(0, len(free), len(free), draw)], np.arange(len(lengths))
        takes[free] = mixed[np.argsort(narrowed(runs[mixed]), kind="stable")]
        return Shape(shape.bounds, takes)


@dataclass(frozen=True)
class BestFit(Rule):
    """Rows of whole sequences. The longest goes first, each into the fullest row that has room."""

    seq_len: int

    def classes(self, lengths: Indices) -> Indices:
        return np.minimum(lengths, self.seq_len)

    def costs(self, lengths: Indices) -> NDArray[Any]:
        return self.classes(lengths)

    def shape(self, lengths: Indices) -> Shape:
        rows = np.empty(len(lengths), np.int64)
        _kernels.best_fit(_falling(self.classes(lengths)), self.seq_len, rows)
        return Shape(np.append(0, np.cumsum(np.bincount(rows))), narrowed(np.argsort(rows, kind="stable")))

    def spare_groups(self, lengths: Indices, groups: int) -> int:
        return 0 if _has_many_equals(self.classes(lengths), _FEW_EQUALS) else min(groups // 32, 2 + groups // 500)

    def regrouped(self, lengths: Indices, shape: Shape, draw: int) -> Shape:
        """Deal the sequences into a few heaps at random and pack each apart, if that takes no more rows."""
        groups = len(shape.bounds) - 1
        if _has_many_equals(self.classes(lengths), _FEW_EQUALS):
            return shape
        for attempt, heaps in enumerate((4, 3, 2, 2, 2)):
            owners = permuted(0, len(lengths), len(lengths), key(draw, attempt)) % heaps
            members = [own for heap in range(heaps) if len(own := np.flatnonzero(owners == heap))]
            shapes = [self.shape(lengths[own]) for own in members]
            sizes = np.concatenate([np.diff(one.bounds) for one in shapes])
            if len(sizes) <= groups:
                takes = np.concatenate([own[one.takes] for own, one in zip(members, shapes, strict=True)])
                return Shape(divided(np.append(0, np.cumsum(sizes)), groups - len(sizes)), takes)
        return shape


@dataclass(frozen=True)
class Flow(Rule):
    """Rows cut from sequences that are laid end to end."""

    seq_len: int
    cuts = True

    def classes(self, lengths: Indices) -> Indices:
        return np.zeros(len(lengths), np.int64)

    def costs(self, lengths: Indices) -> NDArray[Any]:
        return lengths

    def shape(self, lengths: Indices) -> Shape:
        tokens = int(lengths.sum())
        return Shape(np.append(np.arange(0, tokens, self.seq_len), tokens))


def narrowed(numbers: NDArray[Any]) -> NDArray[Any]:
    """Return the same numbers, none of which is negative, in less memory. NumPy sorts 16 bits in linear time."""
    most = numbers.max(initial=0)
    return numbers.astype(np.uint16 if most < 1 << 16 else np.int32 if most < 1 << 31 else np.int64, copy=False)


def _has_many_equals(classes: Indices, many: int) -> bool:
    """Return whether a class has so many sequences on average."""
    return len(classes) >= many * len(np.unique(narrowed(classes)))


def _falling(lengths: Indices) -> Indices:
    return np.sort(narrowed(lengths), kind="stable")[::-1].astype(np.int64)


def divided(bounds: Indices, more: int) -> Indices:
    """Halve the largest groups until there are so many more, or none can be halved."""
    while more > 0:
        sizes = np.diff(bounds)
        chosen = np.argsort(-sizes, kind="stable")[:more]
        if not len(chosen := chosen[sizes[chosen] > max(sizes.max() // 2, 1)]):
            break
        bounds, more = np.sort(np.append(bounds, bounds[chosen] + sizes[chosen] // 2)), more - len(chosen)
    return bounds
