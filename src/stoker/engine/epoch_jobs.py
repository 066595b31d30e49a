"""The producer of a loader's jobs: which to run next, epoch after epoch."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from stoker.engine.builder import BatchBuilder, is_skippable
from stoker.engine.jobs import Batches, Filling, Helpers, Run
from stoker.order.plans import Plan, Stay
from stoker.order.spans import Spans
from stoker.order.state import Position
from stoker.runner.job import Failed, Job
from stoker.runner.pace import Pace
from stoker.views.request import Context
from stoker.views.view import View


@dataclass
class Supplies:
    """What a loader's feeds share, one after another."""

    builder: BatchBuilder
    plan: Callable[[Position], Plan]
    context: Context
    pace: Pace
    reads_ahead: bool
    # Of a view's rows, given a function that says whether it is still wanted.
    window: Callable[[View, Spans, Callable[[], bool]], Any]
    remote: Helpers | None
    persistent: dict[object, Filling] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return BatchBuilder.run if self.remote is None else self.remote.run


class Feed:
    """Starts at a position, and never goes past the epoch `horizon`, which the consumer moves on.

    A batch job is made only once its windows are full, so no job ever waits for another.
    """

    def __init__(self, supplies: Supplies, start: Position) -> None:
        self._supplies = supplies
        self.horizon = start.epoch
        self._stopped = threading.Event()
        self._context = replace(supplies.context, stopped=self._stopped.is_set)
        self._next_start = start
        self._plans: deque[Plan] = deque()
        self._step = 0  # of the first plan
        self._waiting: deque[tuple[Plan, Stay]] = deque()
        self._open: list[tuple[Plan, Stay, Filling]] = []
        self._running: list[Batches] = []

    def stop(self) -> None:
        self._stopped.set()

    def next_job(self, ahead: int) -> Job | None:
        self._running = [job for job in self._running if not job.done]
        if not self._plans and not self._plan_another():
            return None
        needed = self._needed()
        if needed is None:
            return None
        for _, filling in needed:
            if load := filling.next_load():
                return load
        size = self._supplies.pace.next_size(ahead)
        if size and all(filling.full for _, filling in needed):
            return self._batches(size, needed)
        return self._load_ahead() if self._supplies.reads_ahead else None

    def _plan_another(self) -> bool:
        while self._next_start.epoch <= self.horizon:
            plan = self._supplies.plan(self._next_start)
            self._next_start = Position(self._next_start.epoch + 1)
            if plan.steps.count:
                self._plans.append(plan)
                self._waiting.extend((plan, stay) for stay in plan.stays)
                return True
        return False

    def _needed(self) -> list[tuple[Stay, Filling]] | None:
        """The windows of the next step, or None if one of them must wait for its memory."""
        plan, step = self._plans[0], self._step
        while self._waiting and self._waiting[0][0] is plan and self._waiting[0][1].first <= step:
            if self._running and not self._has_memory():
                return None
            self._open_next()
        return [(stay, filling) for owner, stay, filling in self._open if owner is plan and stay.first <= step]

    def _has_memory(self) -> bool:
        held = {filling for *_, filling in self._open}.union(*(job.fillings for job in self._running))
        return len(held) < 2 * self._plans[0].windows

    def _open_next(self) -> None:
        supplies, (plan, stay) = self._supplies, self._waiting.popleft()
        filling = supplies.persistent.get(stay.subject) if stay.persistent else None
        if filling is None:
            # A persistent window outlives this feed.
            dropped = supplies.context.stopped if stay.persistent else self._stopped.is_set
            filling = Filling(supplies.window(stay.subject, stay.contents(), dropped))
        if stay.persistent:
            supplies.persistent[stay.subject] = filling
        self._open.append((plan, stay, filling))

    def _load_ahead(self) -> Job | None:
        """Work for a thread that would be idle: a part of the next window."""
        while True:
            for *_, filling in self._open:
                if load := filling.next_load():
                    return load
            if not self._has_memory() or not self._plans[0].stays:
                return None
            if not self._waiting and (len(self._plans) > 1 or not self._plan_another() or not self._waiting):
                return None
            self._open_next()

    def _batches(self, size: int, needed: list[tuple[Stay, Filling]]) -> Job:
        supplies, plan, first = self._supplies, self._plans[0], self._step
        later = [stay.first for owner, stay, _ in self._open if owner is plan]
        later += [stay.first for owner, stay in islice(self._waiting, 1) if owner is plan]
        # A step that spans two windows is slower to make, so it is a job by itself.
        later += [stay.stop for stay, _ in needed]
        last = min(first + size, plan.steps.count, *(step for step in later if step > first))
        fillings = [filling for _, filling in needed]
        builder = supplies.builder.over(plan.subject)
        job = Batches(supplies.run, builder, plan, range(first, last), fillings, self._context, supplies.pace)
        for filling in fillings:
            # The first job to use a window bears its cost, and any failure that would not happen again.
            for load in filling.loads:
                if load.error and not (self._context.skip_errors and is_skippable(load.error)):
                    return Failed(load.error)
                job.inherited.add(load.meter)
            filling.loads = []
        self._open = [entry for entry in self._open if entry[0] is not plan or entry[1].stop > last]
        self._step = last
        if last == plan.steps.count:
            self._plans.popleft()
            self._step = 0
        self._running.append(job)
        return job
