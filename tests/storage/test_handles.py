import os
import random
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import pytest

from stoker.storage.handles import Handles


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr("stoker.storage.handles._MOST_IDLE", 3)
    return Handles(StringIO.close)


def used(pool, name, version=0):
    with pool.use(name, version, StringIO) as handle:
        return handle


def test_a_handle_is_kept_until_it_has_been_idle_longest(pool):
    a, b, c = (used(pool, name) for name in "abc")
    assert used(pool, "a") is a
    used(pool, "d")
    assert [handle.closed for handle in (a, b, c)] == [False, True, False]


def test_a_handle_in_use_is_neither_closed_nor_shared(pool):
    with pool.use("a", 0, StringIO) as handle:
        assert all(used(pool, name) is not handle for name in "abcdef")
        pool.close()
        assert not handle.closed
    pool.close("b")
    assert not handle.closed
    pool.close("a")
    assert handle.closed


def test_an_old_version_is_closed_before_the_new_is_opened(pool):
    old = used(pool, "a", 1)
    with pool.use("a", 2, lambda: StringIO(str(old.closed))) as new:
        assert new.getvalue() == "True"


def test_a_handle_comes_back_after_a_failure(pool):
    with pytest.raises(KeyError), pool.use("a", 0, StringIO) as handle:
        raise KeyError
    assert used(pool, "a") is handle


def test_threads_leave_no_more_than_the_bound_open(pool):
    def work(seed):
        return [used_once(name) for name in random.Random(seed).choices("abcdefgh", k=1000)]

    def used_once(name):
        with pool.use(name, 0, lambda: StringIO(name)) as handle:
            os.sched_yield()
            assert handle.getvalue() == name
            return handle

    with ThreadPoolExecutor(4) as threads:
        handles = {handle for some in threads.map(work, range(4)) for handle in some}
    assert 1 <= sum(not handle.closed for handle in handles) <= 3


def test_a_forked_child_opens_its_own(pool):
    inherited = used(pool, "a")
    if not (child := os.fork()):
        os._exit(used(pool, "a") is inherited or not inherited.closed)
    assert os.waitpid(child, 0)[1] == 0
    assert used(pool, "a") is inherited
