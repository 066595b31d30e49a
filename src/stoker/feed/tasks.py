"""The two kinds of task: filling part of a window, and making some batches."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, repeat
from operator import itemgetter, sub
from typing import Any, TypeAlias

from stoker.columns.arrays import Array
from stoker.dataset.request import Context
from stoker.dataset.window import Window, by_node
from stoker.engine.pace import Pace
from stoker.engine.tasks import Task
from stoker.feed.maker import BadRow, Maker, numbers_of
from stoker.meter import Meter
from stoker.order.plans import Plan


class Load(Task):
    def __init__(self, load: Callable[[Meter], None]) -> None:
        super().__init__(batches=0)
        self._load: Callable[[Meter], None] | None = load

    def work(self) -> None:
        load, self._load = self._load, None
        assert load is not None
        self.meter.enter("read", "a window")
        load(self.meter)
        self.meter.needed = 0  # counted when rows are taken from the window


@dataclass(eq=False)
class Filling:
    """A window, and the loads that have been handed out for it and not yet accounted for."""

    window: Window
    loads: list[Load] = field(default_factory=list)

    def next_load(self) -> Load | None:
        if not self.window.loads:
            return None
        self.loads.append(Load(self.window.loads.popleft()))
        return self.loads[-1]

    @property
    def full(self) -> bool:
        return not self.window.loads and all(load.done for load in self.loads)


# A batch, its rows, its bytes, the position just after it (None at an epoch's end) and the rows it skipped.
Made: TypeAlias = tuple[Any, int, int, int | None, Sequence[BadRow]]


class Batches(Task):
    """Makes the steps from `first` on. What it made before a failure is still delivered."""

    def __init__(
        self,
        maker: Maker,
        plan: Plan,
        steps: range,
        fillings: Sequence[Filling],
        context: Context,
        pace: Pace,
        most_bad: int,
    ) -> None:
        super().__init__(len(steps))
        self.start, self.fillings = plan.start, fillings
        self.made: deque[Made] = deque()
        self.inherited = Meter()  # the cost of loading its windows
        self._maker, self._plan, self._steps, self._pace, self._most_bad = maker, plan, steps, pace, most_bad
        self._context = replace(context, epoch=plan.start.epoch, meter=self.meter)

    def work(self) -> None:
        context, first, last = self._context, self._steps.start, self._steps.stop
        context.windows = by_node(filling.window for filling in self.fillings)
        try:
            context.meter.enter("read", "the order")
            rows, bounds = self._plan.rows(first, last)
            positions: list[int | None] = [*self._plan.steps.edges(first + 1, last)]
            if last == self._plan.steps.count:
                positions[-1] = None
            if self._maker.reads_many and self.batches > 1:
                self._make_together(rows, bounds, positions)
            else:
                self._make_each(rows, bounds, positions)
            size = sum(map(itemgetter(2), self.made))
            self.meter.enter("done", "nothing")
            self._pace.record(len(self.made), size, sum(self.meter.seconds.values()))
        finally:
            context.windows, self.fillings = {}, ()

    def _make_together(self, rows: Array, bounds: list[int], positions: list[int | None]) -> None:
        try:
            batches, sizes = self._maker.make_many(rows, bounds, replace(self._context, explains=False))
        except Exception as error:
            failure = error
        else:
            self.made.extend(zip(batches, map(sub, bounds[1:], bounds), sizes, positions, repeat(())))
            return
        # The batches before the one at fault are still due.
        self._make_each(rows, bounds, positions)
        if not self._most_bad:
            self.made.clear()
            failure.add_note(f"reading the batches from {self._maker.root.locate(int(numbers_of(rows)[0]))}")
            raise failure

    def _make_each(self, rows: Array, bounds: list[int], positions: list[int | None]) -> None:
        context = self._context
        for (low, high), position in zip(pairwise(bounds), positions, strict=True):
            context.check()
            bad_rows: list[BadRow] = []
            try:
                batch, size = self._maker.make(rows[low:high], context)
            except Exception:
                if not self._most_bad or low == high:
                    raise
                batch, size, bad_rows = self._maker.salvage(rows[low:high], context, self._most_bad)
            self.made.append((batch, high - low - len(bad_rows), size, position, bad_rows))
            if len(bad_rows) > self._most_bad:
                return
