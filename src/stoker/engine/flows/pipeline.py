"""The pipeline of a flow. One thread makes pools into batches, and takes their chunks from a second runner."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from stoker.delivery.base import Delivery
from stoker.engine.builder import BadRow, BatchBuilder, Result
from stoker.engine.flows.grouping import grouper_for
from stoker.engine.flows.parts import AllParts, ChunkCollator
from stoker.engine.flows.planner import FlowPlace, FlowPlanner
from stoker.engine.flows.pools import Planned, Pools
from stoker.engine.flows.state import begun_chunks
from stoker.engine.flows.supply import Setting, Supplied, Supply
from stoker.engine.jobs import Mark, Workshop, handed_out
from stoker.engine.options import Options
from stoker.engine.pipeline import NOTHING, OpenEndedPipeline, too_many
from stoker.errors import StateError
from stoker.order.cursor import Cursor
from stoker.order.rules import ENDLESS
from stoker.order.schedule import Schedule
from stoker.runner.job import Job
from stoker.runner.runner import Runner
from stoker.support.meter import Meter
from stoker.views.request import Context

_POOLS_AHEAD = 2


class _PoolJob(Job):
    """Makes the batches of one pool. `results`, `marks` and `places` then have an item for each."""

    def __init__(self, jobs: "_PoolJobs") -> None:
        super().__init__(1)
        self._jobs, self.inherited = jobs, Meter()
        self.results: deque[Result] = deque()
        self.marks: list[Mark] = []
        self.places: list[FlowPlace] = []

    def work(self) -> None:
        self._jobs.fill(self)


class _PoolJobs:
    """Pools one after another, from a place up to the epoch `horizon`. Their jobs must run in turn."""

    def __init__(
        self, options: Options, planner: FlowPlanner, cursor: Cursor, setting: Setting, runner: Runner, context: Context
    ) -> None:
        self.horizon, self._options, self._runner, self._stopped = cursor.epoch, options, runner, threading.Event()
        self._context = replace(context, stopped=self._stopped.is_set, skip_errors=0, explains=True)
        place, parts = planner.place_of(cursor.position), planner.parts
        self._resumed: FlowPlace | None = place
        self._position, self._finite = cursor.row, cursor.epochs is not None
        grouper = grouper_for(options.fitting, setting.schedule.batch_size, min(part.chunk_rows for part in parts))
        self._pools = Pools(parts, place.start, grouper, options.fitting, setting.schedule.world_size)
        setting = setting._replace(stopped=self._stopped.is_set)
        self._supply = Supply(parts, [place.start.parts[part.name] for part in parts], setting, runner)
        # In a finite loop, a lone part is not read beyond the epoch.
        self._lone = parts[0].name if self._finite and len(parts) == 1 else None

    def stop(self) -> None:
        self._stopped.set()
        self._supply.stop()
        self._runner.stop()

    def next_job(self, ahead: int) -> Job | None:
        return _PoolJob(self) if ahead < _POOLS_AHEAD and self._pools.state.epoch <= self.horizon else None

    def fill(self, job: _PoolJob) -> None:
        start, resumed, self._resumed = self._pools.state, self._resumed, None
        self._context.check()
        if resumed is not None:
            self._runner.start(self._supply)
        bad_rows: list[BadRow] = []
        try:
            pool = self._pools.next(partial(self._take, job, bad_rows), self._finite, self._options.drop_last)
        finally:
            self._runner.rest()
        first = 0 if resumed is None else _batches_taken(resumed, pool)
        bounds = pool.bounds[first:]
        # The pipeline takes skipped rows off a batch's, and these were never among them.
        rows = [high - low for low, high in pairwise(bounds)] or [0]
        rows[0] += len(bad_rows)
        positions: list[int | None] = [*range(self._position + 1, self._position + 1 + len(rows))]
        if pool.end.epoch > start.epoch:
            positions[-1] = None
        self._position, job.marks = positions[-1] or 0, list(zip(rows, positions, strict=True))
        job.places = [*(FlowPlace(start, first + at, pool.progress) for at in range(1, len(rows))), FlowPlace(pool.end)]
        if len(bounds) == 1:
            job.results.append((NOTHING, 0, ()))
            return
        builder = BatchBuilder(pool.view, self._options.builder.collator, self._options.builder.delivery)
        context = replace(self._context, meter=job.meter)
        for batch, size, _ in builder.run(pool.pieces[bounds[0] :], [bound - bounds[0] for bound in bounds], context):
            job.results.append((batch, size, () if job.results else bad_rows))

    def _take(self, job: _PoolJob, bad_rows: list[BadRow], number: int) -> Supplied:
        last_pass = ENDLESS if self._lone is None else self._pools.state.parts[self._lone].due
        job.meter.enter("queue", "the next rows")
        supplied, limit = self._supply.take(number, last_pass, job.inherited), self._options.skip_errors
        job.meter.enter("collate", "the look-ahead")
        bad_rows += supplied.bad_rows
        if len(bad_rows) > limit:
            raise too_many(bad_rows[limit], limit)
        return supplied


def _batches_taken(place: FlowPlace, pool: Planned) -> int:
    """Return how many batches of a pool came before a resume. Raise if it has not been made again as it was."""
    taken = place.taken
    if taken and (taken >= len(pool.bounds) or begun_chunks(pool.progress.after(taken)) != begun_chunks(place.now)):
        raise StateError("the dataset gives other rows than when the state was saved; its functions must not change")
    return taken


class FlowPipeline(OpenEndedPipeline):
    planner: FlowPlanner

    def __init__(self, options: Options, cursor: Cursor) -> None:
        super().__init__(options, FlowPlanner(options, cursor.epochs is not None), cursor)
        self._chunk_runner = Runner(0 if options.is_confined else self._runner.threads)
        self._runner = self._new_runner(min(self._runner.threads, 1))
        self._places: Iterator[FlowPlace] = iter(())

    def _new_workshop(self, options: Options) -> Workshop:
        builder = BatchBuilder(AllParts(self.planner.parts), ChunkCollator(), Delivery())
        return super()._new_workshop(replace(options, builder=builder))

    def _new_jobs(self, workshop: Workshop, schedule: Schedule) -> _PoolJobs:
        setting = Setting(workshop, schedule, self._chunk_runner.threads, self._persistent, bool)
        context = replace(workshop.context, allocate=self._options.builder.delivery.allocator(self._pool.allocate))
        return _PoolJobs(self._options, self.planner, self._cursor, setting, self._chunk_runner, context)

    @property
    def _stays_in_loop(self) -> bool:
        """The next epoch's rows would run the user's functions, perhaps for nothing."""
        return True

    def _receive(self, job: Job) -> None:
        if isinstance(job, _PoolJob):
            self._results, self._marks, self._places = handed_out(job.results), iter(job.marks), iter(job.places)
            self._meter.add(job.inherited)

    def next(self) -> Any:
        self._pass_an_end()
        batch = super().next()
        self._arrive_at(next(self._places))
        return batch

    def _pass_nothing(self) -> None:
        next(self._results)
        self._cursor.row = next(self._marks)[1] or 0
        self._arrive_at(next(self._places))

    def _arrive_at(self, place: FlowPlace) -> None:
        self._cursor.epoch, self._cursor.strands = place.start.epoch, place

    def _abandon(self) -> None:
        super()._abandon()
        (self._chunk_runner.close if self._closed else self._chunk_runner.reset)()

    def pause(self) -> None:
        super().pause()
        self._chunk_runner.pause()

    def resume(self) -> None:
        self._chunk_runner.resume()
        super().resume()
