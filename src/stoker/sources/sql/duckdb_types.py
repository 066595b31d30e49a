"""How each DuckDB type is read. The rule for a type holds inside lists, arrays, structs, maps and unions too."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from stoker.sources.sql import text
from stoker.sources.sql.database import Selected, as_durations

# DuckDB's own description of a type, with an `id` and, if it is nested, `children`.
DuckType: TypeAlias = Any
Finish: TypeAlias = Callable[[Any], Any]

# Arrow would get these in DuckDB's own encoding, or with too few digits.
_WIDE_INTEGERS = ("bignum", "hugeint", "uhugeint")
_AS_TEXT = ("bit", "time with time zone")


class _Reading(NamedTuple):
    expression: str
    # Makes the Python value of one that the expression gives, unless that is null.
    finish: Finish | None = None
    # The expression's type, if it gives times or durations, alone or in lists. Those become arrays and not objects.
    times: str = ""
    # Whether it does more than turn infinity into null.
    converts: bool = False


def selected(column: str, type: DuckType) -> Selected:
    reading = _reading(column, type, 0)
    combine: Finish | None = None
    if reading.finish is not None:
        combine = as_durations if reading.times else partial(_objects, reading.finish)
    revised = ""
    if reading.expression != column and (type.id in _NESTED or type.id == "variant"):
        revised = "true" if reading.converts else f"contains(CAST({column} AS VARCHAR), 'infinity')"
    return Selected((reading.expression,), combine, revised=revised)


def _reading(value: str, type: DuckType, depth: int) -> _Reading:
    """`value` is an expression of that type, and `depth` is the number of lambdas around it."""
    if type.id in (*_WIDE_INTEGERS, *_AS_TEXT):
        return _Reading(f"CAST({value} AS VARCHAR)", int if type.id in _WIDE_INTEGERS else None, converts=True)
    if type.id == "variant":
        return _Reading(f"CASE WHEN {value} IS NOT NULL THEN CAST({value} AS JSON) END", converts=True)
    if type.id == "interval":
        return _Reading(f"epoch_us({value})", _duration, "BIGINT", converts=True)
    if type.id == "date" or type.id.startswith("timestamp"):
        return _Reading(f"CASE WHEN isfinite({value}) THEN {value} END", times=str(type))
    nested = _NESTED[type.id](value, type, depth) if type.id in _NESTED else None
    return nested or _Reading(value)


def _list(value: str, type: DuckType, depth: int) -> _Reading | None:
    parts, name = dict(type.children), f"item{depth}"
    item = _reading(name, parts["child"], depth + 1)
    if item.expression == name:
        return None
    expression = f"list_transform({value}, lambda {name}: {item.expression})"
    times = item.times and f"{item.times}[{parts.get('size', '')}]"
    if times and type.id == "array":
        expression = f"CAST({expression} AS {times})"
    return _Reading(expression, item.finish and partial(_each, item.finish), times, item.converts)


def _struct(value: str, type: DuckType, depth: int) -> _Reading | None:
    members = [(f"struct_extract_at({value}, {at})", child) for at, (_, child) in enumerate(type.children, 1)]
    # These are the names that DuckDB gives Arrow for the members of a tuple.
    names = [name or f"element{at}" for at, (name, _) in enumerate(type.children, 1)]
    if (packed := _packed(names, members, depth)) is None:
        return None
    return packed._replace(expression=f"CASE WHEN {value} IS NOT NULL THEN {packed.expression} END")


def _map(value: str, type: DuckType, depth: int) -> _Reading | None:
    """A map is read as a list of entries, since an infinite key becomes null and a map can have no such key."""
    name, names = f"item{depth}", ["key", "value"]
    members = [(f"struct_extract_at({name}, {at})", child) for at, (_, child) in enumerate(type.children, 1)]
    if (entry := _packed(names, members, depth + 1)) is None:
        return None
    expression = f"list_transform(map_entries({value}), lambda {name}: {entry.expression})"
    return entry._replace(expression=expression, finish=partial(_each, partial(_pair, entry.finish)))


def _union(value: str, type: DuckType, depth: int) -> _Reading | None:
    """A union is read as a struct, of which all members but one are null. Its first child is the tag."""
    members = [(f"union_extract({value}, {text.string(name)})", child) for name, child in type.children[1:]]
    if (packed := _packed([name for name, _ in type.children[1:]], members, depth)) is None:
        return None
    return packed._replace(finish=partial(_only, packed.finish))


_NESTED = {"list": _list, "array": _list, "struct": _struct, "tuple": _struct, "map": _map, "union": _union}


def _packed(names: Sequence[str], members: Sequence[tuple[str, DuckType]], depth: int) -> _Reading | None:
    """Return a struct of these expressions, or None if all can be read as they are."""
    readings = {name: _reading(*member, depth) for name, member in zip(names, members, strict=True)}
    if [reading.expression for reading in readings.values()] == [value for value, _ in members]:
        return None
    packed = ", ".join(f"{text.identifier(name)} := {reading.expression}" for name, reading in readings.items())
    finishes = {name: reading.finish for name, reading in readings.items() if reading.finish is not None}
    converts = any(reading.converts for reading in readings.values())
    return _Reading(f"struct_pack({packed})", partial(_members, finishes) if finishes else None, converts=converts)


def _objects(finish: Finish, values: Any) -> list[Any]:
    return _each(finish, values.to_pylist())


def _each(finish: Finish, items: list[Any]) -> list[Any]:
    return [None if item is None else finish(item) for item in items]


def _members(finishes: dict[str, Finish], struct: dict[str, Any]) -> dict[str, Any]:
    return struct | {name: finish(struct[name]) for name, finish in finishes.items() if struct[name] is not None}


def _pair(finish: Finish | None, entry: dict[str, Any]) -> tuple[Any, ...]:
    return tuple((entry if finish is None else finish(entry)).values())


def _only(finish: Finish | None, members: dict[str, Any]) -> Any:
    return next((value for value in _pair(finish, members) if value is not None), None)


def _duration(microseconds: int) -> timedelta:
    return timedelta(microseconds=microseconds)
