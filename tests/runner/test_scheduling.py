import os
import threading

import numpy as np
import pytest

import stoker
from stoker.runner import threads
from stoker.runner.job import Job, JobQueue
from tests.doubles import eventually


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
@pytest.mark.parametrize("users_code", [False, True])
def test_only_threads_that_run_no_user_code_change_their_scheduling(users_code, our_threads):
    data, usual = stoker.from_arrays({"x": np.arange(10_000)}), os.sched_getscheduler(0)
    with stoker.Loader(data.map(dict) if users_code else data, 10, workers=1) as loader:
        next(batches := iter(loader))
        policies = {os.sched_getscheduler(thread.native_id) for thread in our_threads()}
        assert policies == {usual if users_code or usual != os.SCHED_OTHER else os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == usual and len(list(batches)) == 999


class Call(Job):
    def __init__(self, call=int):
        super().__init__(1)
        self.call = call

    def work(self):
        self.call()


@pytest.mark.parametrize(("low_priority", "left"), [(True, 18), (False, 0)])
def test_while_a_quick_loops_next_result_is_late_low_priority_threads_run_no_further_ahead(
    monkeypatch, low_priority, left
):
    monkeypatch.setattr(threads, "_QUICK_SECONDS", 60)
    monkeypatch.setattr(threads, "_ASIDE_SECONDS", 60)
    engine, queue, late = (
        threads.Threads(2, False, low_priority=low_priority),
        JobQueue([Call(), Call()]),
        threading.Event(),
    )
    engine.start(queue)
    try:
        engine.take(30), engine.take(30)
        queue.extend(jobs := [Call(late.wait), *(Call() for _ in range(20))])
        engine.nudge()
        eventually(lambda: len(queue) <= left and engine._idle == 1)
        assert len(queue) == left
        late.set()
        assert [engine.take(30) for _ in jobs] == jobs
    finally:
        late.set()
        engine.dismiss(True)
