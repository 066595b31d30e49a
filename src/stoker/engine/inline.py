"""Running a producer's tasks in the caller's thread, each when it is needed."""

import threading
from time import monotonic

from stoker.engine import stalls
from stoker.engine.tasks import Producer, Task


class Inline:
    """Has the methods of `Threads`. With `watched`, a thread that does no work logs long stalls."""

    def __init__(self, watched: bool) -> None:
        self._watched = watched
        self._producer: Producer | None = None
        self._current: tuple[Task, float] | None = None
        self._watcher: tuple[threading.Thread, threading.Event] | None = None

    def start(self, producer: Producer) -> None:
        self._producer = producer

    def take(self, timeout: float | None) -> Task:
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
            task = self._producer.next_task(0)
            assert task is not None
            self._current = task, began
            try:
                task.run()
            finally:
                task.done, self._current = True, None
            if isinstance(task.error, KeyboardInterrupt | SystemExit):
                raise task.error
            if task.batches:
                return task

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
