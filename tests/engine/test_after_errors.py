"""An error that was handled leaves nothing that only the cyclic collector could free."""

import gc
import time
import traceback
import weakref
from contextlib import suppress

import pytest

import stoker
from stoker import Loader, Processes, Shuffle
from tests.doubles import Blocks, Items, Numbers, ids, rows

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Once(Blocks):
    def read(self, rows, columns):
        try:
            return super().read(rows, columns)
        finally:
            self.bad -= set(rows.tolist())


def unlucky(batch):
    if 13 in batch["id"]:
        raise OSError("unlucky")
    return batch


def breaks_off():
    yield from rows(13)
    raise OSError("cut")


FAILING = {
    "source": lambda: Numbers(100, bad=[13]),
    "window": lambda: Once([5] * 20, bad=[13]),
    "object": lambda: Items(100, bad=[13]),
    "map": lambda: stoker.Dataset(Blocks([5] * 20)).map(unlucky),
    "stream": lambda: stoker.from_iterable(breaks_off),
}


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, workers) for kind in FAILING for workers in (0, 2)), ("map", Processes(1))]
)
def test_dropping_a_loader_closes_it_after_an_error_too(kind, workers):
    loader = Loader(FAILING[kind](), 4, shuffle=Shuffle(2000), workers=workers)
    with suppress(OSError, KeyError):
        ids(loader)
        pytest.fail("it did not fail")
    dropped = weakref.ref(loader)
    del loader
    # A worker may still be on its way out of the job that failed.
    deadline = time.monotonic() + 20
    while dropped() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert dropped() is None


def test_the_traceback_keeps_the_users_variables():
    with pytest.raises(OSError, match="unlucky") as caught:
        ids(Loader(FAILING["map"](), 4, workers=2))
    *_, (frame, _) = traceback.walk_tb(caught.value.__traceback__)
    assert 13 in frame.f_locals["batch"]["id"]
