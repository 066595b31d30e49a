"""The drop-ins' iterators under a second thread, Ctrl-C and a fork."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter

import pytest

import stoker.compat.mindspore as ds
from stoker.compat.torch import DataLoader
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

KINDS = {
    "torch": lambda rows: iter(DataLoader(rows, None)),
    "torch with workers": lambda rows: iter(DataLoader(rows, None, num_workers=1)),
    "mindspore": lambda rows: map(itemgetter(0), ds.GeneratorDataset(rows, "a", shuffle=False)),
}
each_kind = pytest.mark.parametrize("start", KINDS.values(), ids=KINDS)


class Gated:
    """Its first row calls `first`, and then waits until the gate is opened."""

    def __init__(self, first=bool):
        self.first, self.gate = first, multiprocessing.Event()

    def __len__(self):
        return 4

    def __getitem__(self, row):
        if row == 0:
            self.first()
            assert self.gate.wait(30)
        return row


@each_kind
def test_the_second_of_two_threads_is_refused_and_no_row_is_lost(start):
    iterator, refused = start(rows := Gated()), []

    def take():
        try:
            return [int(next(iterator))]
        except RuntimeError as error:
            refused.append(str(error))
            rows.gate.set()
            return []

    with ThreadPoolExecutor(2) as pool:
        one, other = pool.submit(take), pool.submit(take)
    assert len(refused) == 1 and "two threads" in refused[0]
    assert [*one.result(), *other.result(), *map(int, iterator)] == [0, 1, 2, 3]


@each_kind
def test_ctrl_c_during_a_wait_is_a_keyboard_interrupt(start, our_threads):
    asked, parent = multiprocessing.Event(), os.getpid()

    def interrupt():
        asked.wait(30)
        os.kill(parent, signal.SIGINT)

    before = signal.signal(signal.SIGINT, partial(_interrupted, rows := Gated(interrupt)))
    try:
        iterator = start(rows)
        with pytest.raises(KeyboardInterrupt):
            asked.set()
            next(iterator)
    finally:
        signal.signal(signal.SIGINT, before)
    del iterator
    assert not our_threads() and not multiprocessing.active_children()


def _interrupted(rows, *_):
    threading.Thread(target=rows.gate.set).start()
    raise KeyboardInterrupt


def test_a_forked_child_is_refused_its_parents_iterators_and_can_make_its_own():
    code = """
        import os, signal, stoker.compat.mindspore as ds
        from stoker.compat.torch import DataLoader

        loader = DataLoader(range(99), None, num_workers=1, persistent_workers=True)
        data = ds.GeneratorDataset(lambda: iter(range(99)), "a")
        iterators = iter(loader), iter(data)
        assert [next(iterators[0]), next(iterators[1])[0]] == [0, 0]
        if not (child := os.fork()):
            signal.alarm(30)
            for iterator in iterators:
                try:
                    list(iterator)
                except RuntimeError as error:
                    print("forked" in str(error), flush=True)
            print(len(list(loader)), len(list(data)), flush=True)
            del loader, iterators, iterator
            os._exit(0)
        os.waitpid(child, 0)
        print(*(len(list(iterator)) for iterator in iterators), len(list(loader)))
    """
    assert run_python(code).split() == ["True", "True", "99", "99", "98", "98", "99"]
