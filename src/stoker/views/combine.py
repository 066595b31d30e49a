"""Datasets one after another, and side by side."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.ragged import Ragged, absent_rows
from stoker.columns.schema import OBJECTS, Batch, Column, Field, Schema, common_field, dense_bytes, dense_shape
from stoker.errors import DataError
from stoker.messages import listing
from stoker.order.blocks import Blocks, one_after_another, side_by_side
from stoker.order.keys import key
from stoker.order.spans import Spans
from stoker.sources.arrays import require_equal_lengths
from stoker.support.lazy import cached_property
from stoker.views.columns import select
from stoker.views.limits import require_countable
from stoker.views.request import Context, Request
from stoker.views.sample_rates import require_one_rate
from stoker.views.stream import require_length
from stoker.views.view import View

T = TypeVar("T")

_PROBED_ROWS = 8


class Concat(View):
    """`labels` name the parts in errors."""

    def __init__(self, parts: Sequence[View], labels: Sequence[str], advice: str) -> None:
        for part in parts:
            require_length(part, "concat or mix")
        # A part with no rows often has a made-up schema.
        kept = [at for at, part in enumerate(parts) if part.count] or [0]
        parts, self._labels, self._advice = [parts[at] for at in kept], [labels[at] for at in kept], advice
        require_one_rate(parts, self._labels)
        require_countable(sum(part.count for part in parts))
        self._starts = offsets_of(np.array([part.count for part in parts]))
        super().__init__(int(self._starts[-1]), parts)
        forms = {part.form for part in parts}
        self.form = "rows" if forms == {"rows"} else "columns"
        lists = dict.fromkeys(_nested_lists(parts), OBJECTS)
        known = [
            (label, part.schema | lists)
            for label, part in zip(self._labels, parts, strict=True)
            if part.schema is not None
        ]
        self._common = agreed_schema(known, advice) if known else None
        self.schema = self._common if len(known) == len(parts) else None

    def of(self, parts: Sequence[View]) -> "Concat":
        """Return the same combination of other parts."""
        return Concat(parts, self._labels, self._advice)

    def _shares(self, request: Request) -> Iterator[tuple[View, Indices, Request]]:
        """Yield each part that has some of the rows, their places, and the request for them."""
        owners = self._starts[1:-1].searchsorted(request.rows, "right")
        if not len(owners) or (owners == owners[0]).all():
            owner = owners[0] if len(owners) else 0
            yield (self.children[owner], np.arange(len(owners)), request.moved(request.rows - self._starts[owner]))
            return
        order = np.argsort(owners, kind="stable")
        for low, high in pairwise([0, *(np.flatnonzero(np.diff(owners[order])) + 1).tolist(), len(order)]):
            owner, places = owners[order[low]], order[low:high]
            yield self.children[owner], places, request.part(places, request.rows[places] - self._starts[owner])

    def _read(self, request: Request) -> Batch:
        shares = list(self._shares(request))
        if len(shares) > 1 and self.schema is not None and dense_bytes(self.schema) and request.context.crop is None:
            return self._read_side_by_side(shares, self.schema, request)
        pieces = [(places, self._conformed(part.read(inner))) for part, places, inner in shares]
        return batch.interleave(pieces, request.context.allocate)

    def _read_side_by_side(
        self, shares: Sequence[tuple[View, Indices, Request]], schema: Schema, request: Request
    ) -> Batch:
        """Have the parts fill stretches of one array for each plain column, so that one gather puts it in order."""
        count, allocate = len(request.rows), request.context.allocate
        shapes = {name: shape for name, field in schema.items() if (shape := dense_shape(field)) is not None}
        joined = {name: allocate((count, *shape), schema[name].dtype) for name, shape in shapes.items()}
        order, pieces, low = np.empty(count, np.int64), [], 0
        for part, places, inner in shares:
            high = low + len(places)
            out = {name: array[low:high] for name, array in joined.items()}
            pieces.append((places, piece := self._conformed(part.read(inner.to(out).coding(request.coded)))))
            for name, stretch in out.items():
                if type(piece[name]) is not np.ndarray:  # it has nulls
                    del joined[name]
                elif piece[name] is not stretch:
                    stretch[...] = piece[name]
            order[places], low = np.arange(low, high), high
        rest = [(places, {name: piece[name] for name in schema if name not in joined}) for places, piece in pieces]
        others = batch.interleave(rest, allocate) if len(joined) < len(schema) else {}
        return {
            name: batch.take(joined[name], order, partial(request.place, name)) if name in joined else others[name]
            for name in schema
        }

    def _by_batch(
        self, request: Request, bounds: Sequence[int], read: Callable[[View, Request, list[int]], Iterator[T]]
    ) -> Iterator[list[tuple[Indices, T]]]:
        """Start each part on all its rows of a run. Then give each batch's pieces, with their places in it."""
        by_batch: list[list[tuple[Indices, Iterator[T]]]] = [[] for _ in bounds[1:]]
        for part, places, inner in self._shares(request):
            edges = places.searchsorted(bounds).tolist()
            coming = read(part, inner, list(dict.fromkeys(edges)))
            for number in np.flatnonzero(np.diff(edges)).tolist():
                by_batch[number].append((places[edges[number] : edges[number + 1]] - bounds[number], coming))
        return ([(places, next(coming)) for places, coming in shares] for shares in by_batch)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        def joined(pieces: list[tuple[Indices, Batch]]) -> Batch:
            conformed = [(places, self._conformed(piece)) for places, piece in pieces]
            return batch.interleave(conformed, request.context.allocate)

        return map(joined, self._by_batch(request, bounds, lambda part, inner, edges: part.batches(inner, edges)))

    def _conformed(self, columns: Batch) -> Batch:
        if self.schema is not None:
            return {name: _conformed(columns[name], field) for name, field in self.schema.items()}
        if self._common is not None and columns.keys() != self._common.keys():
            raise DataError(
                f"some rows have the columns {listing(self._common)} and others {listing(columns)}; {self._advice}"
            )
        return columns

    def read_rows(self, request: Request) -> Any:
        if self.form != "rows":
            return super().read_rows(request)
        return _in_place([(places, part.read_rows(inner)) for part, places, inner in self._shares(request)])

    def row_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
        if self.form != "rows":
            return super().row_batches(request, bounds)
        return map(
            _in_place, self._by_batch(request, bounds, lambda part, inner, edges: part.row_batches(inner, edges))
        )

    def pruned(self, wanted: frozenset[str]) -> View:
        names = tuple(name for name in self._common or sorted(wanted) if name in wanted)
        return self.of([select(part, names) for part in self.children])

    def locate(self, row: int) -> str:
        owner = int(self._starts[1:-1].searchsorted(row, "right"))
        return self.children[owner].locate(row - int(self._starts[owner]))

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        positions = spans.count_below(self._starts)
        for owner in np.flatnonzero(np.diff(positions)).tolist():
            yield self.children[owner], spans.cut(*positions[owner : owner + 2]).shifted(-self._starts[owner])

    @cached_property
    def gaps(self) -> Indices:
        return np.unique(
            np.concatenate([part.gaps + at for part, at in zip(self.children, self._starts, strict=False)])
        )

    @cached_property
    def seams(self) -> Indices:
        inner = (part.seams + at for part, at in zip(self.children, self._starts, strict=False))
        return np.unique(np.concatenate([self._starts[1:-1], *inner]))

    @cached_property
    def blocks(self) -> Blocks:
        return one_after_another([part.blocks for part in self.children])


