"""Holding rows to the lengths that their batches were planned for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.collate.grouping import ByLength, Packed
from stoker.collate.packing import even_sequences
from stoker.collate.padding import Padding
from stoker.columns.arrays import Array, Indices
from stoker.columns.convert import is_record, transpose
from stoker.columns.dataclass_rows import fields_of, has_fields, with_fields
from stoker.columns.kinds import has_parts
from stoker.columns.ragged import Ragged, Scattered, unchecked
from stoker.columns.schema import Batch, Schema
from stoker.columns.shapes import shapes_in
from stoker.errors import DataError
from stoker.order.rules import ENDLESS, BestFit, Budget, Flow, Rule


class Fitting:
    """A `ByLength` or a `Packed`, with the padding that its batches will get."""

    def __init__(self, grouping: ByLength | Packed, padding: Padding) -> None:
        self.grouping, self.column = grouping, grouping.column
        self.rule: Rule
        if isinstance(grouping, Packed):
            if padding.length not in (None, grouping.seq_len) or grouping.seq_len % padding.multiple_of:
                raise ValueError(f"Packed pads to seq_len={grouping.seq_len}; leave length and multiple_of out of Pad")
            self.rule = (Flow if grouping.split else BestFit)(grouping.seq_len)
            self._longest = ENDLESS if grouping.split else grouping.seq_len
            return
        if padding.fill_batch and grouping.max_tokens:
            raise ValueError(
                "fill_batch would take batches over max_tokens; give ByLength only max_rows, or leave it out"
            )
        padding = padding if padding.covers(self.column) else Padding()
        budget, step, fixed = min(grouping.max_tokens or ENDLESS, ENDLESS), padding.multiple_of, padding.length
        if budget < (fixed or step):
            raise ValueError(f"Pad makes rows of {fixed or step}, and max_tokens is {budget}; raise max_tokens")
        widest, rows = fixed or budget - budget % step, min(grouping.max_rows or ENDLESS, ENDLESS)
        self.rule = Budget(budget, rows, grouping.boundaries or (), step, fixed or 0, widest)
        self._longest = ENDLESS if fixed and padding.truncate else widest

    def check(self, schema: Schema | None) -> None:
        if schema is not None:
            require_columns([self.column], schema)
            field = schema[self.column]
            if not field.shape and (not field.dtype.hasobject or isinstance(self.grouping, Packed)):
                raise ValueError(
                    f"column {self.column!r} is {field}, and {type(self.grouping).__name__} needs sequences of "
                    "numbers; name a column of them, or make one with map"
                )

    @property
    def summary(self) -> str:
        """The options that decide what a position is. A packed batch may have any number of rows."""
        rule = self.rule
        if isinstance(self.grouping, Packed):
            return f"Packed(seq_len={self.grouping.seq_len}, split={self.grouping.split})"
        assert isinstance(rule, Budget)
        given = {name: getattr(self.grouping, name) for name in ("max_tokens", "max_rows", "boundaries")}
        given |= {"multiple_of": rule.multiple_of > 1 and rule.multiple_of, "length": rule.least}
        return f"ByLength({', '.join(f'{name}={value}' for name, value in given.items() if value)})"

    def lengths_in(self, batch: Batch) -> Indices:
        """Return the length that each row of a batch in memory is planned with. Its nulls must have been refused."""
        require_columns([self.column], batch)
        shapes = shapes_in(self.column, batch[self.column])
        return np.ascontiguousarray(shapes[:, (shapes != shapes[:1]).any(0).argmax()])

    def refuse_long(self, lengths: Array, describe: Callable[[int], str]) -> None:
        grouping, longest = self.grouping, int(lengths.max(initial=0))
        if grouping.truncate or longest <= self._longest:
            return
        over = np.flatnonzero(lengths > self._longest)
        fix = "a greater max_tokens"
        if isinstance(grouping, Packed):
            fix = "a greater seq_len, split=True to run it on into the next row"
        raise DataError(
            f"column {self.column!r} has {lengths[over[0]]:,} items in {describe(int(over[0]))}, and "
            f"{type(grouping).__name__} has room for {self._longest:,} ({len(over):,} of the rows are over, and the "
            f"longest has {longest:,}); pass {fix}, or truncate=True to cut it"
        )

    def fitted(self, read: Any, pieces: Array, describe: Callable[[int], str], stacked: Collection[str]) -> Any:
        """Return columns or rows, which `ByLength` may cut.

        Whatever is as long as a sequence that is cut is cut with it.
        """
        if not len(pieces):
            return read
        columns = read if isinstance(read, Mapping) else transpose(read)
        require_columns([self.column], columns)
        shapes = shapes_in(self.column, columns[self.column])
        # The plan has counted the axis in which the dataset's rows differ, which one batch may not show.
        axis = int((shapes == pieces["length"][:, None]).sum(0).argmax())
        lengths = shapes[:, axis]
        if len(odd := np.flatnonzero(lengths != pieces["length"])):
            raise DataError(
                f"column {self.column!r} has {lengths[odd[0]]} items in {describe(int(odd[0]))}, and had "
                f"{pieces['length'][odd[0]]} when the batches were planned; keep its lengths the same each time it is "
                "read, or batch by a number of rows"
            )
        if isinstance(self.grouping, Packed) or lengths.max() <= self._longest:
            return read
        if axis:
            return self._cut_inner(read, (*[slice(None)] * axis, slice(self._longest)))
        if isinstance(read, Mapping):
            return self._cut_columns(dict(read), lengths, stacked)
        record = is_record(read)
        return [self._cut_row(row, length, record) for row, length in zip(read, lengths.tolist(), strict=True)]

    def _cut_inner(self, read: Any, kept: tuple[slice, ...]) -> Any:
        """Cut just the column itself, whose rows are uneven on a later axis."""
        if isinstance(read, Mapping):
            return {**read, self.column: [item[kept] for item in read[self.column]]}
        if not has_parts(read, nested=False):
            return [row[kept] for row in read]
        columns = transpose(read)
        columns[self.column] = [item[kept] for item in columns[self.column]]
        rows = zip(*columns.values(), strict=True)
        if isinstance(read[0], Mapping):
            return [dict(zip(read[0], parts, strict=True)) for parts in rows]
        if has_fields(read[0]):
            return [with_fields(type(read[0]), dict(zip(columns, parts, strict=True))) for parts in rows]
        return list(map(getattr(read[0], "_make", type(read[0])), rows))

    def _cut_columns(self, batch: Batch, lengths: Indices, stacked: Collection[str]) -> Batch:
        even = even_sequences(self.column, batch, lengths, stacked)
        for name, column in batch.items():
            if isinstance(column, Ragged):
                kept = np.where(column.lengths == lengths, np.minimum(lengths, self._longest), column.lengths)
                cut = Scattered(np.ascontiguousarray(column.values), column.offsets[:-1], kept, np.empty)
                batch[name] = unchecked(cut.values, cut.offsets)
            elif name == self.column and isinstance(column, list):
                batch[name] = [item[: self._longest] for item in column]
        return batch | {name: column[:, : self._longest].copy() for name, column in even.items()}

    def _cut_row(self, row: Any, length: int, record: bool) -> Any:
        def cut(part: Any, name: object = None) -> Any:
            sequence = isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0 or name == self.column
            return part[: self._longest] if sequence and len(part) == length else part

        if length <= self._longest:
            return row
        if isinstance(row, Mapping):
            return {name: cut(part, name) for name, part in row.items()}
        if has_fields(row):
            return with_fields(type(row), {name: cut(part, name) for name, part in fields_of(row).items()})
        parts: Sequence[Any] = [cut(part) for part in row] if record else ()
        return getattr(row, "_make", type(row))(parts) if record else row[: self._longest]
