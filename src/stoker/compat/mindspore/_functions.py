"""The steps that call the user's functions on each row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.compat.mindspore._ordering import distinct
from stoker.compat.mindspore._plan import Epochs, Op, Run
from stoker.compat.mindspore._values import Row, as_row, called, require_columns
from stoker.messages import name_of


class Replacement:
    """Where a function's results go: in place of its inputs if there are as many, and else before the other columns."""

    def __init__(self, call: str, names: Sequence[str], inputs: Sequence[str], outputs: Sequence[str] | None) -> None:
        require_columns(call, inputs, names)
        self._places, self.outputs = list(map(names.index, inputs)), outputs or inputs
        self._others = [place for place in range(len(names)) if place not in self._places]
        self.names = distinct(call, self.placed(names, self.outputs))

    def taken(self, row: Sequence[Any]) -> Row:
        return [row[place] for place in self._places]

    def placed(self, row: Sequence[Any], results: Sequence[Any]) -> Row:
        if len(results) != len(self._places):
            return [*results, *(row[place] for place in self._others)]
        new = list(row)
        for place, result in zip(self._places, results, strict=True):
            new[place] = result
        return new


class Map(Op):
    def __init__(self, child: Op, functions: Sequence[Callable[..., Any]], columns: Replacement) -> None:
        super().__init__(columns.names, child.size, [child])
        self._functions, self._columns = functions, columns

    def _open(self, run: Run) -> Epochs:
        rows, columns = self.children[0].open(run), self._columns
        builder = f"map({name_of(self._functions[-1])})"

        def mapped(row: Row) -> Row:
            values: Sequence[Any] = columns.taken(row)
            for function in self._functions:
                result = called("map", function, *values)
                values = result if isinstance(result, tuple) else (result,)
            return columns.placed(row, as_row(values, columns.outputs, builder, "output_columns"))

        return lambda epoch: map(mapped, rows(epoch))


class Filter(Op):
    def __init__(self, child: Op, predicate: Callable[..., Any], inputs: Sequence[str]) -> None:
        super().__init__(child.names, None, [child])
        self._predicate, self._columns = predicate, Replacement("filter", child.names, inputs, None)

    def _open(self, run: Run) -> Epochs:
        child = self.children[0].open(run)

        def rows(epoch: int) -> Iterator[Row]:
            for row in child(epoch):
                answer = called("filter", self._predicate, *self._columns.taken(row))
                if np.size(answer) != 1:
                    raise RuntimeError(
                        f"filter({name_of(self._predicate)}) returned {np.size(answer)} values for one row; "
                        "it must return True or False"
                    )
                if answer:
                    yield row

        return rows
