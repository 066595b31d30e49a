"""Where requests run: on one thread that serves the whole process, or on the caller's own."""

import asyncio
import atexit
import selectors
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, TypeVar

from stoker.storage.remote.reading import Abandoned, current
from stoker.support.forks import PerProcess

T = TypeVar("T")

IN_FLIGHT = 64
THREAD_NAME = "stoker-requests"
_TICK_SECONDS = 0.05
_JOIN_SECONDS = 1.0


class _SharedLoop:
    """Keeps every request of the process in flight on one thread, which ends when there is none."""

    def __init__(self) -> None:
        self.events: asyncio.AbstractEventLoop | None = None
        self.slots = asyncio.Semaphore(IN_FLIGHT)
        self.active: set[Future[Any]] = set()
        self.thread: threading.Thread | None = None
        self._used = False
        self._lock = threading.RLock()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            # A forked child would share an epoll object with its parent, and empty it on exit.
            events = self.events = self.events or asyncio.SelectorEventLoop(selectors.PollSelector())
            if self.thread is None:
                self._start(events)
            future = asyncio.run_coroutine_threadsafe(work, events)
            self.active.add(future)
            future.add_done_callback(self.active.discard)
            self._used = True
        return future

    def _start(self, events: asyncio.AbstractEventLoop) -> None:
        self.thread = threading.Thread(target=self._serve, args=(events,), name=THREAD_NAME, daemon=True)
        try:
            self.thread.start()
        except RuntimeError:  # the system allows no more threads, and may for the next request
            self.thread = None
            raise

    def _serve(self, events: asyncio.AbstractEventLoop) -> None:
        # asyncio looks up host names in threads, which must end with this one.
        events.set_default_executor(lookups := ThreadPoolExecutor(thread_name_prefix="stoker-names"))
        while True:
            events.call_later(_TICK_SECONDS, events.stop)
            events.run_forever()
            with self._lock:
                if not (self._used or self.active):
                    lookups.shutdown(wait=False)
                    self.thread = None
                    return
                self._used = bool(self.active)


class _BlockingLoop(asyncio.SelectorEventLoop):
    """Runs one request on the caller's thread, including the look-up of its host's name."""

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        (future := self.create_future()).set_result(func(*args))
        return future


_shared = PerProcess(_SharedLoop)
_exiting = False


def _require_running() -> None:
    if _exiting and threading.current_thread().daemon:
        raise Abandoned


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a request on the shared thread."""
    try:
        _require_running()
        return _shared.get().submit(work)
    except (RuntimeError, Abandoned):
        work.close()
        raise


def run_blocking(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Make a request on this thread, with no help from any other that runs Python. A failure is noted as by `wait`."""
    _require_running()
    if (context := current()).failure is not None:
        raise context.failure
    events, outer = _BlockingLoop(), asyncio._get_running_loop()
    # A notebook has a loop running on this thread already, and asyncio allows only one.
    asyncio._set_running_loop(None)
    request = events.create_task(work())
    try:
        while not request.done():
            if context.stopped():
                raise Abandoned
            _require_running()
            events.run_until_complete(asyncio.wait([request], timeout=_TICK_SECONDS))
        return request.result()
    except BaseException as error:
        context.failure = error
        raise
    finally:
        try:
            for task in (unfinished := asyncio.all_tasks(events)):
                task.cancel()
            if unfinished:
                events.run_until_complete(asyncio.wait(unfinished))
            events.close()
        finally:
            asyncio._set_running_loop(outer)


def is_blocking() -> bool:
    """Say whether the caller is a request that `run_blocking` makes."""
    return isinstance(asyncio._get_running_loop(), _BlockingLoop)


def slot() -> AbstractAsyncContextManager[object]:
    """Return what a request holds during one attempt, which limits the number in flight."""
    return nullcontext() if is_blocking() else _shared.get().slots


def wait(future: Future[T], again: Callable[[], Future[T]] | None = None) -> T:
    """Return the result. A failure is also noted in the read's context, so that its later requests fail at once.

    `again` replaces a future that is shared, if another reader has cancelled it.
    """
    context = current()
    try:
        while context.failure is None:
            with suppress(CancelledError):
                if future.done():
                    return future.result()
                with suppress(TimeoutError):
                    future.exception(_TICK_SECONDS)
            if context.stopped() or (future.cancelled() and again is None):
                raise Abandoned
            if future.cancelled() and again is not None:
                future = again()
    except BaseException as error:
        context.failure = error
        cancel([future])
    raise context.failure


def cancel(futures: Iterable[Future[Any]]) -> None:
    """Cancel requests. Those that a forked child has inherited are the parent's, and are left alone."""
    if loop := _shared.peek():
        for future in futures:
            if future in loop.active:
                future.cancel()


@atexit.register
def _exit() -> None:
    """End all requests. One that ended while the interpreter shut down would call into it from obstore's threads."""
    global _exiting
    _exiting = True
    if loop := _shared.peek():
        cancel(loop.active.copy())
        if thread := loop.thread:
            thread.join(_JOIN_SECONDS)
        if loop.thread is None and loop.events is not None:
            _shared.take()
            loop.events.close()
