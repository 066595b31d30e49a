"""The views that a pipeline adds to a Stoker dataset's tree. They change only the numbers of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.columns.arrays import runs_of
from stoker.columns.batch import interleave
from stoker.columns.schema import Batch, Field
from stoker.compat.mindspore._samplers import Order, Picker
from stoker.order.schedule import Drawing
from stoker.support.functions import Portable
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import UserObject
from stoker.views.view import View

# An endless repeat has about this many rows.
_ENDLESS_ROWS = 1 << 50


class Numbers(View):
    """Its one column is each row's number."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.schema = {"row": Field(np.dtype(np.int64))}

    def _read(self, request: Request) -> Batch:
        return {"row": request.rows.copy()}

    def locate(self, row: int) -> str:
        return f"row {row}"


class _View(View):
    """Only for children that need no windows."""

    holdable = False

    def __init__(self, child: View, count: int) -> None:
        super().__init__(count, [child])
        self.child, self.schema = child, child.schema

    def pruned(self, wanted: frozenset[str]) -> View:
        node = self.over([self.child.pruned(wanted)])
        node.schema = node.child.schema
        del vars(node)["original"]
        return node


class Drawn(_View):
    """The child's rows in a sampler's order."""

    varies = True
    _drawn = ("_pick",)

    def __init__(self, child: View, order: Order) -> None:
        super().__init__(child, order._size(child.count))
        self._order = order

    @cached_property
    def _pick(self) -> Picker:
        return self._order._picker(self.child.count, self.drawing.seed, self.drawing.epoch)

    def _read(self, request: Request) -> Batch:
        return self.child.read(request.moved(self._pick(request.rows)))

    def locate(self, row: int) -> str:
        return self.child.locate(int(self._pick(np.array([row], np.int64))[0]))


class Repeated(_View):
    """Passes over the child, each of which is another of its epochs."""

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
        return lru_cache(4)(lambda number: child.in_epoch(replace(drawing, epoch=first + number)))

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


class Frozen(_View):
    """The same epoch of the child, always."""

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


class Fetched(UserObject):
    """What `fetch` gives for each number in the child's column."""

    form = "rows"

    def __init__(self, numbers: View, fetch: Callable[[int], Any]) -> None:
        View.__init__(self, numbers.count, [numbers])
        self.thing = fetch

    def read_rows(self, request: Request) -> list[Any]:
        request.context.meter.enter("read", self)
        return list(map(self.thing, np.asarray(self.children[0].read(request)["row"]).tolist()))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"thing": Portable(self.thing)}
