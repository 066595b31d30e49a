"""Datasets that take turns, each going through its own passes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Indices
from stoker.order.arrangements import WindowSpec
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.schedule import Drawing, Order
from stoker.order.shares import Shares
from stoker.order.shuffle import Shuffle
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.combine import Concat
from stoker.views.layout import Arranged, SelfOrdered, arrange, order_of_parts
from stoker.views.leaf import UNKNOWN_ROW_BYTES
from stoker.views.limits import MOST_ROWS
from stoker.views.request import Context, Request
from stoker.views.view import View

# A part this small goes through so many passes in a batch that they are shuffled together.
_TINY = 64
_KEPT_PASSES = 256


class Mix(Concat, SelfOrdered):
    """Row i of epoch e is turn `e * count + i` of the parts' shares. Its rows are shuffled already."""

    varies, holdable = True, False
    _drawn: tuple[str, ...] = ("_passes",)
    # The names that the user gave the parts, and the column whose items the weights count.
    names: Sequence[str] | None = None
    by: str | None = None
    # The engine's `Lengths` that measured that column, for a loader to use again.
    measured: Any = None

    def __init__(self, parts: Sequence[View], labels: Sequence[str], weights: Sequence[float], length: int) -> None:
        super().__init__(parts, labels, "make them agree with select, rename or cast")
        self.count, self._weights, self._shares_of_turns = length, list(weights), Shares(weights)
        self.given_weights = list(weights)
        self._orders: dict[Shuffle | None, Order] = {}

    def order(self, shuffle: Shuffle | None) -> Order:
        if shuffle not in self._orders:
            fresh = order_of_parts(self.count, self.children, self._weights, shuffle)
            self._orders[shuffle] = self._as_loaded(fresh, shuffle)
        return self._orders[shuffle]

    def _as_loaded(self, order: Order, shuffle: Shuffle | None) -> Order:
        """Return the order with what a loaded state has settled. Only a mix with named parts keeps any of that."""
        return order

    def shuffles(self, shuffle: Shuffle | None) -> list[Shuffle | None]:
        """Return each part's shuffle. A mix within this one has only its share of the memory."""
        orders = self.order(shuffle).parts
        return [order.shuffle if order.parts else shuffle for order in orders]

    def _children_in(self, drawing: Drawing) -> Sequence[View]:
        """Return the parts unchanged, since their passes are not the mix's epochs."""
        return self.children

    @property
    def _first_turn(self) -> int:
        return self.drawing.epoch * self.count

    @cached_property
    def _passes(self) -> list["Passes"]:
        drawing = self.drawing
        if self._first_turn + self.count > MOST_ROWS:
            raise ValueError(
                f"a mix has 2**62 rows over all its epochs, and epoch {drawing.epoch:,} of {self.count:,} rows is past "
                "them; use a smaller length or epoch"
            )
        parts = zip(self.order(drawing.shuffle).parts, self.shuffles(drawing.shuffle), strict=True)
        return [self._passes_of(at, order, shuffle) for at, (order, shuffle) in enumerate(parts)]

    def _passes_of(self, at: int, order: Order, shuffle: Shuffle | None) -> "Passes":
        edges = [self._shares_of_turns.drawn(at, self._first_turn + cut) for cut in (0, *self.drawing.cuts, self.count)]
        return Passes(self.children[at], order, Drawing(key(self.drawing.seed, "part", at), 0, shuffle), edges)

    def origins(self, rows: Indices) -> Iterator[tuple[View, Indices, Indices]]:
        """Yield each view that has some of the rows, their rising places, and their numbers there."""
        return (origin[1:] for origin in self.origins_by_part(rows))

    def origins_by_part(self, rows: Indices) -> Iterator[tuple[int, View, Indices, Indices]]:
        """Yield what `origins` does, after the number of the part that each view is, or is one pass of."""
        passes, in_order = self._passes, bool((rows[1:] >= rows[:-1]).all())
        order = np.arange(len(rows)) if in_order else np.argsort(rows, kind="stable")
        turns = (rows if in_order else rows[order]) + self._first_turn
        for part, places, draws in self._shares_of_turns.draws(turns, order):
            for view, span, inner in passes[part].rows(draws):
                rising = slice(None) if in_order else np.argsort(places[span])
                yield part, view, places[span][rising], inner[rising]

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        shares, first = self._shares_of_turns, self._first_turn
        turns = range(first + start, first + stop)
        for part, passes in enumerate(self._passes):
            for spec in passes.windows_for(shares.drawn(part, turns.start), shares.drawn(part, turns.stop)):
                low, high = (shares.turn_of(part, spec.span[end], turns) - first for end in (0, -1))
                yield spec._replace(span=range(low, high + 1))

    def _shares(self, request: Request) -> Iterator[tuple[View, Indices, Request]]:
        if not len(request.rows):
            yield self.children[0], request.rows, request
        for view, places, rows in self.origins(request.rows):
            yield view, places, request.part(places, rows)

    def of(self, parts: Sequence[View]) -> "Mix":
        other = self._with_parts(parts)
        other.by, other.given_weights, other.measured = self.by, self.given_weights, self.measured
        return other

    def _with_parts(self, parts: Sequence[View]) -> "Mix":
        return Mix(parts, self._labels, self._weights, self.count)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"measured": None}

    def locate(self, row: int) -> str:
        view, _, request = next(self._shares(Request.of(np.array([row]), Context())))
        return view.locate(int(request.rows[0]))

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        return ((view, Spans.of_rows(rows)) for view, _, rows in self.origins(spans.rows()))

    @cached_property
    def blocks(self) -> Blocks:
        sizes = (part.blocks.total // part.count for part in self.children)
        return Blocks.virtual(self.count, max(sizes) or UNKNOWN_ROW_BYTES)

    @cached_property
    def fingerprint(self) -> int:
        return key("mix", self.count, *(part.fingerprint for part in self.children), *map(float.hex, self._weights))


class Passes:
    """One part's endless draws. Its windows end at `edges`, which are those of the mix's epoch and lanes."""

    def __init__(self, part: View, order: Order, drawing: Drawing, edges: Sequence[int]) -> None:
        self._part, self._order, self._drawing = part, order, drawing
        self._pass = lru_cache(_KEPT_PASSES)(partial(_one_pass, part, order, drawing, edges))

    def rows(self, draws: Indices) -> Iterator[tuple[View, slice, Indices]]:
        """Yield the views that some draws come from, with the draws' span and their rows. The draws never fall."""
        part, mode = self._part, self._order.mode
        if mode != "none" and part.count > _TINY and (number := int(draws[0]) // part.count) == draws[-1] // part.count:
            view, arrangement = self._pass(number)
            yield view if part.varies else part, slice(None), arrangement.rows(draws - number * part.count)
            return
        passes, places = np.divmod(draws, part.count)
        starts = [0, *(np.flatnonzero(np.diff(passes)) + 1).tolist()]
        if not part.varies and mode == "none":
            yield part, slice(None), places
        elif not part.varies and mode == "full" and part.count <= _TINY:
            tickets = (passes[starts, None] * part.count + np.arange(part.count)).ravel()
            _kernels.permute(tickets, 1 << 62, self._drawing.key)
            orders = np.argsort(tickets.reshape(len(starts), part.count), axis=1)
            yield part, slice(None), orders[passes[starts].searchsorted(passes), places]
        else:
            for span in map(slice, starts, [*starts[1:], len(draws)]):
                view, arrangement = self._pass(int(passes[span.start]))
                places[span] = arrangement.rows(places[span])
                if part.varies:
                    yield view, span, places[span]
            if not part.varies:
                yield part, slice(None), places

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        part = self._part
        if start == stop or not self._order.windows:
            return
        if self._order.fits and not part.varies and part.blocks.total <= self._order.memory:
            contents = partial(Spans.between, 0, part.count)
            yield WindowSpec(range(start, stop), contents, persistent=True, part=part, memory=self._order.memory)
        else:
            yield from self._passing_windows(start, stop)

    def _passing_windows(self, start: int, stop: int) -> Iterator[WindowSpec]:
        count, fits = self._part.count, self._order.fits and not self._part.varies
        for low, high in pairwise([start, *range(start - start % count + count, stop, count), stop]):
            first, (view, arrangement) = low - low % count, self._pass(low // count)
            for spec in arrangement.windows_for(low - first, high - first):
                span = range(first + spec.span.start, first + spec.span.stop)
                yield spec._replace(span=span, part=spec.part or view, continues=spec.continues or fits)


def _one_pass(part: View, order: Order, drawing: Drawing, edges: Sequence[int], number: int) -> Arranged:
    cuts = tuple(edge % part.count for edge in edges if edge // part.count == number)
    return arrange(part, order, Drawing(drawing.seed, number, drawing.shuffle, cuts))
