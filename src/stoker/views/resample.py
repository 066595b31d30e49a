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
        drawn = replace(blocks.subset(index), sizes=blocks.subset(distinct).sizes)
        return drawn if self.has_old_blocks else _spread(drawn, 2 * -(-self.count // len(blocks)))

    @cached_property
    def recipe(self) -> str | int:
        return key("resample", self.count, digest(self.weights.view(np.int64)))


def _spread(blocks: Blocks, draws: int) -> Blocks:
    """Make a block of each so many draws of the blocks that have more, so that no window gets them all.

    Each takes its turn through all of the block's rows, and so decodes it again. With `draws` at twice the mean, that
    adds at most half as many blocks as there were.
    """
    counts = np.diff(blocks.edges)
    parts = np.maximum(counts // draws, 1)
    if (parts == 1).all():
        return blocks
    positions = np.arange(blocks.count)
    for block in np.flatnonzero(parts > 1).tolist():
        own = positions[blocks.edges[block] : blocks.edges[block + 1]]
        own[:] = own[np.argsort(np.arange(len(own)) % parts[block], kind="stable")]
    rows = positions if blocks.rows is None else blocks.rows[positions]
    return replace(blocks.split(parts), sizes=np.repeat(blocks.sizes, parts), rows=rows)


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
