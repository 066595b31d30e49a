"""Preparing a series for sliding windows: where it breaks, and which of its lists are really vectors."""

from collections.abc import Mapping

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Field
from stoker.order.blocks import Blocks
from stoker.order.keys import digest, key
from stoker.support.lazy import cached_property
from stoker.views.columns import ColumnView
from stoker.views.request import Request
from stoker.views.view import View


class Episodes(ColumnView):
    """The same rows with a gap before each of `breaks`, which stays there whichever columns are left out."""

    def __init__(self, child: View, breaks: Indices) -> None:
        super().__init__(child)
        self.schema, self.breaks = child.schema, np.setdiff1d(breaks, [0, child.count])
        self.recipe = digest(self.breaks)

    def pruned(self, wanted: frozenset[str]) -> View:
        return Episodes(self.child.pruned(wanted), self.breaks)

    @cached_property
    def gaps(self) -> Indices:
        return np.union1d(self.child.gaps, self.breaks)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.child.fingerprint, self.recipe)


class Even(ColumnView):
    """Ragged columns, whose rows are known to have these `lengths`, as arrays."""

    def __init__(self, child: View, lengths: Mapping[str, int]) -> None:
        super().__init__(child)
        self._lengths = self.recipe = dict(lengths)
        self._touched = frozenset(lengths)
        self.schema = {
            name: Field(field.dtype, (lengths[name], *field.shape[1:])) if name in lengths else field
            for name, field in (child.schema or {}).items()
        }

    def _apply(self, batch: Batch, request: Request) -> Batch:
        arrays = dict(batch)
        for name, length in self._lengths.items():
            rows = batch[name]
            assert isinstance(rows, Ragged)
            arrays[name] = rows.values.reshape(len(rows), length, *rows.values.shape[1:])
        return arrays

    def pruned(self, wanted: frozenset[str]) -> View:
        return Even(self.child.pruned(wanted), {name: size for name, size in self._lengths.items() if name in wanted})

    @cached_property
    def blocks(self) -> Blocks:
        return self.child.blocks