def _conformed(column: Column, field: Field) -> Column:
    """Widen a column. The null rows of a `Ragged` that becomes lists are None."""
    wider = batch.conform(column, field)
    if field == OBJECTS and isinstance(column, Ragged) and (absent := absent_rows(column)) is not None:
        return [None if is_null else row for row, is_null in zip(wider, absent.tolist(), strict=True)]
    return wider


def _nested_lists(parts: Sequence[View]) -> Iterator[str]:
    """Yield the columns that are lists of lists of numbers in some parts, and arrays in those where they are even."""
    schemas = {part: part.schema for part in parts if part.schema is not None}
    for name in next(iter(schemas.values()), ()):
        uneven = [part for part, schema in schemas.items() if schema.get(name) == OBJECTS]
        even = [schema.get(name) for schema in schemas.values() if schema.get(name) != OBJECTS] if uneven else []
        depths = {len(field.shape) if field and field.dtype.kind in "biuf" else 0 for field in even}
        if len(depths) == 1 and (depth := depths.pop()) > 1:
            firsts = (Request.of(np.arange(min(part.count, _PROBED_ROWS)), Context()) for part in uneven)
            probes = (select(part, (name,)).read(first)[name] for part, first in zip(uneven, firsts, strict=True))
            if all(_are_numbers(rows, depth) for rows in probes):
                yield name


