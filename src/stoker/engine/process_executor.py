"""Making batches in worker processes.

A worker gets the tree with a stand-in for each part that runs no user code, and asks the loader for those parts' rows.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stoker.columns.arrays import Array
from stoker.columns.schema import Batch
from stoker.engine.buffers import Pool
from stoker.engine.builder import BatchBuilder, Result, runs_user_code
from stoker.engine.executors import Executor
from stoker.engine.options import Options
from stoker.engine.service import Outcome, Service, Work, users_code
from stoker.engine.stream_reader import Share, StreamMark, StreamReader
from stoker.messages import listing
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.shuffle import Shuffle
from stoker.runner.processes.launch import start_pool
from stoker.runner.processes.pool import Ticket, Worker
from stoker.runner.processes.serving import Server
from stoker.support.lazy import cached_property
from stoker.views.mix import Mix
from stoker.views.request import Context, Request
from stoker.views.stream import stream_in
from stoker.views.view import View


class _Pull(NamedTuple):
    """Asks one of so many `workers` for the next batch of its own share of a stream, or the first from `start`."""

    workers: int
    start: tuple[Share, StreamMark] | None


class ProcessExecutor(Executor):
    def __init__(self, window_pool: Pool, scratch_pool: Pool, options: Options) -> None:
        super().__init__(window_pool, scratch_pool, options.skip_errors)
        builder = options.builder
        self._delivery, self._kept = builder.delivery, list[View]()
        _choose_orders(builder.root, options.shuffle)
        service = Service(builder, self._sent(builder.root), options.seed, options.skip_errors)
        suspects = users_code(builder)
        self._names = listing(suspects)
        self._pool = start_pool(options.processes, partial(_InWorker, service), suspects)
        self._workers = list(self._pool.workers)
        self._busy = Counter(dict.fromkeys(self._workers, 0))
        self._lock = threading.Lock()

    def close(self, then: Callable[[], None]) -> None:
        super().close(partial(self._pool.close, then))

    def _sent(self, view: View) -> View:
        if view.varies or runs_user_code(view):
            return view.over([self._sent(child) for child in view.children]) if view.children else view
        self._kept.append(view)
        return _StandIn(view, len(self._kept) - 1)

    def run(self, builder: BatchBuilder, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        """Give the work to the worker that has least to do, and wait for it."""
        with self._lock:
            worker = min(self._busy, key=self._busy.__getitem__)
            self._busy[worker] += 1
        try:
            message = self._workers.index(worker), Work.of(builder, pieces, bounds, context)
            outcome = self._wait(worker, worker.give(message, partial(self._answer, context)), context)
        finally:
            with self._lock:
                self._busy[worker] -= 1
        return outcome.delivered(self._delivery, context.meter)

    def pull(self, number: int, start: tuple[Share, StreamMark] | None) -> Callable[[Context], Outcome]:
        """Ask a worker for a batch of its own share of a stream now, and return a function that waits for it."""
        worker = self._workers[number]
        return partial(self._wait, worker, worker.give((number, _Pull(len(self._workers), start))))

    def _wait(self, worker: Worker, ticket: Ticket, context: Context) -> Outcome:
        context.meter.enter("worker", f"{self._names} in process {worker.process.pid}")
        outcome: Outcome = worker.result(ticket)
        return outcome

    def _answer(self, context: Context, question: tuple[int, str, Any]) -> Any:
        number, what, rows = question
        view, (stage, subject) = self._kept[number], (context.meter.stage, context.meter.subject)
        if what == "locate":
            return view.locate(rows)
        if what == "blocks":
            return view.blocks
        request = Request.of(rows, replace(context, stopped=bool))
        try:
            return view.read_rows(request) if what == "rows" else (view.read(request), request.stacked)
        finally:
            context.meter.enter(stage, subject)


def _choose_orders(view: View, shuffle: Shuffle | None) -> None:
    """Choose the orders of all mixes now.

    A mix keeps the orders that it has chosen, which a worker could not, as it has no sources.
    """
    shuffles = view.shuffles(shuffle) if isinstance(view, Mix) else [shuffle] * len(view.children)
    for child, inner in zip(view.children, shuffles, strict=True):
        _choose_orders(child, inner)


class _StandIn(View):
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


class _InWorker:
    """Does a worker process's jobs."""

    def __init__(self, service: Service, server: Server) -> None:
        for view in service.builder.root.walk():
            if isinstance(view, _StandIn):
                view.ask = server.ask
        service.start(server.portable)
        self._service, self._allocate = service, server.channel.allocate

    def __call__(self, message: tuple[int, Work | _Pull]) -> Outcome:
        number, asked = message
        context = self._service.context(allocate=self._allocate, worker=number)
        if isinstance(asked, Work):
            return self._service.make(asked, context)
        marks: list[tuple[int, StreamMark]] = []
        outcome = self._service.outcome(partial(self._pull, asked, context, marks), context)
        return outcome._replace(value=marks[0] if marks else None)

    def _pull(self, asked: _Pull, context: Context, marks: list[tuple[int, StreamMark]]) -> Iterator[Result]:
        builder = self._service.builder
        stream = stream_in(builder.root)
        assert stream is not None
        if asked.start is not None:
            share = asked.start[0]
            stream.become_worker(context.worker, asked.workers, key(self._service.seed, share.epoch, share.number) >> 1)
            self._reader, self._epoch = StreamReader(stream, *asked.start), share.epoch
        context.meter.enter("read", stream)
        if (pulled := self._reader.pull()) is None:
            return iter(())
        context.epoch, context.given = self._epoch, pulled.given
        marks.append((len(pulled.numbers), pulled.mark))
        return builder.run(pulled.numbers, [0, len(pulled.numbers)], context)
