"""Rows drawn afresh in each epoch, in proportion to their weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, is_tensor, tensor_to_array
from stoker.order.blocks import Blocks
from stoker.order.keys import digest, key
from stoker.order.weights import draw_counts
from stoker.support.lazy import cached_property
from stoker.views.subsets import Take, narrowest
from stoker.views.view import View


class Resample(Take):
    """Its rows keep their stored order, so they keep to blocks. Windows hold the child's rows, once each."""

    varies, holdable = True, False
    _drawn = ("_index",)

    def __init__(self, child: View, weights: Array, length: int) -> None:
        View.__init__(self, length, [child])
        self.child, self.form, self.schema = child, child.form, child.schema
        self.weights = weights

    @cached_property
    def _index(self) -> Array:  # type: ignore[override]
        counts = draw_counts(self.weights, self.count, key(self.drawing.key, "resample"))
        return np.repeat(np.arange(len(counts), dtype=narrowest(len(counts))), counts)

    def pruned(self, wanted: frozenset[str]) -> View:
        return Resample(self.child.pruned(wanted), self.weights, self.count)

    @cached_property
    def blocks(self) -> Blocks:
        blocks, index = self.child.blocks, self._index
        distinct = index[np.append(True, index[1:] > index[:-1])]
        return replace(blocks.subset(index), sizes=blocks.subset(distinct).sizes)

    @cached_property
    def recipe(self) -> str | int:
        return key("resample", self.count, digest(self.weights.view(np.int64)))


def checked_weights(weights: Any, count: int, what: str) -> Array:
    """Return one float64 for each of so many things, of which the greatest is 1."""
    given = tensor_to_array(weights) if is_tensor(weights) else np.asarray(weights)
    if given.dtype.kind not in "biuf" or given.ndim != 1:
        raise TypeError(f"weights must be a list or an array with a number for each {what}, not {weights!r:.80}")
    if len(given) != count:
        raise ValueError(f"there are {len(given):,} weights for {count:,} {what}s; give one for each")
    if len(bad := np.flatnonzero(~(np.isfinite(given) & (given >= 0)))):
        raise ValueError(f"the weight of {what} {bad[0]} is {given[bad[0]]}; weights must be finite and not negative")
    if not given.any():
        raise ValueError(f"no {what} has a weight above 0, so there is nothing to draw; give some a weight")
    return given.astype(np.float64) / float(given.max())
