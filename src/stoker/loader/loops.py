"""The iterators that a `for` over a loader gets."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, Protocol, Self

from stoker import arguments
from stoker.columns.convert import name_parts
from stoker.engine.pipeline import EpochEnded, Pipeline
from stoker.order.cursor import Cursor


class Running:
    """One loop, for as long as it is its loader's current one. `end` is the epoch before which it ends."""

    def __init__(self, pipeline: Pipeline, cursor: Cursor, end: int | None) -> None:
        self.pipeline, self.cursor, self.end = pipeline, cursor, end
        self.is_current = True

    @property
    def is_over(self) -> bool:
        return self.end is not None and self.cursor.epoch >= self.end


class Looped(Protocol):
    """What a loop needs of its loader."""

    def _begin(self, replaced: Running | None, agreed: bool) -> Running: ...
    def _leave(self, running: Running, finished: bool) -> None: ...


class Loop:
    """One `for`. It does nothing until the first batch is asked for, and can be asked again after an error."""

    def __init__(self, loader: Looped, agreed: bool = False) -> None:
        self._agreed = agreed
        self._loader: Looped | None = loader
        self._running: Running | None = None
        self._threads = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # No other thread can run between these two lines, and Ctrl-C cannot come before the `try`.
        others, self._threads = self._threads, self._threads + 1
        try:
            if others:
                raise RuntimeError("two threads are taking batches from one loop at once; give each its own loader")
            while (loader := self._loader) is not None:
                if (running := self._running) is None or not running.is_current:
                    running = self._running = loader._begin(running, self._agreed)
                if running.end is not None and running.cursor.epoch >= running.end:
                    self._loader = None
                    loader._leave(running, finished=True)
                    break
                try:
                    return running.pipeline.next()
                except EpochEnded:
                    pass
            raise StopIteration
        finally:
            self._threads -= 1

    def __del__(self) -> None:
        if self._loader is not None and self._running is not None:
            self._loader._leave(self._running, finished=False)


class Tuples:
    """Like the loader, it has a length and each `for` is a new loop. It can also be given to `next`."""

    def __init__(self, loop: Callable[[], Iterator[Any]], length: Callable[[], int], names: tuple[str, ...]) -> None:
        self._loop, self._length, self._names = loop, length, names
        self._begun: Iterator[tuple[Any, ...]] | None = None

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        begun, self._begun = self._begun, None
        return begun or map(_as_tuple, self._loop(), repeat(self._names))

    def __next__(self) -> tuple[Any, ...]:
        self._begun = iter(self)
        return next(self._begun)


def _as_tuple(batch: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if type(batch) is dict and batch.keys() >= set(names):
        return tuple(map(batch.__getitem__, names or batch))
    columns = name_parts(tuple(batch) if isinstance(batch, list) else batch)
    arguments.require_columns(names, columns)
    return tuple(columns[name] for name in names or columns)
