"""The passes over a dataset that `distinct`, `where`, `describe` and `split` make."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from stoker.columns.arrays import Array, is_tensor, tensor_to_array
from stoker.columns.schema import Batch
from stoker.engine.options import Workers
from stoker.engine.scan import scan
from stoker.errors import DataError
from stoker.views.columns import select
from stoker.views.encode import items_of
from stoker.views.request import Request
from stoker.views.subsets import narrowest
from stoker.views.view import View

T = TypeVar("T")


def summaries(
    view: View, summarize: Callable[[Batch], T], workers: Workers, label: str | None = None, size: int | None = None
) -> Generator[T, None, None]:
    """Yield what a function of Stoker's own makes of each batch, nulls and all. It runs where the batch is read."""
    yield from scan(view, partial(_summarized, summarize), size, workers=workers, label=label)


def _summarized(summarize: Callable[[Batch], T], view: View, request: Request, bounds: Sequence[int]) -> Iterator[T]:
    found = (summarize(view.with_usual_kinds(batch, request)) for batch in view.batches(request, bounds))
    return iter(list(found)) if view.reads_runs else found


def distinct(view: View, name: str, workers: Workers) -> list[Any]:
    """Return the different values of a column, sorted, without nulls."""
    found: set[Any] = set()
    for values in summaries(select(view, (name,)), partial(_values_in, name), workers, f"Values of {name}"):
        found |= values
    try:
        return sorted(found - {None})
    except TypeError as error:
        raise DataError(f"the values of column {name!r} have no order ({error}); pass values=[...]") from None


def _values_in(name: str, batch: Batch) -> set[Any]:
    column = batch[name]
    if type(column) is np.ndarray and column.dtype.kind in "biu":
        column = np.unique(column)
    try:
        return set(items_of(column))
    except TypeError as error:
        raise DataError(f"column {name!r} holds no categories ({error}); make strings of it with map") from None


def rows_where(view: View, predicate: Callable[[Batch], Any], workers: Workers) -> Array:
    """Return the numbers of the rows for which the predicate is true."""
    dtype = narrowest(view.count)
    kept = scan(view, partial(_kept_rows, predicate), workers=workers, function=predicate, label="Choosing rows")
    return np.concatenate([np.empty(0, dtype), *(rows.astype(dtype) for rows in kept)])


def _kept_rows(
    predicate: Callable[[Batch], Any], view: View, request: Request, bounds: Sequence[int]
) -> Iterator[Array]:
    return map(partial(_kept_in, predicate), view.user_batches(request, bounds), request.split(bounds))


def _kept_in(predicate: Callable[[Batch], Any], batch: Batch, request: Request) -> Array:
    with request.context.calling("transform", predicate):
        answer = predicate(batch)
        mask = tensor_to_array(answer) if is_tensor(answer) else np.asarray(answer)
        if mask.dtype != bool or mask.shape != request.rows.shape:
            raise ValueError(
                f"the predicate returned {mask.shape} {mask.dtype} for {len(request.rows)} rows; it must return one "
                'boolean a row, as lambda batch: batch["y"] > 0 does'
            )
        return request.rows[mask]
