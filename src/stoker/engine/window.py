"""Decoded rows, held in memory so that each block is read once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

from stoker.engine.failures import release
from stoker.engine.loaded_rows import LoadedRows
from stoker.engine.overflow import Allowance
from stoker.engine.reading import extents, load_cuts, needed_rows
from stoker.engine.spill import SpilledBlock, SpilledBlocks
from stoker.order.spans import Spans
from stoker.runner.job import Job
from stoker.storage.files import Extent
from stoker.support.meter import Meter
from stoker.views.layout import leaves
from stoker.views.request import Context
from stoker.views.view import View

Load: TypeAlias = Callable[[Meter], None]


class LoadJob(Job):
    """Fills a part of a window."""

    clocked = False

    def __init__(self, load: Load) -> None:
        super().__init__(batches=0)
        self._load: Load | None = load

    def work(self) -> None:
        load, self._load = self._load, None
        assert load is not None
        self.meter.enter("read", "a window")
        try:
            load(self.meter)
        except BaseException as error:
            # Nobody may ever ask for this error, and it would keep the window's memory and files.
            del load
            release(error)
            raise
        self.meter.needed = 0  # it is counted when rows are taken from the window


class Window:
    """What some rows of a dataset are made from: for each view that is worth holding, its `rows`.

    It is filled by running every one of its loads, in any order and on any threads.
    """

    def __init__(self, rows: Mapping[View, Any], loads: Iterable[Load]) -> None:
        self.rows, self._waiting = rows, deque(loads)
        self._started: list[LoadJob] = []

    @staticmethod
    def in_memory(
        root: View,
        spans: Spans,
        allowance: Allowance,
        context: Context,
        disk: SpilledBlocks | None = None,
        finds_damage: bool = False,
    ) -> "Window":
        """Return an empty window, whose loads read with `context` and give up once that is stopped."""
        rows = {}
        # Each is a load, and what gives the remote bytes that it needs. Blocks go to the disk before pieces leave it.
        fills, pieces = list[tuple[Load, Callable[[], Iterator[Extent]]]](), []
        for view, own in needed_rows(root, spans).items():
            held = rows[view] = LoadedRows(view, own, allowance, context, finds_damage)
            spilled = disk.needed(view, own) if disk else {}
            fills += [(partial(_fill, one, context), one.extents) for one in spilled.values() if not one.is_filled]
            for first, last in pairwise(load_cuts(view, own, spilled)):
                ranges = partial(_extents, view, own, first, first if spilled else last)
                pieces.append((partial(held.load, range(first, last), spilled), ranges))
        loads = [load for load, _ in fills + pieces]
        if any(leaf.remote for view in rows for leaf in leaves(view)):
            from stoker.storage.remote.ahead import Prefetcher

            ahead = Prefetcher([ranges for _, ranges in fills + pieces], context.stopped)
            loads = [partial(ahead.run, step, load) for step, load in enumerate(loads)]
        return Window(rows, loads)

    def next_load(self) -> LoadJob | None:
        if not self._waiting:
            return None
        self._started.append(LoadJob(self._waiting.popleft()))
        return self._started[-1]

    def take_loads(self) -> list[LoadJob]:
        """Return the loads that have not been accounted for yet."""
        started, self._started = self._started, []
        return started

    def fill(self) -> None:
        """Run every load in the caller's thread."""
        while self._waiting:
            self._waiting.popleft()(Meter())

    @property
    def is_full(self) -> bool:
        return not self._waiting and all(load.done for load in self._started)


def by_view(windows: Iterable[Window]) -> dict[object, list[Any]]:
    held: dict[object, list[Any]] = {}
    for window in windows:
        for view, rows in window.rows.items():
            held.setdefault(view, []).append(rows)
    return held


def _fill(block: SpilledBlock, context: Context, meter: Meter) -> None:
    block.fill(replace(context, meter=meter))


def _extents(view: View, spans: Spans, first: int, last: int) -> Iterator[Extent]:
    return extents(view, spans.cut(first, last))
