"""Which columns to read from files that have Arrow schemas, and the types that they have across all the files."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from stoker.arguments import require_columns
from stoker.columns.schema import OBJECTS, Schema, dense_shape
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, ArrowField, ArrowType, field_for, is_text, pa
from stoker.sources.arrow.unify import Union, plain, spellings

_MADE_UP = re.compile(r"__index_level_\d+__")


class Spot(NamedTuple):
    """Where a column is in a file. Nested types are stored as their innermost ones, which are the `leaves`."""

    position: int  # of the outermost field
    names: tuple[str, ...]  # of that field, and of those on the way down through structs
    field: ArrowField
    leaves: range
    dense: bool = False  # whether its type alone makes it a plain array

    def within(self, array: ArrowArray) -> ArrowArray:
        """Return the column, from the array of its outermost field. It is null where a struct around it is."""
        for name in self.names[1:]:
            array = array.flatten()[array.type.get_field_index(name)]
        return array


Layout: TypeAlias = dict[str, Spot]


class Choice:
    """Is shown each file in turn, and is then settled. Files with one schema share one layout."""

    # What each column holds, as far as its type tells, and that type.
    schema: Schema
    types: dict[str, ArrowType]
    # The columns that some file has in a type which reads differently.
    widened: dict[str, None]
    # The types of the columns that some files have without storing them, and those that count for no bytes.
    unstored: dict[str, ArrowType]
    weightless: frozenset[str]

    def __init__(self, columns: Sequence[str] | None) -> None:
        self._asked = None if columns is None else dict.fromkeys(columns)
        self._layouts: dict[tuple[bytes, tuple[str, ...]], tuple[str, Layout]] = {}
        # The names that columns go by, and those of them that some file spells in just that way.
        self._known, self._offered = dict.fromkeys(columns or ()), dict[str, None]()
        self._union, self._parents = Union(), Union()

    def wants(self, name: str) -> bool:
        return self._asked is None or name in self._asked

    def needs(self, name: str) -> bool:
        """Return whether a column was asked for by name, or else whether some file stores it."""
        return name in self._known and self.wants(name)

    def add(self, path: str, schema: Any) -> Layout:
        """Return where the chosen columns are in a file. It lacks those that the file does not store."""
        key = schema.remove_metadata().serialize().to_pybytes(), _unnamed_index(schema)
        if key not in self._layouts:
            self._layouts[key] = path, self._layout(path, schema, key[1])
        return self._layouts[key][1]

    def _layout(self, path: str, schema: Any, hidden: Collection[str]) -> Layout:
        # The outermost field wins, if its name has a dot and is that of an inner one too.
        spots = list(_spots(schema))
        offered = {".".join(spot.names): spot for spot in sorted(spots, key=lambda spot: -len(spot.names))}
        usual = [name for name in schema.names if name not in hidden]
        self._offered |= dict.fromkeys([*usual, *offered])
        names = spellings(usual if self._asked is None else offered, self._known)
        layout = {known: offered[name] for name, known in names.items() if self.wants(known)}
        if self._asked is None and layout and self._known and self._known.keys().isdisjoint(layout):
            first = next(path for path, other in self._layouts.values() if other)
            raise DataError(
                f"{path} and {first} have no column in common, so they look like different tables; open them apart, "
                "or name the columns with columns=[...] to read them as one"
            )
        self._known |= dict.fromkeys(names.values())
        counts = Counter(spot.names for spot in spots)
        for name, spot in layout.items():
            if counts[spot.names] > 1 or counts[spot.names[:1]] > 1:
                raise DataError(f"{path} has two columns named {name!r}; rename one, or leave it out of columns=[...]")
        for name in self._asked or ():
            self._check_parents(path, name, layout, offered)
        return layout

    def _check_parents(self, path: str, name: str, layout: Layout, offered: Layout) -> None:
        """A field is null where its struct lacks it. If that is no struct in some file, the files disagree."""
        if name in layout and len(layout[name].names) == 1:
            return
        while name := name.rpartition(".")[0]:
            if name in offered:
                type = offered[name].field.type
                self._parents.add(path, name, pa.struct([]) if pa.types.is_struct(type) else type)

    def settle(self, unstored: Mapping[str, tuple[str, ArrowType]], weightless: Collection[str]) -> None:
        """Find each column's type. `unstored` has a file and a type for the columns that files have by other means."""
        found: dict[str, list[tuple[str, ArrowField]]] = {}
        for path, layout in self._layouts.values():
            for name, spot in layout.items():
                found.setdefault(name, []).append((path, spot.field))
        self.unstored = {name: type for name, (_, type) in unstored.items()}
        self.weightless = frozenset(weightless).difference(found)
        for name, (path, type) in unstored.items():
            found.setdefault(name, []).append((path, pa.field(name, type)))
        first = next(iter(self._layouts.values()))[0]
        require_columns(self._asked or (), self._offered | dict.fromkeys(unstored), first)
        if not (names := list(found if self._asked is None else self._asked)):
            raise DataError(f"{first} has no columns; check that it is the right file")
        self.schema, self.types, self.widened = {}, {}, {}
        for name in names:
            self._unify(name, found[name])
        self._layouts, self._known, self._offered = {}, {}, {}

    def _unify(self, name: str, stored: Sequence[tuple[str, ArrowField]]) -> None:
        typed = [(path, field) for path, field in stored if not pa.types.is_null(field.type)] or stored
        if all(_read_alike(typed[0][1], field) for _, field in typed[1:]):
            self.types[name], self.schema[name] = typed[0][1].type, field_for(typed[0][1])
            return
        for path, field in typed:
            self._union.add(path, name, field.type)
        self.types[name], self.widened[name] = self._union.types[name], None
        self.schema[name] = field_for(self.types[name])

    def object_types(self, columns: Sequence[str]) -> list[str]:
        """Return the types that a schema calls just "object". A struct gains a field when any file does."""
        types = ((name, type) for name, type in self.types.items() if name in columns)
        return [str(type).replace("large_", "") for name, type in types if self.schema[name].dtype.hasobject]

    def conform(self, path: str, name: str, array: ArrowArray) -> ArrowArray:
        return self._union.conform(path, name, array) if name in self.widened else array


