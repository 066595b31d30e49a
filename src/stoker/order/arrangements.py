"""One epoch's order, before any rank or batch size is known."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from stoker import _kernels
from stoker.order.keys import Indices
from stoker.order.spans import Spans


class Spill(NamedTuple):
    """Says that large blocks are decoded to the disk, from which windows take them in pieces."""

    piece_bytes: int
    # How many blocks a lane is part way through at a time, or 0 if the disk holds them all.
    strands: int
    # The fraction of the data that the disk has room for, which may be over 1.
    share: float
    # Whether that is the user's own limit, which holds even if the data is larger than its estimate.
    is_limit: bool = False


class WindowSpec(NamedTuple):
    """A window that is needed over a `span` of places, or in a plan, of steps."""

    span: range
    contents: Callable[[], Spans]
    # Whether it has all the rows, and so serves every epoch.
    persistent: bool = False
    # Whatever the caller knows the window's dataset by, if that is not the one that is arranged but a part of it.
    part: Hashable = None
    # Whether it was cut from the window before it only to save memory, so that sequences may be grouped across both.
    continues: bool = False
    # The bytes that it was planned to take, which is all that it may take if its rows turn out to be larger.
    memory: int = 0
    spill: Spill | None = None


class Arrangement(ABC):
    """A row for each place from 0 to `count`. Thread-safe."""

    # How many windows one place may need.
    most_windows = 1

    def __init__(self, count: int, memory: int = 0) -> None:
        self.count, self._memory = count, memory

    @abstractmethod
    def rows(self, places: Indices) -> Indices:
        """Return the row at each place. The places never fall, and may be overwritten."""

    @abstractmethod
    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        """Yield each window that these places need, with its share of them."""


class InOrder(Arrangement):
    """The rows between each pair of `edges` are a window, which `inner_edges` may cut again to save memory."""

    def __init__(self, count: int, edges: Sequence[int] = (), memory: int = 0, inner_edges: Sequence[int] = ()) -> None:
        super().__init__(count, memory)
        self._edges, self._inner = sorted({*edges, *inner_edges}), set(inner_edges).difference(edges)

    def rows(self, places: Indices) -> Indices:
        return places

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        for low, high in pairwise(min(max(edge, start), stop) for edge in self._edges):
            if low < high:
                contents = partial(Spans.between, low, high)
                yield WindowSpec(range(low, high), contents, continues=low in self._inner, memory=self._memory)


class Permuted(Arrangement):
    """If it is given `memory`, all the rows are one window."""

    def __init__(self, count: int, permutation: int, memory: int, persistent: bool) -> None:
        super().__init__(count, memory)
        self._permutation, self._persistent = permutation, persistent

    def rows(self, places: Indices) -> Indices:
        _kernels.permute(places, self.count, self._permutation)
        return places

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        if self._memory and start < stop:
            contents = partial(Spans.between, 0, self.count)
            yield WindowSpec(range(start, stop), contents, self._persistent, memory=self._memory)
