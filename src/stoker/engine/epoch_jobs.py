"""Which job to run next, epoch after epoch, for a dataset of known length."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from stoker.engine.builder import is_skippable
from stoker.engine.jobs import BatchJob, Workshop
from stoker.engine.planner import Epoch
from stoker.engine.window import Window
from stoker.order.arrangements import WindowSpec
from stoker.order.state import Position
from stoker.runner.job import Failed, Job
from stoker.views.view import View


class _Open(NamedTuple):
    epoch: Epoch
    spec: WindowSpec
    window: Window


class EpochJobs:
    """Starts at a position, and never goes past the epoch `horizon`, which the pipeline moves on.

    A batch job is made only once its windows are full, so no job ever waits for another. `persistent` keeps the
    windows that serve every epoch, from one of these to the next.
    """

    def __init__(
        self,
        workshop: Workshop,
        plan: Callable[[Position], Epoch],
        start: Position,
        persistent: dict[View, Window],
        reads_ahead: bool,
    ) -> None:
        self.horizon = start.epoch
        self._stopped, self._abandoned = threading.Event(), workshop.context.stopped
        self._workshop = workshop._replace(context=replace(workshop.context, stopped=self._stopped.is_set))
        self._plan, self._next_start, self._persistent, self._reads_ahead = plan, start, persistent, reads_ahead
        self._epochs: deque[Epoch] = deque()
        self._step = 0  # of the first epoch
        self._waiting: deque[tuple[Epoch, WindowSpec]] = deque()
        self._open: list[_Open] = []
        self._running: list[tuple[BatchJob, list[Window]]] = []

    def stop(self) -> None:
        self._stopped.set()

    def next_job(self, ahead: int) -> Job | None:
        return self.needed_job(ahead) or self.spare_job()

    def needed_job(self, ahead: int) -> Job | None:
        """Return the next batch job, or a load that it waits for."""
        self._running = [(job, windows) for job, windows in self._running if not job.done]
        if not self._epochs and not self._plan_another():
            return None
        needed = self._needed()
        if needed is None:
            return None
        for entry in needed:
            if load := entry.window.next_load():
                return load
        size = self._workshop.pace.next_size(ahead)
        if size and all(entry.window.is_full for entry in needed):
            return self._batch_job(size, needed)
        return None

    def _plan_another(self) -> bool:
        while self._next_start.epoch <= self.horizon:
            epoch = self._plan(self._next_start)
            self._next_start = Position(self._next_start.epoch + 1)
            if epoch.plan.steps.count:
                self._epochs.append(epoch)
                self._waiting.extend((epoch, spec) for spec in epoch.plan.windows)
                return True
        return False

    def _needed(self) -> list[_Open] | None:
        """Return the windows of the next step, or None if one of them must wait for its memory."""
        epoch, step = self._epochs[0], self._step
        while self._waiting and self._waiting[0][0] is epoch and self._waiting[0][1].span.start <= step:
            if self._running and not self._has_memory():
                return None
            self._open_next()
        return [entry for entry in self._open if entry.epoch is epoch and entry.spec.span.start <= step]

    def _has_memory(self) -> bool:
        held = {entry.window for entry in self._open}.union(*(windows for _, windows in self._running))
        return len(held) < 2 * self._epochs[0].plan.most_windows

    def _open_next(self) -> None:
        epoch, spec = self._waiting.popleft()
        view = epoch.view_of(spec)
        window = self._persistent.get(view) if spec.persistent else None
        if window is None:
            dropped = self._abandoned if spec.persistent else self._stopped.is_set
            window = self._workshop.executor.window(view, spec, dropped)
        if spec.persistent:
            self._persistent[view] = window
        self._open.append(_Open(epoch, spec, window))

    def spare_job(self) -> Job | None:
        """Return work for a thread that would be idle: a part of the next window."""
        while self._reads_ahead and self._epochs:
            for entry in self._open:
                if load := entry.window.next_load():
                    return load
            if not self._has_memory() or not self._epochs[0].plan.windows:
                return None
            if not self._waiting and (len(self._epochs) > 1 or not self._plan_another() or not self._waiting):
                return None
            self._open_next()
        return None

    def _batch_job(self, size: int, needed: list[_Open]) -> Job:
        epoch, first, workshop = self._epochs[0], self._step, self._workshop
        later = [entry.spec.span.start for entry in self._open if entry.epoch is epoch]
        later += [spec.span.start for owner, spec in islice(self._waiting, 1) if owner is epoch]
        # A step that spans two windows is slower to make, so it is a job by itself.
        later += [entry.spec.span.stop for entry in needed]
        last = min(first + size, epoch.plan.steps.count, *(step for step in later if step > first))
        windows = [entry.window for entry in needed]
        job = BatchJob(
            workshop._replace(builder=workshop.builder.over(epoch.view)), epoch.plan, range(first, last), windows
        )
        # The first job to use a window bears its cost, and any failure that would not happen again.
        for load in (load for window in windows for load in window.take_loads()):
            if load.error and not (workshop.context.skip_errors and is_skippable(load.error)):
                return Failed(load.error)
            job.inherited.add(load.meter)
        self._open = [entry for entry in self._open if entry.epoch is not epoch or entry.spec.span.stop > last]
        self._step = last
        if last == epoch.plan.steps.count:
            self._epochs.popleft()
            self._step = 0
        self._running.append((job, windows))
        return job
