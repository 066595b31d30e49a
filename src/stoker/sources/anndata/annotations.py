"""Sources that give stored arrays the meaning that they have in a table such as `obs`."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Array, Indices
from stoker.columns.coded import Coded, Dictionary
from stoker.columns.schema import OBJECTS, Batch, Column, Field
from stoker.columns.sparse import Sparse
from stoker.errors import DataError
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.cf.source import Wrapper
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place


def read_whole(source: ColumnSource) -> Any:
    """Return every row of a source of one column."""
    ((name, field),) = source.schema.items()
    if isinstance(source, BlockSource) and field == OBJECTS and len(source):
        # Strings lie in many small blocks, and the arrays of one file can be read across those.
        return next(source.read_ranges([Range(0, 0, len(source), {})], [name]))[name]
    return source.read_columns(np.arange(len(source)), [name], Place())[name]


def _with_nulls(values: Any, absent: Array) -> Column:
    """A missing object is None and a missing float NaN. Any other value is masked."""
    if not absent.any():
        whole: Column = values
        return whole
    if isinstance(values, list):
        return [None if is_null else value for value, is_null in zip(values, absent.tolist(), strict=True)]
    return np.where(absent, np.nan, values) if values.dtype.kind in "fc" else np.ma.MaskedArray(values, absent)


class _OneColumn(Wrapper):
    """A column that is computed from the stored one of the same name."""

    def __init__(self, stored: ColumnSource, field: Field | None = None) -> None:
        super().__init__(stored)
        ((self._name, own),) = stored.schema.items()
        self.schema = {self._name: field or own}
        self.rows_in_memory = getattr(stored, "rows_in_memory", False)

    def _stored_rows(self, rows: Indices, place: Place) -> Any:
        column = self._stored.read_columns(rows, [self._name], inner := Place())[self._name]
        place.decoded = inner.decoded
        return column


class Loaded(_OneColumn):
    """A small column that is decoded once. Its chunks are far longer than the blocks of the matrix beside it."""

    def __init__(self, stored: ColumnSource) -> None:
        super().__init__(stored)
        self._values, self.rows_in_memory = read_whole(stored), True
        self._row_bytes = int(self.block_bytes[self._name].sum()) // max(len(stored), 1)
        del self.block_starts, self.block_bytes

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        return {self._name: batch.take(self._values, rows, partial(place, self._name))}

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return self._row_bytes


class Strings(_OneColumn):
    """Strings of a fixed length, as the lists of `str` that others are."""

    def __init__(self, stored: ColumnSource) -> None:
        super().__init__(stored, OBJECTS)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        values = self._stored_rows(rows, place)
        try:
            return {self._name: (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).tolist()}
        except UnicodeError as error:
            raise DataError(
                f"{self._name!r} in {self} holds a string that is not UTF-8 ({error}); write it again"
            ) from None


class Categories(_OneColumn):
    """Codes, as the names that they stand for in this file. The code -1 is a null."""

    def __init__(self, codes: ColumnSource, names: Array | list[Any]) -> None:
        # pandas gives a column of only nulls categories that are floats, where other files have strings.
        names = names if len(names) else []
        super().__init__(codes, OBJECTS if isinstance(names, list) else Field(names.dtype))
        if codes.schema[self._name].dtype.kind not in "iu":
            raise DataError(f"the codes of {self._name!r} in {codes} are not integers; write the file again")
        self._count = len(names)
        self._dictionary = Dictionary(len(names), names.copy) if isinstance(names, list) else None
        # The code -1 takes the last item, which stands for a null.
        self._names = np.array([*names, None], object) if isinstance(names, list) else np.pad(names, (0, 1))

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        codes = self._stored_rows(rows, place).astype(np.int64)
        if len(outside := np.flatnonzero((codes < -1) | (codes >= self._count))):
            raise DataError(
                f"{self._name!r} has the code {codes[outside[0]]} in {self.locate_row(int(rows[outside[0]]))}, and "
                f"only {self._count} categories; the file is damaged, so write it again"
            )
        if self._dictionary is None:
            return {self._name: _with_nulls(self._names[codes], codes < 0)}
        column: Any = Coded(codes, [self._dictionary]) if self._name in place.coded else self._names[codes].tolist()
        return {self._name: column}

    def content_version(self, columns: Sequence[str]) -> str | None:
        version = super().content_version(columns)
        return version and version + blake2b(ascii(self._names.tolist()).encode(), digest_size=16).hexdigest()


class Nullable(_OneColumn):
    """Values, with a mask that is true where they are missing."""

    def __init__(self, values: ColumnSource, mask: ColumnSource) -> None:
        super().__init__(values)
        if len(values) != len(mask):
            raise DataError(f"the values and the mask of {self._name!r} in {values} differ in length; write it again")
        self._mask: Any = mask
        self.rows_in_memory &= getattr(mask, "rows_in_memory", False)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        absent = np.asarray(self._mask.read_columns(rows, columns, Place())[self._name], bool)
        return {self._name: _with_nulls(self._stored_rows(rows, place), absent)}

    def content_version(self, columns: Sequence[str]) -> str | None:
        versions = [super().content_version(columns), self._mask.content_version(columns)]
        return None if None in versions else ascii(versions)

    def check_unchanged(self) -> None:
        super().check_unchanged()
        self._mask.check_unchanged()


class Widened(_OneColumn):
    """Numbers in a dtype that holds those of the other files too."""

    def __init__(self, stored: ColumnSource, dtype: np.dtype[Any]) -> None:
        (field,) = stored.schema.values()
        super().__init__(stored, field._replace(dtype=dtype))
        self._dtype = dtype

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        column = self._stored_rows(rows, place)
        if isinstance(column, Sparse):
            return {self._name: column.with_values(column.values.astype(self._dtype))}
        return {self._name: _with_nulls(np.asarray(column).astype(self._dtype), np.ma.getmaskarray(column))}

    def content_version(self, columns: Sequence[str]) -> str | None:
        version = super().content_version(columns)
        return version and f"{version} as {self._dtype}"
