"""Cutting sequences that are too long for a batch, in columns or in the user's own rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.collate.packing import even_sequences
from stoker.columns.arrays import Indices
from stoker.columns.convert import is_record, transpose
from stoker.columns.dataclass_rows import fields_of, has_fields, with_fields
from stoker.columns.probing import has_parts
from stoker.columns.ragged import Ragged, Scattered, from_even, unchecked
from stoker.columns.schema import Batch


@dataclass(frozen=True)
class Cut:
    """Shortens the rows of `column` from `lengths` to `kept`, which count along `axis`. `left` keeps their ends."""

    column: str
    axis: int
    lengths: Indices
    kept: Indices
    left: bool

    def of(self, read: Any, stacked: Collection[str]) -> Any:
        """Return columns or rows. Whatever is as long as a sequence that is cut is cut with it."""
        if (self.kept == self.lengths).all():
            return read
        if self.axis:
            return self._inner(read)
        if isinstance(read, Mapping):
            return self._columns(dict(read), stacked)
        record = is_record(read)
        return [self._row(*each, record) for each in zip(read, self.lengths.tolist(), self.kept.tolist(), strict=True)]

    def _slice(self, kept: int) -> slice:
        return slice(-kept, None) if self.left else slice(kept)

    def _items(self, items: Any) -> list[Any]:
        places = [self._slice(kept) for kept in self.kept.tolist()]
        before = [slice(None)] * self.axis
        return [item[(*before, at) if before else at] for item, at in zip(items, places, strict=True)]

    def _inner(self, read: Any) -> Any:
        """Cut just the column itself, whose rows are uneven on a later axis."""
        if isinstance(read, Mapping):
            return {**read, self.column: self._items(read[self.column])}
        if not has_parts(read, nested=False):
            return self._items(read)
        columns = transpose(read)
        columns[self.column] = self._items(columns[self.column])
        rows = zip(*columns.values(), strict=True)
        if isinstance(read[0], Mapping):
            return [dict(zip(read[0], parts, strict=True)) for parts in rows]
        if has_fields(read[0]):
            return [with_fields(type(read[0]), dict(zip(columns, parts, strict=True))) for parts in rows]
        return list(map(getattr(read[0], "_make", type(read[0])), rows))

    def _columns(self, batch: Batch, stacked: Collection[str]) -> Batch:
        even = even_sequences(self.column, batch, self.lengths, stacked)
        if np.ptp(self.kept):
            batch |= {name: from_even(column) for name, column in even.items()}
        else:
            batch |= {name: column[:, self._slice(int(self.kept[0]))].copy() for name, column in even.items()}
        for name, column in batch.items():
            if isinstance(column, Ragged):
                kept = np.where(column.lengths == self.lengths, self.kept, column.lengths)
                starts = column.offsets[1:] - kept if self.left else column.offsets[:-1]
                cut = Scattered(np.ascontiguousarray(column.values), starts, kept, np.empty)
                batch[name] = unchecked(cut.values, cut.offsets)
            elif name == self.column and isinstance(column, list):
                batch[name] = self._items(column)
        return batch

    def _row(self, row: Any, length: int, kept: int, record: bool) -> Any:
        def cut(part: Any, name: object = None) -> Any:
            sequence = isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0 or name == self.column
            return part[self._slice(kept)] if sequence and len(part) == length else part

        if length == kept:
            return row
        if isinstance(row, Mapping):
            return {name: cut(part, name) for name, part in row.items()}
        if has_fields(row):
            return with_fields(type(row), {name: cut(part, name) for name, part in fields_of(row).items()})
        parts: Sequence[Any] = [cut(part) for part in row] if record else ()
        return getattr(row, "_make", type(row))(parts) if record else row[self._slice(kept)]
