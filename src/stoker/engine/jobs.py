"""The two kinds of job: filling part of a window, and making some batches."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import sub
from typing import Any, Protocol, TypeAlias

from stoker.columns.arrays import Array
from stoker.engine.builder import BadRow, BatchBuilder, Result
from stoker.engine.window import Window, by_view
from stoker.order.plans import Plan
from stoker.runner.job import Job
from stoker.runner.pace import Pace
from stoker.support.meter import Meter
from stoker.views.request import Context


class Load(Job):
    clocked = False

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


# Adds a result for each pair of bounds, here or in another process.
Run: TypeAlias = Callable[[BatchBuilder, Array, list[int], Context, list[Result]], None]


class Helpers(Protocol):
    """Whatever makes a loader's batches outside its process. Thread-safe."""

    def run(
        self, builder: BatchBuilder, rows: Array, bounds: list[int], context: Context, results: list[Result]
    ) -> None:
        """As `BatchBuilder.run`."""

    def close(self, then: Callable[[], None]) -> None:
        """`then` ends the threads that wait for them."""


class Batches(Job):
    """Makes some steps. What it made before a failure is still delivered."""

    def __init__(
        self,
        run: Run,
        builder: BatchBuilder,
        plan: Plan,
        steps: range,
        fillings: Sequence[Filling],
        context: Context,
        pace: Pace,
    ) -> None:
        super().__init__(len(steps))
        self.start, self.fillings, self.clocked = plan.start, fillings, bool(builder.user_stages)
        self.made: deque[Made] = deque()
        self.inherited = Meter()  # the cost of loading its windows
        self._run, self._builder, self._plan, self._steps, self._pace = run, builder, plan, steps, pace
        self._context = replace(context, epoch=plan.start.epoch, meter=self.meter)

    def work(self) -> None:
        context, first, last = self._context, self._steps.start, self._steps.stop
        context.meter.enter("read", "the order")
        rows, bounds = self._plan.rows(first, last)
        positions: list[int | None] = [*self._plan.steps.edges(first + 1, last)]
        if last == self._plan.steps.count:
            positions[-1] = None
        results: list[Result] = []
        context.windows = by_view(filling.window for filling in self.fillings)
        try:
            self._run(self._builder, rows, bounds, context, results)
        finally:
            context.windows, self.fillings = {}, ()
            if results:
                batches, sizes, bad_rows = zip(*results, strict=True)
                counts = map(sub, map(sub, bounds[1:], bounds), map(len, bad_rows))
                self.made.extend(zip(batches, counts, sizes, positions, bad_rows, strict=False))
        self.meter.enter("done", "nothing")
        self._pace.record(len(results), sum(sizes), sum(self.meter.seconds.values()), self._plan.steps.count)
