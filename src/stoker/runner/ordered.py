"""`map` on the runner's threads, for passes that no loader makes, such as the one that builds an index."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from stoker.runner.job import Job
from stoker.runner.runner import Runner

T = TypeVar("T")
R = TypeVar("R")


class _Call(Job):
    clocked = False

    def __init__(self, work: Callable[[Any], Any], item: Any) -> None:
        super().__init__(1)
        self._work, self._item = work, item
        self.result: Any = None

    def work(self) -> None:
        self.meter.enter("read", "the files")
        item, self._item = self._item, None
        self.result = self._work(item)


class _Calls(Generic[T]):
    def __init__(self, work: Callable[[T], object]) -> None:
        self._work = work
        self._waiting: list[_Call] = []

    def add(self, item: T) -> None:
        self._waiting.append(_Call(self._work, item))

    def next_job(self, ahead: int) -> Job | None:
        return self._waiting.pop(0) if self._waiting else None


def map_in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yield `work(item)` for each item, with one more item in hand than there are threads.

    The items are drawn in the caller's thread. The failure that is raised is the earliest, be it in `work` or `items`.
    """
    if threads < 2:
        yield from map(work, items)
        return
    runner, calls, ahead = Runner(threads), _Calls(work), 0
    source, failure = iter(items), None
    runner.start(calls)
    try:
        while True:
            while failure is None and ahead <= threads:
                try:
                    calls.add(next(source))
                except Exception as error:
                    failure = error
                else:
                    ahead += 1
                    runner.nudge()
            if not ahead:
                break
            call, ahead = runner.take(), ahead - 1
            assert isinstance(call, _Call)
            if call.error is not None:
                raise call.error
            yield call.result
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        runner.close()
