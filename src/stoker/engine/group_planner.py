"""Planning epochs of batches by length, or of packed rows."""

import threading
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.engine.builder import is_skippable
from stoker.engine.lengths import Lengths
from stoker.engine.options import Options
from stoker.engine.planner import Planner
from stoker.order.group_plans import GroupPlan
from stoker.order.groups import GroupOrder, Groups, even_cuts
from stoker.order.keys import digest, key
from stoker.order.plans import Plan
from stoker.order.schedule import Drawing, Schedule
from stoker.order.state import Position
from stoker.order.windows import Deck
from stoker.views.layout import arrange
from stoker.views.view import View

_KEPT_EPOCHS = 2


class GroupPlanner(Planner):
    """Each position is a batch by length, or a packed row."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        assert options.builder.fitting is not None
        self._fitting = options.builder.fitting
        self._lengths = Lengths(self._fitting.column, options.skip_errors, is_skippable)
        self._known: dict[Drawing, Groups] = {}
        self._lock = threading.Lock()

    def count(self, schedule: Schedule, start: Position) -> int:
        return self._groups(schedule.fitted(self._options.order, start)).count

    def plan(self, schedule: Schedule, start: Position) -> Plan:
        options = self._options
        start = schedule.fitted(options.order, start)
        epoch_key = None if options.shuffle is None else key(options.seed, start.epoch)
        order = GroupOrder(self._groups(start), epoch_key, moves_pools=not self._root.varies)
        steps = schedule.steps(order.count, start.row)
        return GroupPlan(order, partial(schedule.plan, order, start), steps, splits=self._fitting.rule.keeps_empty)

    def _groups(self, start: Position) -> Groups:
        drawing = self._drawing(start if self._root.varies else replace(start, epoch=0))
        with self._lock:
            groups = self._known.pop(drawing, None) or self._grouped(drawing)
            self._known = dict([*self._known.items(), (drawing, groups)][-_KEPT_EPOCHS:])
        return groups

    def _grouped(self, drawing: Drawing) -> Groups:
        order, rule = self._options.order, self._fitting.rule
        arrangement = arrange(self._root, order, drawing)
        view: View = arrangement.subject
        lengths = self._lengths.of(view)
        self._fitting.refuse_long(lengths, view.locate)
        if not isinstance(arrangement, Deck) or drawing.lanes == 1:
            return Groups(arrangement, lengths, rule, drawing.cuts)
        cuts = even_cuts(rule.costs(lengths[arrangement.dealt_rows()].astype("i8")), drawing.lanes)
        return Groups(arrange(self._root, order, replace(drawing, cuts=tuple(cuts))), lengths, rule, cuts)

    def _identify(self) -> dict[str, Any]:
        order = self._options.order
        with self._lock:
            lengths = digest(self._lengths.of(self._root))
        return {
            **super()._identify(),
            "batching": self._fitting.summary,
            "lengths": f"{key(lengths, order.digest):016x}",
        }
