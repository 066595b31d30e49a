"""How each PostgreSQL type is read. What the driver would hand over in the server's own encoding is read as text."""

import re
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.sources.sql import text
from stoker.sources.sql.database import Database, Relation, Selected, Types, as_durations

_NUMBERS = ("smallint", "integer", "bigint", "real", "double precision", "boolean")
_TIMES = ("date", "timestamp without time zone", "timestamp with time zone")
_PLAIN = (*_NUMBERS, *_TIMES, "time without time zone", "bytea", "text")
_GUESSED_FROM = 1000


def select(database: Database, relation: Relation, types: Types) -> dict[str, Selected]:
    """An array's type does not tell its number of axes, and the driver flattens them all, so first rows are asked."""
    arrays, nested = [name for name, kind in types.items() if kind.endswith("[]")], set()
    if arrays:
        axes = ", ".join(f"array_ndims({text.column(name)}) AS c{at}" for at, name in enumerate(arrays))
        most = ", ".join(f"coalesce(max(c{at}), 1)" for at in range(len(arrays)))
        first = f"(SELECT {axes} FROM {relation.sql} AS s LIMIT {_GUESSED_FROM}) AS s"
        [found] = database.rows(relation, f"SELECT {most} FROM {first}")
        nested = {name for name, count in zip(arrays, found, strict=True) if count > 1}
    return {
        name: _array(name, kind[:-2], name in nested) if kind.endswith("[]") else _scalar(text.column(name), kind)
        for name, kind in types.items()
    }


def sortable(column: str, kind: str) -> str:
    return column if kind in (*_NUMBERS, *_TIMES, "numeric", "bytea") else f'{column}::text COLLATE "C"'


def _scalar(column: str, kind: str) -> Selected:
    if kind in _TIMES:
        return Selected((f"CASE WHEN isfinite({column}) THEN {column} END",))
    if kind in _PLAIN:
        return Selected((column,))
    if kind == "interval":
        return Selected((f"(extract(epoch FROM {column}) * 1000000)::bigint",), as_durations)
    if kind == "bpchar":  # a cast would cut off its padding
        return Selected((f"textin(bpcharout({column}))",))
    return Selected((f"{column}::text",), _decimals if kind == "numeric" else None)


def _array(name: str, item: str, nested: bool) -> Selected:
    column = text.column(name)
    values = column if item in _PLAIN else f"{column}::text[]"
    if nested:
        return Selected((values, f"array_dims({column})"), partial(_nested, item == "numeric"))
    return Selected((values, f"nullif(array_ndims({column}), 1)"), partial(_flat, name, item == "numeric"))


def _decimal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decimal, value))
    return None if value is None else Decimal(value)


def _decimals(texts: Any) -> list[Any]:
    return list(map(_decimal, texts.to_pylist()))


def _flat(name: str, decimal: bool, values: Any, other_axes: Any) -> Any:
    if other_axes.null_count < len(other_axes):
        raise DataError(
            f"column {name!r} holds arrays of one axis at first, and later of more; "
            "read it in a query, with to_json to keep the axes or ARRAY(SELECT unnest(...)) to flatten them"
        )
    return _decimals(values) if decimal else values


def _nested(decimal: bool, values: Any, bounds: Any) -> list[Any]:
    """Bounds are written as in `[1:2][1:3]`."""
    rows = _decimals(values) if decimal else values.to_pylist()
    for at, written in enumerate(bounds.to_pylist()):
        if written:
            shape = [int(high) - int(low) + 1 for low, high in re.findall(r"\[(-?\d+):(-?\d+)\]", written)]
            rows[at] = np.array(rows[at], object).reshape(shape).tolist()
    return list(rows)
