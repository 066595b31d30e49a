"""Connections: one for each concurrent reader, kept between reads, and made again when lost."""

import ctypes
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from stoker.support import abandoned_threads

Result = TypeVar("Result")

# For the whole process, so that thousands of files need few descriptors.
_MOST_IDLE = 32
# Seconds to wait before each attempt.
PAUSES = (0.0, 0.0, 0.1, 0.5, 2.0, 5.0)
# A failed load is tried again block by block. For this long after giving up, a read gets one attempt.
_IMPATIENT_SECONDS = 10.0
_FORK_SECONDS, _EXIT_SECONDS = 2.0, 1.0


class Refused(Exception):
    """The driver's words, with no password in them. It is raised outside any handler, so that nothing is chained."""


class Lost(Exception):
    """There is no connection now, and there may be one soon."""


class Connection(ABC):
    # Whether it may be open while the process forks.
    outlives_fork = True

    def __init__(self) -> None:
        _connections.add(self)

    @abstractmethod
    def stream(self, sql: str, rows: int) -> Generator[Any, None, None]:
        """Arrow record batches, at least one, of about `rows` rows. Raises `Refused`."""

    @abstractmethod
    def close(self) -> None: ...

    def interrupt(self) -> None:
        """From another thread: ends a query that must not outlast the interpreter."""
        return

    def is_stale(self) -> bool:
        """Whether what it has read may be wrong. It is asked before and after every use."""
        return False

    def is_lost(self, problem: str) -> bool:
        """After a failure: whether the connection was at fault, and not the query."""
        return False


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
# Each with its pool's token, the longest idle first. Finalizers change it, so there is no lock: whoever pops, owns.
_idle: dict[Connection, object] = {}
# The threads that are in a driver, and the lock that keeps others out during a fork.
_working: set[int] = set()
_gate = threading.Lock()
_exiting = False


def _before_fork() -> None:
    """A lock that a thread holds inside a driver would stay locked in the child, so queries get time to end."""
    _gate.acquire()
    deadline = time.monotonic() + _FORK_SECONDS
    while _working and time.monotonic() < deadline:
        time.sleep(0.001)
    for connection in _idle.copy():
        if not connection.outlives_fork and _idle.pop(connection, None):
            connection.close()


def _in_child() -> None:
    """To close an inherited connection, even at exit, would end the parent's session."""
    for connection in list(_connections):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    _connections.clear()
    _idle.clear()
    _working.clear()
    _gate.release()


def _at_exit() -> None:
    global _exiting
    _exiting, deadline = True, time.monotonic() + _EXIT_SECONDS
    while _working and time.monotonic() < deadline:
        for connection in list(_connections):
            connection.interrupt()
        time.sleep(0.01)


os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child)
abandoned_threads.at_exit(_at_exit)


def _take(token: object) -> Connection | None:
    for connection, owner in reversed(_idle.copy().items()):
        if owner is token and _idle.pop(connection, None):
            return connection
    return None


def _close_idle(token: object) -> None:
    while connection := _take(token):
        connection.close()


class Pool:
    def __init__(self) -> None:
        self._token = object()
        self._gave_up = -float("inf")
        weakref.finalize(self, _close_idle, self._token)

    def run(self, connect: Callable[[int], Connection], work: Callable[[Connection], Result]) -> Result:
        """Does the work, from its start again if the connection is lost. `connect` gets the attempt's number."""
        try:
            with _gate:
                _working.add(threading.get_ident())
            if _exiting and threading.current_thread() in abandoned_threads.threads:
                raise Lost("the program is ending")
            return self._retrying(connect, work)
        finally:
            _working.discard(threading.get_ident())

    def _retrying(self, connect: Callable[[int], Connection], work: Callable[[Connection], Result]) -> Result:
        patient = time.monotonic() - self._gave_up > _IMPATIENT_SECONDS
        for attempt, pause in enumerate(PAUSES if patient else PAUSES[:1]):
            if pause:
                time.sleep(pause)
            try:
                connection = self._fresh() or connect(attempt)
            except Lost as error:
                problem = str(error)
                continue
            try:
                result = work(connection)
            except Exception as error:
                if not (connection.is_stale() or connection.is_lost(str(error))):
                    self._keep(connection)
                    raise
                problem = str(error)
            except BaseException:
                connection.close()
                raise
            else:
                if not connection.is_stale():
                    self._keep(connection)
                    return result
                problem = "it was changed during each read"
            connection.close()
            self.close()  # the others have most likely gone the same way
        self._gave_up = time.monotonic() if patient else self._gave_up
        raise Lost(problem)

    def _fresh(self) -> Connection | None:
        while (connection := _take(self._token)) and connection.is_stale():
            connection.close()
        return connection

    def _keep(self, connection: Connection) -> None:
        _idle[connection] = self._token
        for oldest in list(_idle.copy())[:-_MOST_IDLE]:
            if _idle.pop(oldest, None):
                oldest.close()

    def close(self) -> None:
        _close_idle(self._token)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()


class Handle:
    """A driver's object that connections share. It is closed when the last of them lets go."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # Not `__del__`, during which weak references still work: another thread would connect to what is being freed.
        weakref.finalize(self, value.close).atexit = False


class Shared:
    """Makes a `Handle` when this process has none."""

    def __init__(self) -> None:
        self._by_process: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()

    def get(self, make: Callable[[], Any]) -> Handle:
        if (handle := self._by_process.get(os.getpid())) is None:
            handle = self._by_process[os.getpid()] = Handle(make())
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, ()
