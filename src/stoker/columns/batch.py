"""Picking, joining and measuring rows, for every kind of column."""

import copy
import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, cast

import numpy as np

from stoker.columns import arrays, coded, ragged, times
from stoker.columns.arrays import Allocate, Array, Indices, is_masked, native, offsets_of
from stoker.columns.coded import Coded
from stoker.columns.dataclass_rows import fields_of, has_fields
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Field, Schema, field_of, is_ragged
from stoker.columns.texts import Texts
from stoker.errors import DataError
from stoker.messages import listing

_MUTABLE = (list, dict, set, tuple, bytearray, np.ndarray)


def take(column: Column, rows: Indices, allocate: Allocate = np.empty, later: bool = False) -> Column:
    """Return the rows in the order asked, sharing nothing that can be written to. `later` allows a `Scattered`."""
    if isinstance(column, Ragged):
        return ragged.take(column, rows, allocate, later)
    if isinstance(column, list):
        return unshared(list(map(column.__getitem__, rows.tolist())))
    if is_masked(column) or isinstance(column, Coded):
        return column[rows]
    return arrays.gather(column, rows, allocate((len(rows), *column.shape[1:]), native(column.dtype)))


def unshared(items: list[Any]) -> list[Any]:
    if not any(issubclass(kind, _MUTABLE) for kind in set(map(type, items))):
        return items
    return [copy.deepcopy(item) if isinstance(item, _MUTABLE) else item for item in items]


def cut(batch: Mapping[str, Column], start: int, stop: int) -> Batch:
    return {name: column[start:stop] for name, column in batch.items()}


def slices(run: Mapping[str, Column], bounds: Sequence[int]) -> Iterator[Batch]:
    """Return the rows between each pair of bounds as a batch that shares their memory. No Python runs for each."""
    spans = list(map(slice, bounds, bounds[1:]))
    names, columns = tuple(run), tuple(run.values())
    return map(dict, map(zip, repeat(names), map(map, map(itemgetter, spans), repeat(columns))))


def conform(column: Column, field: Field) -> Column:
    """Widen a column to a field that `common_field` found for it."""
    if isinstance(column, list | Coded | Texts) or field_of(column) == field:
        return column
    if field.dtype.hasobject:
        return column.tolist()
    if isinstance(column, Ragged):
        return ragged.unchecked(column.values.astype(field.dtype), column.offsets, ragged.absent_rows(column))
    column = column.astype(field.dtype, copy=False)
    return ragged.from_even(column) if is_ragged(field) else column


def join_arrays(parts: Sequence[Array], allocate: Allocate = np.empty) -> Array:
    if any(map(is_masked, parts)):
        joined: Array = np.ma.concatenate(parts)  # type: ignore[no-untyped-call]
        return joined
    dtypes = {part.dtype for part in parts if part.size} or {parts[0].dtype}
    dtype = native(np.result_type(*dtypes) if len(dtypes) > 1 else next(iter(dtypes)))  # result_type drops padding
    kinds = {given.kind for given in dtypes}
    wraps = len(dtypes) > 1 and dtype.kind in "mM" and any(times.beyond(part, dtype).any() for part in parts)
    if wraps or (kinds <= set("iu") and dtype.kind == "f") or (len(kinds) > 1 and dtype.kind in "SU"):
        raise TypeError(f"no dtype holds {' and '.join(sorted(map(str, dtypes)))} unchanged")
    out = allocate((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
    return np.concatenate(parts, out=out, casting="unsafe")


def join(parts: Sequence[Column], allocate: Allocate = np.empty) -> Column:
    """Return the columns one after another."""
    if found := [part for part in cast(Sequence[Any], parts) if isinstance(part, Coded)]:
        if len(found) == len(parts):
            return cast(Column, coded.join(found))
        parts = [part.tolist() if isinstance(part, Coded) else part for part in parts]
    typed = [part for part in parts if not isinstance(part, list)]
    if len(typed) < len(parts):
        texts = (part.tolist() if isinstance(part, np.ndarray) and part.ndim == 1 else part for part in parts)
        return [row for part in texts for row in part]
    even = [part for part in typed if isinstance(part, np.ndarray)]
    if len(even) == len(parts) and len({part.shape[1:] for part in even}) == 1:
        return join_arrays(even, allocate)
    uneven = [part if isinstance(part, Ragged) else ragged.from_even(part) for part in typed]
    marks = [ragged.absent_rows(part) for part in uneven]
    absent = None
    if any(mark is not None for mark in marks):
        pairs = zip(uneven, marks, strict=True)
        absent = np.concatenate([np.zeros(len(part), bool) if mark is None else mark for part, mark in pairs])
    offsets = offsets_of(np.concatenate([part.lengths for part in uneven]))
    return ragged.unchecked(join_arrays([part.values for part in uneven], allocate), offsets, absent)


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
    batch: Batch = {}
    for name, field in schema.items():
        values = np.empty((0, *(axis for axis in field.shape if axis is not None)), field.dtype)
        if field.dtype.hasobject:
            batch[name] = []
        else:
            batch[name] = ragged.unchecked(values, np.zeros(1, np.int64)) if is_ragged(field) else values
    return batch


def to_rows(batch: Mapping[str, Column]) -> list[dict[str, Any]]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def contents(column: Column) -> Iterator[bytes]:
    """Return bytes that differ if any value does."""
    if isinstance(column, list):
        pickler = pickle.Pickler(stream := io.BytesIO(), 5)
        pickler.fast = True  # so that it does not matter which values are the same object
        pickler.dump(column)
        yield stream.getvalue()
    elif isinstance(column, Ragged):
        absent = ragged.absent_rows(column)
        yield from (column.offsets.tobytes(), *contents(column.values), b"" if absent is None else absent.tobytes())
    else:
        yield np.asarray(column).tobytes()
        yield np.ma.getmaskarray(column).tobytes() if is_masked(column) else b""


def size_of(value: Any, depth: int = 4) -> int:
    """Return about how many bytes a batch, of any structure, holds. Long lists are sampled."""
    if type(value) is dict and depth:
        return sum([size_of(item, depth - 1) for item in value.values()])
    size = getattr(value, "nbytes", None) if not hasattr(value, "is_sparse") or not value.is_sparse else None
    if isinstance(size, int):
        return size
    if has_fields(value):
        value = fields_of(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or not value or not depth:
        return sys.getsizeof(value)
    sample = value[:: len(value) // 32 + 1]
    return sum(size_of(item, depth - 1) for item in sample) * len(value) // len(sample)
