"""Every row of a view in order, whatever the rank, on the same pipeline as a loader's batches."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from stoker.columns.arrays import Array
from stoker.columns.batch import size_of
from stoker.columns.schema import dense_bytes
from stoker.delivery.base import Delivery
from stoker.engine.assembly import pipeline_for
from stoker.engine.builder import BatchBuilder, Result
from stoker.engine.options import Options, Workers
from stoker.engine.pipeline import EpochEnded
from stoker.order.cursor import Cursor
from stoker.order.schedule import Schedule
from stoker.runner.pace import Prefetch
from stoker.support.functions import Portable
from stoker.views.layout import leaves
from stoker.views.request import Request
from stoker.views.stream import stream_in
from stoker.views.view import View

# Returns an item for each batch between the bounds. It reads now, and leaves the user's code to its iterator.
Reader = Callable[[View, Request, Sequence[int]], Iterator[Any]]

_BATCH_BYTES, _MOST_ROWS = 4 << 20, 1 << 16
# The user's functions are given this many rows, unless those are larger than this.
_USER_ROWS, _USER_BYTES = 1024, 64 << 20
_PREFETCH = Prefetch(size=64 << 20)
_QUIET_SECONDS = 1.0


def whole_batches(view: View, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
    return view.whole_batches(request, bounds)


def user_batches(view: View, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
    return view.user_batches(request, bounds)


def row_batches(view: View, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
    return view.row_batches(request, bounds)


@dataclass
class _Scanning:
    """The collator of a scan. `function` is any function of the user's that `read` calls."""

    read: Reader
    function: object = None

    def results(
        self, view: View, request: Request, pieces: Array, bounds: Sequence[int], delivery: Delivery
    ) -> Iterator[Result]:
        return map(_sized, self.read(view, request, bounds))

    def check(self, view: View, request: Request, pieces: Array) -> None:
        next(self.read(view, request, [0, len(pieces)]))

    def __getstate__(self) -> dict[str, Any]:
        return {"read": Portable(self.read), "function": Portable(self.function)}


def _sized(item: Any) -> Result:
    return item, size_of(item), ()


def batch_rows(view: View) -> int:
    """Return how many rows a scan takes at a time, which depends on the data alone."""
    if stream_in(view) is not None:
        return _USER_ROWS
    stored = max((leaf.blocks.total // leaf.count for leaf in leaves(view) if leaf.count), default=0)
    if view.schema is None:
        return min(max(_USER_BYTES // max(stored + view.all_fetched_row_bytes, 1), 1), _USER_ROWS)
    row_bytes = max(dense_bytes(view.schema), view.blocks.total // max(view.count, 1)) + view.all_fetched_row_bytes
    return min(max(_BATCH_BYTES // (row_bytes + 64), 1), _MOST_ROWS)


def scan(
    view: View,
    read: Reader = whole_batches,
    size: int | None = None,
    *,
    workers: Workers = 0,
    function: object = None,
    label: str | None = None,
) -> Iterator[Any]:
    """Yield what `read` makes of each `size` rows. With a `label`, a long scan shows its progress on a terminal.

    With `workers=None`, threads read ahead, and the user's code runs in the caller's thread, in the rows' order.
    """
    size, stream = size or batch_rows(view), stream_in(view)
    if stream is None and not view.count:
        return
    if workers is None and (stream is not None or view.count <= size):
        workers = 0
    builder = BatchBuilder(view, _Scanning(read, function), Delivery())
    options, cursor = Options(builder, workers=workers, prefetch=_PREFETCH, is_scan=True), Cursor(1)
    pipeline = pipeline_for(options, cursor)
    try:
        pipeline.begin(Schedule(size, False, rank=0, world_size=1, lanes=1), end=1)
        with progress(label, view.count) as show, suppress(EpochEnded):
            while not cursor.epoch:
                yield pipeline.next()
                show(cursor.row)
    finally:
        pipeline.close()


@contextmanager
def progress(label: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Give a function that is told the rows that are done. The bar appears after a second, and goes at the end."""
    if label is None or sys.stderr is None or not sys.stderr.isatty():
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task, due = bar.add_task(escape(label), total=total), monotonic() + _QUIET_SECONDS

    def show(rows: int) -> None:
        if rows and monotonic() > due:
            bar.update(task, completed=rows)
            bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
