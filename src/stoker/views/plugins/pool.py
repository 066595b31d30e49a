"""Each worker gets a reader of its own, which is ended in the thread that used it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from stoker.support.forks import PerProcess
from stoker.views.plugins.classes import ReaderFactory
from stoker.views.plugins.files import SampleIndex
from stoker.views.plugins.managed import ManagedReader
from stoker.views.request import Context


class _ThreadReaders:
    """One thread's readers, by the loop that each serves. They end with the thread, the dataset or the program."""

    def __init__(self) -> None:
        self.by_loop: dict[weakref.ref[Any] | None, ManagedReader] = {}
        # At exit a worker may still be reading. Its readers end when its loader has ended the thread.
        weakref.finalize(self, _end_all, self.by_loop).atexit = threading.current_thread() is threading.main_thread()


def _end_all(readers: dict[Any, ManagedReader]) -> None:
    while readers:
        readers.popitem()[1].end(wait=False)


class _ProcessReaders:
    """One process's readers."""

    def __init__(self) -> None:
        self.local, self.lock = threading.local(), threading.Lock()
        # The keys are each reader's `thread_index`. None reserves one for a reader that is being made.
        self.by_number: dict[int, ManagedReader | None] = {}

    def reserve(self, least: int) -> int:
        """Reserve the lowest number from `least` on that no live reader has, and return it."""
        with self.lock:
            taken = {number for number, managed in self.by_number.copy().items() if not (managed and managed.ended)}
            number = next(number for number in count(least) if number not in taken)
            self.by_number[number] = None
            return number


class ReaderPool:
    """Makes a reader for each thread and loop. It is thread-safe. A copy and a forked child start with no readers."""

    def __init__(self, factory: ReaderFactory, index: SampleIndex) -> None:
        self.factory, self._index = factory, index
        self._readers = PerProcess(_ProcessReaders)

    @contextmanager
    def borrow(self, context: Context) -> Iterator[ManagedReader]:
        """Lend this thread's reader for the loop that the context belongs to."""
        local = self._readers.get().local
        own: _ThreadReaders | None = getattr(local, "readers", None)
        if own is None:
            own = local.readers = _ThreadReaders()
        # The flag that stops a loop's jobs lives as long as the loop does.
        loop = getattr(context.stopped, "__self__", None)
        while True:
            managed = own.by_loop.get(None if loop is None else weakref.ref(loop))
            if managed is None or managed.ended:
                managed = self._new_reader(own, loop, context)
            try:
                with managed.lock:
                    if not managed.ended:
                        managed.set_epoch(context.epoch)
                        yield managed
                        return
            except BaseException as error:
                # The loop is over, though the traceback will keep its flag alive.
                if loop is not None and not (context.skip_errors and isinstance(error, Exception)):
                    managed.end()
                raise

    def _new_reader(self, own: _ThreadReaders, loop: object, context: Context) -> ManagedReader:
        for served, old in list(own.by_loop.items()):
            if old.ended or (served is not None and served() is None):
                own.by_loop.pop(served).end()
        readers = self._readers.get()
        number = readers.reserve(context.worker)
        try:
            reader = self.factory(number, context.epoch)
            reader.global_index_map = self._index
            managed = readers.by_number[number] = ManagedReader(reader)
        except BaseException:
            del readers.by_number[number]
            raise

        def loop_ended(_: object) -> None:
            if managed.thread == threading.get_ident():
                managed.end(wait=False)

        own.by_loop[None if loop is None else weakref.ref(loop, loop_ended)] = managed
        return managed

    def close(self) -> None:
        """End every reader. Reading again makes new ones."""
        for managed in self._readers.get().by_number.copy().values():
            if managed is not None:
                managed.end()
