"""`where`, `distinct` and `cache` give the same result whoever does their work."""

import io
import os
import threading

import numpy as np
import pytest

import stoker
from stoker.engine import scan
from tests.doubles import Blocks, ids, plain


def with_digit(batch):
    return batch | {"digit": batch["id"] % 7}


@pytest.mark.parametrize("workers", [None, 0, 3, stoker.Processes(2)], ids=repr)
def test_every_kind_of_worker_gives_the_same(workers, tmp_path):
    data = stoker.Dataset(Blocks([300] * 20)).map(with_digit)
    kept = data.where(lambda batch: batch["digit"] == 3, ["digit"], workers=workers)
    assert ids(stoker.Loader(kept, 100)) == list(range(3, 6000, 7))
    assert data.distinct("digit", workers=workers) == list(range(7))
    cached = data.cache(tmp_path, key="digits", workers=workers)
    assert plain(stoker.Loader(cached, 100)) == plain(stoker.Loader(data, 100))


def test_by_default_a_predicate_runs_in_the_callers_thread_in_the_rows_order():
    seen, threads = set(), set()

    def is_new(batch):
        threads.add(threading.current_thread())
        return [value not in seen and not seen.add(value) for value in batch["x"].tolist()]

    data = stoker.from_arrays({"x": np.arange(400_000) // 2 % 150_000, "id": np.arange(400_000)})
    assert ids(stoker.Loader(data.where(is_new, ["x"]), 50_000)) == list(range(0, 300_000, 2))
    assert threads == {threading.current_thread()}


def test_processes_run_the_predicate():
    own = os.getpid()
    data = stoker.from_arrays({"x": np.arange(10)})
    assert len(data.where(lambda batch: np.full(10, os.getpid() != own), ["x"], workers=stoker.Processes(1))) == 10


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_alone(is_terminal, monkeypatch):
    (screen := io.StringIO()).isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(scan, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    stoker.from_arrays({"x": np.arange(300_000)}).where(lambda batch: batch["x"] > 0, ["x"])
    assert ("%" in screen.getvalue()) == is_terminal
