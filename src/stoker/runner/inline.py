"""Running jobs in the caller's thread, each when it is needed."""

import threading

from stoker.runner import stalls
from stoker.runner.job import Job, Jobs


class Inline:
    """Has the methods of `Threads`. With `watched`, a thread that does no work logs long stalls."""

    def __init__(self, watched: bool) -> None:
        self._watched = watched
        self._jobs: Jobs | None = None
        self._latest: Job | None = None  # it may still be making batches as they are asked for
        self._watcher: tuple[threading.Thread, threading.Event] | None = None

    def start(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def take(self, timeout: float | None) -> Job:
        assert self._jobs is not None
        if self._watched and self._watcher is None:
            leave = threading.Event()
            thread = threading.Thread(target=self._watch, args=[leave], name="stoker-watch", daemon=True)
            thread.start()
            self._watcher = thread, leave
        while True:
            job = self._latest = self._jobs.next_job(0)
            assert job is not None
            try:
                job.run()
            finally:
                job.done = True
            if isinstance(job.error, KeyboardInterrupt | SystemExit):
                raise job.error
            if job.batches:
                return job

    def rest(self, delay: float = 0) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher[1].set()
            if watcher[0] is not threading.current_thread():
                watcher[0].join(1)

    def stop(self, wait: bool) -> None:
        self._jobs = self._latest = None
        self.rest()

    def dismiss(self, for_good: bool) -> None:
        self.stop(wait=False)

    def nudge(self) -> None:
        """Do nothing, since nothing runs ahead."""

    pause = resume = nudge

    def _watch(self, leave: threading.Event) -> None:
        warned = 0.0
        while not leave.wait(stalls.FIRST_WARNING_SECONDS / 10):
            warned = self._look(warned)

    def _look(self, warned: float) -> float:
        """Take and return how long the current wait had lasted when it was last reported."""
        job = self._latest
        waited = 0.0 if job is None else job.meter.busy_seconds
        if waited < stalls.FIRST_WARNING_SECONDS:
            return 0.0
        if warned <= waited < warned * stalls.BACKOFF:
            return warned
        stalls.report(waited, stalls.describe([job]))
        return waited