def _are_numbers(items: Any, depth: int) -> bool:
    """Say whether each item is null, or numbers within so many levels of lists."""
    present = [item for item in items if item is not None]
    if not depth:
        return all(isinstance(item, int | float) for item in present)
    return all(isinstance(item, list) and _are_numbers(item, depth - 1) for item in present)


def agreed_schema(schemas: Sequence[tuple[str, Schema]], advice: str) -> Schema:
    """Return the columns that several labelled parts have, each in a type that holds the values of all."""
    first_label, common = schemas[0][0], dict(schemas[0][1])
    for label, schema in schemas[1:]:
        if odd := sorted(schema.keys() ^ common.keys()):
            has, lacks = (label, first_label) if odd[0] in schema else (first_label, label)
            raise DataError(f"{has} has the column {odd[0]!r} and {lacks} does not; {advice}")
        for name, field in schema.items():
            if (both := common_field(common[name], field)) is None:
                if field.dtype == common[name].dtype and len(field.shape) == len(common[name].shape) > 1:
                    advice += "; for volumes of many shapes, call patches on each file and concat the results"
                raise DataError(f"column {name!r} is {common[name]} in {first_label} and {field} in {label}; {advice}")
            common[name] = both
    return common


def _in_place(pieces: Sequence[tuple[Indices, Any]]) -> list[Any]:
    rows: list[Any] = [None] * sum(len(places) for places, _ in pieces)
    for places, piece in pieces:
        for place, row in zip(places.tolist(), piece, strict=True):
            rows[place] = row
    return rows


class Zip(View):
    def __init__(self, parts: Sequence[View], labels: Sequence[str], advice: str) -> None:
        for part in parts:
            require_length(part, "zip")
        require_equal_lengths({label: part.count for label, part in zip(labels, parts, strict=True)}, advice)
        super().__init__(parts[0].count, parts)
        self._labels, self._advice = labels, advice
        known = _merged([part.schema for part in parts if part.schema is not None])
        self.schema = known if all(part.schema is not None for part in parts) else None

    def over(self, children: Sequence[View]) -> Self:
        view = super().over(children)
        view.count = children[0].count
        return view

    def _inner(self, request: Request) -> Iterator[tuple[View, Request]]:
        for branch, part in enumerate(self.children):
            inner = request.to(None).coding(request.coded)
            if part.schema is None:
                inner.path = key(request.path, branch)
            elif request.out is not None:
                inner.out = {name: out for name, out in request.out.items() if name in part.schema}
            yield part, inner

    def _read(self, request: Request) -> Batch:
        return _merged([part.read(inner) for part, inner in self._inner(request)])

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        sides = [part.batches(inner, bounds) for part, inner in self._inner(request)]
        return (_merged([next(side) for side in sides]) for _ in bounds[1:])

    def pruned(self, wanted: frozenset[str]) -> View:
        unknown = sum(part.schema is None for part in self.children)
        elsewhere = wanted.difference(*(part.schema for part in self.children if part.schema is not None))
        kept = {}
        for label, part in zip(self._labels, self.children, strict=True):
            if part.schema is not None and wanted & part.schema.keys():
                kept[label] = part.pruned(wanted)
            elif part.schema is None and elsewhere:
                kept[label] = part.pruned(elsewhere) if unknown == 1 else part
        return Zip(list(kept.values()), list(kept), self._advice) if kept else self.children[0].pruned(wanted)

    def locate(self, row: int) -> str:
        return " and ".join(dict.fromkeys(part.locate(row) for part in self.children[:3]))

    @cached_property
    def blocks(self) -> Blocks:
        return side_by_side([part.blocks for part in self.children])


def _merged(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        if twice := merged.keys() & part.keys():
            raise ValueError(f"two of the datasets side by side have the column {min(twice)!r}; rename one")
        merged |= part
    return merged
