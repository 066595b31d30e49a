"""Making batches in worker processes.

Only the user's code goes to them. Stoker's own sources stay in the loader's process, with their windows and their
data in memory, and a worker asks for the rows that it needs.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from stoker.columns.arrays import Array
from stoker.columns.schema import Batch
from stoker.delivery.base import Delivery
from stoker.engine.builder import BatchBuilder, Result, runs_user_code
from stoker.engine.options import Options
from stoker.engine.service import Outcome, gathered, run_job, users_code
from stoker.engine.stream_reader import Mark, Share, StreamReader
from stoker.messages import listing
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.schedule import Drawing, Shuffle
from stoker.runner.processes.launch import start_pool
from stoker.runner.processes.pool import Worker
from stoker.runner.processes.serving import Server
from stoker.support.lazy import cached_property
from stoker.views.mix import Mix
from stoker.views.request import Context, Request
from stoker.views.stream import stream_in
from stoker.views.view import View


class Remote:
    """The loader's side. Thread-safe."""

    def __init__(self, options: Options, count: int) -> None:
        self._builder = builder = options.builder
        self._kept: list[View] = []
        _choose_orders(builder.root, options.shuffle)
        service = _Service(builder.over(self._sent(builder.root), Delivery()), options.seed, options.skip_errors)
        suspects = users_code(builder)
        self._names = listing(suspects)
        self._pool = start_pool(count, service.serving, suspects)
        self._workers = list(self._pool.workers)
        self._busy = Counter(dict.fromkeys(self._workers, 0))
        self._lock = threading.Lock()

    def close(self, then: Callable[[], None]) -> None:
        self._pool.close(then)

    def _sent(self, view: View) -> View:
        if view.varies or runs_user_code(view):
            return view.over([self._sent(child) for child in view.children]) if view.children else view
        self._kept.append(view)
        return _Kept(view, len(self._kept) - 1)

    def run(
        self, builder: BatchBuilder, rows: Array, bounds: list[int], context: Context, results: list[Result]
    ) -> None:
        """As `BatchBuilder.run`, on the worker that has least to do."""
        with self._lock:
            worker = min(self._busy, key=self._busy.__getitem__)
            self._busy[worker] += 1
        try:
            job = (
                _Service.make,
                self._workers.index(worker),
                context.epoch,
                builder.root.drawing,
                rows,
                bounds,
                context.given,
            )
            self._collect(worker, worker.give(job, partial(self._answer, context)), context, results)
        finally:
            with self._lock:
                self._busy[worker] -= 1

    def pull(self, number: int, start: tuple[Share, Mark] | None) -> Callable[[Context, list[Result]], Any]:
        """Asks a worker for the next batch of its own strand, or the first of a new one. Returns what waits for it."""
        worker = self._workers[number]
        return partial(self._collect, worker, worker.give((_Service.pull, number, len(self._workers), start)))

    def _collect(self, worker: Worker, ticket: Any, context: Context, results: list[Result]) -> Any:
        context.meter.enter("worker", f"{self._names} in process {worker.process.pid}")
        return worker.result(ticket).deliver(self._builder, context.meter, results)

    def _answer(self, context: Context, question: tuple[int, str, Any]) -> Any:
        number, what, rows = question
        view, (stage, subject) = self._kept[number], (context.meter.stage, context.meter.subject)
        if what == "locate":
            return view.locate(rows)
        if what == "blocks":
            return view.blocks
        request = Request.of(rows, replace(context, stopped=bool))
        try:
            return view.read_rows(request) if what == "rows" else (gathered(view.read(request)), request.stacked)
        finally:
            context.meter.enter(stage, subject)


def _choose_orders(view: View, shuffle: Shuffle | None) -> None:
    """A mix keeps the orders that it has chosen, which a worker could not, as it has no sources."""
    shuffles = view.shuffles(shuffle) if isinstance(view, Mix) else [shuffle] * len(view.children)
    for child, inner in zip(view.children, shuffles, strict=True):
        _choose_orders(child, inner)


class _Kept(View):
    """In a worker, stands for a view that the loader's process has kept."""

    ask: Callable[[Any], Any]

    def __init__(self, view: View, number: int) -> None:
        super().__init__(view.count)
        self.form, self.schema, self._number = view.form, view.schema, number

    def _read(self, request: Request) -> Batch:
        request.context.meter.enter("read", "the loader's process")
        batch, stacked = self.ask((self._number, "columns", request.rows))
        request.stacked |= stacked
        return dict(batch)

    def read_rows(self, request: Request) -> Any:
        return self.ask((self._number, "rows", request.rows)) if self.form == "rows" else super().read_rows(request)

    def locate(self, row: int) -> str:
        return str(self.ask((self._number, "locate", row)))

    @cached_property
    def blocks(self) -> Blocks:
        blocks: Blocks = self.ask((self._number, "blocks", None))
        return blocks


class _Service:
    """A worker's side."""

    def __init__(self, builder: BatchBuilder, seed: int, skip_errors: int) -> None:
        self._builder, self._seed, self._skip_errors = builder, seed, skip_errors

    def serving(self, server: Server) -> Callable[[Any], Any]:
        for view in self._builder.root.walk():
            if isinstance(view, _Kept):
                view.ask = server.ask
        self._server = server
        self._builder_for = lru_cache(2)(self._builder.in_epoch)
        return self._do

    def _do(self, job: tuple[Any, ...]) -> Outcome:
        (work, number, *given), server, skip_errors = job, self._server, self._skip_errors
        context = Context(
            self._seed, allocate=server.channel.allocate, explains=not skip_errors, skip_errors=skip_errors
        )
        context.worker = number
        return Outcome.of(lambda context, results: work(self, context, results, *given), context, server.portable)

    def make(
        self,
        context: Context,
        results: list[Result],
        epoch: int,
        drawing: Drawing,
        rows: Array,
        bounds: list[int],
        given: dict[int, Any],
    ) -> None:
        context.epoch, context.given = epoch, given
        run_job(self._builder_for(drawing), rows, bounds, context, results)

    def pull(
        self, context: Context, results: list[Result], count: int, start: tuple[Share, Mark] | None
    ) -> tuple[int, Mark] | None:
        stream = stream_in(self._builder.root)
        assert stream is not None
        if start is not None:
            share = start[0]
            stream.become_worker(context.worker, count, key(self._seed, share.epoch, share.number) >> 1)
            self._strand, self._epoch = StreamReader(stream, *start), share.epoch
        context.meter.enter("read", stream)
        if (pulled := self._strand.pull()) is None:
            return None
        context.epoch, context.given = self._epoch, pulled.given
        self._builder.run(pulled.numbers, [0, len(pulled.numbers)], context, results)
        return len(pulled.numbers), pulled.mark
