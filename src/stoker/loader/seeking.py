"""Finding steps by arithmetic alone: the rows of one, and the place after so many."""

import numpy as np

from stoker.columns.arrays import Indices
from stoker.engine.planner import Epoch, Planner
from stoker.order.schedule import Schedule
from stoker.order.state import Position
from stoker.views.undrawn import FIRST_UNDRAWN, undrawn, undrawn_rows
from stoker.views.unlisted import unlisted
from stoker.views.view import View


def after_steps(planner: Planner, schedule: Schedule, start: Position, steps: int) -> Position:
    """Return the position so many steps after `start`, in whichever epoch that is."""
    while steps >= (left := planner.steps(schedule, start)):
        if not left and not start.row:
            raise ValueError("there is no batch to skip, as an epoch has none; use a smaller batch_size")
        epochs = steps // left if planner.has_equal_epochs and not start.row else 1
        start, steps = Position(start.epoch + epochs), steps - epochs * left
    if not steps:
        return start
    plan = planner.plan(schedule, start).plan
    return Position(start.epoch, plan.steps.edges(steps, steps)[0], plan.start.cuts)


class StepRows:
    """The rows of each step of the epoch that a loader entered at `start`, as numbers in the dataset `given`.

    A loader that shuffles goes through a tree in which lists of files are in natural order.
    """

    def __init__(self, planner: Planner, schedule: Schedule, start: Position, given: View, shuffles: bool) -> None:
        self.asked = planner, schedule, start
        self._epoch = _from_earliest(planner, schedule, start)
        self._first = -(-self._epoch.plan.start.row // (schedule.batch_size * schedule.world_size))
        stored = undrawn(given)
        order = unlisted(stored).order if shuffles else None
        self._listed = None if order is None else order.inverse()
        self._offset = FIRST_UNDRAWN if given.varies else 0

    def at(self, step: int) -> Indices:
        view, plan = self._epoch
        if step < self._first:
            raise IndexError(
                f"step {step:,} came before this epoch was resumed with another world size or batch size, which was "
                f"at step {self._first:,}; ask a loader that is built as the earlier one was"
            )
        if step >= (count := self._first + plan.steps.count):
            raise IndexError(f"step {step:,} is out of range for the {count:,} steps of epoch {plan.start.epoch}")
        rows, _ = plan.rows(step - self._first, step - self._first + 1)
        if rows.dtype.names:
            # A document that runs on into the next packed row is named once.
            rows = rows["row"][np.sort(np.unique(rows["row"], return_index=True)[1])]
        rows = undrawn_rows(view, rows)
        return (rows if self._listed is None else self._listed.at(rows)) + self._offset


def _from_earliest(planner: Planner, schedule: Schedule, start: Position) -> Epoch:
    """Return the plan from the epoch's start or its last cut, if those steps lead to `start`, and else from there."""
    rest = planner.plan(schedule, start)
    cuts = rest.plan.start.cuts
    if (row := cuts[-1][0] if cuts else 0) == start.row:
        return rest
    whole = planner.plan(schedule, Position(start.epoch, row, cuts))
    before = whole.plan.steps.count - rest.plan.steps.count
    return whole if whole.plan.steps.edges(before, before) == [start.row] else rest
