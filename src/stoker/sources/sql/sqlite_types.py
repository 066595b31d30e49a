"""One type for each SQLite column, from what it holds: any value may be stored under any declared type."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

from stoker.errors import DataError
from stoker.runner.ordered import map_in_order
from stoker.sources.sql import text
from stoker.sources.sql.database import Database, Relation, Selected, Types
from stoker.storage.derived import derived
from stoker.storage.files import File

Kinds: TypeAlias = dict[str, set[str]]

_VERSION, _HEADER_BYTES = 2, 100
_EXAMPLES = {"integer": "0", "real": "0.0", "text": "''", "blob": "x''"}
_GUESSED_FROM = 200
_ROWS_A_THREAD = 100_000
_COLUMNS_A_CENSUS = 500
_EXACT = 1 << 53


def rowid(relation: Relation, types: Types) -> str | None:
    """Return a name for the rowid that no column has taken."""
    taken = {name.lower() for name in types}
    free = (f"s.{name}" for name in ("_rowid_", "rowid", "oid") if name not in taken)
    return next(free, None) if relation.kind in ("table", "virtual") else None


def holds_integers(database: Database, relation: Relation, name: str) -> bool:
    other = f"typeof({text.column(name)}) NOT IN ('integer', 'null')"
    return not database.rows(relation, f"SELECT 1 FROM {relation.sql} AS s WHERE {other} LIMIT 1")


def kinds_in(database: Database, relation: Relation, types: Types) -> Kinds:
    """Guess from the first rows, and look for a value that does not fit. Only then is a full census needed."""
    chosen = ", ".join(f"{text.column(name)} AS {text.identifier(name)}" for name in types)
    kinds = _census(database, relation, f"(SELECT {chosen} FROM {relation.sql} AS s LIMIT {_GUESSED_FROM})", types)
    misfits = [_misfit(relation, name, types[name], kinds[name]) for name in types]
    if _any_row(database, relation, text.balanced("OR", misfits)):
        return _census(database, relation, relation.sql, types)
    return kinds


class _Changed(Exception):
    pass


def remembered(
    file: File, relation: Relation, types: Types, find: Callable[[], Kinds], is_still: Callable[[], bool]
) -> Kinds:
    """Return what `find` gives, kept until the file changes.

    Nothing is kept unless the file `is_still` after the scan.
    """

    def load(folder: str) -> Kinds:
        with open(os.path.join(folder, "kinds.json")) as stream:
            try:
                kinds = {name: set(words) for name, words in json.load(stream)}
            except (ValueError, TypeError) as error:
                raise DataError(f"it is damaged ({error})") from error
        if kinds.keys() != types.keys() or not set().union(*kinds.values()) <= {*_EXAMPLES, "long", "blank"}:
            raise DataError(f"it does not fit {relation}")
        return kinds

    def fill(folder: str) -> None:
        found = [(name, sorted(kinds)) for name, kinds in find().items()]
        if not is_still():
            raise _Changed
        with open(os.path.join(folder, "kinds.json"), "w") as stream:
            json.dump(found, stream)

    # The header counts commits, which tells apart two within one tick of the file system's clock.
    recipe = _VERSION, file.read(0, _HEADER_BYTES), relation.sql, list(types)
    try:
        return derived(file, "sqlite", recipe, load, fill)
    except (_Changed, OSError):  # the cache folder need not be writable
        return find()


def _census(database: Database, relation: Relation, source: str, types: Types) -> Kinds:
    """Return the kinds of value in each column."""
    names = list(types)
    kinds: Kinds = {}
    for start in range(0, len(names), _COLUMNS_A_CENSUS):
        some = names[start : start + _COLUMNS_A_CENSUS]
        lists = (f"ifnull(group_concat(DISTINCT {_kind(text.column(name), types[name])}), '')" for name in some)
        [found] = database.rows(relation, f"SELECT {', '.join(lists)} FROM {source} AS s")
        kinds |= {name: set(words.split(",")) - {"", "null"} for name, words in zip(some, found, strict=True)}
    return kinds


def _kind(column: str, declared: str) -> str:
    """Return an expression for a value's type, with two more kinds.

    An integer that no float64 holds is `long`. Text of spaces alone, where numbers can be stored, is `blank`.
    """
    if _affinity(declared) == "text":
        return f"typeof({column})"
    return f"CASE WHEN {_is_long(column)} THEN 'long' WHEN {_is_blank(column)} THEN 'blank' ELSE typeof({column}) END"


def _is_blank(column: str) -> str:
    return f"typeof({column}) = 'text' AND trim({column}) = ''"


def _is_long(column: str) -> str:
    return f"typeof({column}) = 'integer' AND {column} NOT BETWEEN -{_EXACT} AND {_EXACT}"


def _misfit(relation: Relation, name: str, declared: str, kinds: set[str]) -> str:
    column = text.column(name)
    if relation.kind in ("table", "without rowid") and _affinity(declared) == "real" and kinds <= {"real"}:
        # Such a column stores every number as a real, and all else sorts above numbers. This is quicker.
        return f"+{column} >= ''"
    other = text.balanced("AND", [f"typeof({column}) != '{kind}'" for kind in (*_types(kinds - {"blank"}), "null")])
    if "blank" in kinds:
        other = f"{other} AND NOT ({_is_blank(column)})"
    return f"{other} OR {_is_long(column)}" if kinds - {"blank"} == {"integer", "real"} else other


def _types(kinds: set[str]) -> list[str]:
    """Return SQLite's own types for some kinds of value."""
    return sorted({{"long": "integer", "blank": "text"}.get(kind, kind) for kind in kinds})


