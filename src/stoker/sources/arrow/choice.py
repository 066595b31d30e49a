"""Which columns to read from files that have Arrow schemas, and whether the files agree on them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from stoker.arguments import require_columns
from stoker.columns.schema import OBJECTS, Schema
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, ArrowField, ArrowType, field_for, is_list, is_text, pa

_ADVICE = "choose the columns that agree with columns=[...], or write the files with one schema"


class Spot(NamedTuple):
    """Where a column is in a file. Nested types are stored as their innermost ones, which are the `leaves`."""

    position: int  # of the outermost field
    names: tuple[str, ...]  # of that field, and of those on the way down through structs
    field: ArrowField
    leaves: range

    def within(self, array: ArrowArray) -> ArrowArray:
        """Return the column, from the array of its outermost field. It is null where a struct around it is."""
        for name in self.names[1:]:
            array = array.flatten()[array.type.get_field_index(name)]
        return array


Layout: TypeAlias = dict[str, Spot]


class Choice:
    """Is shown each file in turn. Files with one schema share one layout."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self._asked = columns
        self._first: tuple[str, list[str]] | None = None
        self._fields: dict[str, tuple[str, ArrowField]] = {}
        self._last: tuple[Any, Any, Layout] | None = None

    @property
    def schema(self) -> Schema:
        return {name: field_for(field) for name, (_, field) in self._fields.items()}

    @property
    def names(self) -> list[str]:
        return self._first[1] if self._first else []

    def add(self, path: str, schema: Any, extra: Collection[str] = ()) -> Layout:
        """`extra` are columns that the file has by other means. A stored one of the same name comes first."""
        key = (_unnamed_index(schema), list(extra))
        schema = schema.remove_metadata()
        if self._last is None or self._last[0] != key or not self._last[1].equals(schema, check_metadata=True):
            self._last = key, schema, self._layout(path, schema, *key)
        return self._last[2]

    def _layout(self, path: str, schema: Any, hidden: Collection[str], extra: Collection[str]) -> Layout:
        # The outermost field wins, if its name has a dot and is that of an inner one too.
        spots = sorted(_spots(schema), key=lambda spot: -len(spot.names))
        offered = {".".join(spot.names): spot for spot in spots}
        usual = list(dict.fromkeys([*(name for name in schema.names if name not in hidden), *extra]))
        names = usual if self._asked is None else list(self._asked)
        if self._first is None:
            self._first = path, names
            require_columns(names, dict.fromkeys([*usual, *offered]), path)
            if not names:
                raise DataError(f"{path} has no columns; check that it is the right file")
        first, wanted = self._first
        if lacking := [name for name in wanted if name not in offered and name not in extra]:
            raise DataError(f"{path} has no column {lacking[0]!r}, and {first} has; {_ADVICE}")
        if surplus := sorted(set(names) - set(wanted)):
            raise DataError(f"{path} has the column {surplus[0]!r}, and {first} has not; {_ADVICE}")
        layout = {name: offered[name] for name in wanted if name in offered}
        counts = Counter(spot.names for spot in spots)
        for name, spot in layout.items():
            if counts[spot.names] > 1 or counts[spot.names[:1]] > 1:
                raise DataError(f"{path} has two columns named {name!r}; rename one, or leave it out of columns=[...]")
            self._agree(path, name, spot.field)
        if odd := [name for name in wanted if (name in layout) != (name in self._fields)]:
            raise DataError(f"only one of {first} and {path} stores the column {odd[0]!r}; {_ADVICE}")
        return layout

    def _agree(self, path: str, name: str, field: ArrowField) -> None:
        if name not in self._fields:
            if self._last is not None:
                raise DataError(f"{path} stores the column {name!r}, and the files before it do not; {_ADVICE}")
            self._fields[name] = path, field
        where, known = self._fields[name]
        ours, theirs = field_for(field), field_for(known)
        if ours == theirs != OBJECTS:
            return
        if (ours != OBJECTS and theirs != OBJECTS) or not _alike(field.type, known.type):
            times = all("timestamp[" in str(one.type) for one in (field, known))
            advice = _ADVICE + "; if one is Parquet's INT96, give it the other's unit with int96_unit=" * times
            raise DataError(f"column {name!r} is {field.type} in {path}, and {known.type} in {where}; {advice}")
        if theirs == OBJECTS and (ours != OBJECTS or _is_untyped(known.type)):
            self._fields[name] = path, field


def _unnamed_index(schema: Any) -> list[str]:
    """pandas stores an index that has no name under one that it makes up."""
    made_up = [name for name in schema.names if re.fullmatch(r"__index_level_\d+__", name)]
    if made_up:
        with suppress(ValueError, TypeError, KeyError):
            return [name for name in made_up if name in schema.pandas_metadata["index_columns"]]
    return []


def _spots(fields: Any, above: Spot | None = None) -> Iterator[Spot]:
    leaf = above.leaves.start if above else 0
    for position, field in enumerate(fields):
        leaves = range(leaf, leaf + _leaf_count(field.type))
        if above:
            spot = Spot(above.position, (*above.names, field.name), field, leaves)
        else:
            spot = Spot(position, (field.name,), field, leaves)
        yield spot
        if pa.types.is_struct(field.type):
            yield from _spots(field.type, spot)
        leaf = leaves.stop


def children(type: ArrowType) -> list[ArrowType]:
    type = getattr(type, "storage_type", type)
    return [type.field(number).type for number in range(type.num_fields)]


def _leaf_count(type: ArrowType) -> int:
    return sum(map(_leaf_count, children(type))) or 1


def _plain(type: ArrowType) -> ArrowType:
    if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain(type.value_type)
    return type.storage_type if isinstance(type, pa.ExtensionType) else type


def _is_untyped(type: ArrowType) -> bool:
    return bool(pa.types.is_null(_plain(type))) or any(map(_is_untyped, children(type)))


def _alike(first: ArrowType, second: ArrowType) -> bool:
    """Return whether values of both read the same. A writer that saw only nulls gives a type that suits any other."""
    first, second = _plain(first), _plain(second)
    if pa.types.is_null(first) or pa.types.is_null(second):
        return True
    if is_text(first) and is_text(second):
        return ("string" in str(first)) == ("string" in str(second))
    if is_list(first) and is_list(second):
        sizes = {getattr(type, "list_size", None) for type in (first, second)}
        return len(sizes) == 1 and _alike(first.value_type, second.value_type)
    if pa.types.is_map(first) and pa.types.is_map(second):
        return _alike(first.key_type, second.key_type) and _alike(first.item_type, second.item_type)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        ours, theirs = ({field.name: field.type for field in type} for type in (first, second))
        return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)
    return bool(first == second)
