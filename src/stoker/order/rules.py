"""How sequences are grouped by their lengths: into batches under a budget, or into packed rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.order.keys import Indices

ENDLESS = 1 << 62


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

    def _widths(self, lengths: Indices) -> Indices:
        rounded = lengths + -lengths % self.multiple_of if self.multiple_of > 1 else lengths
        return rounded.clip(max(self.least, 1), self.most)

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
