"""Threads and buffers: what runs, what ends, and what stays the user's."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import stoker
from stoker import Dataset, Loader, Shuffle
from stoker.dataset.dataset import view_of
from stoker.engine.buffers import Pool
from tests.doubles import Blocks, Items, Numbers, eventually, ids
from tests.support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


def address(array):
    return array.__array_interface__["data"][0]


def test_a_buffer_is_reused_only_once_every_view_of_it_is_gone():
    pool, layout = Pool(1 << 30), ((1000, 100), np.dtype(np.float32))
    first = pool.allocate(*layout)
    where, view = address(first), first[5:].T[::2]
    del first
    second = pool.allocate(*layout)
    assert address(second) != where
    del view
    assert address(pool.allocate(*layout)) == where


def test_a_large_buffer_grows_in_place_and_is_not_spent_on_a_small_array():
    pool, byte = Pool(1 << 30), np.dtype(np.uint8)
    where = address(pool.allocate((3 << 20,), byte))
    (grown := pool.allocate((16 << 20,), byte)).fill(1)
    assert address(grown) == where
    del grown
    assert where not in [address(pool.allocate((size,), byte)) for size in (3 << 20, (16 << 20) + 1)]


@pytest.mark.parametrize("most_idle", [1 << 30, None])
def test_buffers_of_a_size_that_is_no_longer_asked_for_are_freed(most_idle, monkeypatch):
    monkeypatch.setattr("stoker.engine.buffers._STALE_SECONDS", 0)
    pool, byte = Pool(most_idle), np.dtype(np.uint8)
    tracemalloc.start()
    try:
        held = [pool.allocate((500_000,), byte) for _ in range(40)]
        held.clear()
        assert tracemalloc.get_traced_memory()[0] > 20e6
        for _ in range(200):
            pool.allocate((100_000,), byte)
        assert tracemalloc.get_traced_memory()[0] < 400_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("shuffle", [True, Shuffle("1MiB", mode="blocks")])
def test_kept_batches_and_slices_never_change(tmp_path, output, shuffle):
    table = np.arange(25_600 * 128, dtype=np.int32).reshape(-1, 128)
    np.save(tmp_path / "x.npy", table)
    with Loader(stoker.open(tmp_path / "x.npy"), 256, shuffle=shuffle, output=output, epochs=3, prefetch=4) as loader:
        kept = [
            (batch["data"][3:9, ::2], np.asarray(batch["data"])[3:9, ::2].copy())
            for step, batch in enumerate(loader)
            if step % 3 == 0
        ]
    assert len(kept) == 100 and all(np.array_equal(view, copy) for view, copy in kept)


def test_buffers_are_reused():
    data = stoker.from_arrays(np.zeros((20_480, 128), np.float32))
    assert len({address(batch["data"].base) for batch in Loader(data, 256, workers=0, prefetch=1)}) <= 2


class Views:
    """Returns its own memory."""

    def __init__(self):
        self.table = np.arange(8)

    def __len__(self):
        return 8

    def read(self, rows, columns):
        return {"x": self.table[rows[0] : rows[-1] + 1]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: stoker.from_arrays({"x": np.arange(8)}),
        lambda: stoker.from_arrays({"x": np.broadcast_to(5, 8)}),
        lambda: stoker.from_arrays({"x": [[1, 2], [3]] * 4}),
        lambda: stoker.from_arrays({"x": [["a"], ["b", "c"]] * 4}),
        lambda: stoker.from_arrays({"x": [OrderedDict(a=1)] * 8}),
        lambda: Dataset(Views()),
        lambda: Dataset(Blocks([4, 4])).rename({"id": "x"}),
        lambda: Dataset([{"x": np.arange(3)}] * 8),
        lambda: Dataset(Numbers(8)).map(lambda batch: {"x": np.broadcast_to(1, len(batch["id"]))}),
    ],
)
def test_writing_to_a_batch_never_reaches_the_dataset(make):
    data = make()
    loader = Loader(data, 8, shuffle=not isinstance(vars(view_of(data)).get("source"), Views))
    before = repr(data[:])
    for column in (next(iter(loader))["x"], data[:]["x"]):
        for row in column if isinstance(column, list) else [getattr(column, "values", column)]:
            row[0] = 77
    assert repr(data[:]) == before and "77" not in repr(list(loader))


def test_nothing_runs_before_the_first_batch_or_after_close(our_threads):
    source = Numbers(100)
    loader = Loader(source, 4, workers=3)
    batches = iter(loader)
    assert not our_threads() and not source.reads
    next(batches)
    assert our_threads()
    loader.close()
    loader.close()
    assert not our_threads() and loader.state_dict()["position"] == 4
    for closed in (batches, iter(loader)):
        with pytest.raises(RuntimeError, match="closed"):
            next(closed)


@pytest.mark.parametrize("data", [Numbers(100), Items(100), Blocks([10] * 10)])
@pytest.mark.parametrize("steps", [2, None])
def test_dropping_the_loader_ends_its_threads(our_threads, data, steps):
    assert ids(islice(Loader(data, 4, shuffle=Shuffle(2000)), steps))
    assert not our_threads()


@pytest.mark.parametrize("epochs", [1, None])
def test_threads_end_soon_after_a_break_and_come_back(our_threads, monkeypatch, epochs):
    monkeypatch.setattr("stoker.runner.threads._IDLE_SECONDS", 0.01)
    loader = Loader(Numbers(100), 4, epochs=epochs)
    next(iter(loader))
    eventually(lambda: not our_threads())
    assert len(list(islice(loader, 25))) == 25


def test_a_paused_loader_reads_nothing_and_loses_nothing():
    source = Numbers(400)
    with Loader(source, 4, prefetch=3, timeout=0.5) as loader:
        batches = iter(loader)
        seen = [next(batches)]
        eventually(lambda: source.rows_read == 16)
        loader.pause()
        seen += islice(batches, 3)
        with pytest.raises(TimeoutError, match="paused"):
            next(batches)
        assert source.rows_read == 16
        loader.resume()
        assert ids([*seen, *batches]) == list(range(400))


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_a_running_loop_raises_in_a_forked_child_where_its_dataset_still_works(workers):
    code = f"""
        import os, stoker
        from tests.doubles import Blocks, ids
        data = stoker.Dataset(Blocks([50] * 40))
        batches = iter(stoker.Loader(data, 4, prefetch=2, workers={workers}))
        next(batches)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            print(ids(batches) == list(range(4, 2000)))
        else:
            try:
                list(batches)
            except RuntimeError as error:
                print("forked process" in str(error), ids(stoker.Loader(data, 4)) == list(range(2000)), flush=True)
    """
    assert run_python(code).split() == ["True"] * 3


def test_a_second_thread_on_one_loop_is_refused_and_the_first_loses_nothing():
    entered, go_on = threading.Event(), threading.Event()

    def held(batch):
        entered.set(), go_on.wait(30)
        return batch

    batches = iter(Loader(Dataset(Numbers(40)).map(held), 4))
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(ids, batches)
        entered.wait(30)
        with pytest.raises(RuntimeError, match="two threads"):
            next(batches)
        go_on.set()
    assert seen.result() == list(range(40))


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_ctrl_c_at_any_moment_arrives_as_itself(workers):
    code = f"""
        import random, signal, numpy as np, stoker
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        data, caught = stoker.from_arrays({{"x": np.arange(4000)}}).map(dict), 0
        next(iter(stoker.Loader(data, 8)))
        random.seed(0)
        for _ in range(100):
            with stoker.Loader(data, 8, shuffle=True, workers={workers}, epochs=None) as loader:
                batches = iter(loader)
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
                    for _ in zip(range(200_000), batches):
                        pass
                except KeyboardInterrupt:
                    caught += 1
        print(caught)
    """
    assert run_python(code).split() == ["100"]


def test_the_interpreter_exits_with_a_stuck_reader_and_with_busy_kernels():
    code = """
        import time, numpy as np, stoker
        busy = iter(stoker.Loader(stoker.from_arrays(np.zeros((10**5, 64))), 64, shuffle=True, epochs=None))
        stuck = stoker.from_arrays(np.arange(9)).map(lambda batch: time.sleep(999 * batch["data"][0]) or batch)
        waiting = iter(stoker.Loader(stuck, 1, workers=2))
        print(len(next(busy)["data"]), len(next(waiting)["data"]))
    """
    assert run_python(code).split() == ["64", "1"]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_trainer_that_waits_for_a_batch(sent):
    code = """
        import signal, threading, time, numpy as np, stoker
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def slow(batch):
            time.sleep(0.05)
            return batch
        loader = stoker.Loader(stoker.from_arrays(np.arange(9)).map(slow), 1, epochs=None)
        try:
            for batch in loader:
                print(flush=True)
        except KeyboardInterrupt:
            deadline = time.monotonic() + 5
            while threading.active_count() > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            raise SystemExit(40 + threading.active_count())
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], stdout=subprocess.PIPE, cwd=ROOT) as trainer:
        trainer.stdout.readline()
        time.sleep(0.02)
        trainer.send_signal(sent)
        assert trainer.wait(30) == (41 if sent == signal.SIGINT else -sent)


