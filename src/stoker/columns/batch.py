"""Picking, joining and measuring rows, for every kind of column."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Allocate, Indices
from stoker.columns.coded import Coded
from stoker.columns.dataclass_rows import fields_of, has_fields
from stoker.columns.kinds import common_kind, kind_of, kind_of_field
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Field, Schema, field_of, is_ragged
from stoker.columns.sparse import Sparse, is_scipy
from stoker.columns.texts import Texts
from stoker.errors import DataError
from stoker.messages import listing


def take(column: Column, rows: Indices, allocate: Allocate = np.empty, later: bool = False) -> Column:
    """Return the rows in the order asked, sharing nothing that can be written to. `later` allows a `Scattered`."""
    taken: Column = kind_of(column).take(column, rows, allocate, later)
    return taken


def cut(batch: Mapping[str, Column], start: int, stop: int) -> Batch:
    return {name: column[start:stop] for name, column in batch.items()}


def slices(run: Mapping[str, Column], bounds: Sequence[int]) -> Iterator[Batch]:
    """Return the rows between each pair of bounds as a batch that shares their memory. No Python runs for each."""
    spans = list(map(slice, bounds, bounds[1:]))
    names, columns = tuple(run), tuple(run.values())
    return map(dict, map(zip, repeat(names), map(map, map(itemgetter, spans), repeat(columns))))


def conform(column: Column, field: Field) -> Column:
    """Widen a column to a field that `common_field` found for it."""
    if isinstance(column, list | Coded | Texts | Sparse) or field_of(column) == field:
        return column
    if field.dtype.hasobject:
        return column.tolist()
    if isinstance(column, Ragged):
        return ragged.unchecked(column.values.astype(field.dtype), column.offsets, ragged.absent_rows(column))
    column = column.astype(field.dtype, copy=False)
    return ragged.from_even(column) if is_ragged(field) else column


def join(parts: Sequence[Column], allocate: Allocate = np.empty) -> Column:
    """Return the columns one after another."""
    joined: Column = common_kind(parts).join(parts, allocate)
    return joined


def interleave(pieces: Sequence[tuple[Indices, Batch]], allocate: Allocate = np.empty) -> Batch:
    """Return one batch from pieces, each with the places that its rows take. Together they fill every place."""
    first = pieces[0][1]
    if len(pieces) == 1:
        return first
    for _, batch in pieces:
        if batch.keys() != first.keys():
            raise DataError(
                f"some rows have the columns {listing(first)} and others have {listing(batch)}; "
                "give them the same ones with select or rename"
            )
    places = np.concatenate([places for places, _ in pieces])
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    in_order = bool((places[1:] > places[:-1]).all())
    merged: Batch = {}
    for name in first:
        parts = [batch[name] for _, batch in pieces]
        try:
            joined = join(parts, allocate)
        except (TypeError, ValueError) as error:
            kinds = " and ".join(sorted({str(field_of(part)) for part in parts}))
            raise DataError(f"column {name!r} holds both {kinds}; make them agree with cast or map") from error
        merged[name] = joined if in_order else take(joined, order, allocate)
    return merged


def empty(schema: Schema) -> Batch:
    return {name: kind_of_field(field).empty(field) for name, field in schema.items()}


def for_users(batch: Mapping[str, Column]) -> dict[str, Any]:
    """Return a batch that has no nulls with each column as the type that users know."""
    return {name: column.to_scipy() if type(column) is Sparse else column for name, column in batch.items()}


def to_rows(batch: Mapping[str, Column]) -> list[dict[str, Any]]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def contents(column: Column) -> Iterator[bytes]:
    """Return bytes that differ if any value does."""
    return kind_of(column).contents(column)


def size_of(value: Any, depth: int = 4) -> int:
    """Return about how many bytes a batch, of any structure, holds. Long lists are sampled."""
    if type(value) is dict and depth:
        return sum([size_of(item, depth - 1) for item in value.values()])
    size = getattr(value, "nbytes", None) if not hasattr(value, "is_sparse") or not value.is_sparse else None
    if isinstance(size, int):
        return size
    if is_scipy(value) and value.format == "csr":
        return int(value.data.nbytes + value.indices.nbytes + value.indptr.nbytes)
    if has_fields(value):
        value = fields_of(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or not value or not depth:
        return sys.getsizeof(value)
    sample = value[:: len(value) // 32 + 1]
    return sum(size_of(item, depth - 1) for item in sample) * len(value) // len(sample)
