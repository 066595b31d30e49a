"""The views that MindSpore's operations need and Stoker lacks. They choose rows, and never change them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices, runs_of
from stoker.columns.batch import interleave
from stoker.columns.schema import Batch, Field
from stoker.compat.mindspore._samplers import Picker, Sampler
from stoker.order.schedule import Drawing
from stoker.support.functions import Portable
from stoker.support.lazy import cached_property
from stoker.support.lru import LRU
from stoker.views.request import Request
from stoker.views.subsets import Take
from stoker.views.user_code import UserObject
from stoker.views.view import View

# An endless repeat has about this many rows.
_ENDLESS_ROWS = 1 << 50


class RowNumbers(View):
    """Has one column, which holds each row's number."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.schema = {"row": Field(np.dtype(np.int64))}

    def _read(self, request: Request) -> Batch:
        return {"row": request.rows.copy()}

    def locate(self, row: int) -> str:
        return f"row {row}"


class Sampled(Take):
    """A `take` whose rows are worked out from their positions and the epoch. It uses no windows."""

    varies, holdable, recipe = True, False, "sampled"
    _drawn = ("_pick",)

    def __init__(self, child: View, sampler: Sampler) -> None:
        View.__init__(self, sampler._size(child.count), [child])
        self.child, self.schema, self._sampler = child, child.schema, sampler

    @cached_property
    def _pick(self) -> Picker:
        return self._sampler._picker(self.child.count, self.drawing.seed, self.drawing.epoch)

    def source_rows(self, rows: Indices) -> Indices:
        return self._pick(rows)

    @property
    def _index(self) -> Indices:  # type: ignore[override]
        return self._pick(np.arange(self.count))

    def pruned(self, wanted: frozenset[str]) -> View:
        return Sampled(self.child.pruned(wanted), self._sampler)


class _OtherEpochs(View):
    """A view of other epochs of its child, which must be one that is read without windows."""

    holdable = False

    def __init__(self, child: View, count: int) -> None:
        super().__init__(count, [child])
        self.child, self.schema = child, child.schema

    def pruned(self, wanted: frozenset[str]) -> View:
        view = self.over([self.child.pruned(wanted)])
        view.schema = view.child.schema
        del vars(view)["original"]
        return view


class Repeated(_OtherEpochs):
    """Makes several passes over the child, each of which is another of its epochs."""

    varies = True
    _drawn = ("_pass",)

    def __init__(self, child: View, times: int | None) -> None:
        self._times = times or max(_ENDLESS_ROWS // max(child.count, 1), 1)
        super().__init__(child, child.count * self._times)

    def _children_in(self, drawing: Drawing) -> list[View]:
        return [self.child]

    @cached_property
    def _pass(self) -> Callable[[int], View]:
        child, drawing, first = self.child, self.drawing, self.drawing.epoch * self._times
        kept = LRU[int, View](4)
        return lambda number: kept.get_or_make(number, lambda: child.in_epoch(replace(drawing, epoch=first + number)))

    def _read(self, request: Request) -> Batch:
        passes, rows = np.divmod(request.rows, self.child.count)
        if not self.child.varies or passes.min() == passes.max():
            return self._pass(int(passes[0])).read(request.moved(rows))
        by_pass, inner = np.argsort(passes, kind="stable"), request.moved(rows)
        groups = (by_pass[low:high] for low, high in runs_of(passes[by_pass]))
        pieces = [(places, self._pass(int(passes[places[0]])).read(inner.part(places))) for places in groups]
        return interleave(pieces, request.context.allocate)

    def locate(self, row: int) -> str:
        return self._pass(row // self.child.count).locate(row % self.child.count)


class FixedEpoch(_OtherEpochs):
    """Has the same epoch of the child in every epoch."""

    varies = False
    _drawn = ("_fixed",)

    def __init__(self, child: View, seed: int) -> None:
        super().__init__(child, child.count)
        self._seed = seed

    @cached_property
    def _fixed(self) -> View:
        return self.child.in_epoch(Drawing(self._seed))

    def _read(self, request: Request) -> Batch:
        return self._fixed.read(request)

    def locate(self, row: int) -> str:
        return self._fixed.locate(row)


class FetchedRows(UserObject):
    """Has what `fetch` gives for each number in the child's column."""

    form = "rows"

    def __init__(self, numbers: View, fetch: Callable[[int], Any]) -> None:
        View.__init__(self, numbers.count, [numbers])
        self.thing = fetch

    def read_rows(self, request: Request) -> list[Any]:
        request.context.meter.enter("read", self)
        return list(map(self.thing, np.asarray(self.children[0].read(request)["row"]).tolist()))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"thing": Portable(self.thing)}
