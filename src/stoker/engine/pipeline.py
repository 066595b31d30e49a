"""The consumer's side of the engine: it takes batches from the runner, and moves a cursor past them."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Literal, Protocol

from stoker.engine.buffers import Pool
from stoker.engine.builder import BadRow, Result
from stoker.engine.epoch_jobs import EpochJobs
from stoker.engine.executors import Executor
from stoker.engine.failures import release
from stoker.engine.jobs import BatchJob, Mark, Workshop
from stoker.engine.options import OnCluster, Options
from stoker.engine.planner import Planner
from stoker.engine.stats import Stats
from stoker.engine.window import Window
from stoker.order.cursor import Cursor
from stoker.order.schedule import Schedule
from stoker.runner.cpus import usable_cpus
from stoker.runner.job import Job
from stoker.runner.pace import JOB_SECONDS, Pace
from stoker.runner.runner import FORKED, Runner
from stoker.support.meter import STAGES, Meter
from stoker.views.request import Context, Turns
from stoker.views.view import View

log = logging.getLogger("stoker")

_LEAST_IDLE_BYTES = 16 << 20
# A loader that is closed right after its loop should find no new work to wait for.
_CLOSING_SECONDS = 0.02
# Any loop mostly waits for its first batches.
_WARM_UP = 32
# Code that uses less than this is waiting for something, and code that uses more is not held back by the GIL.
_ONE_CORE = 0.3, 1.3
# A job must be long enough to repay visiting each source, and starting a task on a cluster.
_SECONDS_A_SOURCE, _MOST_JOB_SECONDS = 0.0005, 0.25
# Stands for the batch of an epoch's end, when that turns out to have none.
NOTHING = object()
_NO_MORE: Iterator[Any] = iter(())


class EpochEnded(Exception):
    """An epoch has ended with no batch, as a stream's may."""


def too_many(row: BadRow, limit: int) -> BaseException:
    """Return the error of the first bad row that may not be skipped."""
    row.error.add_note(f"{row.where} is one bad row more than skip_errors={limit} allows in an epoch")
    return row.error


class LoopJobs(Protocol):
    horizon: int

    def next_job(self, ahead: int) -> Job | None: ...
    def stop(self) -> None: ...


class _PutBack:
    """An iterator with one result in front, which does not grow however often that is taken and put back."""

    def __init__(self, result: Result, rest: Iterator[Result]) -> None:
        self._front = [result]
        self._rest: Iterator[Result] = rest._rest if isinstance(rest, _PutBack) else rest

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        return self._front.pop() if self._front else next(self._rest)


