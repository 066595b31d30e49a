"""Making batches in Ray's tasks.

A window is filled by tasks whose results stay in Ray's object store, and a task that makes batches takes its rows from
those. No task keeps anything that another needs, so Ray can run any of them again.
"""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import need
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.engine.buffers import Pool
from stoker.engine.builder import BatchBuilder, Result, numbers_of
from stoker.engine.executors import Executor
from stoker.engine.loaded_rows import LoadedRows
from stoker.engine.options import Options
from stoker.engine.reading import load_cuts, needed_rows
from stoker.engine.service import Outcome, Service, Work, users_code
from stoker.engine.window import Window
from stoker.errors import WorkerError
from stoker.order.arrangements import WindowSpec
from stoker.order.spans import Spans
from stoker.runner.processes.shipping import pickled_with_classes
from stoker.runner.processes.values import Values
from stoker.support.lru import LRU
from stoker.support.meter import Meter
from stoker.views.request import Context, Request, Stopped
from stoker.views.view import View

ray = need("ray", "ray", "ray")

_LOOK_SECONDS = 0.2


class RayExecutor(Executor):
    """`task_options` are Ray's."""

    def __init__(self, window_pool: Pool, scratch_pool: Pool, options: Options, task_options: dict[str, Any]) -> None:
        super().__init__(window_pool, scratch_pool, options.skip_errors)
        builder = options.builder
        self._delivery = builder.delivery
        self._numbers = {view: number for number, view in enumerate(builder.root.walk())}
        service = Service(builder, builder.root, options.seed, options.skip_errors)
        pickled, buffers, known = pickled_with_classes(service, users_code(builder))
        self._values = Values(known, by_value=True)
        # In a tuple, so that Ray passes the reference and a worker unpickles it only once.
        self._service = (ray.put((pickled, _arrays(buffers))),)
        self._load = ray.remote(_load).options(**task_options, num_returns=2)
        self._make = ray.remote(_make).options(**task_options)
        self._closed = threading.Event()

    def window(self, root: View, spec: WindowSpec, dropped: Callable[[], bool]) -> Window:
        """Return a window that holds, for each view, a list of references into Ray's object store.

        One that needs the disk is filled here, as no task keeps the blocks that it has decoded for the next.
        """
        if spec.spill is not None:
            return super().window(root, spec, dropped)
        needed = needed_rows(root, spec.contents())
        pieces: dict[View, list[Any]] = {view: [] for view in needed}
        loads = (
            partial(self.load, view, own.cut(*cut), pieces[view])
            for view, own in needed.items()
            for cut in pairwise(load_cuts(view, own))
        )
        return Window(pieces, loads)

    def load(self, view: View, spans: Spans, pieces: list[Any], meter: Meter) -> None:
        _require_ray()
        piece, cost = self._load.remote(self._service, self._numbers[view], spans)
        meter.enter("worker", "a window, in Ray")
        theirs = self._result(cost, bool)
        meter.rest()
        meter.seconds.clear()
        meter.add(theirs)
        pieces.append(piece)

    def run(self, builder: BatchBuilder, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        windows: list[Any] = [window for windows in context.windows.values() for window in windows]
        held = [references for references in windows if isinstance(references, list)]
        if len(held) < len(windows):
            held.append(list(self._from_here(builder.root, numbers_of(pieces), context)))
        work = _pickled(self._values, Work.of(builder, pieces, bounds, context))
        context.meter.enter("worker", "a task in Ray")
        _require_ray()
        task = self._make.remote(self._service, work, *chain.from_iterable(held))
        pickled, parts = self._result(task, context.stopped)
        # What lies in the object store is read-only.
        own = [context.allocate(part.shape, part.dtype) for part in parts]
        for part, copy in zip(parts, own, strict=True):
            copy[:] = part
        outcome: Outcome = self._values.loads(pickled, own)
        return outcome.delivered(self._delivery, context.meter)

    def _from_here(self, root: View, rows: Indices, context: Context) -> Iterator["_Piece"]:
        """Yield what some rows are made from, out of the windows that this process holds."""
        for view, spans in needed_rows(root, Spans.of_rows(rows)).items():
            for window in context.windows.get(view, ()):
                if isinstance(window, LoadedRows):
                    positions = window.find(own := spans.rows())[0]
                    if len((request := Request.of(own[positions >= 0], context)).rows):
                        columns = window.take(positions[positions >= 0], request)
                        yield _Piece(self._numbers[view], Spans.of_rows(request.rows), columns, request.stacked)

    def _result(self, task: Any, stopped: Callable[[], bool]) -> Any:
        while not (stopped() or self._closed.is_set()):
            _require_ray()
            try:
                return ray.get(task, timeout=_LOOK_SECONDS)
            except ray.exceptions.GetTimeoutError:
                continue
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
                raise WorkerError(
                    "a task has ended each Ray worker that ran it; the likely cause is that memory ran out, or a "
                    "crash in compiled code that the dataset calls, so run it with workers=0 to find where"
                ) from error
        # The task is left to end: `ray.cancel` can abort this process if the task's arguments are being resolved.
        raise Stopped

    def close(self, then: Callable[[], None]) -> None:
        self._closed.set()
        super().close(then)


def _require_ray() -> None:
    """Raise if Ray has been shut down.

    Any call would start Ray again, and a loader reads ahead even after its loop has ended.
    """
    if not ray.is_initialized():
        raise WorkerError("Ray was shut down while the loader was using it; close the loader first")


class _Piece(NamedTuple):
    """Rows of the view that has this number in the tree."""

    number: int
    spans: Spans
    columns: Batch
    stacked: set[str]
    row_bytes: float = 0

    def find(self, rows: Indices) -> tuple[Indices, int]:
        return self.spans.find(rows)

    def take(self, positions: Indices, request: Request) -> Batch:
        request.stacked |= self.stacked
        request.context.meter.needed += len(positions) * self.row_bytes
        return {name: batch.take(column, positions) for name, column in self.columns.items()}

    def arrays(self) -> Mapping[str, Any]:
        return self.columns

    def refuse_damaged(self, request: Request) -> None:
        """Do nothing. A piece that could not be read is left out whole, so no row of one is known to be damaged."""


class _InWorker:
    """Does a Ray worker's tasks for one loader."""

    def __init__(self, service: Service, known: list[type]) -> None:
        self.values, self._views = Values(known, by_value=True), list(service.builder.root.walk())
        service.start(partial(self.values.portable, where=f"in Ray's worker {os.getpid()}"))
        self._service = service

    def load(self, number: int, spans: Spans) -> tuple[_Piece | None, Meter]:
        """Read a piece of a window. Rows that cannot be read are left out, so that they fail in their turn."""
        request, piece = Request.of(spans.rows(), context := Context(explains=False)), None
        try:
            columns = self._views[number].read(request)
            piece = _Piece(number, spans, columns, request.stacked, context.meter.needed / len(spans))
        except Exception:
            pass
        context.meter.rest()
        context.meter.needed = 0
        return piece, context.meter

    def make(self, pickled: Any, pieces: Sequence[_Piece]) -> Outcome:
        work: Work = self.values.loads(pickled[0], [part.copy() for part in pickled[1]])
        context = self._service.context()
        context.meter.enter("read", "a window")
        if pieces and len(work.pieces):
            needed = needed_rows(self._service.in_epoch(work.drawing), Spans.of_rows(numbers_of(work.pieces)))
            context.windows = {view: self._joined(view, spans, pieces) for view, spans in needed.items()}
        return self._service.make(work, context)

    def _joined(self, view: View, wanted: Spans, pieces: Sequence[_Piece]) -> list[_Piece]:
        """Return the task's rows as one piece, so that each of its batches need not go through them all."""
        rows, parts = wanted.rows(), list[tuple[Indices, Batch]]()
        own, left = [piece for piece in pieces if self._views[piece.number] is view], np.ones(len(rows), bool)
        for piece in own:
            low, high = rows.searchsorted([piece.spans.starts[0], piece.spans.stops[-1]])
            positions = piece.find(rows[low:high])[0]
            if len(found := np.flatnonzero((positions >= 0) & left[low:high])):
                left[found + low] = False
                parts.append((found + low, {n: batch.take(c, positions[found]) for n, c in piece.columns.items()}))
        if not parts:
            return []
        places = np.cumsum(~left) - 1
        columns = batch.interleave(sorted(((places[at], part) for at, part in parts), key=lambda part: part[0][0]))
        stacked = set[str]().union(*(piece.stacked for piece in own))
        return [_Piece(own[0].number, Spans.of_rows(rows[~left]), columns, stacked, own[0].row_bytes)]


def _arrays(buffers: Sequence[pickle.PickleBuffer]) -> list[Array]:
    """Return buffers as arrays. Ray stores these without a copy on either side."""
    return [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _pickled(values: Values, value: Any) -> tuple[bytes, list[Array]]:
    pickled, buffers = values.dumps(value)
    return pickled, _arrays(buffers)


_WORKERS: LRU[str, _InWorker] = LRU(4)


def _service(reference: Any) -> _InWorker:
    def unpickled() -> _InWorker:
        pickled, buffers = ray.get(reference)
        return _InWorker(*pickle.loads(pickled, buffers=buffers))

    return _WORKERS.get_or_make(reference.hex(), unpickled)


def _load(service: tuple[Any], number: int, spans: Spans) -> tuple[_Piece | None, Meter]:
    return _service(*service).load(number, spans)


def _make(service: tuple[Any], job: Any, *pieces: _Piece | None) -> tuple[bytes, list[Array]]:
    ready = _service(*service)
    return _pickled(ready.values, ready.make(job, [piece for piece in pieces if piece is not None]))
