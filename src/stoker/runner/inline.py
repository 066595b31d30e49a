"""Running a producer's jobs in the caller's thread, each when it is needed."""

import threading
from time import monotonic

from stoker.runner import stalls
from stoker.runner.job import Job, Jobs


class Inline:
    """Has the methods of `Threads`. With `watched`, a thread that does no work logs long stalls."""

    def __init__(self, watched: bool) -> None:
        self._watched = watched
        self._producer: Jobs | None = None
        self._current: tuple[Job, float] | None = None
        self._watcher: tuple[threading.Thread, threading.Event] | None = None

    def start(self, producer: Jobs) -> None:
        self._producer = producer

    def take(self, timeout: float | None) -> Job:
        assert self._producer is not None
        if self._watched and self._watcher is None:
            leave = threading.Event()
            self._watcher = (
                threading.Thread(target=self._watch, args=[leave], name="stoker-watch", daemon=True),
                leave,
            )
            self._watcher[0].start()
        began = monotonic()
        while True:
            job = self._producer.next_job(0)
            assert job is not None
            self._current = job, began
            try:
                job.run()
            finally:
                job.done, self._current = True, None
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
        self._producer = None
        self.rest()

    def dismiss(self, for_good: bool) -> None:
        self.stop(wait=False)

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def _watch(self, leave: threading.Event) -> None:
        warned = 0.0
        while not leave.wait(stalls.FIRST_WARNING_SECONDS / 10):
            warned = self._look(warned)

    def _look(self, warned: float) -> float:
        """Takes and returns how long the current wait had lasted when it was last reported."""
        current = self._current
        waited = 0.0 if current is None else monotonic() - current[1]
        if current is None or waited < stalls.FIRST_WARNING_SECONDS:
            return 0.0
        if warned <= waited < warned * stalls.BACKOFF:
            return warned
        stalls.report(waited, stalls.describe([current[0]]))
        return waited
