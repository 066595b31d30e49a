"""The steps that rows come from."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np

from stoker.compat.mindspore._plan import Epochs, Op, Run, ViewRows
from stoker.compat.mindspore._samplers import DistributedSampler, Sampler
from stoker.compat.mindspore._values import Row, as_row, called, failure, stacked
from stoker.compat.mindspore._views import FetchedRows, RowNumbers, Sampled
from stoker.engine.options import Processes
from stoker.messages import name_of
from stoker.support.forks import PerProcess
from stoker.views.stream import stream_in
from stoker.views.view import View

_ENDED = object()
_ROWS_A_JOB = 4


class Stored(Op):
    """Gives the rows of a Stoker dataset."""

    def __init__(self, names: Sequence[str], rows: ViewRows, sharded: bool = False) -> None:
        super().__init__(names, None if stream_in(rows.view) else rows.view.count)
        self._rows, self.sharded = rows, sharded

    def _as_view(self, *parts: ViewRows) -> ViewRows:
        return self._rows

    def _open(self, run: Run) -> Epochs:
        return self._rows.open(run)


def in_sampler_order(names: Sequence[str], view: View, order: Sampler) -> Op:
    return Stored(names, ViewRows(Sampled(view, order), mixed=order._mixes), isinstance(order, DistributedSampler))


def row_numbers(total: int, order: Sampler | Iterable[Any]) -> Op:
    if isinstance(order, Sampler):
        return in_sampler_order(["row"], RowNumbers(total), order)
    return Iterated(order, RowSpec(("row",), f"the sampler {name_of(order)}"))


@dataclass(frozen=True)
class RowSpec:
    """Turns what the user's source gives into a row."""

    names: tuple[str, ...]
    source: str
    dtypes: tuple[np.dtype[Any], ...] = ()

    def row(self, given: Any, number: int) -> Row:
        items = given if isinstance(given, tuple | list) else (given,)
        row = as_row(items, self.names, f"row {number} of {self.source}", "column_names")
        for name, value, dtype in zip(self.names, row, self.dtypes, strict=False):
            if isinstance(value, np.ndarray) and value.dtype.type != dtype.type:
                raise RuntimeError(
                    f"row {number} of {self.source} has {value.dtype} in column {name!r}, which is declared as "
                    f"{dtype}; convert it, or leave the types out"
                )
        return row


@dataclass(frozen=True)
class Getter:
    source: Any
    spec: RowSpec

    def given(self, number: int) -> Any:
        try:
            return self.source[number]
        except Exception as error:
            raise failure(f"row {number} of {self.spec.source}", error) from error

    def __call__(self, number: int) -> Row:
        return self.spec.row(self.given(number), number)


class Indexed(Op):
    """`fetch` gives the row for each number. Steps that order rows work on those, so no row is read in vain."""

    def __init__(
        self, names: Sequence[str], numbers: Op, fetch: Callable[[int], Row], workers: int | Processes | None = None
    ) -> None:
        super().__init__(names, numbers.size, [numbers])
        self._fetch, self._workers = fetch, workers

    def reordered(self, step: Callable[[Op], Op]) -> Op:
        return Indexed(self.names, step(self.children[0]), self._fetch, self._workers)

    def _open(self, run: Run) -> Epochs:
        if run.ahead and self._workers and (known := self.children[0].as_view):
            view = FetchedRows(known.view, self._fetch)
            jobs = run.batches(view, _ROWS_A_JOB, collate_fn=list, workers=self._workers, prefetch=32)
            return lambda epoch: chain.from_iterable(jobs(epoch))
        numbers = self.children[0].open(replace(run, ahead=False))

        def rows(epoch: int) -> Iterator[Row]:
            for (number,) in numbers(epoch):
                run.check()
                yield self._fetch(number.item())

        return rows


class BatchSampled(Op):
    """Gives a batch for each list of numbers that a batch sampler gives."""

    def __init__(self, getter: Getter, sampler: Iterable[Any], collate: Callable[[list[Any]], Any] | None) -> None:
        super().__init__(getter.spec.names, len(sampler) if isinstance(sampler, Sized) else None)
        self._getter, self._lists, self._collate = getter, Passes(sampler, "batch_sampler"), collate

    def _open(self, run: Run) -> Epochs:
        return lambda epoch: map(self._batch, self._lists.rows(run))

    def _batch(self, numbers: Sequence[int]) -> Row:
        getter = self._getter
        if self._collate is None:
            return list(map(stacked, self.names, zip(*map(getter, numbers), strict=True)))
        return getter.spec.row(called("collate_fn", self._collate, list(map(getter.given, numbers))), numbers[0])


class Iterated(Op):
    """Gives the rows of an iterable, or of the one that a function returns for each epoch."""

    def __init__(self, source: Any, spec: RowSpec) -> None:
        super().__init__(spec.names, len(source) if isinstance(source, Sized) else None)
        self._passes, self._spec = Passes(source, spec.source), spec

    def _open(self, run: Run) -> Epochs:
        return lambda epoch: map(self._spec.row, self._passes.rows(run), count())


class Passes:
    """Makes any number of passes over an iterable, even at the same time, and even if it can be read only once."""

    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name = source, name
        once = isinstance(source, Iterator) and type(source).__module__ in ("builtins", "itertools")
        self._kept: list[Any] | None = [] if once else None
        self._error: Exception | None = None
        self._lock = PerProcess(threading.RLock)
        self._reader: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, (self._source, self._name)

    def rows(self, run: Run) -> Iterator[Any]:
        me, rows, lock = object(), None, self._lock.get()
        for number in count():
            run.check()
            try:
                with lock:
                    # An object that is its own iterator has one position, which another pass may have moved.
                    if rows is None or (rows is self._source and self._reader is not me):
                        rows, self._reader = self._from(number), me
                    row = next(rows, _ENDED) if self._kept is None else self._recalled(self._kept, number)
            except Exception as error:
                raise failure(f"row {number} of {self._name}", error) from error
            if row is _ENDED:
                return
            yield row

    def _from(self, number: int) -> Iterator[Any]:
        rows: Iterator[Any] = iter(self._source if isinstance(self._source, Iterable) else self._source())
        if self._kept is None:
            next(islice(rows, number, number), None)
        return rows

    def _recalled(self, kept: list[Any], number: int) -> Any:
        if number == len(kept):
            # A generator that has failed would look as if it had ended.
            if self._error is not None:
                raise self._error
            try:
                row = next(self._source, _ENDED)
            except Exception as error:
                self._error = error
                raise
            kept.append(_snapshot(row))
        return kept[number]


def _snapshot(row: Any) -> Any:
    """Return a copy of a row, as a generator may fill the same array again."""
    if isinstance(row, tuple | list):
        return [copy(item) for item in row]
    return row if row is _ENDED else copy(row)