MEMORY = """
    import sys, numpy as np, stoker
    from benchmarks.probes import private_megabytes
    data = {data}
    before = peak = private_megabytes()
    for step, batch in enumerate(stoker.Loader(data, 512, prefetch="4MiB", {options})):
        peak = max(peak, private_megabytes()) if step % 8 == 0 else peak
    print(peak - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("data", "options", "most"),
    [
        ("stoker.open(sys.argv[1], format='raw', dtype='f4', shape=64)", "shuffle=True", 25),
        (
            "stoker.open(sys.argv[1], format='raw', dtype='f4', shape=64)",
            "shuffle=stoker.Shuffle('32MiB', mode='blocks'), workers=4",
            2 * 33.6 + 25,
        ),
        ("stoker.tokens(sys.argv[1], 128, dtype='i8')", "shuffle=True", 25),
        ("stoker.from_arrays({'s': [str(i) for i in range(2_000_000)]})", "shuffle=True, workers=8, epochs=3", 25),
    ],
)
def test_private_memory_is_two_windows_and_the_prefetch(tmp_path, data, options, most):
    (path := tmp_path / "zeros").touch()
    os.truncate(path, 512 << 20)
    assert float(run_python(MEMORY.format(data=data, options=options), path)) < most


def test_stats_count_what_was_delivered_and_name_the_bottleneck():
    def slow(batch):
        time.sleep(0.02)
        return batch

    loader = Loader(stoker.from_arrays({"x": [[1], [1, 2, 3]] * 10}).map(slow), 4)
    assert str(loader.stats()) == "No batches yet."
    size = sum(batch["x"].nbytes for batch in loader)
    stats = loader.stats()
    assert (stats.rows, stats.batches, stats.bytes, stats.padding) == (20, 5, size, pytest.approx(1 / 3))
    assert stats.stage_seconds["transform"] >= 0.1 and 0 < stats.wait_seconds <= stats.elapsed_seconds
    assert "Bottleneck: transform" in str(stats) and "workers=4" in str(stats)


def test_stats_show_chunks_that_are_decoded_many_times():
    loader = Loader(Blocks([50] * 20), 10, shuffle=Shuffle(1000, mode="full"), workers=0, prefetch=1)
    list(loader)
    assert loader.stats().decode_ratio > 30 and "× what was needed" in str(loader.stats())
