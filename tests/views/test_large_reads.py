"""A large read is divided among the threads that have no job."""

import itertools
import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import _kernels
from stoker.runner import threads
from stoker.views import large_reads
from stoker.views.request import Context, Request


@pytest.fixture(scope="module", autouse=True)
def four_cores():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "usable_cpus", lambda: 4)
        yield


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(large_reads, "_PART_BYTES", 1000)


def stamped(count, width):
    return np.arange(count * width, dtype=np.int32).reshape(count, width)


def assert_epoch(data, x, batch_size, **options):
    batches = list(stoker.Loader(data, batch_size, shuffle=True, **options))
    order = np.concatenate([batch["y"] for batch in batches])
    assert np.array_equal(np.sort(order), np.arange(len(x)))
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), x[order])


@given(st.integers(1, 300), st.integers(1, 700), st.integers(1, 90), st.integers(0, 5), st.integers(1, 4))
def test_batches_are_the_same_however_they_are_divided(count, width, batch_size, workers, prefetch):
    x = stamped(count, width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_reads, "_PART_BYTES", 1000)
        assert_epoch({"x": x, "y": np.arange(count)}, x, batch_size, workers=workers, prefetch=prefetch)


@pytest.mark.parametrize("order", "CF")
def test_so_are_those_of_files(tmp_path, small_parts, order):
    np.save(tmp_path / "x.npy", np.asarray(x := stamped(500, 77), order=order))
    np.save(tmp_path / "y.npy", np.arange(500))
    assert_epoch(stoker.open({name: tmp_path / f"{name}.npy" for name in "xy"}), x, 64, workers=4, prefetch=1)


@pytest.mark.parametrize("cores", [1, 4])
def test_a_thread_for_each_core_copies_though_prefetch_holds_one_batch(monkeypatch, cores):
    gather, together, copiers, calls = _kernels.gather, threading.Barrier(cores, timeout=30), [], itertools.count()

    def spy(*given):
        copiers.append(threading.get_ident())
        if next(calls) < cores:
            together.wait()
        gather(*given)

    monkeypatch.setattr(threads, "usable_cpus", lambda: cores)
    monkeypatch.setattr(_kernels, "gather", spy)
    x = stamped(8, 2 << 20)  # four parts
    with stoker.Loader({"x": x}, 8, workers=4, prefetch=1) as loader:
        assert np.array_equal(next(iter(loader))["x"], x)
    assert len(set(copiers[:4])) == cores


def test_a_helpers_failure_is_raised_once_every_part_has_ended(small_parts):
    begun, failed, ended = threading.Barrier(3, timeout=30), threading.Event(), []

    def read(request):
        begun.wait()
        if threading.current_thread() is helpers[0]:
            raise OSError("the disk failed")
        if threading.current_thread() is helpers[1]:
            ended.append(not failed.wait(0.2))

    def offer(work, count):
        helpers.extend(threading.Thread(target=work) for _ in range(count))
        for thread in helpers:
            thread.start()

    helpers = []
    schema = {"x": stoker.Field(np.dtype(np.uint8), (1000,))}
    with pytest.raises(OSError, match="the disk failed"):
        large_reads.read_in_parts(read, schema, 1000, Request.of(np.arange(3), Context(offer=offer)))
    failed.set()
    assert ended == [True]


def test_a_file_cut_short_under_a_divided_gather_is_named(tmp_path, small_parts):
    np.save(path := tmp_path / "x.npy", stamped(4000, 300))
    with stoker.Loader(stoker.open(path), 200, shuffle=True, workers=4, prefetch=1) as loader:
        next(batches := iter(loader))
        os.truncate(path, 4096)
        with pytest.raises(stoker.DataError, match="x.npy"):
            list(batches)