class Pipeline:
    """Owns the runner and the buffers. It holds no reference to its loader, which closes it when dropped."""

    def __init__(self, options: Options, planner: Planner, cursor: Cursor) -> None:
        self._options, self.planner, self._cursor = options, planner, cursor
        builder = options.builder
        usual = max(usable_cpus(), *(view.least_threads for view in builder.root.walk()))
        threads = int(options.timeout is not None) if options.is_confined else options.threads or usual
        self._runner = self._new_runner(threads)
        self._pool, self._window_pool = Pool(max(options.prefetch.size // 2, _LEAST_IDLE_BYTES)), Pool(None)
        self._arrive = builder.delivery.arrive if builder.delivery.travels else None
        # It is called whenever the pipeline is about to wait for a job.
        self.before_waiting: Callable[[], None] | None = None
        self._schedule: Schedule | None = None
        self._end: int | None = None
        self._workshop: Workshop | None = None
        self._persistent: dict[View, Window] = {}
        self._jobs: LoopJobs | None = None
        self._abandoned, self._closed = threading.Event(), False
        # Of the job whose batches are being delivered.
        self._results: Iterator[Result] = _NO_MORE
        self._marks: Iterator[Mark] = _NO_MORE
        self._cuts: tuple[tuple[int, int], ...] = ()
        self._job_meter = Meter()
        self._error: BaseException | None = None  # due after its results
        self._timed_out = False
        self._meter = Meter()
        self._rows = self._batches = self._bytes = self._skipped = self._skipped_in_epoch = 0
        self._waited = self._elapsed = self._clock = 0.0

    def _new_runner(self, threads: int) -> Runner:
        options, builder = self._options, self._options.builder
        return Runner(
            threads,
            timeout=options.timeout,
            persistent=options.is_confined and builder.has_object,
            # Any process that a thread starts would inherit its priority.
            low_priority=isinstance(options.workers, int | None) and not builder.user_stages,
            watched=options.workers is None,
        )

    @property
    def forked(self) -> bool:
        return self._runner.forked

    def begin(self, schedule: Schedule, end: int | None) -> None:
        """Start a loop that runs from the cursor up to the epoch `end`."""
        if schedule != self._schedule:
            self.stop()
            self._persistent = {}
        self._schedule, self._end, self._clock = schedule, end, perf_counter()

    def start(self) -> None:
        """Start on the loop's batches before any is asked for."""
        self._prepare()
        self._runner.rest()

    def next(self) -> Any:
        """Return the next batch, and move the cursor past it."""
        began = perf_counter()
        try:
            batch, size, bad_rows = next(self._results, None) or self._from_next_job()
            rows, position = next(self._marks)
            if bad_rows:
                self._skip(bad_rows)
                rows -= len(bad_rows)
        except BaseException as error:
            self._waited += perf_counter() - began
            self._fail(error)
            raise
        cursor = self._cursor
        cursor.taken += 1
        if position is None:
            cursor.start_epoch(cursor.epoch + 1)
            self._skipped_in_epoch = 0
        else:
            cursor.row, cursor.cuts = position, self._cuts
        now = perf_counter()
        self._waited += now - began
        self._elapsed += now - self._clock
        self._clock = now
        self._rows += rows
        self._bytes += size
        self._batches += 1
        return batch if self._arrive is None else self._arrive(batch)

    def peek(self) -> Any:
        """Return a copy of the next batch, which stays where it is."""
        batch = self._front()[0]
        return deepcopy(batch if self._arrive is None else self._arrive(batch))

    def _front(self) -> Result:
        """Return the next result, and leave it in place."""
        began = perf_counter()
        try:
            result = next(self._results, None) or self._from_next_job()
            if self._skipped_in_epoch + len(result[2]) > self._options.skip_errors:
                self._skip(result[2])
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._waited += perf_counter() - began
        self._results = _PutBack(result, self._results)
        return result

    def _from_next_job(self) -> Result:
        while True:
            if self._error is not None:
                raise self._error
            if self.before_waiting is not None:
                self.before_waiting()
            self._prepare()
            try:
                job = self._runner.take()
            except TimeoutError:
                self._timed_out = True
                raise
            self._meter.add(self._job_meter)
            self._receive(job)
            self._job_meter, self._error, job.error = job.meter, job.error, None
            # This frame is about to be in the error's traceback, and the job leads to its windows.
            del job
            if result := next(self._results, None):
                return result

    def _receive(self, job: Job) -> None:
        if isinstance(job, BatchJob):
            self._results, self._marks, self._cuts, job.results = job.results, job.marks, job.start.cuts, _NO_MORE
            self._meter.add(job.inherited)

    def _fail(self, error: BaseException) -> None:
        """Drop all work after an error, so that asking again starts afresh from the cursor."""
        # After the runner's own timeout the work goes on, so that asking again waits for the same batch.
        timed_out, self._timed_out = self._timed_out, False
        if not timed_out:
            self._job_meter.rest()
            self._abandon()
            release(error)
        if isinstance(error, StopIteration):
            raise RuntimeError("the dataset's code raised StopIteration, which would have ended the loop") from error

    def _prepare(self) -> None:
        if self._closed:
            raise RuntimeError("the loader was closed during its loop, by another thread or at exit")
        if self.forked:
            raise RuntimeError(FORKED)
        options, cursor = self._options, self._cursor
        if self._jobs is None or not cursor.row:
            for leaf in options.leaves:
                leaf.check_unchanged()
        if self._jobs is None:
            assert self._schedule is not None
            self._workshop = self._workshop or self._new_workshop(options)
            self._jobs = self._new_jobs(self._workshop, self._schedule)
            self._runner.start(self._jobs)
        last = self._end - 1 if self._stays_in_loop and self._end is not None else cursor.epoch + 1
        self._jobs.horizon = min(last, cursor.epoch + 1)

    @property
    def _stays_in_loop(self) -> bool:
        """Whether to leave alone the epoch after the loop's last, which may never be asked for."""
        mostly_waits = self._batches > _WARM_UP and 2 * self._waited > self._elapsed
        return self._options.builder.has_object or self._options.is_scan or mostly_waits

    def _new_jobs(self, workshop: Workshop, schedule: Schedule) -> LoopJobs:
        plan = partial(self.planner.plan, schedule)
        return EpochJobs(workshop, plan, self._cursor.position, self._persistent, self._runner.threads > 0)

    def _new_workshop(self, options: Options) -> Workshop:
        builder = options.builder
        context = Context(
            options.seed,
            allocate=builder.delivery.allocator(self._pool.allocate),
            turns=Turns() if options.workers is None else None,
            stopped=self._abandoned.is_set,
            explains=not options.skip_errors,
            skip_errors=options.skip_errors,
        )
        seconds = min(JOB_SECONDS + _SECONDS_A_SOURCE * (builder.leaves - 1), _MOST_JOB_SECONDS)
        if isinstance(options.workers, OnCluster):
            seconds = _MOST_JOB_SECONDS
        pace = Pace(options.prefetch, self._runner.threads, options.threads or 0, seconds)
        return Workshop(builder, self._new_executor(options), context, pace, self._finish_in())

    def _new_executor(self, options: Options) -> Executor:
        pools = self._window_pool, self._pool
        if isinstance(options.workers, OnCluster):
            from stoker.engine.ray_executor import RayExecutor

            return RayExecutor(*pools, options, options.workers.task_options)
        if options.processes:
            from stoker.engine.process_executor import ProcessExecutor

            return ProcessExecutor(*pools, options)
        return Executor(*pools, options.skip_errors)

    def _finish_in(self) -> Literal["worker", "loop", "cheaper"]:
        """Choose the thread that calls the user's functions and makes the framework's arrays."""
        options, builder = self._options, self._options.builder
        if not self._runner.threads:
            return "loop"
        if isinstance(options.workers, OnCluster) or options.processes or not builder.delivery.is_cheap:
            return "worker"
        if not builder.is_lazy:
            return "loop"
        if options.workers is not None or options.timeout is not None or not builder.user_stages:
            return "worker"
        # A scan calls the user's functions in the rows' order. Looking for bad rows is no work for the loop.
        return "loop" if options.is_scan else "worker" if options.skip_errors else "cheaper"

    def _skip(self, rows: Sequence[BadRow]) -> None:
        allowed = self._options.skip_errors - self._skipped_in_epoch
        if len(rows) > allowed:
            raise too_many(rows[allowed], self._options.skip_errors)
        for where, error in rows:
            log.warning("skipped %s: %s: %s", where, type(error).__name__, error)
            release(error)
        self._skipped += len(rows)
        self._skipped_in_epoch += len(rows)

    def leave(self, keep: bool) -> None:
        """End a loop. With `keep`, the next one starts where this one ended, so what has been made ahead is kept."""
        self._elapsed += perf_counter() - self._clock
        self._clock = perf_counter()
        if keep and self._jobs is not None and self._keeps_ahead:
            held_back = self._jobs.horizon < self._cursor.epoch
            self._jobs.horizon = max(self._jobs.horizon, self._cursor.epoch)
            self._runner.rest(_CLOSING_SECONDS * held_back)
        else:
            self.stop()

    @property
    def _keeps_ahead(self) -> bool:
        return not self._options.builder.has_object

    def moved(self) -> None:
        """Drop what has been made, since the cursor has jumped."""
        self.stop()
        self._skipped_in_epoch = 0

    def stop(self) -> None:
        self._drop()
        self._runner.stop(wait=self._options.builder.has_object)

    def _abandon(self) -> None:
        if self.forked:
            return
        self._drop()
        self._abandoned.set()
        self._abandoned, self._persistent = threading.Event(), {}
        workshop, self._workshop = self._workshop, None
        end_threads = self._runner.close if self._closed else self._runner.reset
        self._runner.stop()
        if workshop is None:
            end_threads()
        else:
            workshop.executor.close(then=end_threads)

    def _drop(self) -> None:
        if self._jobs is not None and not self.forked:
            self._jobs.stop()
        self._jobs, self._results, self._marks, self._error = None, _NO_MORE, _NO_MORE, None

    def pause(self) -> None:
        self._runner.pause()

    def resume(self) -> None:
        self._runner.resume()

    def close(self) -> None:
        self._closed = True
        if not self.forked:
            self._abandon()
            self._options.builder.delivery.close()
            self._pool.close()
            self._window_pool.close()

    def stats(self) -> Stats:
        meter, options = Meter(), self._options
        meter.add(self._meter)
        meter.add(self._job_meter)
        stats = Stats(
            rows=self._rows,
            batches=self._batches,
            bytes=self._bytes,
            elapsed_seconds=max(self._elapsed, self._waited),
            wait_seconds=self._waited,
            stage_seconds={stage: meter.seconds.get(stage, 0.0) for stage in STAGES},
            decoded_bytes=round(meter.decoded),
            needed_bytes=round(meter.needed),
            padding=meter.padding / meter.cells if meter.cells else 0.0,
            skipped_rows=self._skipped,
            _advice=options.advice(),
        )
        cores = meter.cpu / (stats.elapsed_seconds or 1)
        on_one_core = isinstance(options.workers, int | None) and _ONE_CORE[0] < cores < _ONE_CORE[1]
        return replace(stats, gil_bound=on_one_core and stats.bottleneck in options.builder.user_stages)


class OpenEndedPipeline(Pipeline, ABC):
    """For epochs whose end is known only when it comes."""

    @property
    def _keeps_ahead(self) -> bool:
        """To get back to where it is could mean reading a stream again from its start."""
        return True

    def peek(self) -> Any:
        self._pass_an_end()
        return super().peek()

    def _pass_an_end(self) -> None:
        """Raise `EpochEnded` if the epoch turns out to have no more batches."""
        if self._front()[0] is NOTHING:
            self._pass_nothing()
            raise EpochEnded

    @abstractmethod
    def _pass_nothing(self) -> None:
        """Move the cursor past a result that is no batch."""
