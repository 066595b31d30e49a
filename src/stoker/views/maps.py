"""Views that run the user's functions on batches and on rows."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.columns.ownership import owned
from stoker.columns.schema import Batch
from stoker.messages import name_of
from stoker.views.request import Request, Stopped
from stoker.views.user_code import Transform


class Map(Transform):
    def _columns(self, request: Request) -> Batch:
        return next(self._batches(request, [0, len(request.rows)]))

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return self._mapped(self.child.user_batches(request.to(None), bounds), request, bounds)

    def _mapped(self, given: Iterator[Batch], request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        """Call the function on each batch. This loop is the cost of a map, so it decides all that it can first."""
        context, function, name = request.context, self._function, name_of(self._function)
        enter, stopped, (turn, own_turn) = context.meter.enter, context.stopped, context.locks_for(function)
        run_memory: set[int] | None = None if self.child.reads_runs else set()
        for low, high in pairwise(bounds):
            # A list holds the batch, and then the result, so that counting references shows who else does.
            box: list[Any] = [next(given)]
            if run_memory is None:
                run_memory = {id(column.base) for column in box[0].values() if isinstance(column, np.ndarray)}
            if self.random:
                box.append(self._generator(request, int(request.ids[low])))
            if turn.locked():
                enter("queue", name)
            with turn, own_turn:
                if stopped():
                    raise Stopped
                enter("transform", name)
                try:
                    box = [function(*box)]
                except Exception as error:
                    error.add_note(f"in map({name}), on the batch that starts with {self.describe(request, low)}")
                    raise
                if type(box[0]) is dict:
                    box[0] = box[0].copy()
                if not (is_ready := _is_ready(box[0], high - low, run_memory)):
                    box.append(owned(box))
            yield box.pop() if is_ready else self._converted(box.pop(), request.slice(low, high))

    def _converted(self, result: Any, request: Request) -> Batch:
        author = f"map({name_of(self._function)})"
        if not isinstance(result, Mapping):
            raise TypeError(f"{author} returned {type(result).__name__}; it must return a dict of columns")
        return self._adopt(result, request, author)


def _holders_of_a_column() -> int:
    for _, column in {"": object()}.items():
        return sys.getrefcount(column)
    raise AssertionError


_ONLY_THE_BATCH = _holders_of_a_column()


def _is_ready(batch: Any, rows: int, run_memory: set[int]) -> bool:
    """Say whether a result is a dict of plain arrays that only it holds, and so needs no conversion and no copy."""
    if type(batch) is not dict:
        return False
    for name, column in batch.items():
        if not (
            type(column) is np.ndarray
            and type(name) is str
            and sys.getrefcount(column) == _ONLY_THE_BATCH
            and column.ndim
            and len(column) == rows
            and column.dtype in _PLAIN
            and column.flags.behaved
            and (column.base is None or id(column.base) in run_memory)
        ):
            return False
    return True


_PLAIN = frozenset(np.dtype(code) for code in "?bhilBHILefdFD")


class MapRows(Transform):
    form = "rows"

    def read_rows(self, request: Request) -> list[Any]:
        return self._mapped(deque(self.child.read_rows(request.to(None))), request)

    def row_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
        return map(self._mapped, map(deque, self.child.row_batches(request.to(None), bounds)), request.split(bounds))

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return map(self._stacked, self.row_batches(request, bounds), request.split(bounds))

    def _mapped(self, rows: deque[Any], request: Request) -> list[Any]:
        context, function, results = request.context, self._function, list[Any]()
        with context.calling("transform", function):
            try:
                for row_id in request.ids.tolist():
                    context.check()
                    generator = [self._generator(request, row_id)] if self.random else []
                    # The row is let go of first, so that what the function passes on need not be copied.
                    result = owned([function(rows.popleft(), *generator)])
                    if result is None:
                        raise TypeError(f"map_rows({name_of(function)}) returned None; it must return the new row")
                    results.append(result)
            except Exception as error:
                error.add_note(f"in map_rows({name_of(function)}), on {self.describe(request, len(results))}")
                raise
        return results
