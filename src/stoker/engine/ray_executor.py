"""Making batches in Ray's tasks.

A window is filled by tasks whose results stay in Ray's object store, and a task that makes batches takes its rows from
those. No task keeps anything that another needs, so Ray can run any of them again.
"""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import need
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.delivery.base import Delivery
from stoker.engine.builder import BatchBuilder, Result, numbers_of
from stoker.engine.options import Options
from stoker.engine.service import Outcome, gathered, run_job, users_code
from stoker.engine.window import Window
from stoker.errors import WorkerError
from stoker.order.schedule import Drawing
from stoker.order.spans import Spans
from stoker.runner.processes.shipping import pickled_with_classes
from stoker.runner.processes.values import Values
from stoker.support.meter import Meter
from stoker.views.request import Context, Request, Stopped
from stoker.views.view import View

ray = need("ray", "ray", "ray")

_LOOK_SECONDS = 0.2


class Cluster:
    """The loader's side. `task_options` are Ray's."""

    def __init__(self, options: Options, task_options: dict[str, Any]) -> None:
        self._builder = builder = options.builder
        self._numbers = {view: number for number, view in enumerate(builder.root.walk())}
        service = _Service(builder.over(builder.root, Delivery()), options.seed, options.skip_errors)
        pickled, buffers, known = pickled_with_classes(service, users_code(builder))
        self._values = Values(known, by_value=True)
        # In a tuple, so that Ray passes the reference and a worker unpickles it only once.
        self._service = (ray.put((pickled, _arrays(buffers))),)
        self._load = ray.remote(_load).options(**task_options, num_returns=2)
        self._make = ray.remote(_make).options(**task_options)
        self._closed = threading.Event()

    def window(self, root: View, spans: Spans, dropped: Callable[[], bool]) -> "_Window":
        return _Window(self, root, spans)

    def load(self, view: View, spans: Spans, pieces: list[Any], meter: Meter) -> None:
        _require_ray()
        piece, cost = self._load.remote(self._service, self._numbers[view], spans)
        meter.enter("worker", "a window, in Ray")
        theirs = self._result(cost, bool)
        meter.enter("done", "nothing")
        meter.seconds = {}
        meter.add(theirs)
        pieces.append(piece)

    def run(
        self, builder: BatchBuilder, rows: Array, bounds: list[int], context: Context, results: list[Result]
    ) -> None:
        held: list[Any] = [pieces for shelves in context.windows.values() for pieces in shelves]
        job = _pickled(self._values, (context.epoch, builder.root.drawing, rows, bounds, context.given))
        context.meter.enter("worker", "a task in Ray")
        _require_ray()
        task = self._make.remote(self._service, job, *(piece for pieces in held for piece in pieces))
        pickled, parts = self._result(task, context.stopped)
        # What lies in the object store is read-only.
        own = [context.allocate(part.shape, part.dtype) for part in parts]
        for part, copy in zip(parts, own, strict=True):
            copy[:] = part
        self._values.loads(pickled, own).deliver(self._builder, context.meter, results)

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
        then()


def _require_ray() -> None:
    """Any call would start Ray again, and a loader reads ahead even after its loop has ended."""
    if not ray.is_initialized():
        raise WorkerError("Ray was shut down while the loader was using it; close the loader first")


class _Window:
    """Has what a `Window` has for a feed. Its shelves are lists of references."""

    def __init__(self, cluster: Cluster, root: View, spans: Spans) -> None:
        self.shelves: dict[View, Any] = {}
        self.loads: deque[Callable[[Meter], None]] = deque()
        for view, shelf in Window(root, spans, np.empty, np.empty).shelves.items():
            pieces = self.shelves[view] = []
            self.loads += (partial(cluster.load, view, shelf.spans.cut(*cut), pieces) for cut in pairwise(shelf.cuts()))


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


class _Service:
    """A worker's side."""

    def __init__(self, builder: BatchBuilder, seed: int, skip_errors: int) -> None:
        self._builder, self._seed, self._skip_errors = builder, seed, skip_errors

    def ready(self, known: list[type]) -> "_Service":
        self.values, self._views = Values(known, by_value=True), list(self._builder.root.walk())
        self._builder_for = lru_cache(2)(self._builder.in_epoch)
        return self

    def load(self, number: int, spans: Spans) -> tuple[_Piece | None, Meter]:
        """Rows that cannot be read are left out, so that they fail in their turn."""
        request, piece = Request.of(spans.rows(), context := Context(explains=False)), None
        try:
            columns = gathered(self._views[number].read(request))
            piece = _Piece(number, spans, columns, request.stacked, context.meter.needed / len(spans))
        except Exception:
            pass
        context.meter.enter("done", "nothing")
        context.meter.needed = 0
        return piece, context.meter

    def make(self, job: Any, pieces: Sequence[_Piece]) -> Outcome:
        epoch, drawing, rows, bounds, given = self.values.loads(job[0], [part.copy() for part in job[1]])
        context = Context(self._seed, epoch, explains=not self._skip_errors, skip_errors=self._skip_errors, given=given)
        work = partial(self._run, drawing, rows, bounds, pieces)
        return Outcome.of(work, context, partial(self.values.portable, where=f"in Ray's worker {os.getpid()}"))

    def _run(
        self,
        drawing: Drawing,
        rows: Array,
        bounds: list[int],
        pieces: Sequence[_Piece],
        context: Context,
        results: list[Result],
    ) -> None:
        builder = self._builder_for(drawing)
        context.meter.enter("read", "a window")
        if pieces and len(rows):
            wanted = Window(builder.root, Spans.of_rows(numbers_of(rows)), np.empty, np.empty).shelves
            context.windows = {view: self._joined(view, shelf.spans, pieces) for view, shelf in wanted.items()}
        run_job(builder, rows, bounds, context, results)

    def _joined(self, view: View, wanted: Spans, pieces: Sequence[_Piece]) -> list[_Piece]:
        """The task's rows as one piece, so that each of its batches need not go through them all."""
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
    """Ray stores these without a copy on either side."""
    return [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _pickled(values: Values, value: Any) -> tuple[bytes, list[Array]]:
    pickled, buffers = values.dumps(value)
    return pickled, _arrays(buffers)


_SERVICES: dict[str, _Service] = {}
_KEPT_SERVICES = 4


def _service(reference: Any) -> _Service:
    if (name := reference.hex()) not in _SERVICES:
        pickled, buffers = ray.get(reference)
        service, known = pickle.loads(pickled, buffers=buffers)
        for old in list(_SERVICES)[: 1 - _KEPT_SERVICES]:
            del _SERVICES[old]
        _SERVICES[name] = service.ready(known)
    return _SERVICES[name]


def _load(service: tuple[Any], number: int, spans: Spans) -> tuple[_Piece | None, Meter]:
    return _service(*service).load(number, spans)


def _make(service: tuple[Any], job: Any, *pieces: _Piece | None) -> tuple[bytes, list[Array]]:
    ready = _service(*service)
    return _pickled(ready.values, ready.make(job, [piece for piece in pieces if piece is not None]))
