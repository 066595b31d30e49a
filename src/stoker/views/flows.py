"""Flows: datasets whose number of rows is known only once they have been read.

A flow is evaluated a chunk at a time. Some rows of its base, the dataset or stream below it, are read as one batch, and
each step makes a new batch of that. Above a flow, a row goes by the number of the base's row that it came from.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, is_tensor, tensor_to_array
from stoker.columns.convert import name_parts, transpose
from stoker.columns.ownership import owned
from stoker.columns.schema import Batch
from stoker.errors import DataError
from stoker.messages import name_of
from stoker.order.blocks import Blocks
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import Transform, UserCode
from stoker.views.view import View

# Spreads the numbers that key the draws of the rows that one batch is made into.
_ID_STRIDE = 1_000_003


class Chunk(NamedTuple):
    """What some rows of a base have become. One without rows may lack its columns too."""

    columns: Batch
    # The base's row that each came from. After a `flat_map` that is not known, and it is the first of the batch.
    origins: Indices
    ids: Indices
    is_exact: bool = True
    # The columns that may be even only by chance.
    stacked: frozenset[str] = frozenset()
    # What each row counts for in the shares of a mix, if not for one.
    amounts: Array | None = None


class Flow(UserCode):
    """Passes its child's rows on as they are. Its `count` is that of its base."""

    has_length = can_probe = False

    def __init__(self, child: View) -> None:
        super().__init__(child.count, [child])
        self.child, self.schema = child, child.schema

    def __str__(self) -> str:
        return "stream()"

    def over(self, children: Sequence[View]) -> Self:
        view = super().over(children)
        view.count = children[0].count
        return view

    def apply(self, chunk: Chunk, request: Request) -> Chunk:
        """Return what becomes of a chunk that has rows."""
        return chunk

    def _read(self, request: Request) -> Batch:
        """Return the chunk that is on its way up. Whoever else asks only wants to see the columns."""
        given = request.context.flowing
        return self.child.read(request) if given is None else dict(given)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return map(self._read, request.split(bounds))

    def pruned(self, wanted: frozenset[str]) -> View:
        return Flow(self.child.pruned(wanted)) if type(self) is Flow else self

    @cached_property
    def reads_runs(self) -> bool:
        return False

    @cached_property
    def blocks(self) -> Blocks:
        return self.child.blocks


class _FunctionFlow(Flow, Transform):
    keeps_rows = False
    verb: str

    def __init__(self, child: View, function: Any, random: bool = False) -> None:
        Transform.__init__(self, child, function, random)

    def __str__(self) -> str:
        return f"{self.verb}({name_of(self.function)})"

    def _called(self, columns: Batch, request: Request) -> Any:
        with request.context.calling("transform", self.function):
            try:
                return owned([self.function(batch.for_users(columns))])
            except Exception as error:
                error.add_note(f"in {self}, on the batch that starts with {self.describe(request, 0)}")
                raise


class Filter(_FunctionFlow):
    verb = "filter"

    def __init__(self, child: View, function: Any, random: bool = False) -> None:
        super().__init__(child, function, random)
        self.schema = child.schema

    def apply(self, chunk: Chunk, request: Request) -> Chunk:
        answer, count = self._called(chunk.columns, request), len(chunk.origins)
        mask = tensor_to_array(answer) if is_tensor(answer) else np.asarray(answer)
        if mask.dtype != bool or mask.shape != (count,):
            raise DataError(
                f"{self} returned {mask.shape} {mask.dtype} for a batch of {count} rows; it is given columns, and must "
                'return one boolean a row, as lambda batch: batch["y"] > 0 does'
            )
        if mask.all():
            return chunk
        kept = np.flatnonzero(mask)
        columns = {name: batch.take(column, kept) for name, column in chunk.columns.items()}
        amounts = _shared_out(chunk.amounts, len(kept))
        return chunk._replace(columns=columns, origins=chunk.origins[kept], ids=chunk.ids[kept], amounts=amounts)


class FlatMap(_FunctionFlow):
    verb = "flat_map"

    def apply(self, chunk: Chunk, request: Request) -> Chunk:
        result = self._called(chunk.columns, request)
        if isinstance(result, list) and all(isinstance(row, Mapping) for row in result):
            result = transpose(result) if result else {}
        if not isinstance(result, Mapping):
            raise TypeError(f"{self} returned {type(result).__name__}; it must return a dict of columns")
        parts = name_parts(result) if result else {}
        columns = {name: self._column(name, value) for name, value in parts.items()}
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise DataError(
                f"{self} returned columns of unequal length ({lengths}) for the batch that starts with "
                f"{self.describe(request, 0)}; leave out or repeat the columns that it does not split"
            )
        count = max(counts.values(), default=0)
        stacked = frozenset(name for name, value in parts.items() if isinstance(value, list | tuple))
        origins, ids = np.full(count, chunk.origins[0]), chunk.ids[:1] * _ID_STRIDE + np.arange(count)
        return Chunk(columns, origins, ids, False, stacked, _shared_out(chunk.amounts, count))

    def _read(self, request: Request) -> Batch:
        if request.context.flowing is None:
            raise TypeError(f"the rows of {self} can be read only in order; cache it to choose among them")
        return super()._read(request)


def _shared_out(amounts: Array | None, count: int) -> Array | None:
    """Give what a chunk counted for in a mix to the rows that it has become."""
    return None if amounts is None else np.full(count, amounts.sum() / max(count, 1))


def flow_in(view: View) -> Flow | None:
    return found if isinstance(found := view.numbering, Flow) else None


def base_of(view: View) -> View:
    """Return the dataset or the stream that a flow's rows are made from."""
    while (flow := flow_in(view)) is not None:
        view = flow.child
    return view


def chunks(view: View, request: Request, bounds: Sequence[int]) -> Iterator[Chunk]:
    """Return what the base's rows between each pair of bounds become. It reads now, as `View.batches` does."""
    if (flow := flow_in(view)) is None:
        return map(partial(_first, view), view.whole_batches(request, bounds), request.split(bounds))
    return map(partial(_through, view, flow, request), chunks(flow.child, request, bounds))


def _first(base: View, columns: Batch, request: Request) -> Chunk:
    """A base that can be probed has given each column its usual kind."""
    stacked = frozenset(() if base.numbering.can_probe else request.stacked)
    return Chunk(columns, request.rows, request.ids, stacked=stacked)


def _through(view: View, flow: Flow, whole: Request, chunk: Chunk) -> Chunk:
    """Pass a chunk through a flow, and through the views from there up to `view`, which keep its rows."""
    if len(chunk.origins):
        chunk = flow.apply(chunk, Request(chunk.origins, whole.context, chunk.ids, whole.path))
    if view is flow or not len(chunk.origins):
        return chunk
    request = Request(chunk.origins, whole.context, chunk.ids, whole.path, stacked=set(chunk.stacked))
    whole.context.flowing = chunk.columns
    try:
        columns = view.read_whole(request)
    finally:
        whole.context.flowing = None
    return chunk._replace(columns=columns, stacked=frozenset(request.stacked))


class ByBase(View):
    """A flow as a dataset with the length of its base, so that it can be scanned. Read it with `read_chunks`."""

    holdable = False

    def __init__(self, flow: View) -> None:
        super().__init__(flow.count, [flow])

    def _read(self, request: Request) -> Batch:
        return next(read_chunks(self, request, [0, len(request.rows)])).columns


def read_chunks(view: View, request: Request, bounds: Sequence[int]) -> Iterator[Chunk]:
    """Read a `ByBase`, as the reader of a scan."""
    return chunks(view.children[0], request, bounds)
