"""The consumer's side of a loader: it takes batches from the engine, and moves the cursor past them."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from stoker.engine.buffers import Pool
from stoker.engine.builder import BadRow
from stoker.engine.epoch_jobs import Feed, Supplies
from stoker.engine.failures import release
from stoker.engine.jobs import Batches, Helpers, Made
from stoker.engine.options import OnCluster, Options
from stoker.engine.planner import Planner
from stoker.engine.stats import Stats
from stoker.engine.window import Window
from stoker.loader.roll_call import RollCall
from stoker.order.cursor import Cursor
from stoker.order.schedule import Schedule
from stoker.order.spans import Spans
from stoker.runner.cpus import usable_cpus
from stoker.runner.inline import Inline
from stoker.runner.job import Job
from stoker.runner.pace import Pace, Prefetch
from stoker.runner.threads import Threads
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


class EpochEnded(Exception):
    """With no batch, as a stream's may."""


class Pipeline:
    """Owns the threads and the buffers, and holds no reference to the loader, which closes it when dropped."""

    def __init__(self, options: Options, cursor: Cursor) -> None:
        self._options, self._cursor = options, cursor
        self._schedule: Schedule | None = None
        self._feed: Feed | None = None
        self._made: deque[Made] = deque()
        self._cuts: tuple[tuple[int, int], ...] = ()  # of the batches in `_made`
        self._error: BaseException | None = None  # due after them
        self._end: int | None = None
        self._closed = False
        self.roll_call: RollCall | None = None
        self._meter = Meter()
        self._arrive = options.builder.delivery.arrive if options.builder.delivery.travels else None
        self._rows = self._batches = self._bytes = self._skipped = self._skipped_in_epoch = 0
        self._waited = self._elapsed = self._clock = 0.0
        self._equip()

    def _equip(self) -> None:
        options, builder = self._options, self._options.builder
        # Unless the user says that their object is thread-safe, it stays in one thread.
        confined = options.workers == 0 or (options.workers is None and builder.has_object)
        threads = int(options.timeout is not None) if confined else options.threads or usable_cpus()
        # Any process that a thread starts would inherit its manners.
        low_priority = isinstance(options.workers, int | None) and not builder.user_stages
        self._engine = (
            Threads(threads, persistent=confined and builder.has_object, low_priority=low_priority)
            if threads
            else Inline(watched=options.workers is None)
        )
        self._pool, self._window_pool = Pool(max(options.prefetch.size // 2, _LEAST_IDLE_BYTES)), Pool(None)
        self.planner = self._new_planner()
        self._threads, self._pid = threads, os.getpid()
        self._supplies: Supplies | None = None
        self._remote: Helpers | None = None
        self._abandoned = threading.Event()

    def _new_planner(self) -> Planner:
        if self._options.builder.fitting is None:
            return Planner(self._options)
        from stoker.engine.group_planner import GroupPlanner

        return GroupPlanner(self._options)

    def _new_feed(self, supplies: Supplies, schedule: Schedule) -> Feed:
        return Feed(supplies, self._cursor.position)

    def _receive(self, job: Job) -> None:
        if isinstance(job, Batches):
            self._made, self._cuts = job.made, job.start.cuts
            self._meter.add(job.inherited)

    def _own(self) -> None:
        """A forked child has none of the threads, and may have locks that will never be released."""
        if self._pid != os.getpid():
            self._feed, self._made, self._error, self.roll_call = None, deque(), None, None
            self._equip()

    def begin(self, schedule: Schedule, end: int | None) -> None:
        """Starts a loop from the cursor to the epoch `end`."""
        if schedule != self._schedule:
            self.stop()
            self._supplies = None
        self._schedule, self._end, self._clock = schedule, end, perf_counter()

    def start(self) -> None:
        """Starts on the loop's batches before any is asked for."""
        self._prepare()
        self._engine.rest()

    def next(self) -> Any:
        batch, rows, size, position, bad_rows = (self._made or self._refill()).popleft()
        if bad_rows:
            self._skip(bad_rows)
        cursor = self._cursor
        cursor.taken += 1
        if position is None:
            cursor.start_epoch(cursor.epoch + 1)
            self._skipped_in_epoch = 0
        else:
            cursor.row, cursor.cuts = position, self._cuts
        now = perf_counter()
        self._elapsed += now - self._clock
        self._clock = now
        self._rows += rows
        self._bytes += size
        self._batches += 1
        return batch if self._arrive is None else self._arrive(batch)

    def peek(self) -> Any:
        """Return a copy of the next batch, which stays where it is."""
        batch, *_, bad_rows = (self._made or self._refill())[0]
        if self._skipped_in_epoch + len(bad_rows) > self._options.skip_errors:
            self._skip(bad_rows)
        return deepcopy(batch if self._arrive is None else self._arrive(batch))

    def _refill(self) -> deque[Made]:
        if self.roll_call is not None:
            self.roll_call.check_if_due()
        began, timed_out = perf_counter(), False
        try:
            while not self._made:
                if self._error is not None:
                    raise self._error
                self._prepare()
                timed_out = True
                job = self._engine.take(self._options.timeout)
                timed_out, self._error = False, job.error
                self._meter.add(job.meter)
                self._receive(job)
                # This frame is about to be in the error's traceback, and the job leads back to the error.
                job.error = None
                del job
        except BaseException as error:
            # After a timeout the work goes on, so that asking again waits for the same batch.
            if not (timed_out and isinstance(error, TimeoutError)):
                self._abandon()
                release(error)
            if isinstance(error, StopIteration):
                raise RuntimeError(
                    "the dataset's code raised StopIteration, which would have ended the loop"
                ) from error
            raise
        finally:
            self._waited += perf_counter() - began
        return self._made

    def _prepare(self) -> None:
        if self._closed:
            raise RuntimeError("the loader was closed during its loop, by another thread or at exit")
        self._own()
        options, cursor = self._options, self._cursor
        if self._feed is None or not cursor.row:
            for source in options.builtins:
                source.check()
        if self._feed is None:
            self._supplies = self._supplies or self._new_supplies()
            assert self._schedule is not None
            self._feed = self._new_feed(self._supplies, self._schedule)
            self._engine.start(self._feed)
        # A loop that mostly waits leaves no time to spare for an epoch that may never be asked for.
        stays_in_loop = options.builder.has_object or (self._batches > _WARM_UP and 2 * self._waited > self._elapsed)
        last = self._end - 1 if stays_in_loop and self._end is not None else cursor.epoch + 1
        self._feed.horizon = min(last, cursor.epoch + 1)

    def _new_supplies(self) -> Supplies:
        options, threads = self._options, self._threads
        assert self._schedule is not None
        turns = Turns() if options.workers is None else None
        allocate = options.builder.delivery.allocator(self._pool.allocate)
        skip_errors = options.skip_errors
        context = Context(
            options.seed, allocate=allocate, turns=turns, explains=not skip_errors, skip_errors=skip_errors
        )
        context.stopped = self._abandoned.is_set
        self._remote = self._remote or _start_helpers(options)
        window = getattr(self._remote, "window", partial(_window, self._window_pool, self._pool))
        # Inline, the user's code is called for each batch only when that batch is wanted.
        prefetch = options.prefetch if threads or options.builder.reads_many else Prefetch(count=1)
        pace = Pace(prefetch, threads, options.threads or 0, distant=isinstance(options.workers, OnCluster))
        plan = partial(self.planner.plan, self._schedule)
        return Supplies(options.builder, plan, context, pace, threads > 0, window, self._remote)

    def _skip(self, rows: Sequence[BadRow]) -> None:
        allowed = self._options.skip_errors - self._skipped_in_epoch
        if len(rows) > allowed:
            where, error = rows[allowed]
            error.add_note(
                f"{where} is one bad row more than skip_errors={self._options.skip_errors} allows in an epoch"
            )
            self._made, self._error = deque(), error
            self._refill()
        for where, error in rows:
            log.warning("skipped %s: %s: %s", where, type(error).__name__, error)
            release(error)
        self._skipped += len(rows)
        self._skipped_in_epoch += len(rows)

    def leave(self, keep: bool) -> None:
        """Ends a loop. With `keep`, the next one starts where this one ended, so what is made ahead is kept."""
        self._own()
        self._elapsed += perf_counter() - self._clock
        self._clock = perf_counter()
        if keep and self._feed is not None and self._keeps_ahead:
            held_back = self._feed.horizon < self._cursor.epoch
            self._feed.horizon = max(self._feed.horizon, self._cursor.epoch)
            self._engine.rest(_CLOSING_SECONDS * held_back)
        else:
            self.stop()

    @property
    def _keeps_ahead(self) -> bool:
        return not self._options.builder.has_object

    def moved(self) -> None:
        """The cursor has jumped."""
        self.stop()
        self._skipped_in_epoch = 0

    def stop(self) -> None:
        self._drop()
        self._engine.stop(wait=self._options.builder.has_object)

    def _abandon(self, for_good: bool = False) -> None:
        self._drop()
        self._abandoned.set()
        self._abandoned = threading.Event()
        remote, self._remote, self._supplies = self._remote, None, None
        if remote is None:
            self._engine.dismiss(for_good)
        else:
            self._engine.stop(wait=False)
            remote.close(then=partial(self._engine.dismiss, for_good))

    def _drop(self) -> None:
        self._own()
        if self._feed is not None:
            self._feed.stop()
        self._feed, self._made, self._error = None, deque(), None

    def pause(self, paused: bool) -> None:
        self._own()
        if paused:
            self._engine.pause()
        else:
            self._engine.resume()

    def close(self) -> None:
        self._closed = True
        self._abandon(for_good=True)
        self._options.builder.delivery.close()
        self._pool.close()
        self._window_pool.close()

    def stats(self) -> Stats:
        meter, options = self._meter, self._options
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


def _window(pool: Pool, scratch: Pool, root: View, spans: Spans, dropped: Callable[[], bool]) -> Window:
    return Window(root, spans, pool.allocate, scratch.allocate, dropped)


def _start_helpers(options: Options) -> Helpers | None:
    if isinstance(options.workers, OnCluster):
        from stoker.engine.ray_executor import Cluster

        return Cluster(options, options.workers.job_options)
    if options.processes:
        from stoker.engine.process_executor import Remote

        return Remote(options, options.processes)
    return None
