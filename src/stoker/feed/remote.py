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
from stoker.dataset.mix import Mix
from stoker.dataset.node import Node
from stoker.dataset.request import Context, Request
from stoker.dataset.strand import Mark, Share, Strand
from stoker.dataset.stream import stream_in
from stoker.delivery.base import Delivery
from stoker.feed.maker import Maker, Result, runs_user_code
from stoker.feed.options import Options
from stoker.feed.outcomes import Outcome, gathered, run_job, users_code
from stoker.lazy import cached_property
from stoker.messages import listing
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.schedule import Drawing, Shuffle
from stoker.processes.crew import Worker
from stoker.processes.launch import start_crew
from stoker.processes.serving import Server


class Remote:
    """The loader's side. Thread-safe."""

    def __init__(self, options: Options, count: int) -> None:
        self._maker = maker = options.maker
        self._kept: list[Node] = []
        _choose_orders(maker.root, options.shuffle)
        service = _Service(maker.over(self._sent(maker.root), Delivery()), options.seed, options.skip_errors)
        suspects = users_code(maker)
        self._names = listing(suspects)
        self._crew = start_crew(count, service.serving, suspects)
        self._workers = list(self._crew.workers)
        self._busy = Counter(dict.fromkeys(self._workers, 0))
        self._lock = threading.Lock()

    def close(self, then: Callable[[], None]) -> None:
        self._crew.close(then)

    def _sent(self, node: Node) -> Node:
        if node.varies or runs_user_code(node):
            return node.over([self._sent(child) for child in node.children]) if node.children else node
        self._kept.append(node)
        return _Kept(node, len(self._kept) - 1)

    def run(self, maker: Maker, rows: Array, bounds: list[int], context: Context, results: list[Result]) -> None:
        """As `Maker.run`, on the worker that has least to do."""
        with self._lock:
            worker = min(self._busy, key=self._busy.__getitem__)
            self._busy[worker] += 1
        try:
            job = (
                _Service.make,
                self._workers.index(worker),
                context.epoch,
                maker.root.drawing,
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
        return worker.result(ticket).deliver(self._maker, context.meter, results)

    def _answer(self, context: Context, question: tuple[int, str, Any]) -> Any:
        number, what, rows = question
        node, (stage, subject) = self._kept[number], (context.meter.stage, context.meter.subject)
        if what == "locate":
            return node.locate(rows)
        if what == "blocks":
            return node.blocks
        request = Request.of(rows, replace(context, stopped=bool))
        try:
            return node.read_rows(request) if what == "rows" else (gathered(node.read(request)), request.stacked)
        finally:
            context.meter.enter(stage, subject)


def _choose_orders(node: Node, shuffle: Shuffle | None) -> None:
    """A mix keeps the orders that it has chosen, which a worker could not, as it has no sources."""
    shuffles = node.shuffles(shuffle) if isinstance(node, Mix) else [shuffle] * len(node.children)
    for child, inner in zip(node.children, shuffles, strict=True):
        _choose_orders(child, inner)


class _Kept(Node):
    """In a worker, stands for a node that the loader's process has kept."""

    ask: Callable[[Any], Any]

    def __init__(self, node: Node, number: int) -> None:
        super().__init__(node.count)
        self.form, self.schema, self._number = node.form, node.schema, number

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

    def __init__(self, maker: Maker, seed: int, most_bad: int) -> None:
        self._maker, self._seed, self._most_bad = maker, seed, most_bad

    def serving(self, server: Server) -> Callable[[Any], Any]:
        for node in self._maker.root.walk():
            if isinstance(node, _Kept):
                node.ask = server.ask
        self._server = server
        self._maker_for = lru_cache(2)(self._maker.in_epoch)
        return self._do

    def _do(self, job: tuple[Any, ...]) -> Outcome:
        (work, number, *given), server, most_bad = job, self._server, self._most_bad
        context = Context(self._seed, allocate=server.channel.allocate, explains=not most_bad, most_bad=most_bad)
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
        run_job(self._maker_for(drawing), rows, bounds, context, results)

    def pull(
        self, context: Context, results: list[Result], count: int, start: tuple[Share, Mark] | None
    ) -> tuple[int, Mark] | None:
        stream = stream_in(self._maker.root)
        assert stream is not None
        if start is not None:
            share = start[0]
            stream.become_worker(context.worker, count, key(self._seed, share.epoch, share.number) >> 1)
            self._strand, self._epoch = Strand(stream, *start), share.epoch
        context.meter.enter("read", stream)
        if (pulled := self._strand.pull()) is None:
            return None
        context.epoch, context.given = self._epoch, pulled.given
        self._maker.run(pulled.numbers, [0, len(pulled.numbers)], context, results)
        return len(pulled.numbers), pulled.mark
