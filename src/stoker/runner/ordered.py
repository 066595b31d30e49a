"""`map` on the runner's threads, for passes that no loader makes, such as the one that builds an index."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from stoker.runner.job import Job, JobQueue
from stoker.runner.runner import Runner

T = TypeVar("T")
R = TypeVar("R")


class _Call(Job):
    clocked = False

    def __init__(self, work: Callable[[Any], Any], item: Any) -> None:
        super().__init__(1)
        self._work, self._item = work, item
        self.future: Future[Any] = Future()

    def work(self) -> None:
        self.meter.enter("read", "the files")
        item, self._item = self._item, None
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self._work(item))
            except BaseException as error:
                self.future.set_exception(error)


def map_in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yield `work(item)` for each item, with one more item in hand than there are threads.

    The items are drawn in the caller's thread. The failure that is raised is the earliest, be it in `work` or `items`.
    When the generator ends, however it does, no call is still running.
    """
    if threads < 2:
        yield from map(work, items)
        return
    runner, calls, ahead = Runner(threads), JobQueue(), deque["Future[R]"]()
    source, failure = iter(items), None
    runner.start(calls)
    try:
        while True:
            while failure is None and len(ahead) <= threads:
                try:
                    call = _Call(work, next(source))
                except Exception as error:
                    failure = error
                else:
                    ahead.append(call.future)
                    calls.append(call)
                    runner.nudge()
            if not ahead:
                break
            # A call may take minutes, which the runner would report as a stall.
            wait([ahead[0]])
            runner.take()
            yield ahead.popleft().result()
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        wait([future for future in ahead if not future.cancel()])
        runner.close()
