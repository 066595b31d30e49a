"""How long each row of a column is, found with as little reading as can be."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Array, Indices
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, dense_shape
from stoker.dataset.combine import Concat
from stoker.dataset.leaf import Leaf
from stoker.dataset.mix import Mix
from stoker.dataset.node import Node
from stoker.dataset.request import Request
from stoker.dataset.scan import scan
from stoker.dataset.subsets import Take
from stoker.dataset.views import Cast, Select, select
from stoker.errors import DataError
from stoker.order.rules import narrowed


def lengths_in(name: str, column: Column | Sequence[Any]) -> Indices:
    if isinstance(column, Ragged):
        return column.lengths
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return np.full(len(column), column.shape[1], np.int64)
    try:
        return np.fromiter(map(len, column), np.int64, len(column))
    except TypeError:
        raise DataError(
            f"column {name!r} has a row that is no sequence, so it has no length; name a column of sequences, "
            "and replace its nulls with fill_null"
        ) from None


class Lengths:
    """Reads each stored row once, however often it is drawn.

    With `most_bad`, a row that cannot be read counts as one item, so that it fails again in its turn.
    """

    def __init__(self, column: str, most_bad: int, skippable: Callable[[Exception], bool]) -> None:
        self._column, self._most_bad, self._skippable = column, most_bad, skippable
        self._good = self._bad = 0
        self._known: dict[tuple[Node, ...], Array] = {}

    def of(self, node: Node, views: tuple[Node, ...] = ()) -> Array:
        """`views` lie above the node, highest first, and keep its rows."""
        if not node.varies:
            name = (*(view.original for view in views), node)
            if name not in self._known:
                self._known[name] = self._measure(node, views)
            return self._known[name]
        if node.keeps_rows:
            return self.of(node.children[0], (*views, node))
        if isinstance(node, Mix):
            parts = [(at, self.of(part, views)[rows]) for part, at, rows in node.origins(np.arange(node.count))]
            lengths = np.empty(node.count, np.result_type(*{found.dtype for _, found in parts}))
            for at, found in parts:
                lengths[at] = found
            return lengths
        if isinstance(node, Take):
            return self.of(node.child, views)[node.source_rows(np.arange(node.count))]
        if isinstance(node, Concat):
            return np.concatenate([self.of(part, views) for part in node.children])
        # Held to this epoch's rows, which a scan would else draw again.
        node = node.over(node.children)
        node.varies = False
        return self._scanned(_beneath(views, node))

    def _measure(self, node: Node, views: tuple[Node, ...]) -> Array:
        node = select(_beneath(views, node), (self._column,))
        stored = self._stored(node)
        return self._scanned(node) if stored is None else narrowed(stored)

    def _scanned(self, node: Node) -> Array:
        return np.concatenate([np.zeros(0, np.uint16), *map(narrowed, scan(node, None, self._read))])

    def _stored(self, node: Node) -> Indices | None:
        """The lengths, where a schema or an index has them."""
        if node.schema is not None and (shape := dense_shape(node.schema[self._column])):
            return np.full(node.count, shape[0], np.int64)
        if isinstance(node, Leaf) and node.schema and node.schema[self._column].shape:
            if not hasattr(node.source, "lengths"):
                return None
            lengths = np.asarray(node.source.lengths(self._column), np.int64)
            if lengths.shape != (node.count,) or (lengths < 0).any():
                raise DataError(f"{node}.lengths must give a length for each of its {node.count:,} rows")
            return lengths
        if type(node) not in (Select, Cast, Take, Concat):
            return None
        parts = [part for child in node.children if (part := self._stored(child)) is not None]
        if len(parts) < len(node.children):
            return None
        return parts[0][node.source_rows(np.arange(node.count))] if isinstance(node, Take) else np.concatenate(parts)

    def _read(self, node: Node, request: Request) -> Iterator[Indices]:
        try:
            batch = node.read_whole(request, to_pad=True)
            require_columns([self._column], batch)
            yield lengths_in(self._column, batch[self._column])
            self._good += 1
        except Exception as error:
            hopeless = not self._good and self._bad > self._most_bad
            # Another rank might read that row, and would then plan other batches.
            passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None)
            if not self._most_bad or hopeless or passing or not self._skippable(error):
                error.add_note(f"while finding the lengths of column {self._column!r}")
                raise
            if len(request.rows) == 1:
                self._bad += 1
                yield np.ones(1, np.int64)
                return
            for half in np.array_split(np.arange(len(request.rows)), 2):
                yield from self._read(node, request.part(half))


def _beneath(views: tuple[Node, ...], node: Node) -> Node:
    for view in reversed(views):
        node = view.over([node])
    return node
