"""HDF5 reads an object while it holds h5py's lock, which the garbage collector may need on any thread."""

import asyncio
import gc
import logging

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stoker
from stoker.sources.hdf5.access import forget_handles
from stoker.storage.remote import pages
from tests.cloud.mocks import SECRET, bucket, chunked, served, site, soon
from tests.proxy import Loopback, refusal
from tests.support import run_python

# Strings lie outside the chunks, so HDF5 itself asks for them.
WORDS = [f"{row:0500}" for row in range(400)]


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "words.h5", "w") as file:
        file.create_dataset("word", data=WORDS, dtype=h5py.string_dtype(), chunks=(50,))
    return tmp_path / "words.h5"


def words(data):
    return list(data[:]["word"])


@pytest.mark.parametrize("store", ["bucket", "chunked site"])
def test_a_collection_that_waits_for_h5py_on_the_thread_of_requests_does_not_stop_a_read(path, store):
    code = """
        import faulthandler, gc, sys, threading, h5py, stoker
        from stoker.storage.remote import loop, streams
        faulthandler.dump_traceback_later(30, exit=True)
        keys = {"endpoint": sys.argv[2], "access_key_id": "a", "secret_access_key": "b"}
        begun, collections, readinto = threading.Event(), [], streams.RangeStream.readinto

        class Garbage:
            def __del__(self):
                begun.set()
                del self.space

        async def collect(garbage):
            garbage.clear()
            gc.collect(0)

        def read_during_a_collection(stream, out):
            if not collections or collections[-1].done():
                begun.clear()
                garbage = [Garbage()]
                garbage[0].itself, garbage[0].space = garbage[0], h5py.h5s.create_simple((1,))
                collections.append(loop.submit(collect(garbage)))
                begun.wait()
            return readinto(stream, out)

        gc.set_threshold(0)  # only these collections run
        streams.RangeStream.readinto = read_during_a_collection
        data = stoker.open(sys.argv[1], storage_options=keys if sys.argv[1].startswith("s3") else None)
        print(sum(map(int, data[:]["word"])), begun.is_set())
    """
    with bucket(path.parent) if store == "bucket" else Loopback(lambda asked: chunked(*served(path, asked))) as server:
        url = "s3://data/words.h5" if store == "bucket" else f"{server.url}/words.h5"
        assert run_python(code, url, server.url).split() == [str(sum(range(400))), "True"]


def test_the_collector_stays_on(path):
    with site(path.parent) as server:
        enabled = set()
        server.fault = lambda asked: enabled.add(gc.isenabled())
        assert words(stoker.open(f"{server.url}/words.h5")) == WORDS
    assert enabled == {True}


def test_it_can_be_read_where_an_event_loop_is_running_as_in_a_notebook(path):
    async def cell(url):
        found = words(stoker.open(url))
        await asyncio.sleep(0.001)
        return found

    with site(path.parent) as server:
        assert asyncio.run(cell(f"{server.url}/words.h5")) == WORDS


def test_a_request_is_tried_again_and_an_outage_is_not_taken_for_damage(path):
    with site(path.parent) as server:
        data = stoker.open(f"{server.url}/words.h5", storage_options={"retries": 2})
        pages._blocking_pages.take(), forget_handles()
        server.fault = lambda asked: refusal(503, "SlowDown")
        with pytest.raises(ConnectionError, match=r"3 attempts.*words\.h5"):
            words(data)
        server.fault = lambda asked: "cut" if len(server.asked) % 2 else None
        assert words(data) == WORDS


def test_a_signature_is_not_logged(path, caplog):
    with caplog.at_level(logging.DEBUG), Loopback(lambda asked: chunked(*served(path, asked))) as server:
        assert words(stoker.open(f"{server.url}/words.h5?sig={SECRET}")) == WORDS
    assert SECRET not in caplog.text


def test_close_ends_a_wait_for_a_rate_limit(tmp_path, our_threads):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["word"] = [word * 4 for word in WORDS]
    with site(tmp_path) as server:
        with stoker.Loader(stoker.open(f"{server.url}/rows.h5"), 400, workers=1, timeout=0.5) as loader:
            loader.state_dict()
            server.fault = lambda asked: (429, {"Retry-After": "500"}, b"")
            with pytest.raises(TimeoutError):
                next(iter(loader))
        assert soon(lambda: not our_threads())


def test_chunks_are_fetched_once_and_together(tmp_path):
    values = np.random.default_rng(0).integers(0, 1 << 62, (3, 100_000))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, column in zip("abc", values, strict=True):
            file.create_dataset(name, data=column, chunks=(5000,), compression="lzf")
    with site(tmp_path) as server:
        data = stoker.open(f"{server.url}/x.h5")
        server.reset()
        with stoker.Loader(data, 100_000, shuffle=True) as loader:
            (batch,) = loader
    assert_array_equal(np.sort(list(batch.values())), np.sort(values))
    assert len(server.asked) < 20 and server.sent < 1.1 * values.nbytes


def test_a_large_chunk_comes_over_many_connections_and_not_from_a_replaced_object(tmp_path):
    def write(seed):
        values = np.random.default_rng(seed).integers(0, 1 << 62, 1_100_003)
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=values.shape, shuffle=True)
        return values

    values = write(0)
    with site(tmp_path) as server:
        first, second = (stoker.open(f"{server.url}/x.h5?copy={copy}") for copy in range(2))
        server.reset()
        server.delay = 0.05
        assert_array_equal(first[:]["x"], values)
        assert server.deepest > 2
        write(1)
        with pytest.raises(stoker.DataError, match="replaced"):
            second[:]
