"""Some rows of a column as they are stored, and the one form that holds all of a column's pieces."""

import ast
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.kinds import restored, stored
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECTS, Column, Field, field_of, is_ragged
from stoker.errors import DataError
from stoker.sources.cache.cells import from_cell, to_cell

_ADVICE = "and a cache keeps one type; make them agree in the map, or with cast"


class Form(NamedTuple):
    """What some rows hold. If they are `blank`, all empty or all None, they say nothing of the column's dtype."""

    field: Field
    blank: bool = False

    def to_json(self) -> list[Any]:
        return [_dtype_text(self.field.dtype), self.field.shape, self.blank]

    @staticmethod
    def from_json(items: list[Any]) -> "Form":
        dtype, shape, blank = items
        return Form(Field(_dtype(dtype), tuple(shape)), blank)

    def is_kept_by(self, field: Field) -> bool:
        """Return whether a column of this field stores such rows with the same bytes."""
        if OBJECTS in (field, self.field):
            return field == self.field
        return self.blank or field.dtype == self.field.dtype


def _dtype_text(dtype: np.dtype[Any]) -> str:
    return ascii(np.lib.format.dtype_to_descr(dtype))


@lru_cache
def _dtype(text: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))


class Piece(NamedTuple):
    """An array has only `values`. Ragged rows have `offsets` from 0 too, and objects are ragged bytes with `tags`."""

    values: Array
    offsets: Indices | None = None
    tags: Array | None = None

    @staticmethod
    def of(name: str, column: Column, describe: Callable[[int], str]) -> "Piece":
        """`describe` names a row from its place in the column."""
        column = stored(column)
        if isinstance(column, Ragged):
            return Piece(_native(column.values), column.offsets.astype(np.int64, copy=False))
        if not isinstance(column, list):
            return Piece(_native(column))
        tags, cells = list[int](), list[bytes]()
        try:
            for item in column:
                tag, cell = to_cell(name, item)
                tags.append(tag)
                cells.append(cell)
        except DataError as error:
            error.add_note(f"in {describe(len(cells))}")
            raise
        lengths = np.fromiter(map(len, cells), np.int64, len(cells))
        return Piece(np.frombuffer(b"".join(cells), np.uint8), offsets_of(lengths), np.array(tags, np.uint8))

    @property
    def rows(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    @property
    def form(self) -> Form:
        if self.tags is not None:
            return Form(OBJECTS, not self.tags.any())
        dtype, shape = self.values.dtype, self.values.shape[1:]
        if self.offsets is None:
            return Form(Field(dtype, shape), shape[:1] == (0,))
        return Form(Field(dtype, (None, *shape)), not len(self.values))

    def cut(self, start: int, stop: int) -> "Piece":
        if self.offsets is None:
            return Piece(self.values[start:stop])
        offsets, tags = self.offsets[start : stop + 1], None if self.tags is None else self.tags[start:stop]
        return Piece(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], tags)

    def column(self) -> Column:
        if self.offsets is None:
            return self.values
        if self.tags is None:
            return restored(ragged.unchecked(self.values, self.offsets))
        content = self.values.tobytes()
        cells = [content[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return list(map(from_cell, self.tags.tolist(), cells))

    def to(self, name: str, field: Field, describe: Callable[[int], str]) -> "Piece":
        """Return the same rows as a column of the field that `common_field` found stores them."""
        form, rows = self.form, self.rows
        if form.field == field:
            return self
        if field == OBJECTS:
            column: Any = self.column()
            items = [row if len(row) else [] for row in column] if form.field.shape else column.tolist()
            return Piece.of(name, items, describe)
        if form.field == OBJECTS:
            return Piece(np.full(rows, np.nan if field.dtype.kind in "fc" else "NaT", field.dtype))
        if not field.shape:
            return Piece(_widened(name, self.values, field.dtype, describe))
        sequences: Any = ragged.from_even(self.values) if self.offsets is None else self
        offsets, item = sequences.offsets, [axis or 0 for axis in field.shape[1:]]
        values = np.empty((0, *item), field.dtype) if form.blank else sequences.values
        values = _widened(name, values, field.dtype, lambda at: describe(int(offsets.searchsorted(at, "right")) - 1))
        return Piece(values, offsets) if is_ragged(field) else Piece(values.reshape(rows, *field.shape))


def _native(values: Array) -> Array:
    return np.asarray(values, field_of(values).dtype)


def _widened(name: str, values: Array, dtype: np.dtype[Any], describe: Callable[[int], str]) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        wide = values.astype(dtype)
        back = (wide if values.dtype.kind == "c" else wide.real).astype(values.dtype)
    for place in np.argwhere((back != values) & (values == values))[:1]:
        raise DataError(
            f"column {name!r} holds {values[tuple(place)]} in {describe(int(place[0]))}, which would change in the "
            f"{dtype} of other rows, {_ADVICE}"
        )
    return wide


def common_field(name: str, forms: Mapping[Form, int], describe: Callable[[int], str]) -> Field:
    """Return the field that a column would have if all its rows were one batch. Each form comes with a row of it."""
    empty = [form for form in forms if form.blank and form.field != OBJECTS]
    typed = [form for form in forms if not form.blank] or empty
    axes = {form.field.shape[:1] for form in (*typed, *empty)}
    items = {form.field.shape[1:] for form in typed}
    if len(items) != 1 or Form(OBJECTS) in forms or (() in axes and len(axes) > 1):
        return OBJECTS
    dtypes = {form.field.dtype for form in typed}
    if (dtype := _common_dtype(dtypes)) is None:
        first = typed[0]
        odd = next((form for form in typed if _common_dtype({first.field.dtype, form.field.dtype}) is None), typed[-1])
        raise DataError(
            f"column {name!r} is {first.field} in {describe(forms[first])} and {odd.field} in "
            f"{describe(forms[odd])}, {_ADVICE}"
        )
    field = Field(dtype, (*(axes.pop() if len(axes) == 1 else [None]), *items.pop()))
    if (nulls := forms.get(Form(OBJECTS, blank=True))) is not None and (field.shape or dtype.kind not in "fcmM"):
        raise DataError(
            f"column {name!r} is null in {describe(nulls)}, and {field} has no value for that; "
            f"choose one with fill_null({{{name!r}: ...}})"
        )
    return field


def _common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any] | None:
    """Integers beside floats take the floats' dtype, as they do within a batch."""
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if kinds <= set("biufc") and kinds & set("fc"):
        return np.result_type(*(dtype for dtype in dtypes if dtype.kind in "fc"))
    if kinds <= set("biu") or (len(kinds) == 1 and kinds <= set("SUmM")):
        dtype = np.result_type(*dtypes)
        return None if dtype.kind == "f" else dtype
    return None


class Stretch(NamedTuple):
    """Consecutive rows of a cache.

    A flow's rows have `origins`: under "first", the row of the base that each came from. After a `flat_map` that is
    the first of a batch, whose end is under "last".
    """

    columns: dict[str, Piece]
    origins: dict[str, Indices]

    @property
    def rows(self) -> int:
        return next(iter(self.columns.values())).rows

    def cut(self, start: int, stop: int) -> "Stretch":
        columns = {name: piece.cut(start, stop) for name, piece in self.columns.items()}
        return Stretch(columns, {name: rows[start:stop] for name, rows in self.origins.items()})

    def shifted(self, by: int) -> "Stretch":
        return Stretch(self.columns, {name: rows + by for name, rows in self.origins.items()})
