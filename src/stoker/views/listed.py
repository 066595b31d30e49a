"""Files in the order of the user's list, over the same files in natural order."""

from collections.abc import Iterator

import numpy as np

from stoker.columns.arrays import Indices
from stoker.order.blocks import Blocks
from stoker.order.keys import digest
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.subsets import Take
from stoker.views.view import View


def reordered(view: View, order: Spans | None) -> View:
    """Return the view with its rows in the order of the spans, which hold each row once."""
    return view if order is None or (np.diff(order.starts) > 0).all() else Listed(view, order)


class Listed(Take):
    """A permutation that moves whole runs of rows, and so needs memory only for each run."""

    def __init__(self, child: View, order: Spans) -> None:
        View.__init__(self, child.count, [child])
        self.child, self.form, self.schema, self.order = child, child.form, child.schema, order

    def source_rows(self, rows: Indices) -> Indices:
        return self.order.at(rows)

    def pruned(self, wanted: frozenset[str]) -> View:
        return Listed(self.child.pruned(wanted), self.order)

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        cuts = np.union1d(spans.offsets, spans.count_below(self.order.offsets))
        starts = self.source_rows(spans.at(cuts[:-1]))
        yield self.child, Spans(starts, starts + np.diff(cuts)).merged()

    def _moved(self, marks: Indices) -> Indices:
        """Return where the rows before and after each of the child's marks now end and begin."""
        back = self.order.inverse()
        return np.union1d(back.at(marks[marks < self.count]), back.at(marks[marks > 0] - 1) + 1)

    @cached_property
    def blocks(self) -> Blocks:
        inner = self.child.blocks
        edges = np.union1d(self._moved(inner.edges), self.order.offsets)
        starts = self.source_rows(edges[:-1])
        sizes = inner.bytes_before(starts + np.diff(edges)) - inner.bytes_before(starts)
        return Blocks(edges, sizes, inner.costs[inner.holding(starts)], None, inner.streams)

    @cached_property
    def gaps(self) -> Indices:
        return self._moved(self.child.gaps)

    @cached_property
    def seams(self) -> Indices:
        return np.setdiff1d(np.union1d(self._moved(self.child.seams), self.order.offsets), [0, self.count])

    @cached_property
    def holdable(self) -> bool:
        return self.child.holdable

    @cached_property
    def recipe(self) -> str | int:
        return digest(self.order.starts, self.order.stops)
