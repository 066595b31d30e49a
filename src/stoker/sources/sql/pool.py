"""Connections: one for each concurrent reader, kept between reads, and made again when lost."""

import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from stoker.storage.handles import Handles
from stoker.support import abandoned_threads
from stoker.support.forks import PerProcess, abandon, after_fork

Result = TypeVar("Result")

# These are the seconds to wait before each attempt.
PAUSES = (0.0, 0.0, 0.1, 0.5, 2.0, 5.0)
# A failed load is tried again block by block. For this long after giving up, a read gets one attempt.
_IMPATIENT_SECONDS = 10.0
_EXIT_SECONDS = 1.0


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
        """Yield at least one Arrow record batch, each of about `rows` rows, or raise `Refused`."""

    @abstractmethod
    def close(self) -> None: ...

    def interrupt(self) -> None:
        """End a query that must not outlast the interpreter. It is called from another thread."""
        return

    def is_stale(self) -> bool:
        """Return whether what it has read may be wrong. It is asked before and after every use."""
        return False

    def is_lost(self, problem: str) -> bool:
        """Return whether a failure was the connection's fault, and not the query's."""
        return False


def _close_own(connection: Connection) -> None:
    if connection in _connections:
        connection.close()


_HANDLES = Handles(_close_own)
_exiting = PerProcess(threading.Event)
# These are the connections that this process made.
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
# These threads are inside a driver.
_working: set[int] = set()
_forked_in_query = False


def _close_before_fork() -> None:
    _HANDLES.close_those(lambda connection: not connection.outlives_fork)


def _note_fork(_: object) -> None:
    """Leave the parent's connections alone. A lock that a thread held inside a driver stays locked in the child."""
    global _forked_in_query
    _forked_in_query |= bool(_working)
    abandon(list(_connections))
    _connections.clear()
    _working.clear()


def _at_exit() -> None:
    _exiting.get().set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while _working and time.monotonic() < deadline:
        for connection in list(_connections):
            connection.interrupt()
        time.sleep(0.01)


os.register_at_fork(before=_close_before_fork)
after_fork(_HANDLES, _note_fork)
abandoned_threads.at_exit(_at_exit)


class Pool:
    """Lends the connections to one database. It is thread-safe, and a copy starts with none."""

    def __init__(self) -> None:
        self._name = object()
        self._gave_up = -float("inf")
        weakref.finalize(self, _HANDLES.close, self._name)

    def run(self, connect: Callable[[int], Connection], work: Callable[[Connection], Result]) -> Result:
        """Do the work, from its start again if the connection is lost. `connect` gets the attempt's number."""
        if _forked_in_query:
            raise ConnectionError(
                "this process was forked during a query, so the driver may be locked for good; start workers with "
                'multiprocessing_context="spawn"'
            )
        try:
            _working.add(threading.get_ident())
            if _exiting.get().is_set() and threading.current_thread() in abandoned_threads.threads:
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
        while (connection := _HANDLES.take(self._name, None)) and connection.is_stale():
            connection.close()
        return connection

    def _keep(self, connection: Connection) -> None:
        _HANDLES.keep(self._name, None, connection)

    def close(self) -> None:
        _HANDLES.close(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()


class Handle:
    """A driver's object that connections share. It is closed when the last of them lets go."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # Not `__del__`, during which weak references still work: another thread would connect to what is being freed.
        weakref.finalize(self, value.close).atexit = False


class Shared:
    """Holds a `Handle` for as long as a connection of this process uses it."""

    def __init__(self) -> None:
        self._handles = PerProcess[weakref.WeakValueDictionary[None, Handle]](weakref.WeakValueDictionary)

    def get(self, make: Callable[[], Any]) -> Handle:
        handles = self._handles.get()
        if (handle := handles.get(None)) is None:
            handle = handles[None] = Handle(make())
        return handle
