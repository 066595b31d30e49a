"""What the two sources for a table share: the way from the values that a database gives to the dataset's columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Column, Field, Schema, dense_bytes
from stoker.sources.arrow.convert import ArrowArray, ArrowType, field_for
from stoker.sources.arrow.partitions import repeated
from stoker.sources.column_source import ColumnSource
from stoker.sources.sql.database import Selected, pa
from stoker.sources.sql.results import Values, column_of


class Output(NamedTuple):
    """How one database gives a column of the dataset. With neither `stored` nor `folder`, every row is null."""

    field: Field
    # Its name in this database.
    stored: str | None = None
    # Casts the stored values, if other databases have a wider type.
    widen: Callable[[ArrowArray], ArrowArray] | None = None
    # The value that a folder's name gives to every row, and its type.
    folder: tuple[str | None, ArrowType] | None = None


class SqlSource(ColumnSource):
    """It is ready to be read once it has been told its outputs with `present`."""

    # For each stored column: what it is by itself; its Arrow type, or None for Python objects; the size of a row.
    fields: Schema
    types: dict[str, ArrowType | None]
    _stored_bytes: Mapping[str, int]

    def present(self, outputs: Mapping[str, Output]) -> None:
        """Make these the source's columns."""
        self._outputs = outputs
        self.schema = {name: output.field for name, output in outputs.items()}

    def _note_types(self, values: Mapping[str, Values], selected: Mapping[str, Selected]) -> None:
        self.fields = {name: field_of(one) for name, one in values.items()}
        self.types = {
            name: None if isinstance(one, list) else pa.null() if selected[name].all_null else one.type
            for name, one in values.items()
        }

    def _stored_names(self, columns: Iterable[str]) -> list[str]:
        return [stored for name in columns if (stored := self._outputs[name].stored) is not None]

    def _column(self, name: str, values: Mapping[str, Values], count: int, coded: bool = False) -> Column:
        """Return `count` rows of a column, given the stored values of those rows."""
        field, stored, widen, folder = self._outputs[name]
        if stored is None:
            found = pa.nulls(count) if folder is None else repeated(*folder, count)
        else:
            found = values[stored] if widen is None else widen(values[stored])
        return column_of(self, name, found, field, coded)

    def _row_bytes(self, name: str) -> int:
        """Return a column's size in a row. A folder's counts for nothing, so that it does not change the order."""
        field, stored, widen, folder = self._outputs[name]
        if folder is not None:
            return 0
        if stored is None:
            return OBJECT_BYTES if field == OBJECTS else max(dense_bytes({name: field}), 1)
        is_widened = widen is not None and field != self.fields[stored]
        return max(self._stored_bytes[stored], dense_bytes({name: field}) * is_widened)


def field_of(values: Values) -> Field:
    return OBJECTS if isinstance(values, list) else field_for(values.type)
