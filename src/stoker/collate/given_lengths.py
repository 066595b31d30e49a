"""`ByLength` over a column of numbers, each of which is its row's length."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.collate.fitting import Describe, Fitting
from stoker.collate.grouping import ByLength, Packed
from stoker.collate.padding import Padding
from stoker.columns.arrays import Array, Indices
from stoker.columns.convert import transpose
from stoker.columns.schema import Batch, Column, Schema
from stoker.errors import DataError
from stoker.order.rules import ENDLESS, Budget
from stoker.views.given_lengths import are_numbers, differing, numbers_in
from stoker.views.user_code import Transform
from stoker.views.view import View

# Plans are made in whole numbers, so a length counts as so many ticks for each unit, rounded up.
_TICKS = 1_000_000
_INVALID = -1


def fitting_for(grouping: ByLength | Packed, padding: Padding, root: View) -> Fitting:
    """Return the fitting of a loader, checked against what is known of its dataset."""
    fitting: Fitting
    if isinstance(grouping, ByLength) and isinstance(grouping.column, str):
        fitting = OneColumn(grouping, grouping.column, padding, root)
    else:
        fitting = Fitting(grouping, padding)
    fitting.check(root.schema)
    return fitting


def ticks_in(column: Column | Sequence[Any]) -> Indices:
    """Return lengths as they are planned, with -1 for one that is null, negative or not finite."""
    values = np.ma.filled(np.ma.asarray(column).astype(np.float64), np.nan)
    # Rounding first keeps 1.1 from counting as one tick more than it is.
    ticks = np.ceil(np.round(values.clip(0, ENDLESS / _TICKS) * _TICKS, 3))
    return np.where(np.isfinite(values) & (values >= 0), ticks, _INVALID).astype(np.int64)


def refuse_invalid(name: str, ticks: Array, describe: Describe) -> None:
    for row in np.flatnonzero(ticks == _INVALID)[:1].tolist():
        raise DataError(
            f"column {name!r} is null, negative or not finite in {describe(row)}, so it is no length; mend it, "
            "or leave such rows out with where"
        )


class OneColumn(Fitting):
    """A `ByLength` whose column holds sequences, or else numbers.

    If the user's code or a stream makes the column, that shows only once it is read, and `count_numbers` is called
    then. Numbers only choose the batches: no column is measured against them, and `Pad` does not change them.
    """

    def __init__(self, grouping: ByLength, name: str, padding: Padding, root: View) -> None:
        self._by_length, self._name, self.counts_numbers = grouping, name, False
        self._draws = any(isinstance(view, Transform) and view.random for view in root.walk())
        # Why it could not count sequences.
        self.objection = f"column {name!r} must hold a number in every row, or a sequence in every row"
        if grouping.has_fractions:
            self.objection = f"column {name!r} does not hold numbers, so max_tokens and boundaries must be integers"
        needs_numbers = grouping.has_fractions or numbers_in(root, name) is not None
        if not needs_numbers:
            try:
                super().__init__(grouping, padding)
            except ValueError as error:
                needs_numbers, self.objection = True, str(error)
        if needs_numbers:
            # The widths in `Pad` are not in the unit of the numbers.
            super().__init__(grouping, Padding(fill_batch=padding.fill_batch))
        self._summary = super().summary
        if needs_numbers:
            if root.schema is not None and numbers_in(root, name) is None:
                require_columns([name], root.schema)
                raise ValueError(self.objection)
            self.count_numbers()

    def count_numbers(self) -> None:
        """Take the column's numbers as the lengths from now on."""
        grouping = self._by_length
        if grouping.truncate:
            raise ValueError(
                f"column {self._name!r} holds numbers, so truncate=True has no sequence to cut; leave it out, and "
                "leave out the long rows with where"
            )
        room = ENDLESS if grouping.max_tokens is None else int(ticks_in([grouping.max_tokens])[0])
        boundaries = tuple(ticks_in(grouping.boundaries or ()).tolist())
        self.rule = Budget(room, min(grouping.max_rows or ENDLESS, ENDLESS), boundaries, 1, 0, room)
        self.counts_numbers = True

    @property
    def summary(self) -> str:
        return self._summary

    def check(self, schema: Schema | None) -> None:
        if not self.counts_numbers:
            super().check(schema)

    def lengths_in(self, batch: Batch) -> Indices:
        if not are_numbers(column := batch.get(self._name)):
            lengths = super().lengths_in(batch)
            if self.counts_numbers:
                raise ValueError(self.objection)
            return lengths
        if not self.counts_numbers:
            self.count_numbers()
        assert column is not None
        return ticks_in(column)

    def refuse_long(self, lengths: Array, describe: Describe) -> None:
        if not self.counts_numbers:
            return super().refuse_long(lengths, describe)
        assert isinstance(self.rule, Budget)
        refuse_invalid(self._name, lengths, describe)
        if (longest := int(lengths.max(initial=0))) > self.rule.most:
            over = np.flatnonzero(lengths > self.rule.most)
            raise DataError(
                f"column {self._name!r} is {lengths[over[0]] / _TICKS:,.12g} in {describe(int(over[0]))}, and "
                f"max_tokens is {self._by_length.max_tokens:,} ({len(over):,} of the rows are over, and the longest "
                f"is {longest / _TICKS:,.12g}); pass a greater max_tokens, or leave such rows out with where"
            )
        return None

    def fitted(self, read: Any, pieces: Array, describe: Describe, stacked: Collection[str]) -> Any:
        """Return the rows. Unless a map draws at random, numbers that are still among them must be those planned."""
        if not len(pieces):
            return read
        column = (read if isinstance(read, Mapping) else transpose(read)).get(self._name)
        # The column decides, since a worker process may have got its copy of this before `count_numbers` was called.
        if not are_numbers(column):
            if not self.counts_numbers:
                return super().fitted(read, pieces, describe, stacked)
            if column is None:
                return read
            raise DataError(
                f"column {self._name!r} held numbers when the batches were planned, and holds something else in "
                f"{describe(0)}; give the new values another name"
            )
        assert column is not None
        refuse_invalid(self._name, ticks := ticks_in(column), describe)
        if not self._draws and len(odd := np.flatnonzero(differing(ticks / _TICKS, pieces["length"] / _TICKS))):
            raise DataError(
                f"column {self._name!r} is {ticks[odd[0]] / _TICKS:,.12g} in {describe(int(odd[0]))}, and was "
                f"{pieces['length'][odd[0]] / _TICKS:,.12g} when the batches were planned, without the maps that "
                "follow; give the new values another name, or if they are drawn give the map random=True"
            )
        return read