def _read_alike(first: ArrowField, second: ArrowField) -> bool:
    """Return whether arrays of both give the same kind of values as they are."""
    if (field := field_for(first)) != field_for(second):
        return False
    one, other = plain(first.type), plain(second.type)
    if is_text(one) and is_text(other):
        return ("string" in str(one)) == ("string" in str(other))
    return field != OBJECTS or bool(one == other)


def _unnamed_index(schema: Any) -> tuple[str, ...]:
    """pandas stores an index that has no name under one that it makes up."""
    made_up = [name for name in schema.names if _MADE_UP.fullmatch(name)]
    if made_up:
        with suppress(ValueError, TypeError, KeyError):
            return tuple(name for name in made_up if name in schema.pandas_metadata["index_columns"])
    return ()


def _spots(fields: Any, above: Spot | None = None) -> Iterator[Spot]:
    leaf = above.leaves.start if above else 0
    for position, field in enumerate(fields):
        leaves = range(leaf, leaf + leaf_count(field.type))
        dense = dense_shape(field_for(field)) is not None
        if above:
            spot = Spot(above.position, (*above.names, field.name), field, leaves, dense)
        else:
            spot = Spot(position, (field.name,), field, leaves, dense)
        yield spot
        if pa.types.is_struct(field.type):
            yield from _spots(field.type, spot)
        leaf = leaves.stop


def children(type: ArrowType) -> list[ArrowType]:
    type = getattr(type, "storage_type", type)
    return [type.field(number).type for number in range(type.num_fields)]


def leaf_count(type: ArrowType) -> int:
    return sum(map(leaf_count, children(type))) or 1
