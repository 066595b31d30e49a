"""What is shared through a weak reference is not handed out while it is being cleaned up."""

import os
import sys
from contextlib import contextmanager
from itertools import count

import duckdb
import numpy as np
import pytest

from stoker.runner.processes.arena import LEAST_SHARED, Borrower, Lender, nameless_file
from stoker.sources.sql.pool import Shared

each_switch = pytest.mark.parametrize("calls", range(3))


@contextmanager
def switch_after(calls, action):
    """Does what another thread could: CPython may change threads as any function begins, a finalizer too."""
    seen, results = count(), []

    def on_event(frame, event, _):
        if event == "call" and next(seen) == calls:
            results.append(action())

    before = sys.getprofile()
    try:
        yield lambda: sys.setprofile(on_event), results
    finally:
        sys.setprofile(before)


@each_switch
def test_a_database_that_is_being_closed_is_not_connected_to(calls):
    shared = Shared()
    handle = shared.get(duckdb.connect)
    old = handle.value
    with switch_after(calls, lambda: shared.get(duckdb.connect)) as (begin, handles):
        begin()
        del handle
    assert handles[0].value.sql("SELECT 7").fetchall() == [(7,)]
    assert shared.get(duckdb.connect) is handles[0]
    with pytest.raises(duckdb.ConnectionException):
        old.sql("SELECT 7")


@each_switch
def test_a_slot_borrowed_while_its_last_array_is_dropped_is_kept_and_then_returned(calls):
    descriptor = nameless_file()
    lender, borrower = Lender(descriptor), Borrower(os.dup(descriptor))

    def fill(value):
        lender.returned.extend(borrower.ended())
        array = lender.allocate((LEAST_SHARED,), np.dtype(np.uint8))
        array[:] = value
        return array

    sent = fill(1)
    address, (first, second) = sent.ctypes.data, (lender.lend(sent)[:2] for _ in range(2))
    del sent
    dropped = borrower.borrow(*first)
    with switch_after(calls, lambda: borrower.borrow(*second)) as (begin, kept):
        begin()
        del dropped
    other = fill(2)
    assert (kept.pop() == 1).all()
    assert fill(3).ctypes.data == address != other.ctypes.data
