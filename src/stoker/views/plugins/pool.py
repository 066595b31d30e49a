"""Giving each worker a reader of its own, and ending it in the thread that used it."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from stoker.views.plugins.classes import Factory
from stoker.views.plugins.samples import Numbering
from stoker.views.plugins.shift import Shift
from stoker.views.request import Context


class _Post:
    """One thread's shifts, by the loop that each serves. It dies with the thread, the dataset or the program."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.shifts: dict[weakref.ref[Any] | None, Shift] = {}
        # At exit a worker may still be reading. Its post goes when its loader has ended it.
        weakref.finalize(self, _end_all, self.shifts).atexit = threading.current_thread() is threading.main_thread()


def _end_all(shifts: dict[Any, Shift]) -> None:
    while shifts:
        shifts.popitem()[1].end(wait=False)


class ReaderPool:
    """Thread-safe. A copy of it has no readers yet."""

    def __init__(self, factory: Factory, numbering: Numbering) -> None:
        self.factory, self._numbering = factory, numbering
        self._local = threading.local()
        # By `thread_index`, and empty while the reader is being made. A number is claimed without a lock, which a fork
        # could copy while it is held.
        self._shifts: dict[int, list[Shift]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReaderPool, (self.factory, self._numbering)

    @contextmanager
    def shift(self, context: Context) -> Iterator[Shift]:
        """This thread's, for the loop that the context belongs to."""
        post: _Post | None = getattr(self._local, "post", None)
        if post is None or post.process != os.getpid():
            post = self._local.post = _Post()
        # The flag that stops a loop's tasks lives as long as the loop does.
        loop = getattr(context.stopped, "__self__", None)
        while True:
            shift = post.shifts.get(None if loop is None else weakref.ref(loop))
            if shift is None or shift.ended:
                shift = self._begin(post, loop, context)
            try:
                with shift.lock:
                    if not shift.ended:
                        shift.enter(context.epoch)
                        yield shift
                        return
            except BaseException as error:
                # The loop is over, though the traceback will keep its flag alive.
                if loop is not None and not (context.skip_errors and isinstance(error, Exception)):
                    shift.end()
                raise

    def _begin(self, post: _Post, loop: object, context: Context) -> Shift:
        for served, old in list(post.shifts.items()):
            if old.ended or (served is not None and served() is None):
                post.shifts.pop(served).end()
        claim: list[Shift] = []
        number = next(number for number in count(context.worker) if self._claim(number, claim))
        try:
            reader = self.factory(number, context.epoch)
            reader.global_index_map = self._numbering
            shift = Shift(reader)
        except BaseException:
            del self._shifts[number]
            raise
        claim.append(shift)

        def loop_ended(_: object) -> None:
            if shift.thread == threading.get_ident():
                shift.end(wait=False)

        post.shifts[None if loop is None else weakref.ref(loop, loop_ended)] = shift
        return shift

    def _claim(self, number: int, claim: list[Shift]) -> bool:
        held = self._shifts.setdefault(number, claim)
        if held is claim:
            return True
        try:
            if not (held[0].ended or held[0].process != os.getpid()):
                return False
            held.pop()
        except IndexError:
            return False
        self._shifts[number] = claim
        return True

    def close(self) -> None:
        """Ends every reader. Reading again makes new ones."""
        for claim in list(self._shifts.values()):
            for shift in list(claim):
                shift.end()
