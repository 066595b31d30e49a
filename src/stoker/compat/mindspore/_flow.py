"""Running a pipeline: inline, by its loaders alone, or ahead in one of the engine's threads."""

import os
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
from stoker.runner.threads import Threads

# Rows, with None after the last of each epoch.
Items = Generator[Any, None, None]


class Flow:
    """`next` gives a row, or None at the end of an epoch. It is closed by a failure, and when it is dropped."""

    def __init__(self, take: Callable[[], Row | None], close: Callable[[], None]) -> None:
        self._take, self._finalizer = take, weakref.finalize(self, _close_in, os.getpid(), close)

    def next(self) -> Row | None:
        try:
            return self._take()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._finalizer()


def _close_in(pid: int, close: Callable[[], None]) -> None:
    """A forked child has none of the threads, and may have locks that will never be released."""
    if pid == os.getpid():
        close()


def flow_of(
    op: Op,
    seed: int,
    epochs: range,
    *,
    ahead: bool,
    output: str = "numpy",
    device: Any = None,
    skip: int = 0,
    rests: bool = False,
) -> Flow:
    """It starts after `skip` rows of the first epoch.

    With `rests`, the user's objects are left alone between epochs, when something else may go through them.
    """
    run, delivery = Run(seed, ahead, many=len(epochs) > 1), delivery_for(output, device)
    if by_loaders := op.native and (ahead or not delivery.travels):
        run.output, run.device, delivery = output, device, Delivery()
    items = _items(op, run, epochs, skip, None if by_loaders else delivery)
    thread = _Ahead(items, rests) if ahead and not by_loaders else None

    def close() -> None:
        run.stopped.append(True)
        if thread is not None:
            thread.close()
        # It is still running only in a thread that is stuck in the user's code.
        with suppress(ValueError):
            items.close()
        for loader in run.loaders:
            loader.close()
        delivery.close()

    take = items.__next__ if thread is None else thread.next
    return Flow(partial(_arrived, take, delivery) if delivery.travels else take, close)


def _items(op: Op, run: Run, epochs: Iterable[int], skip: int, delivery: Delivery | None) -> Items:
    rows = op.open(run)
    for epoch in epochs:
        coming, skip = islice(rows(epoch), skip, None), 0
        yield from coming if delivery is None else map(delivery.batch, coming)
        yield None


def _arrived(take: Callable[[], Any], delivery: Delivery) -> Any:
    sent = take()
    return None if sent is None else delivery.arrive(sent)


class _Pull(Job):
    """Adds to `stops` if the items end, or with `rests` if an epoch does."""

    def __init__(self, items: Iterator[Any], count: int, pace: Pace, stops: list[bool], rests: bool) -> None:
        super().__init__(count)
        self._items, self._pace, self._stops, self._rests = items, pace, stops, rests
        self.made: deque[Any] = deque()
        self.resting = False

    def work(self) -> None:
        self.meter.enter("read", "the dataset's Python code")
        for item in islice(self._items, self.batches):
            self.made.append(item)
            if item is None and self._rests:
                self.resting = True
                break
        self.meter.enter("done", "nothing")
        if self.resting or len(self.made) < self.batches:
            self._stops.append(True)
        else:
            self._pace.record(self.batches, size_of(self.made[0]) * self.batches, self.meter.seconds["read"])


class _Ahead:
    """One thread, since a generator can be in only one at a time, and the user's objects may belong to theirs."""

    def __init__(self, items: Iterator[Any], rests: bool) -> None:
        self._items, self._pace = items, Pace(Prefetch(config.get_prefetch_size()), 1, 0)
        self._stops: list[bool] = []
        self._rests, self._resting = rests, False
        self._made: deque[Any] = deque()
        self._error: BaseException | None = None  # due after them
        self._engine, self._pid = Threads(1, persistent=True), os.getpid()
        self._engine.start(self)

    def next_job(self, ahead: int) -> Job | None:
        count = 0 if self._stops else self._pace.next_size(ahead)
        return _Pull(self._items, count, self._pace, self._stops, self._rests) if count else None

    def next(self) -> Any:
        while not self._made:
            if self._error is not None:
                raise self._error
            if self._pid != os.getpid():
                raise RuntimeError("an iterator cannot go on after a fork; make a new one in this process")
            if self._resting:
                self._stops.clear()
            task = self._engine.take(None)
            self._error = task.error
            if isinstance(task, _Pull):
                self._made, self._resting = task.made, task.resting
                if task.error is None and not task.resting and len(task.made) < task.batches:
                    self._error = RuntimeError("there are no more epochs")
        return self._made.popleft()

    def close(self) -> None:
        self._engine.dismiss(for_good=True)
        self._made.clear()
