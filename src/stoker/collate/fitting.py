"""Holding rows to the lengths that their batches were planned for."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.collate.cutting import Cut
from stoker.collate.grouping import ByLength, Packed
from stoker.collate.packing import even_sequences
from stoker.collate.padding import Padding
from stoker.columns.arrays import Array, Indices
from stoker.columns.convert import transpose
from stoker.columns.ragged import from_even
from stoker.columns.schema import Batch, Schema
from stoker.columns.shapes import shapes_in
from stoker.errors import DataError
from stoker.messages import listing
from stoker.order.joint_budget import JointBudget, codes_in, combined, from_codes, to_codes
from stoker.order.rules import ENDLESS, BestFit, Budget, Flow, Rule

Describe = Callable[[int], str]


class Fitting:
    """A `ByLength` or a `Packed`, with the padding that its batches will get.

    A row is planned with one number: its length, or with several columns their `combined` lengths.
    """

    def __init__(self, grouping: ByLength | Packed, padding: Padding) -> None:
        self.grouping, self.column = grouping, grouping.column
        self._names = (self.column,) if isinstance(self.column, str) else self.column
        self._cuts_left = padding.truncate == "left"
        self.rule: Rule
        if isinstance(grouping, Packed):
            if padding.length not in (None, grouping.seq_len) or grouping.seq_len % padding.multiple_of:
                raise ValueError(f"Packed pads to seq_len={grouping.seq_len}; leave length and multiple_of out of Pad")
            if grouping.truncate and self._cuts_left:
                raise ValueError('Packed cuts only the end off a document; leave truncate="left" out, and cut in a map')
            self.rule = (Flow if grouping.split else BestFit)(grouping.seq_len)
            self._longest = [ENDLESS if grouping.split else grouping.seq_len]
            return
        if padding.fill_batch and grouping.max_tokens:
            raise ValueError(
                "fill_batch would take batches over max_tokens; give ByLength only max_rows, or leave it out"
            )
        parts = tuple(_budget(grouping, padding if padding.covers(name) else Padding()) for name in self._names)
        if (least := sum(part.least or part.multiple_of for part in parts)) > parts[0].max_tokens:
            raise ValueError(f"Pad makes rows of {least}, and max_tokens is {grouping.max_tokens}; raise max_tokens")
        self.rule = parts[0] if len(parts) == 1 else JointBudget(parts)
        # The most that each column may hold. There is no limit where `Pad` cuts it.
        self._longest = [ENDLESS if part.least and padding.truncate else part.most for part in parts]

    def check(self, schema: Schema | None) -> None:
        if schema is None:
            return
        require_columns(self._names, schema)
        for name in self._names:
            field = schema[name]
            if field.is_sparse:
                raise ValueError(f"column {name!r} is {field}, and sparse rows have no length; batch them by number")
            if not field.shape and (not field.dtype.hasobject or isinstance(self.grouping, Packed)):
                raise ValueError(
                    f"column {name!r} is {field}, and {type(self.grouping).__name__} needs sequences of "
                    "numbers; name a column of them, or make one with map"
                )

    @property
    def summary(self) -> str:
        """The options that decide what a position is. A packed batch may have any number of rows."""
        if isinstance(self.grouping, Packed):
            return f"Packed(seq_len={self.grouping.seq_len}, split={self.grouping.split})"
        given = {name: getattr(self.grouping, name) for name in ("max_tokens", "max_rows", "boundaries")}
        parts = self.rule.parts if isinstance(self.rule, JointBudget) else [self.rule]
        for name, part in zip(self._names, parts, strict=True):
            assert isinstance(part, Budget)
            own = f"{name}." if len(parts) > 1 else ""
            given |= {f"{own}multiple_of": part.multiple_of > 1 and part.multiple_of, f"{own}length": part.least}
        options = [f"{name}={value}" for name, value in given.items() if value]
        return f"ByLength({', '.join([str(list(self._names)), *options] if len(parts) > 1 else options)})"

    def lengths_in(self, batch: Batch) -> Indices:
        """Return the number that each row of a batch in memory is planned with. Its nulls must have been refused."""
        require_columns(self._names, batch)
        shapes = (shapes_in(name, batch[name]) for name in self._names)
        return combined(np.array([own[:, (own != own[:1]).any(0).argmax()] for own in shapes]))

    def refuse_long(self, lengths: Array, describe: Describe) -> None:
        """Raise for a row that does not fit by itself, unless it is to be cut. `lengths` are those of the plan."""
        if self.grouping.truncate:
            return
        if (columns := len(self._names)) == 1:
            self._refuse(lengths[None], describe)
        else:
            # A length that was rounded up counts as the least that it can be, until `fitted` sees the row.
            self._refuse(from_codes(codes_in(lengths, columns) - 1, columns) + 1, describe)

    def _refuse(self, lengths: Array, describe: Describe) -> None:
        grouping, fix = self.grouping, "a greater max_tokens"
        if isinstance(grouping, Packed):
            fix = "a greater seq_len, split=True to run it on into the next row"
        for name, own, room in zip(self._names, lengths, self._longest, strict=True):
            if (longest := int(own.max(initial=0))) > room:
                over = np.flatnonzero(own > room)
                raise DataError(
                    f"column {name!r} has {own[over[0]]:,} items in {describe(int(over[0]))}, and "
                    f"{type(grouping).__name__} has room for {room:,} ({len(over):,} of the rows are over, and the "
                    f"longest has {longest:,}); pass {fix}, or truncate=True to cut it"
                )
        if isinstance(self.rule, JointBudget):
            widths, room = self.rule.widths(lengths).sum(0), self.rule.parts[0].max_tokens
            if len(over := np.flatnonzero(widths > room)):
                raise DataError(
                    f"columns {listing(map(repr, self._names))} take {widths[over[0]]:,} places together in "
                    f"{describe(int(over[0]))}, and ByLength has room for {room:,} ({len(over):,} of the rows are "
                    f"over, and the longest takes {widths.max():,}); pass {fix}, or truncate=True to cut it"
                )

    def fitted(self, read: Any, pieces: Array, describe: Describe, stacked: Collection[str]) -> Any:
        """Return columns or rows, which `ByLength` may cut.

        Whatever is as long as a sequence that is cut is cut with it.
        """
        if isinstance(self.rule, JointBudget) and self.grouping.truncate and isinstance(read, Mapping):
            read = self._as_uneven(dict(read), stacked)
        if not len(pieces):
            return read
        columns = read if isinstance(read, Mapping) else transpose(read)
        require_columns(self._names, columns)
        count = len(self._names)
        planned = [pieces["length"]] if count == 1 else codes_in(pieces["length"], count)
        axes, found = zip(
            *(
                self._measured(name, columns[name], own, describe)
                for name, own in zip(self._names, planned, strict=True)
            ),
            strict=True,
        )
        if isinstance(self.grouping, Packed):
            return read
        if not self.grouping.truncate:
            self._refuse(np.array(found), describe)
            return read
        for name, axis, lengths, kept in zip(self._names, axes, found, self._kept(np.array(found)), strict=True):
            if (kept < lengths).any():
                # Some of its rows may have been cut along with an earlier column's.
                now = shapes_in(name, (read if isinstance(read, Mapping) else transpose(read))[name])[:, axis]
                read = Cut(name, axis, now, np.minimum(kept, now), self._cuts_left).of(read, stacked)
        return read

    def _as_uneven(self, batch: Batch, stacked: Collection[str]) -> Batch:
        """Make stored even sequences uneven in every batch, since some of their rows may be cut and others not."""
        for name in self._names:
            if isinstance(column := batch.get(name), np.ndarray) and column.ndim > 1 and name not in stacked:
                even = even_sequences(name, batch, np.array(column.shape[1:2]), stacked)
                batch |= {other: from_even(values) for other, values in even.items() if other not in stacked}
        return batch

    def _measured(self, name: str, column: Any, planned: Indices, describe: Describe) -> tuple[int, Indices]:
        """Return the axis that the plan has counted, which one batch may not show, and each row's size on it."""
        shapes, count = shapes_in(name, column), len(self._names)
        agrees = (shapes if count == 1 else to_codes(shapes, count)) == planned[:, None]
        axis = int(agrees.sum(0).argmax())
        if len(odd := np.flatnonzero(~agrees[:, axis])):
            before = planned if count == 1 else from_codes(planned, count)
            raise DataError(
                f"column {name!r} has {shapes[odd[0], axis]} items in {describe(int(odd[0]))}, and had "
                f"{before[odd[0]]} when the batches were planned; keep its lengths the same each time it is "
                "read, or batch by a number of rows"
            )
        return axis, shapes[:, axis]

    def _kept(self, lengths: Indices) -> Indices:
        """Return how much of each column fits. In a row that is over, the longest are cut to one length."""
        kept: Indices = np.minimum(lengths, np.array(self._longest)[:, None])
        if isinstance(rule := self.rule, JointBudget):
            room = rule.parts[0].max_tokens
            if len(over := np.flatnonzero(rule.widths(kept).sum(0) > room)):
                # A column of a fixed length gains nothing by being shorter.
                own, caps = kept[:, over], np.zeros(len(over), np.int64)
                floors = own * np.array([[part.least > 0] for part in rule.parts])
                for bit in reversed(range(int(own.max()).bit_length())):
                    caps += (rule.widths(np.minimum(own, caps + (1 << bit))).sum(0) <= room) << bit
                kept[:, over] = np.maximum(np.minimum(own, caps), floors)
        return kept


def _budget(grouping: ByLength, padding: Padding) -> Budget:
    tokens = math.ceil(min(grouping.max_tokens or ENDLESS, ENDLESS))
    step, fixed = padding.multiple_of, padding.length
    rows = min(grouping.max_rows or ENDLESS, ENDLESS)
    return Budget(
        tokens,
        rows,
        tuple(map(math.ceil, grouping.boundaries or ())),
        step,
        fixed or 0,
        fixed or tokens - tokens % step,
    )
