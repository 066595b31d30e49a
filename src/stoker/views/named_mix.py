"""A mix whose parts have names, so that each keeps its place when the mix changes."""

from collections.abc import Iterator, Sequence

import numpy as np

from stoker.columns.arrays import Indices
from stoker.order.arrangements import WindowSpec
from stoker.order.keys import key
from stoker.order.ledger import Account, Ledger
from stoker.order.rounds import Rounds
from stoker.order.schedule import Drawing, Order
from stoker.order.shuffle import Shuffle, loaded_share
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.layout import choose_order, with_parts
from stoker.views.mix import Mix, Passes
from stoker.views.view import View


class NamedMix(Mix):
    """A part's order depends on its name and its share of the shuffle, and not on other parts, epochs or lanes.

    The `ledger` says which of its draws a part has yet to give. A loader takes it from a state.
    """

    names: Sequence[str]
    _drawn = ("_passes", "_rounds")

    def __init__(self, parts: Sequence[View], names: Sequence[str], weights: Sequence[float], length: int) -> None:
        super().__init__(parts, [f"part {name!r}" for name in names], weights, length)
        accounts = {name: Account(part.count) for name, part in zip(names, parts, strict=True)}
        self.names, self.ledger = names, Ledger(dict(zip(names, weights, strict=True)), length, accounts)

    def following(self, ledger: Ledger) -> "NamedMix":
        """Return this mix with another ledger, which has the same turns."""
        other = self.over(self.children)
        other.ledger, other._orders = ledger, {}
        return other

    def _as_loaded(self, order: Order, shuffle: Shuffle | None) -> Order:
        if shuffle is None:
            return order
        shares = (self.ledger.accounts[name].share for name in self.names)
        parts = [
            fresh if share is None else choose_order(part, loaded_share(shuffle, share))
            for part, fresh, share in zip(self.children, order.parts, shares, strict=True)
        ]
        return with_parts(order, parts)

    @property
    def _first_turn(self) -> int:
        return self.ledger.in_epoch(self.drawing.epoch).first_turn(self.drawing.epoch)

    @cached_property
    def _rounds(self) -> list[Rounds]:
        drawing = self.drawing
        # Only a loader's lanes are read side by side. The cuts of a mix that this one is a part of are not.
        return self.ledger.in_epoch(drawing.epoch).rounds(drawing.epoch, drawing.cuts if drawing.lanes > 1 else ())

    def _passes_of(self, at: int, order: Order, shuffle: Shuffle | None) -> Passes:
        drawing = Drawing(key(self.drawing.seed, "part", "named", self.names[at]), 0, shuffle)
        return _QueuedPasses(self.children[at], order, drawing, self._rounds[at])

    def pass_ends(self, start: int, stop: int, least: int) -> Iterator[int]:
        """Yield the rows of a lane with which a part begins a pass, if a lane's share of one lasts `least` rows."""
        shares, first, whole = self._shares_of_turns, self._first_turn, sum(self._weights)
        turns = range(first + start, first + stop)
        for part, rounds in enumerate(self._rounds):
            if rounds.count * whole >= least * self._weights[part] * self.drawing.lanes:
                runs = list(rounds.runs(shares.drawn(part, turns.start), shares.drawn(part, turns.stop)))
                yield from (shares.turn_of(part, run.turns.start, turns) - first for run in runs[1:])

    def items_left(self) -> dict[int, Spans]:
        """Return the rows of this epoch that were given in part before the mix changed, with their other items."""
        accounts, found = self.ledger.in_epoch(self.drawing.epoch).accounts, dict[int, Spans]()
        if any(accounts[name].items for name in self.names):
            rows = np.arange(self.count)
            for part, places, turns in self._shares_of_turns.draws(rows + self._first_turn, rows):
                items, draws = accounts[self.names[part]].items, self._rounds[part].draws_of(turns)
                found |= {int(places[at]): items[int(draws[at])] for at in np.flatnonzero(np.isin(draws, list(items)))}
        return found

    def _with_parts(self, parts: Sequence[View]) -> "NamedMix":
        other = NamedMix(parts, self.names, self._weights, self.count)
        other.ledger = self.ledger
        return other

    @cached_property
    def fingerprint(self) -> int:
        prints = (part.fingerprint for part in self.children)
        return key("named mix", self.count, *self.names, *prints, *self._shares_of_turns.ratios)


class _QueuedPasses(Passes):
    """It is asked for a part's turns, and looks up the draws that those take."""

    def __init__(self, part: View, order: Order, drawing: Drawing, rounds: Rounds) -> None:
        super().__init__(part, order, drawing, ())
        self._rounds = rounds

    def rows(self, draws: Indices) -> Iterator[tuple[View, slice, Indices]]:
        for first, own in self._rounds.draws(draws):
            for view, span, rows in super().rows(own):
                start, stop, _ = span.indices(len(own))
                yield view, slice(first + start, first + stop), rows

    def _passing_windows(self, start: int, stop: int) -> Iterator[WindowSpec]:
        queue = self._rounds.queue
        for turns, position in self._rounds.runs(start, stop):
            first, last = queue.at(np.array([position, position + len(turns) - 1])).tolist()
            for spec in super()._passing_windows(first, last + 1):
                ends = queue.count_below(np.array([spec.span.start, spec.span.stop])) + turns.start - position
                if span := range(*ends.tolist()):
                    yield spec._replace(span=span)


def named_mix_in(root: View) -> NamedMix | None:
    """Return the mix that can change, if a dataset's rows are those of one."""
    return top if isinstance(top := root.numbering, NamedMix) else None


def with_ledger(root: View, ledger: Ledger) -> View:
    """Return a dataset that `named_mix_in` finds a mix in, with that mix following another ledger."""
    return root.following(ledger) if isinstance(root, NamedMix) else root.over([with_ledger(root.children[0], ledger)])
