"""The job that makes a run of batches."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from operator import sub
from time import perf_counter, thread_time
from typing import Literal, NamedTuple, TypeAlias

from stoker.engine.builder import BatchBuilder, Result
from stoker.engine.executors import Executor
from stoker.engine.window import Window, by_view
from stoker.order.plans import Plan
from stoker.runner.job import Job
from stoker.runner.pace import Pace
from stoker.support.meter import Meter
from stoker.views.request import Context

# A step's rows, and the position just after it, which is None at an epoch's end.
Mark: TypeAlias = tuple[int, int | None]


class Workshop(NamedTuple):
    """What all the jobs of one pipeline share.

    `finish_in` says where a batch is finished once its rows have been read: in the "worker" that read them, in the
    "loop" that asks for it, or in whichever is found to be "cheaper".
    """

    builder: BatchBuilder
    executor: Executor
    context: Context
    pace: Pace
    finish_in: Literal["worker", "loop", "cheaper"]


class BatchJob(Job):
    """Reads the rows of some steps together. `results` and `marks` then have an item for each step.

    The results may end early, in the job's `error` or by raising.
    """

    def __init__(self, workshop: Workshop, plan: Plan, steps: range, windows: Sequence[Window]) -> None:
        super().__init__(len(steps))
        self.start, self.windows, self.clocked = plan.start, windows, bool(workshop.builder.user_stages)
        self.inherited = Meter()  # the cost of loading its windows
        self.results: Iterator[Result] = iter(())
        self.marks: Iterator[Mark] = iter(())
        self._workshop, self._plan, self._steps = workshop, plan, steps

    def work(self) -> None:
        builder, executor, context, pace, finish_in = self._workshop
        context = replace(context, epoch=self.start.epoch, meter=self.meter, offer=self.offer)
        self.meter.enter("read", "the order")
        first, last = self._steps.start, self._steps.stop
        pieces, bounds = self._plan.rows(first, last)
        positions: list[int | None] = [*self._plan.steps.edges(first + 1, last)]
        if last == self._plan.steps.count:
            positions[-1] = None
        self.marks = zip(map(sub, bounds[1:], bounds), positions, strict=False)
        windows, self.windows = by_view(self.windows), ()
        context.windows = windows
        in_loop = finish_in == "loop" or (finish_in == "cheaper" and pace.is_cheap)
        cost = _Cost(pace, self.meter, self.batches, self._plan.steps.count)
        try:
            results = executor.run(builder, pieces, bounds, context)
            if not in_loop:
                self._finish(results, cost)
            elif builder.is_lazy:
                self.results = _metered(results, cost)
            else:
                self.results = results
                cost.record(0)
        finally:
            # A search for bad rows, which comes as the batches are asked for, still needs the windows.
            if not (in_loop and context.skip_errors):
                windows.clear()

    def _finish(self, results: Iterator[Result], cost: "_Cost") -> None:
        made, times = deque[Result](), [perf_counter()]
        try:
            for result in results:
                made.append(result)
                times.append(perf_counter())
        finally:
            self.results = handed_out(made)
        cost.record(sum(size for _, size, _ in made))
        cost.pace.record_in_worker(min(map(sub, times[1:], times)))


def handed_out(made: deque[Result]) -> Iterator[Result]:
    """Return an iterator that keeps no result once it has given it."""
    return map(deque.popleft, repeat(made, len(made)))


class _Cost(NamedTuple):
    pace: Pace
    meter: Meter
    batches: int
    in_epoch: int

    def record(self, size: int, seconds: float | None = None) -> None:
        """Tell the pace what the job has cost. What it read may be larger than what it made of that."""
        self.meter.rest()
        self.pace.record(self.batches, max(size, self.meter.held), seconds or self.meter.total_seconds, self.in_epoch)


def _metered(results: Iterator[Result], cost: _Cost) -> Iterator[Result]:
    """Yield the results, and stop the meter while the loop has each.

    The first batch stands for all in size and in its share of CPU time, which costs a system call to learn.
    """
    meter, enter = cost.meter, cost.meter.enter
    meter.rest()
    reading, cpu, began = meter.total_seconds, thread_time(), perf_counter()
    box = [next(results)]
    busy, size = (thread_time() - cpu) / (perf_counter() - began), box[0][1] * cost.batches
    for _ in range(cost.batches - 1):
        enter("done", "nothing")
        yield box.pop()
        box.append(next(results))
    # Only the reading delays a run's first batch, so the rest has no say in how long a run is.
    cost.record(size, reading)
    finishing = meter.total_seconds - reading
    meter.cpu += busy * finishing
    cost.pace.record_in_loop(finishing / cost.batches)
    yield box.pop()
