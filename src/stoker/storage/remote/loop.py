"""One thread that keeps every request of the process in flight, and ends when there is none."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from stoker.storage.remote.library import abandon
from stoker.storage.remote.reading import Abandoned, current

T = TypeVar("T")

IN_FLIGHT = 64
THREAD_NAME = "stoker-requests"
_TICK_SECONDS = 0.05
_JOIN_SECONDS = 1.0


class _Loop:
    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self.turns = asyncio.Semaphore(IN_FLIGHT)
        self.active: set[Future[Any]] = set()
        self.thread: threading.Thread | None = None
        self._used = False
        self._lock = threading.RLock()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self.thread is None:
                self._start(work)
            future = asyncio.run_coroutine_threadsafe(work, self.events)
            self.active.add(future)
            future.add_done_callback(self.active.discard)
            self._used = True
        return future

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        self.thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        try:
            self.thread.start()
        except RuntimeError:  # the system allows no more threads, and may for the next request
            self.thread = None
            work.close()
            raise

    def _serve(self) -> None:
        # asyncio looks up host names in threads, which must end with this one.
        self.events.set_default_executor(lookups := ThreadPoolExecutor(thread_name_prefix="stoker-names"))
        while True:
            self.events.call_later(_TICK_SECONDS, self.events.stop)
            self.events.run_forever()
            with self._lock:
                if not (self._used or self.active):
                    lookups.shutdown(wait=False)
                    self.thread = None
                    return
                self._used = bool(self.active)


_loops: dict[int, _Loop] = {}
_exiting = False


def _own() -> _Loop:
    if (loop := _loops.get(os.getpid())) is None:
        made = _Loop()
        if (loop := _loops.setdefault(os.getpid(), made)) is not made:
            made.events.close()
    return loop


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    if _exiting and threading.current_thread().daemon:
        work.close()
        raise Abandoned
    return _own().submit(work)


def turn() -> asyncio.Semaphore:
    """Is held for the time of one request."""
    return _own().turns


def wait(future: Future[T], again: Callable[[], Future[T]] | None = None) -> T:
    """The result. A failure is also noted for the task, whose later reads then fail at once.

    `again` replaces a future that is shared, if another task has given it up.
    """
    task = current()
    try:
        while task.failure is None:
            with suppress(CancelledError):
                if future.done():
                    return future.result()
                with suppress(TimeoutError):
                    future.exception(_TICK_SECONDS)
            if task.stopped() or (future.cancelled() and again is None):
                raise Abandoned
            if future.cancelled() and again is not None:
                future = again()
    except BaseException as error:
        task.failure = error
        cancel([future])
    raise task.failure


def cancel(futures: Iterable[Future[Any]]) -> None:
    """Those that a fork has inherited are the parent's."""
    if loop := _loops.get(os.getpid()):
        for future in futures:
            if future in loop.active:
                future.cancel()


@atexit.register
def _exit() -> None:
    """A request that ended while the interpreter shut down would call into it from one of obstore's threads."""
    global _exiting
    _exiting = True
    if loop := _loops.get(os.getpid()):
        cancel(loop.active.copy())
        if thread := loop.thread:
            thread.join(_JOIN_SECONDS)
        if loop.thread is None:
            del _loops[os.getpid()]
            loop.events.close()


os.register_at_fork(after_in_child=lambda: abandon(_loops.copy()))
