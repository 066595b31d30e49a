"""One epoch's order, before any rank or batch size is known."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from stoker import _kernels
from stoker.order.keys import Indices
from stoker.order.spans import Spans


class Hold(NamedTuple):
    """A window of `subject`'s rows that some places need. A `persistent` one has them all, and serves every epoch."""

    places: range
    subject: Any
    contents: Callable[[], Spans]
    persistent: bool = False


class Arrangement(ABC):
    """A row of `subject` for each place from 0 to `count`. Thread-safe."""

    # How many windows one place may need.
    windows = 1

    def __init__(self, subject: Any, count: int) -> None:
        self.subject, self.count = subject, count

    @abstractmethod
    def rows(self, places: Indices) -> Indices:
        """The places never fall, and may be overwritten."""

    @abstractmethod
    def holds(self, start: int, stop: int) -> Iterator[Hold]:
        """Each window that these places need, with its share of them."""


class InOrder(Arrangement):
    """The rows between each pair of `edges` are a window."""

    def __init__(self, subject: Any, count: int, edges: Sequence[int] = ()) -> None:
        super().__init__(subject, count)
        self._edges = edges

    def rows(self, places: Indices) -> Indices:
        return places

    def holds(self, start: int, stop: int) -> Iterator[Hold]:
        for low, high in pairwise(min(max(edge, start), stop) for edge in self._edges):
            if low < high:
                yield Hold(range(low, high), self.subject, partial(Spans.between, low, high))


class Permuted(Arrangement):
    """If it is `held`, all the rows are one window."""

    def __init__(self, subject: Any, count: int, permutation: int, held: bool, persistent: bool) -> None:
        super().__init__(subject, count)
        self._permutation, self._held, self._persistent = permutation, held, persistent

    def rows(self, places: Indices) -> Indices:
        _kernels.permute(places, self.count, self._permutation)
        return places

    def holds(self, start: int, stop: int) -> Iterator[Hold]:
        if self._held and start < stop:
            yield Hold(range(start, stop), self.subject, partial(Spans.between, 0, self.count), self._persistent)
