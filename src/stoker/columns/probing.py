"""Which columns of the user's code are uneven, though the rows of one batch may be even by chance."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Indices
from stoker.columns.convert import from_values, is_record, transpose
from stoker.columns.dataclass_rows import has_fields
from stoker.columns.schema import Batch, Column, Schema, field_of, is_ragged

T = TypeVar("T")

_PROBED_ROWS = 8
_DEEPEST = 32


def probe(count: int, read: Callable[[Indices], T]) -> T | None:
    """Read the first and the last few rows together, which costs two blocks. Rows that fail are left out."""
    rows = np.union1d(np.arange(min(_PROBED_ROWS, count)), np.arange(max(count - _PROBED_ROWS, 0), count))
    with suppress(Exception):
        return read(rows)
    good = []
    for at in range(len(rows)):
        with suppress(Exception):
            read(rows[at : at + 1])
            good.append(at)
    return read(rows[good]) if good else None


def with_usual_kinds(batch: Batch, stacked: Collection[str], probed: Callable[[], Schema | None]) -> Batch:
    """Return the batch with each of the `stacked` columns as a `Ragged` or a list, if the probe finds it so."""
    doubtful = [name for name in stacked if _may_be_by_chance(batch.get(name))]
    if not doubtful or not (usual := probed()):
        return batch
    columns = dict(batch)
    for name in usual.keys() & doubtful:
        column: Any = columns[name]
        if usual[name].dtype.hasobject:
            columns[name] = list(column)
        elif is_ragged(usual[name]) and isinstance(column, np.ndarray):
            columns[name] = ragged.from_even(column)
    return columns


def is_list_of_tokens(rows: Any, column: Column) -> bool:
    """Say whether an even column was made of Python lists of integers, which is how sequences usually come."""
    is_matrix = isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind in "biu"
    return is_matrix and isinstance(rows, list | tuple) and isinstance(rows[0], list)


def flattened(batch: Mapping[str, Column], depth: int = 0) -> Batch:
    """Return the columns, and beside them the parts of their dicts, tuples and dataclasses under dotted names."""
    columns = dict(batch)
    for name, column in batch.items():
        if isinstance(column, list) and column and depth < _DEEPEST and has_parts(column, nested=True):
            inner = {f"{name}.{key}": items for key, items in transpose(column).items()}
            columns |= flattened({key: from_values(key, items, np.float64) for key, items in inner.items()}, depth + 1)
    return columns


def has_parts(rows: Sequence[Any], nested: bool) -> bool:
    """Say whether the rows are dicts, tuples or dataclasses with a column for each part."""
    first = rows[0]
    if isinstance(first, Mapping):
        return not nested or all(isinstance(row, Mapping) and row.keys() == first.keys() for row in rows)
    if has_fields(first):
        return not nested or len(set(map(type, rows))) == 1
    return is_record(rows, nested)


def _may_be_by_chance(column: Column | None) -> bool:
    """Say whether other rows of the same column might have made another kind."""
    if isinstance(column, ragged.Ragged):
        return len(field_of(column).shape) > 1
    return isinstance(column, np.ndarray) and column.ndim > 1
