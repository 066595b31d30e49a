"""Planning epochs of batches by length, or of packed rows."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.collate.given_lengths import OneColumn
from stoker.columns.arrays import Array
from stoker.engine.lengths import GivenLengths, HoldsNumbers, Lengths
from stoker.engine.options import Options
from stoker.engine.planner import Epoch, Planner
from stoker.order.group_plans import GroupPlan
from stoker.order.groups import GroupOrder, Groups, even_cuts
from stoker.order.keys import digest, key
from stoker.order.schedule import Drawing, Schedule
from stoker.order.state import Position
from stoker.order.turn_groups import TurnGroups, TurnOrder
from stoker.order.windows import Deck, places_left
from stoker.support.lru import LRU
from stoker.views.layout import arrange
from stoker.views.mix import Mix
from stoker.views.named_mix import named_mix_in
from stoker.views.view import View

_KEPT_EPOCHS = 2


class GroupPlanner(Planner):
    """Each position is a batch by length, or a packed row."""

    def __init__(self, options: Options, lengths: Lengths | None = None) -> None:
        super().__init__(options)
        assert options.collator.fitting is not None
        self._fitting = options.collator.fitting
        if lengths is None and isinstance(self._root, Mix) and self._root.by == self._fitting.column:
            lengths = self._root.measured
        self._lengths = lengths or self._new_lengths()
        self._known: LRU[Drawing, tuple[View, Groups]] = LRU(_KEPT_EPOCHS)
        self._lock = threading.Lock()
        # The order of the epoch that states are being saved in. Looking it up does not wait for the next one's plan.
        self._saved_in: LRU[Drawing, GroupOrder] = LRU(1)

    def _new_lengths(self) -> Lengths:
        fitting, options = self._fitting, self._options
        if isinstance(fitting, OneColumn) and fitting.counts_numbers:
            return GivenLengths(fitting, options.skip_errors, options.workers)
        return Lengths(fitting.column, options.skip_errors, options.workers)

    def _lengths_of(self, view: View) -> Array:
        """Return each row's length. Only now may it show that a column of the user's making holds numbers."""
        try:
            return self._lengths.of(view)
        except HoldsNumbers:
            if not isinstance(self._fitting, OneColumn):
                raise
        self._fitting.count_numbers()
        self._lengths = self._new_lengths()
        return self._lengths.of(view)

    @property
    def has_equal_epochs(self) -> bool:
        return not self._root.varies

    def over(self, options: Options) -> "GroupPlanner":
        return GroupPlanner(options, self._lengths)

    def count(self, schedule: Schedule, start: Position) -> int:
        return self._groups(schedule.fitted(self._options.order, start))[1].count

    def plan(self, schedule: Schedule, start: Position) -> Epoch:
        options = self._options
        start = schedule.fitted(options.order, start)
        view, order = self._ordered(start)
        steps, splits = schedule.steps(order.count, start.row), self._fitting.rule.keeps_empty
        return Epoch(view, GroupPlan(order, partial(schedule.plan, order, start), steps, splits))

    def _ordered(self, start: Position) -> tuple[View, GroupOrder]:
        options, (view, groups) = self._options, self._groups(start)
        epoch_key = None if options.shuffle is None else key(options.seed, start.epoch)
        if isinstance(groups, TurnGroups):
            return view, TurnOrder(groups, epoch_key)
        return view, GroupOrder(groups, epoch_key, moves_pools=not self._root.varies)

    def _owed(self, position: Position) -> Mapping[str, Any] | None:
        if not position.row:
            return None
        order = self._saved_in.get_or_make(self._drawing(position), lambda: self._ordered(position)[1])
        assert isinstance(order, TurnOrder)
        return order.owed(places_left(order.count, position.cuts, position.row))

    def _groups(self, start: Position) -> tuple[View, Groups]:
        drawing = self._drawing(start if self._root.varies else replace(start, epoch=0))
        with self._lock:
            return self._known.get_or_make(drawing, partial(self._grouped, drawing))

    def _grouped(self, drawing: Drawing) -> tuple[View, Groups]:
        order = self._options.order
        regroups = drawing.shuffle is not None and self._options.state_version > 1
        view, arrangement = arrange(self._root, order, drawing)
        lengths = self._lengths_of(view)
        self._fitting.refuse_long(lengths, view.locate)
        rule = self._fitting.rule
        if (mix := named_mix_in(view)) is not None:
            return view, TurnGroups(arrangement, lengths, rule, drawing.cuts, regroups, mix.pass_ends, mix.items_left())
        if not isinstance(arrangement, Deck) or drawing.lanes == 1:
            return view, Groups(arrangement, lengths, rule, drawing.cuts, regroups)
        cuts = even_cuts(rule.costs(lengths[arrangement.dealt_rows()].astype("i8")), drawing.lanes)
        view, arrangement = arrange(self._root, order, replace(drawing, cuts=tuple(cuts)))
        return view, Groups(arrangement, lengths, rule, cuts, regroups)

    def _identify(self) -> dict[str, Any]:
        order = self._options.order
        with self._lock:
            lengths = digest(self._lengths_of(self._root))
        return {
            **super()._identify(),
            "batching": self._fitting.summary,
            "lengths": f"{key(lengths, order.digest):016x}",
        }
