"""How each PostgreSQL type is read. What the driver would hand over in the server's own encoding is read as text."""

import re
from collections.abc import Callable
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
# The type that each of some array types holds, with any domain replaced by the type that it is built on.
_ITEMS = """
    WITH RECURSIVE items(name, item) AS (
        SELECT name, typelem FROM unnest(ARRAY[{names}]) AS name JOIN pg_catalog.pg_type ON format_type(oid, -1) = name
        UNION ALL
        SELECT name, typbasetype FROM items JOIN pg_catalog.pg_type ON oid = item WHERE typtype = 'd'
    )
    SELECT name, format_type(item, -1) FROM items JOIN pg_catalog.pg_type ON oid = item WHERE typtype != 'd'
"""


def select(database: Database, relation: Relation, types: Types) -> dict[str, Selected]:
    """An array's type does not tell its number of axes, and the driver flattens them all, so first rows are asked."""
    selected = {name: _scalar(text.column(name), kind) for name, kind in types.items()}
    if arrays := [name for name, kind in types.items() if kind.endswith("[]")]:
        axes = ", ".join(f"array_ndims({text.column(name)}) AS c{at}" for at, name in enumerate(arrays))
        most = ", ".join(f"coalesce(max(c{at}), 1)" for at in range(len(arrays)))
        first = f"(SELECT {axes} FROM {relation.sql} AS s LIMIT {_GUESSED_FROM}) AS s"
        [found] = database.rows(relation, f"SELECT {most} FROM {first}")
        names = ", ".join({text.string(types[name]) for name in arrays})
        items = dict(database.rows(relation, _ITEMS.format(names=names)))
        for name, count in zip(arrays, found, strict=True):
            selected[name] = _array(name, types[name], items[types[name]], count > 1)
    return selected


def sortable(column: str, kind: str) -> str:
    return column if kind in (*_NUMBERS, *_TIMES, "numeric", "bytea") else f'{column}::text COLLATE "C"'


def _scalar(column: str, kind: str) -> Selected:
    if kind in _TIMES:
        return Selected((f"CASE WHEN isfinite({column}) THEN {column} END",))
    if kind in _PLAIN:
        return Selected((column,))
    if kind == "interval":
        microseconds = f"(extract(epoch FROM {column}) * 1000000)::bigint"
        return Selected((f"CASE WHEN isfinite({column}) THEN {microseconds} END",), as_durations)
    if kind == "bpchar":  # a cast would cut off its padding
        return Selected((f"textin(bpcharout({column}))",))
    return Selected((f"{column}::text",), _decimals if kind == "numeric" else None)


def _array(name: str, kind: str, item: str, nested: bool) -> Selected:
    """Each item follows the rule for a column of its type."""
    column = text.column(name)
    rule = _scalar("u.item", item)
    values = column if kind == f"{item}[]" else f"{column}::{item}[]"
    if item in _TIMES:
        values = f"array_replace(array_replace({values}, 'infinity', NULL), '-infinity', NULL)"
    elif item in ("interval", "bpchar"):
        items = f"SELECT {rule.expressions[0]} FROM unnest({values}) WITH ORDINALITY AS u(item, place) ORDER BY u.place"
        values = f"CASE WHEN {column} IS NOT NULL THEN ARRAY({items}) END"
    elif item not in _PLAIN:
        values = f"{column}::text[]"
    if nested:
        return Selected((values, f"array_dims({column})"), partial(_nested, rule.combine))
    return Selected((values, f"nullif(array_ndims({column}), 1)"), partial(_flat, name, rule.combine))


def _decimal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decimal, value))
    return None if value is None else Decimal(value)


def _decimals(texts: Any) -> list[Any]:
    return list(map(_decimal, texts.to_pylist()))


def _flat(name: str, combine: Callable[..., Any] | None, values: Any, other_axes: Any) -> Any:
    if other_axes.null_count < len(other_axes):
        raise DataError(
            f"column {name!r} holds arrays of one axis at first, and later of more; "
            "read it in a query, with to_json to keep the axes or ARRAY(SELECT unnest(...)) to flatten them"
        )
    return values if combine is None else combine(values)


def _nested(combine: Callable[..., Any] | None, values: Any, bounds: Any) -> list[Any]:
    """Bounds are written as in `[1:2][1:3]`."""
    values = values if combine is None else combine(values)
    rows = values if isinstance(values, list) else values.to_pylist()
    for at, written in enumerate(bounds.to_pylist()):
        if written:
            shape = [int(high) - int(low) + 1 for low, high in re.findall(r"\[(-?\d+):(-?\d+)\]", written)]
            rows[at] = np.array(rows[at], object).reshape(shape).tolist()
    return list(rows)
