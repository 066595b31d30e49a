import os

import numpy as np
import pytest

import stoker


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
@pytest.mark.parametrize("users_code", [False, True])
def test_only_threads_that_run_no_user_code_change_their_scheduling(users_code, our_threads):
    data, usual = stoker.from_arrays({"x": np.arange(10_000)}), os.sched_getscheduler(0)
    with stoker.Loader(data.map(dict) if users_code else data, 10, workers=1) as loader:
        next(batches := iter(loader))
        policies = {os.sched_getscheduler(thread.native_id) for thread in our_threads()}
        assert policies == {usual if users_code or usual != os.SCHED_OTHER else os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == usual and len(list(batches)) == 999
