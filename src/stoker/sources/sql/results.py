"""From a query's result to columns."""

import sys
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import is_masked
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Column, Field
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, to_coded, to_column
from stoker.sources.sql.database import Selected, pa

# A column as the database gave it: an Arrow array, or a list of Python objects.
Values: TypeAlias = ArrowArray | list[Any]
_UNREADABLE = (UnicodeDecodeError, OverflowError, pa.ArrowException)


class Projection:
    """The expressions that some columns need, each once."""

    def __init__(self, selected: Iterable[Selected]) -> None:
        examples: dict[str, str] = {}
        # SQLite reads a long row's header again whenever it needs more of it, so the last column is asked for first.
        for one in sorted(selected, key=lambda one: -one.position):
            examples |= zip(one.expressions, one.examples or [""] * len(one.expressions), strict=True)
        self.examples = list(examples.values())
        self.places = {expression: at for at, expression in enumerate(examples)}
        self.sql = ", ".join(f"{expression} AS c{at}" for expression, at in self.places.items())

    def parts(self, result: Any, selected: Selected) -> list[Any]:
        return [result.column(self.places[expression]) for expression in selected.expressions]

    def values(self, subject: object, name: str, selected: Selected, result: Any) -> Values:
        """Return one column of a result. `subject` and `name` are for errors."""
        parts = self.parts(result, selected)
        try:
            for part in parts:
                if _has_time_of_day(part.type):  # a database allows 24:00, which pyarrow would turn into 00:00
                    part.validate(full=True)
            return parts[0] if selected.combine is None else selected.combine(*parts)
        except _UNREADABLE as error:
            raise _unreadable(subject, name, error) from None


def column_of(subject: object, name: str, values: Values, field: Field, coded: bool = False) -> Column:
    """Return values as a column. With `coded`, strings become `Coded`."""
    if isinstance(values, list):
        return values
    try:
        if coded and field == OBJECTS:
            values.validate(full=True)  # its strings are made later, where an error could not name the column
            return to_coded(values)
        return to_column(values, field)
    except _UNREADABLE as error:
        raise _unreadable(subject, name, error) from None


def _unreadable(subject: object, name: str, error: Exception) -> DataError:
    return DataError(
        f"column {name!r} of {subject} holds text that is not UTF-8, or a value that Python cannot hold "
        f"({error!s:.100}); read it in a query, with a CAST to BLOB or TEXT"
    )


def _has_time_of_day(type: Any) -> bool:
    return bool(pa.types.is_time(type)) or any(_has_time_of_day(type.field(at).type) for at in range(type.num_fields))


def stable_bytes(column: Column) -> int:
    """The order depends on it, so it may not depend on the interpreter."""
    return sum(map(_object_bytes, column)) if isinstance(column, list) else column.nbytes


def _object_bytes(item: Any) -> int:
    if isinstance(item, str | bytes):
        return OBJECT_BYTES + len(item)
    inner = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return OBJECT_BYTES + sum(map(_object_bytes, inner))


def digest(columns: Mapping[str, Column]) -> str:
    summary = blake2b(digest_size=16)
    for name, column in columns.items():
        summary.update(repr(name).encode())
        if isinstance(column, list):
            summary.update(ascii(column).encode())
            continue
        arrays: list[Any] = [column]
        if isinstance(column, Ragged):
            arrays = [column.offsets, column.values, ragged.absent_rows(column)]
        for array in arrays:
            if array is None:
                continue
            if is_masked(array):  # what lies under a mask is left to chance
                summary.update(np.ma.getmaskarray(array).tobytes())
                array = np.ma.filled(array, 0)
            summary.update(array.dtype.name.encode())
            summary.update((array if sys.byteorder == "little" else array.byteswap()).tobytes())
    return summary.hexdigest()
