"""Some of a dataset's rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.order.blocks import Blocks
from stoker.order.keys import digest, key, permuted
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import Transform
from stoker.views.view import View

_PIECE = 1 << 20


def take(view: View, index: range | Array, make: "Callable[[View, range | Array], Take] | None" = None) -> View:
    """Go below the user's functions, so that a window holds just the subset's rows and finds them by block."""
    return view.after(take(view.child, index, make)) if isinstance(view, Transform) else (make or Take)(view, index)


class Take(View):
    """Row i is the child's row `index[i]`."""

    def __init__(self, child: View, index: range | Array) -> None:
        super().__init__(len(index), [child])
        self.child, self.form, self.schema = child, child.form, child.schema
        self._index: range | Array = (
            index if isinstance(index, range) else index.astype(narrowest(child.count), copy=False)
        )

    def source_rows(self, rows: Indices) -> Indices:
        index = self._index
        return rows * index.step + index.start if isinstance(index, range) else index.take(rows).astype(np.int64)

    def _inner(self, request: Request) -> Request:
        return request.moved(self.source_rows(request.rows))

    def _read(self, request: Request) -> Batch:
        return self.child.read(self._inner(request))

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return self.child.batches(self._inner(request), bounds)

    def row_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
        if self.form == "rows":
            return self.child.row_batches(self._inner(request), bounds)
        return super().row_batches(request, bounds)

    def read_rows(self, request: Request) -> Any:
        return self.child.read_rows(self._inner(request)) if self.form == "rows" else super().read_rows(request)

    def read_finished(self, request: Request) -> Any:
        return self.child.read_finished(self._inner(request))

    def pruned(self, wanted: frozenset[str]) -> View:
        return Take(self.child.pruned(wanted), self._index)

    def locate(self, row: int) -> str:
        return self.child.locate(int(self.source_rows(np.array([row], np.int64))[0]))

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        if isinstance(self._index, range) and self._index.step == 1:
            yield self.child, spans.shifted(self._index.start)
        else:
            yield self.child, Spans.of_rows(self.source_rows(spans.rows()))

    @cached_property
    def blocks(self) -> Blocks:
        return self.child.blocks.subset(self._index)

    @cached_property
    def gaps(self) -> Indices:
        index, inner = self._index, self.child.gaps
        if not self.count:
            return inner[:0]
        # Its own ends are gaps unless they are the child's.
        first, end = int(index[0]), int(index[-1]) + 1
        ends = [0] * (first > 0 or first in inner) + [self.count] * (end < self.child.count or end in inner)
        if isinstance(index, range) and index.step == 1:
            jumps = inner[(inner > first) & (inner < end)] - first
        else:
            rows = self.source_rows(np.arange(self.count))
            jumps = np.flatnonzero((np.diff(rows) != 1) | np.isin(rows[1:], inner)) + 1
        return np.union1d(jumps, np.array(ends, np.int64))

    @cached_property
    def seams(self) -> Indices:
        inner = self.child.seams
        if not len(inner):
            return inner
        if isinstance(index := self._index, range) and index.step == 1:
            return inner[(inner > index.start) & (inner < index.stop)] - index.start
        return np.flatnonzero(np.diff(inner.searchsorted(self.source_rows(np.arange(self.count)), "right"))) + 1

    @cached_property
    def holdable(self) -> bool:
        index = self._index
        in_order = index.step > 0 if isinstance(index, range) else not (index[1:] < index[:-1]).any()
        return in_order and self.child.holdable

    @cached_property
    def recipe(self) -> str | int:
        return str(self._index) if isinstance(self._index, range) else digest(self._index)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.child.fingerprint, self.recipe)


class Part(Take):
    """One of the parts that `split` made. With `by_name`, its rows were drawn from a list's files in natural order."""

    kind = "Take"

    def __init__(self, child: View, index: range | Array, by_name: bool) -> None:
        super().__init__(child, index)
        self.by_name = by_name

    def pruned(self, wanted: frozenset[str]) -> View:
        return Part(self.child.pruned(wanted), self._index, self.by_name)


def narrowest(count: int) -> type:
    return np.int32 if count < 2**31 else np.int64


def split_counts(sizes: Sequence[Any], count: int) -> list[int]:
    """Return whole numbers of rows from numbers of rows or from fractions. Odd rows go to the largest remainders."""
    if not isinstance(sizes, Sequence | np.ndarray) or not all(isinstance(size, Real) for size in sizes):
        raise TypeError(f"sizes must be a list of fractions or of row counts, such as [0.9, 0.1], not {sizes!r}")
    if not len(sizes) or not all(size >= 0 for size in sizes):
        raise ValueError(f"sizes needs at least one part, and none may be negative; got {sizes!r}")
    total = math.fsum(sizes)
    if all(isinstance(size, Integral) for size in sizes) and sum(map(int, sizes)) == count:
        return list(map(int, sizes))
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise ValueError(
            f"sizes {list(sizes)} add up to {total:g}; give fractions that add up to 1, or counts that add up "
            f"to the {count} rows"
        )
    from fractions import Fraction

    weights = [Fraction(float(size)) for size in sizes]
    shares = [weight * count / sum(weights) for weight in weights]
    counts = [math.floor(share) for share in shares]
    for part in sorted(range(len(sizes)), key=lambda part: counts[part] - shares[part])[: count - sum(counts)]:
        counts[part] += 1
    return counts


def split(counts: Sequence[int], seed: int | None) -> list[range | Array]:
    """Return disjoint sets of rows, each in rising order so that it keeps to blocks. Consecutive without a seed."""
    edges = np.cumsum([0, *counts]).tolist()
    if seed is None:
        return [range(low, high) for low, high in pairwise(edges)]
    total = edges[-1]
    parts: list[Array] = [np.empty(count, narrowest(total)) for count in counts]
    filled = [0] * len(counts)
    for start in range(0, total, _PIECE):
        tickets = permuted(start, min(start + _PIECE, total), total, key("split", seed))
        for part, (low, high) in enumerate(pairwise(edges)):
            rows = np.flatnonzero((tickets >= low) & (tickets < high)) + start
            parts[part][filled[part] :][: len(rows)] = rows
            filled[part] += len(rows)
    return list(parts)
