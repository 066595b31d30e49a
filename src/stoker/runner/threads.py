"""Worker threads that run jobs ahead, and give them back in order."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic

from stoker.runner import stalls
from stoker.runner.cpus import never_preempt, usable_cpus
from stoker.runner.job import Failed, Job, Jobs
from stoker.support import abandoned_threads

log = logging.getLogger("stoker")

_IDLE_SECONDS = 2.0
_JOIN_SECONDS = 1.0
_PAUSE_SECONDS = 5.0
# A consumer that takes under a millisecond a batch leaves results lying only for want of a core. Workers then step
# aside for a moment, as running further ahead would just fault in more buffers. Those of low priority do so too while
# the next result is late, since its thread may be waiting for their core.
_QUICK_SECONDS, _ASIDE_SECONDS = 0.001, 0.05
# One that takes less than this, on batches smaller than this, lets go of the GIL so briefly that a worker wakes
# hundreds of times before it gets it. Each time costs the consumer a system call, so it waits while workers run.
_HASTY_SECONDS, _SMALL_BYTES = 100e-6, 32 << 10


class _Run:
    """The jobs that have come from one `Jobs`, in order."""

    def __init__(self, jobs: Jobs) -> None:
        self.jobs = jobs
        self.ring: deque[Job] = deque()
        # When the consumer got its latest job and how many batches that had; the least that a batch has taken to make.
        self.taken_at, self.taken, self.least_seconds = -inf, 1, inf
        self.ahead = self.lent = 0  # `lent` are with the consumer, and may not all be delivered yet
        self.asked_at = -1  # the value of `_events` when there was last no job
        self.failed = self.is_small = False


class Threads:
    """Threads start when there is work, and end when there has been none for a while and nobody is iterating.

    With `persistent`, they stay until `close`, for objects that belong to the thread that first used them.
    With `low_priority`, one that wakes takes no core from a running thread, which suits those that do not mostly wait.
    """

    def __init__(self, count: int, persistent: bool, in_order: bool = True, low_priority: bool = False) -> None:
        self._count, self._persistent, self._in_order, self._low_priority = count, persistent, in_order, low_priority
        self._cores = min(count, usable_cpus())
        # Reentrant, as the collector may close a loader from inside any thread.
        self._lock = threading.RLock()
        self._work, self._finished = threading.Condition(self._lock), threading.Condition(self._lock)
        self._threads: set[threading.Thread] = set()
        self._running: dict[threading.Thread, Job | None] = {}  # None while it asks for a job
        self._run: _Run | None = None
        self._offers: deque[Callable[[], None]] = deque(maxlen=count)
        self._events = self._idle = 0
        self._not_before = self._aside_until = 0.0
        self._producing = self._paused = self._attended = False

    def start(self, jobs: Jobs) -> None:
        with self._lock:
            self._run = _Run(jobs)

    def take(self, timeout: float | None) -> Job:
        """Return the next job that makes batches, once it has ended. The one before it counts as delivered."""
        began = monotonic()
        with self._lock:
            run = self._run
            assert run is not None
            run.ahead, run.lent = run.ahead - run.lent, 0
            self._attended, self._not_before = True, 0.0
            spent = (began - run.taken_at) / run.taken
            is_hasty = run.is_small and run.least_seconds < spent < _HASTY_SECONDS
            # A hasty consumer waits for the workers, so they sleep on until there is a job for each of them.
            lets_sleep = is_hasty and len(run.ring) > 2 and run.ring[0].done
            if not lets_sleep:
                self._wake()
                self._await_next(run, began, timeout)
            job = run.ring.popleft()
            run.ahead, run.lent = run.ahead - 1, job.batches - 1
            if spent < _QUICK_SECONDS:
                self._aside_until = monotonic() + (_IDLE_SECONDS if is_hasty else _ASIDE_SECONDS)
            if not lets_sleep:
                self._wake()
                if is_hasty:
                    self._finished.wait_for(self._is_quiet, spent * job.batches)
            run.taken_at, run.taken = monotonic(), job.batches
            run.is_small = 0 < job.meter.held < _SMALL_BYTES * job.batches
            return job

    def _await_next(self, run: _Run, began: float, timeout: float | None) -> None:
        patience = stalls.FIRST_WARNING_SECONDS
        while not (run.ring and run.ring[0].done):
            if run is not self._run:
                raise RuntimeError("the loader was closed, or moved by another thread, while a batch was awaited")
            waited = monotonic() - began
            if timeout is not None and waited >= timeout:
                self._attended = False
                raise TimeoutError(f"no batch came within timeout={timeout:g} s: {self._activity(run)}")
            if timeout is None and waited >= patience:
                stalls.report(waited, self._activity(run))
                patience *= stalls.BACKOFF
            self._finished.wait(min((patience if timeout is None else timeout) - waited, 3600))

    def _is_quiet(self) -> bool:
        return not self._running and (not self._wanted() or self._delay() > 0)

    def nudge(self) -> None:
        """Ask again for jobs, as there may be more now."""
        with self._lock:
            self._wake()

    def rest(self, delay: float = 0) -> None:
        """Note that nobody is iterating. What has been made ahead is kept, and more is made after `delay` seconds."""
        with self._lock:
            self._attended, self._not_before = False, monotonic() + delay
            self._wake()

    def stop(self, wait: bool) -> None:
        """Drop the jobs and their results."""
        with self._lock:
            self._run, self._attended = None, False
            self._finished.notify_all()
            if wait:
                self._await_quiet(_JOIN_SECONDS)

    def pause(self) -> None:
        with self._lock:
            self._paused = True
            if not self._await_quiet(_PAUSE_SECONDS):
                log.warning("paused, but %s", stalls.describe(self._running.values()))

    def resume(self) -> None:
        with self._lock:
            self._paused = False
            self._wake()

    def dismiss(self, for_good: bool) -> None:
        """Stop, and end the threads. One that is stuck is logged and left."""
        with self._lock:
            self.stop(wait=False)
            if self._persistent and not for_good:
                return
            leaving, self._threads = self._threads - {threading.current_thread()}, set()
            self._work.notify_all()
        deadline = monotonic() + _JOIN_SECONDS
        for thread in leaving:
            thread.join(max(deadline - monotonic(), 0))
        if stuck := {thread: self._running.get(thread) for thread in leaving if thread.is_alive()}:
            abandoned_threads.threads.update(stuck)
            log.warning("leaving %d thread(s) behind: %s", len(stuck), stalls.describe(stuck.values()))

    def _await_quiet(self, seconds: float) -> bool:
        me = threading.current_thread()
        return me in self._running or self._finished.wait_for(lambda: not self._running, seconds)

    def _activity(self, run: _Run) -> str:
        if self._paused and not self._running:
            return "the loader is paused; call resume()"
        awaited = [job for job in self._running.values() if run.ring and job is run.ring[0]]
        return stalls.describe(awaited or self._running.values())

    def _wake(self) -> None:
        """Wake a thread. Something has changed, so there may be a job now."""
        self._events += 1
        if not (self._paused or self._producing):
            self._rouse()

    def _rouse(self) -> None:
        if self._run is None:
            return
        if self._idle:
            self._work.notify()
        elif len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, name="stoker-worker", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # The system allows no more. Those that there are do the work, and a worker must not drop its job.
                if not self._threads and threading.current_thread() not in self._running:
                    raise
            else:
                self._threads.add(thread)

    def _serve(self) -> None:
        me = threading.current_thread()
        if self._low_priority:
            never_preempt()
        with self._lock:
            while me in self._threads:
                delay = self._delay()
                if delay > 0 or not (self._step(me) or self._help()):
                    self._idle += 1
                    woken = self._work.wait(delay if delay > 0 else None if self._persistent else _IDLE_SECONDS)
                    self._idle -= 1
                    if not woken and not self._attended and not self._wanted():
                        self._threads.discard(me)
            # A thread that was left behind may have been the one that held the others up.
            self._events += 1
            self._work.notify()
            if self._attended and not self._threads:
                self._wake()

    def _offer(self, work: Callable[[], None], threads: int) -> None:
        """Ask idle threads to call a function. More threads than cores would copy more slowly."""
        with self._lock:
            if (spare := self._cores - sum(job is not None for job in self._running.values())) > 0:
                self._offers.extend([work] * min(threads, spare))
                self._rouse()

    def _help(self) -> bool:
        """Join in a job that another thread runs. Return False if none has asked."""
        if not self._offers:
            return False
        work = self._offers.popleft()
        if self._offers:
            self._rouse()
        self._lock.release()
        work()
        self._lock.acquire()
        return True

    def _delay(self) -> float:
        run = self._run
        in_the_way = run is not None and len(run.ring) > self._count and (self._low_priority or run.ring[0].done)
        return max(self._not_before, self._aside_until * in_the_way) - monotonic()

    def _wanted(self) -> bool:
        run = self._run
        return not (run is None or run.failed or run.asked_at == self._events or self._paused or self._producing)

    def _step(self, me: threading.Thread) -> bool:
        """Get one job and run it, with the lock released for both. Return False if there is nothing to ask for."""
        run = self._run
        if run is None or not self._wanted():
            return False
        events, ahead, self._producing, self._running[me] = self._events, run.ahead, True, None
        self._lock.release()
        try:
            job = run.jobs.next_job(ahead)
        except BaseException as error:
            job = Failed(error)
        self._lock.acquire()
        self._producing = False
        if job is None:
            run.asked_at = events
        else:
            if job.batches:
                run.ring.append(job)
                run.ahead += job.batches
            run.failed |= job.error is not None
            self._running[me], job.offer = job, self._offer
            self._wake()
            self._lock.release()
            began = monotonic()
            job.run()
            self._lock.acquire()
            job.done = True
            if job.batches:
                run.least_seconds = min((monotonic() - began) / job.batches, 1.05 * run.least_seconds)
            if not self._in_order and job in run.ring:
                run.ring = deque(sorted(run.ring, key=lambda other: not other.done))
            run.failed |= bool(job.batches) and job.error is not None
            self._events += 1
        del self._running[me]
        if not self._running or (job is not None and run.ring and run.ring[0].done):
            self._finished.notify_all()
        return True
