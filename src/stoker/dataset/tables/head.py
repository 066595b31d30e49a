"""The first rows of a dataset, to look at."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, computable, is_masked
from stoker.columns.batch import cut
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Schema, schema_of
from stoker.columns.sparse import Sparse
from stoker.dataset.scans import summaries
from stoker.dataset.tables.display import Grid, Printable, cell, heading
from stoker.messages import counted
from stoker.views.request import Context, Request, Turns
from stoker.views.view import View

_MOST_COLUMNS_SHOWN = 100


class Head(Printable, dict[str, list[Any]]):
    """A list of the first values of each column, in which a null is None. It prints as a table."""

    def __init__(self, columns: dict[str, list[Any]], schema: Schema, rows: int | None) -> None:
        super().__init__(columns)
        self._schema, self._rows = schema, rows

    def _grid(self) -> Grid:
        names = list(islice(self, _MOST_COLUMNS_SHOWN))
        lines = [list(map(cell, row)) for row in zip(*map(self.__getitem__, names), strict=True)]
        total = "the rows" if self._rows is None else counted(self._rows, "row")
        note = f"{len(lines):,} of {total}" + f", {len(names)} of {len(self):,} columns" * (len(names) < len(self))
        return Grid([list(map(heading, names)), [heading(str(self._schema[name])) for name in names]], lines, note)


def head(view: View, count: int) -> Head:
    schema = dict(view.schema or {})
    columns: dict[str, list[Any]] = {name: [] for name in schema}
    for batch in _first_batches(view, count):
        schema = schema_of(batch) | schema
        for name, column in batch.items():
            columns.setdefault(name, []).extend(_values(column))
    return Head(columns, schema, view.count if view.numbering.has_length else None)


def _first_batches(view: View, count: int) -> Iterator[Batch]:
    """Yield the first rows with their nulls, which indexing would refuse."""
    if view.numbering.has_length:
        request = Request.of(np.arange(min(count, view.count)), Context(turns=Turns()))
        yield view.with_usual_kinds(view.read(request), request)
        return
    with closing(summaries(view, dict, 0)) as batches:
        for batch in batches:
            yield cut(batch, 0, count)
            if (count := count - max(map(len, batch.values()), default=0)) <= 0:
                return


def _values(column: Column) -> list[Any]:
    """Return each row. A sparse one is a dict of the values that it stores, by their indices."""
    if isinstance(column, list):
        return column
    if isinstance(column, Sparse):
        rows = (column[row : row + 1] for row in range(len(column)))
        return [dict(zip(row.indices.tolist(), _values(row.values), strict=True)) for row in rows]
    if isinstance(column, Ragged):
        absent = ragged.absent_rows(column)
        return [None if absent is not None and absent[at] else _array(row) for at, row in enumerate(column)]
    if column.ndim > 1:
        return list(map(_array, column))
    column = computable(column)
    items = list(column) if column.dtype.kind in "mM" else column.tolist()
    return [None if item != item else item for item in items]


def _array(row: Array) -> Any:
    """Return a row as an array, or as a list if it has a null that no array can hold."""
    return row.tolist() if is_masked(row) and np.ma.is_masked(row) else computable(np.asarray(row))
