"""Finding a Delta table's columns in one of its files, which may be older than the table's schema."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from stoker.columns.schema import OBJECTS, Field, is_ragged
from stoker.sources.arrow.choice import Spot, children
from stoker.sources.arrow.convert import ArrowArray, ArrowField, ArrowType, field_for, is_list, is_text, pa
from stoker.sources.arrow.unify import conform, plain

# The fields on the way down to a column, through any structs.
Route: TypeAlias = tuple[ArrowField, ...]


def routes_in(fields: Any, above: Route = ()) -> Iterator[tuple[str, Route]]:
    """Yield the dotted name of every column, those inside a struct before the struct itself."""
    for field in fields:
        route = (*above, field)
        if pa.types.is_struct(field.type):
            yield from routes_in(field.type, route)
        yield ".".join(step.name for step in route), route


class Stored(NamedTuple):
    """A column of the table, as one file has it."""

    spot: Spot
    # The stored type, with the table's names for the fields of its structs.
    renamed: ArrowType
    # The table's type, or None if the stored one already reads as that does.
    declared: ArrowType | None

    def conformed(self, array: ArrowArray) -> ArrowArray:
        if self.declared is None:
            return array
        return conform(array if self.renamed == self.spot.field.type else array.view(self.renamed), self.declared)


def find_columns(schema: Any, routes: Mapping[str, Route], mapping: str) -> dict[str, Stored]:
    """Return those of the table's columns that a file with this schema has."""
    outermost, found = _Siblings(list(schema), mapping), {}
    for name, route in routes.items():
        if (spot := _locate(outermost, route, mapping)) is not None:
            stored, declared = spot.field.type, route[-1].type
            renamed = _renamed(stored, declared, mapping)
            found[name] = Stored(spot, renamed, None if _reads_as(stored, declared) else declared)
    return found


class _Siblings:
    """The stored fields of a file or of a struct."""

    def __init__(self, fields: Sequence[ArrowField], mapping: str) -> None:
        self.fields, self._mapping = fields, mapping
        self.first_leaves = [0]
        for field in fields:
            self.first_leaves.append(self.first_leaves[-1] + _leaf_count(field.type))
        if mapping == "id":
            keys = [(field.metadata or {}).get(b"PARQUET:field_id") for field in fields]
            if not any(keys):
                raise pa.ArrowInvalid("the table finds its columns by their ids, and the file has none")
        else:
            keys = [field.name.lower().encode() for field in fields]
        self._positions = {key: position for position, key in enumerate(keys)}

    def position_of(self, declared: ArrowField) -> int | None:
        """Return which stored field holds one of the table's. Delta's names ignore case."""
        if self._mapping == "id":
            return self._positions.get(declared.metadata[b"delta.columnMapping.id"])
        physical = (
            (declared.metadata or {}).get(b"delta.columnMapping.physicalName") if self._mapping == "name" else b""
        )
        return self._positions.get((physical.decode() if physical else declared.name).lower().encode())


def _leaf_count(type: ArrowType) -> int:
    return sum(map(_leaf_count, children(type))) or 1


def _locate(siblings: _Siblings, route: Route, mapping: str) -> Spot | None:
    spot = None
    for declared in route:
        if spot is not None:
            siblings = _Siblings(list(spot.field.type), mapping)
        if (position := siblings.position_of(declared)) is None:
            return None
        field, first = siblings.fields[position], spot.leaves.start if spot else 0
        leaves = range(first + siblings.first_leaves[position], first + siblings.first_leaves[position + 1])
        spot = Spot(spot.position if spot else position, (*(spot.names if spot else ()), field.name), field, leaves)
    return spot


def _renamed(stored: ArrowType, declared: ArrowType, mapping: str) -> ArrowType:
    """Return a type of the same layout. A field that the table has dropped gets a name that no other can have."""
    types = pa.types
    if types.is_struct(stored) and types.is_struct(declared):
        siblings = _Siblings(list(stored), mapping)
        fields = [field.with_name(f"\0{field.name}") for field in stored]
        for field in declared:
            if (at := siblings.position_of(field)) is not None:
                fields[at] = pa.field(field.name, _renamed(stored[at].type, field.type, mapping))
        return pa.struct(fields)
    if types.is_map(stored) and types.is_map(declared):
        keys = _renamed(stored.key_type, declared.key_type, mapping)
        return pa.map_(keys, _renamed(stored.item_type, declared.item_type, mapping))
    if is_list(stored) and is_list(declared):
        items = stored.value_field.with_type(_renamed(stored.value_type, declared.value_type, mapping))
        return (
            pa.large_list(items) if types.is_large_list(stored) else pa.list_(items, getattr(stored, "list_size", -1))
        )
    return stored


def _reads_as(stored: ArrowType, declared: ArrowType) -> bool:
    """Say whether an array of the stored type becomes the declared type's column with no conversion."""
    have, want = field_for(stored), field_for(declared)
    if want == OBJECTS:  # Arrow cannot take rows from its view types, so those are converted too.
        return is_text(declared) and str(plain(stored)).removeprefix("large_") == str(declared)
    return have == want or (is_ragged(want) and is_list(stored) and Field(have.dtype, (None, *have.shape[1:])) == want)