def _any_row(database: Database, relation: Relation, condition: str) -> bool:
    """Return whether a row meets the condition. A large table is searched in parts, on several threads."""
    search, parts = f"SELECT 1 FROM {relation.sql} AS s WHERE {condition}", [""]
    if relation.kind == "table" and (key := rowid(relation, database.describe(relation))):
        ends = (f"(SELECT ifnull({end}({key}), 0) FROM {relation.sql} AS s)" for end in ("min", "max"))
        [(low, high)] = database.rows(relation, f"SELECT {', '.join(ends)}")
        count = max(min((high - low) // _ROWS_A_THREAD, os.cpu_count() or 1, 8), 1)
        edges = (low + (high + 1 - low) * part // count for part in range(count + 1))
        parts = [f"AND {key} BETWEEN {start} AND {stop - 1}" for start, stop in pairwise(edges)]
    queries = [f"{search} {part} LIMIT 1" for part in parts]
    return any(list(map_in_order(partial(database.rows, relation), queries, len(queries))))


def _affinity(declared: str) -> str:
    """Return a declared type's affinity, by SQLite's rules, in their order."""
    signs = {"integer": ("INT",), "text": ("CHAR", "CLOB", "TEXT"), "blob": ("BLOB",), "real": ("REAL", "FLOA", "DOUB")}
    return next((kind for kind, words in signs.items() if any(word in declared.upper() for word in words)), "")


def selected(name: str, declared: str, kinds: set[str], position: int) -> Selected:
    """Return how to read a column that holds these kinds of value. A blank among numbers is a missing one."""
    column, numbers = text.column(name), kinds - {"blank"}
    whole = replace(_whole(column, declared, kinds), position=position, all_null=not kinds)
    if "blank" not in kinds:
        return whole
    without_blanks = _whole(f"iif({_is_blank(column)}, NULL, {column})", declared, numbers)
    if without_blanks.examples not in ((_EXAMPLES["integer"],), (_EXAMPLES["real"],)):
        return whole
    return replace(without_blanks, former=whole, position=position, all_null=not numbers)


def _whole(column: str, declared: str, kinds: set[str]) -> Selected:
    """Return how to read every value as it is."""
    found = _types({"real"} if kinds == {"integer", "real"} else kinds) or [_affinity(declared) or "text"]
    if len(found) == 1:
        return Selected((column,), examples=(_EXAMPLES[found[0]],))
    parts = tuple(f"iif(typeof({column}) = '{kind}', {column}, NULL)" for kind in _EXAMPLES)
    return Selected(parts, _as_stored, tuple(_EXAMPLES.values()))


def _as_stored(*parts: Any) -> list[Any]:
    """Return each row's value, from the one part that has it."""
    values = parts[0].to_pylist()
    for part in parts[1:]:
        if part.null_count < len(part):
            values = [old if new is None else new for old, new in zip(values, part.to_pylist(), strict=True)]
    return list(values)
