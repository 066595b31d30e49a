"""Where the rows of a JSON file are: on its lines, in a list, or in one of the objects that pandas writes."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.text.json_reader import Reader

ORIENTS = ("columns", "index", "split", "table")
# The entries of an object that are looked at. So many are rows, as a table seldom has so many columns.
_SAMPLED = 10_000


class Layout(NamedTuple):
    """`form` is "values" for one after another, "list", "field", "only field", or one of pandas' orients."""

    form: str
    field: str | None = None
    # Whether the labels of pandas' rows are wanted, as the column "index".
    labelled: bool = False


def layout_of(path: str, head: str, whole: bool, may_wrap: bool) -> Layout | None:
    """Return None if the file has a row a line. `head` is the `whole` file or its start."""
    reader = Reader(path, [head])
    if (opening := reader.peek()) not in ("{", "["):
        return None
    try:
        first = reader.line()
    except DataError:
        if whole and opening == "{":
            raise
        first = None  # It may be longer than the head. If it is not valid, that is found when it is read.
    if first is None or not reader.peek():
        if opening == "[":
            return Layout("list")
        if may_wrap and (layout := _wrapping(path, _members(Reader(path, [head])), first is not None)):
            return layout
    line = re.split("[\r\n]", head.lstrip(), maxsplit=1)[0].rstrip()
    return None if line == (first or head.strip()) else Layout("values")


def _members(reader: Reader) -> dict[str, Any]:
    """Return the members of an object, with the first entries of the one in which the text ends."""
    members: dict[str, Any] = {}
    with suppress(DataError):
        for key in islice(reader.members(), _SAMPLED):
            try:
                members[key] = reader.value()
            except DataError:
                members[key] = _beginning(reader)
                break
    return members


def _beginning(reader: Reader) -> Any:
    if reader.peek() == "[":
        with suppress(DataError):
            next(reader.items(), None)
            return [{} if reader.peek() == "{" else [] if reader.peek() == "[" else None]
        return []
    entries: dict[str, Any] = {}
    if reader.peek() != "{":
        return None
    with suppress(DataError):
        for key in islice(reader.members(), _SAMPLED):
            entries[key] = reader.value()
    return entries


def _wrapping(path: str, members: Mapping[str, Any], whole: bool) -> Layout | None:
    """Return where a lone object keeps its rows, or None if it is a row itself."""
    lists = {name for name, value in members.items() if isinstance(value, list)}
    tables = [name for name in members if name in lists and members[name] and isinstance(members[name][0], list | dict)]
    if members.keys() == {"schema", "data"} and "data" in lists and _is_schema(members["schema"]):
        return Layout("table")
    named = lists == members.keys() and lists - {"index", "data"} == {"columns"} and "columns" not in tables
    if named and ("data" in tables or members.get("data") == [] or (not whole and "index" in lists)):
        return Layout("split")
    if tables and len(members) == 1:
        return Layout("only field", tables[0])
    if tables:
        raise lists_error(path, tables)
    nested = bool(members) and all(isinstance(value, list | dict) for value in members.values())
    # Keys that are numbers, or very many, are more likely the labels of a series than the names of a row.
    if not nested and not (len(members) >= _SAMPLED or (len(members) > 1 and are_numbers(members))):
        return None
    if nested and not lists and (orient := _orient(members, whole)):
        return Layout(orient)
    raise DataError(
        f'{path} is one JSON object, with the keys {listing(map(repr, members), 4)}; pass orient="columns" if each '
        'is a column, orient="index" if each is a row, field= if one holds the list of rows, or format="jsonl" if the '
        "object is one row"
    )


def lists_error(path: str, keys: list[str]) -> DataError:
    return DataError(
        f"{path} is one JSON object, with lists under {listing(map(repr, keys))}; name the list that holds the "
        f'rows, as in field={keys[0]!r}, or pass format="jsonl" if the object is one row'
    )


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("fields"), list)


def _orient(members: Mapping[str, Mapping[str, Any]], whole: bool) -> str | None:
    """Return whether an object of objects is by "columns" or by "index", or None if that cannot be told.

    Rows are usually numbered, and the values of a column are usually of one type.
    """
    first, *others = inner = list(members.values())
    aligned = all(list(other) == list(first) for other in (others if whole else others[:-1]))
    crosswise: dict[str, list[Any]] = {}
    for entries in inner:
        for key, value in entries.items():
            crosswise.setdefault(key, []).append(value)
    by_columns = aligned and all(_of_one_type(entries.values()) for entries in inner)
    by_index = all(map(_of_one_type, crosswise.values()))
    if are_numbers(members) and not by_columns and (by_index or not are_numbers(first)):
        return "index"
    if aligned and (are_numbers(first) or len(first) >= _SAMPLED):
        return "columns"
    if len(members) >= _SAMPLED:
        return "index"
    if aligned and by_columns != by_index and others:
        return "columns" if by_columns else "index"
    return None


def _of_one_type(values: Iterable[Any]) -> bool:
    return len(set(map(type, values)) - {type(None)}) < 2


def are_numbers(labels: Collection[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)
