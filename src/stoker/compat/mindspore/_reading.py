"""Reading a pipeline's rows: in the caller's thread, by its loaders alone, or ahead on a runner."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from stoker.columns.batch import size_of
from stoker.compat.mindspore import config
from stoker.compat.mindspore._plan import Op, Run
from stoker.compat.mindspore._values import Row
from stoker.delivery.base import Delivery
from stoker.delivery.choice import delivery_for
from stoker.runner.job import Job
from stoker.runner.pace import Pace, Prefetch
from stoker.runner.runner import Runner
from stoker.support.forks import abandon, after_fork

# Rows, with None after the last of each epoch.
Items = Generator[Any, None, None]


class RowReader:
    """Owns what a pipeline needs while it runs. It is closed by a failure, and when it is dropped."""

    def __init__(self, take: Callable[[], Row | None], close: Callable[[], None]) -> None:
        self._take, self._finalizer = take, weakref.finalize(self, close)
        after_fork(self, RowReader._leave_to_parent)

    def next(self) -> Row | None:
        """Return the next row, or None at the end of an epoch."""
        try:
            return self._take()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._finalizer()

    def _leave_to_parent(self) -> None:
        abandon(self._finalizer.detach())


def reader_for(
    op: Op,
    seed: int,
    epochs: range,
    *,
    ahead: bool,
    output: str = "numpy",
    device: Any = None,
    skip: int = 0,
    pauses: bool = False,
) -> RowReader:
    """Return a reader that starts after `skip` rows of the first epoch.

    With `pauses`, the user's objects are left alone between epochs, when something else may go through them.
    """
    run, delivery = Run(seed, ahead, many=len(epochs) > 1), delivery_for(output, device)
    if by_loaders := op.from_loaders and (ahead or not delivery.travels):
        run.output, run.device, delivery = output, device, Delivery()
    items = _items(op, run, epochs, skip, None if by_loaders else delivery)
    take, runner = items.__next__, None
    if ahead and not by_loaders:
        # A generator can run in only one thread at a time, and the user's objects may belong to the first.
        runner, jobs = Runner(1, persistent=True), _ReadJobs(items, pauses)
        runner.start(jobs)
        take = jobs.results(runner).__next__

    def close() -> None:
        run.stopped.append(True)
        if runner is not None:
            runner.close()
        # It is still running only in a thread that is stuck in the user's code.
        with suppress(ValueError):
            items.close()
        for loader in run.loaders:
            loader.close()
        delivery.close()

    return RowReader(partial(_arrived, take, delivery) if delivery.travels else take, close)


def _items(op: Op, run: Run, epochs: Iterable[int], skip: int, delivery: Delivery | None) -> Items:
    rows = op.open(run)
    for epoch in epochs:
        coming, skip = islice(rows(epoch), skip, None), 0
        yield from coming if delivery is None else map(delivery.batch, coming)
        yield None


def _arrived(take: Callable[[], Any], delivery: Delivery) -> Any:
    sent = take()
    return None if sent is None else delivery.arrive(sent)


class _ReadJob(Job):
    """Takes up to so many items, and with `pauses` stops after an epoch's end."""

    def __init__(self, items: Iterator[Any], count: int, pace: Pace, pauses: bool) -> None:
        super().__init__(count)
        self._items, self._pace, self._pauses = items, pace, pauses
        self.results: deque[Any] = deque()
        # Whether no job should follow it until its results have been used.
        self.is_last = True

    def work(self) -> None:
        self.meter.enter("read", "the dataset's Python code")
        for item in islice(self._items, self.batches):
            self.results.append(item)
            if item is None and self._pauses:
                return
        self.meter.rest()
        if not self.results:
            raise RuntimeError("there are no more epochs")
        if len(self.results) == self.batches:
            self.is_last = False
            self._pace.record(self.batches, size_of(self.results[0]) * self.batches, self.meter.seconds["read"])


class _ReadJobs:
    """Cuts a pipeline's items into jobs for a runner that has one thread."""

    def __init__(self, items: Iterator[Any], pauses: bool) -> None:
        self._items, self._pauses = items, pauses
        self._pace = Pace(Prefetch(config.get_prefetch_size()), 1, 0)
        self._latest: _ReadJob | None = None

    def next_job(self, ahead: int) -> Job | None:
        if (self._latest is not None and self._latest.is_last) or not (count := self._pace.next_size(ahead)):
            return None
        job = self._latest = _ReadJob(self._items, count, self._pace, self._pauses)
        return job

    def results(self, runner: Runner) -> Items:
        """Yield the items, and raise a failure in its turn."""
        while True:
            job = runner.take()
            if isinstance(job, _ReadJob):
                while job.results:
                    yield job.results.popleft()
                if job.is_last and job.error is None:
                    self._latest = None
            if job.error is not None:
                raise job.error
