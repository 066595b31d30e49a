"""The tools of which there is one each: the LRU, the search for bad rows, and per-process state."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.support.forks import PerProcess
from stoker.support.lru import LRU
from stoker.support.search import find_faults
from tests.support import run_python


@given(st.integers(0, 12), st.lists(st.tuples(st.integers(0, 6), st.none() | st.integers(1, 8))))
def test_the_lru_equals_a_list_in_the_order_of_use(limit, steps):
    evicted, model, dropped = [], [], []
    cache = LRU(limit, size=int, evicted=lambda *entry: evicted.append(entry))
    for key, size in steps:
        held = dict(model).get(key)
        if size is None:
            assert cache.get(key) == held
        else:
            cache.put(key, size)
        if size or held:
            model = [entry for entry in model if entry[0] != key] + [(key, size or held)]
        while len(model) > 1 and sum(size for _, size in model) > limit:
            dropped.append(model.pop(0))
        assert (cache.items(), evicted) == (model, dropped)
    cache.clear()
    assert not cache and evicted == dropped + model


@given(st.integers(0, 200), st.sets(st.integers(0, 199), max_size=5))
def test_the_search_finds_each_bad_row_in_few_attempts(count, bad):
    attempts = []

    def attempt(places):
        attempts.append(places)
        if bad.intersection(places):
            raise OSError(min(bad.intersection(places)))

    found = [(list(fault.places), fault.error.args[0]) for fault in find_faults(count, attempt)]
    assert found == [([row], row) for row in sorted(bad) if row < count]
    assert len(attempts) <= 1 + 2 * len(found) * count.bit_length()


def test_the_search_raises_what_is_no_fault_of_the_rows():
    with pytest.raises(ZeroDivisionError):
        list(find_faults(9, lambda places: 1 / 0, is_fault=lambda error: isinstance(error, OSError)))


def test_a_copy_makes_its_own_per_process_value():
    (state := PerProcess(list)).get().append(1)
    assert state.get() == [1] and pickle.loads(pickle.dumps(state)).get() == []


def test_a_child_makes_its_own_value_and_never_finalizes_the_parents():
    code = """
        import os
        from stoker.support.forks import PerProcess
        class Connection:
            def __init__(self):
                self.pid = os.getpid()
            def __del__(self):
                print("closed by", "its owner" if self.pid == os.getpid() else "another", flush=True)
        state = PerProcess(Connection)
        state.get()
        if child := os.fork():
            os.waitpid(child, 0)
        assert state.get().pid == os.getpid()
        del state
        os._exit(0)
    """
    assert run_python(code).splitlines() == ["closed by its owner"] * 2
