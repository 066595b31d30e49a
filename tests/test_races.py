"""Rare orders of threads, forks and collections, each forced."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.runner import threads
from stoker.runner.job import Failed
from stoker.runner.processes import arena
from stoker.storage.remote import loop
from stoker.views import request, resample
from tests.doubles import eventually


@contextmanager
def threads_allowed(count):
    """As under `ulimit -u`, or a container's limit on processes."""
    start, left, tester = threading.Thread.start, iter(range(count)), threading.get_ident()

    def limited(thread):
        if threading.get_ident() != tester or next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", limited)
        yield


def test_the_workers_that_can_be_started_do_all_the_work():
    with stoker.Loader({"x": np.arange(1000)}, 10, workers=4, timeout=20) as loader:
        with threads_allowed(0), pytest.raises(RuntimeError, match="can't start new thread"):
            list(loader)
        with threads_allowed(1):
            assert np.concatenate([batch["x"] for batch in loader]).tolist() == list(range(1000))


def test_requests_go_on_after_their_thread_was_refused():
    eventually(lambda: loop._shared.get().thread is None)
    with threads_allowed(0), pytest.raises(RuntimeError, match="can't start new thread"):
        loop.submit(asyncio.sleep(0))
    assert loop.submit(asyncio.sleep(0, 7)).result(20) == 7


def test_a_new_loop_gets_a_worker_once_the_one_left_behind_stops_planning(monkeypatch):
    planning, done, job = threading.Event(), threading.Event(), Failed(ValueError())

    class Slow:
        def next_job(self, ahead):
            planning.set()
            done.wait()

    class Quick:
        def next_job(self, ahead):
            return job

    monkeypatch.setattr(threads, "_JOIN_SECONDS", 0)
    engine = threads.Threads(1, persistent=False)
    engine.start(Slow()), engine.nudge(), planning.wait(), engine.dismiss(False)
    engine.start(Quick())
    threading.Timer(0.1, done.set).start()
    assert engine.take(20) is job
    engine.dismiss(True)


def test_a_child_can_use_a_property_that_a_worker_was_computing_at_the_fork(monkeypatch):
    parent, draw, drawing, forked = os.getpid(), resample.draw_counts, threading.Event(), threading.Event()

    def slowly(*given):
        if os.getpid() == parent:
            drawing.set(), forked.wait()
        return draw(*given)

    def rows():
        return sum(len(batch["x"]) for batch in stoker.Loader(data.resample(np.ones(9)), 4, workers=0))

    monkeypatch.setattr(resample, "draw_counts", slowly)
    data = stoker.from_arrays({"x": np.arange(9)})
    with ThreadPoolExecutor(1) as pool:
        counted = pool.submit(rows)
        drawing.wait()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
                os._exit(rows())
            finally:
                os._exit(1)
        forked.set()
    assert counted.result() == os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


def meanwhile(function, other, monkeypatch, owner):
    """The first call of `owner.function` gives another thread a moment to call `other`."""
    real, thread = getattr(owner, function), threading.Thread(target=other)

    def paused(*given):
        if thread.ident is None:
            thread.start(), thread.join(0.2)
        return real(*given)

    monkeypatch.setattr(owner, function, paused)
    return thread


def test_two_loaders_that_first_call_a_function_together_share_its_lock(monkeypatch):
    def call(turns):
        turns.locks_for(call)

    first, second = request.Turns(), request.Turns()
    other = meanwhile("KeyedRef", lambda: call(second), monkeypatch, request.weakref)
    call(first), other.join()
    assert first._held == second._held


def test_a_view_is_copied_while_another_thread_caches_its_properties():
    view, lines = view_of(stoker.from_arrays({"x": np.arange(9)}).resample(np.ones(9))), []

    def each_line(frame, event, _):
        lines.append(event)
        vars(view)[f"cached {len(lines)}"] = None
        return each_line

    before = sys.gettrace()
    sys.settrace(each_line)
    try:
        copy, state = view.over(view.children), view.__getstate__()
    finally:
        sys.settrace(before)
    assert copy.count == state["count"] == 9


def test_a_fork_in_one_thread_does_not_end_the_watch_on_anothers_child():
    descriptor = arena.nameless_file()
    lender, borrower = arena.Lender(descriptor), arena.Borrower(os.dup(descriptor))
    held = borrower.borrow(*lender.lend(lender.allocate((arena.LEAST_SHARED,), np.dtype(np.uint8)))[:2])
    arena._before_fork()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (arena._before_fork(), arena._after_fork())).result()
    del held
    while_forking = [*borrower.ended(), *borrower.ended()]
    arena._after_fork()
    assert not while_forking
    eventually(borrower.ended)
