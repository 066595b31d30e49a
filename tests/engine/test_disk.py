"""Blocks that are decoded to the disk, and rows that a window turns out to have no memory for."""

import errno
import os
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import Field, Loader, Processes, Ragged, Shuffle
from tests.doubles import Blocks, ids
from tests.support import run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore:a shuffle window"),
    pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc"),
]


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """A function that gives the bytes of the nameless files that this process has in the cache folder."""
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))

    def sizes():
        found = {}
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                if str(tmp_path / "cache") in os.readlink(link):
                    status = link.stat()
                    found[link.name, status.st_ino] = status.st_size
        return found

    def measure():
        # Files come and go during a look, so only those that are still there at a second one were there together.
        first, second = sizes(), sizes()
        total = sum({inode: size for (name, inode), size in first.items() if (name, inode) in second}.values())
        assert not list(tmp_path.glob("cache/decoded/*"))
        return total

    return measure


@pytest.fixture
def table(tmp_path):
    rows = np.arange(60_000)
    columns = {
        "id": rows,
        "text": [None if row % 7 == 0 else f"row {row}" for row in rows],
        "run": [[row] * (row % 3) for row in rows.tolist()],
        "x": pa.FixedSizeListArray.from_arrays(np.repeat(rows, 16).astype("f4"), 16),
        "gappy": pa.array(rows, mask=rows % 5 == 0),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=20_000)
    return stoker.open(tmp_path / "a.parquet").fill_null({"gappy": -1})


@pytest.mark.parametrize("workers", [0, 3, Processes(1)])
def test_every_kind_of_column_comes_back_and_is_decoded_once(table, on_disk, workers):
    data = table.map(dict) if isinstance(workers, Processes) else table
    with Loader(data, 3000, shuffle=Shuffle("4MiB"), epochs=2, workers=workers) as loader:
        for batch in loader:
            rows = batch["id"]
            assert len(set(rows // 20_000)) == 3 and (batch["x"] == rows[:, None]).all()
            assert batch["text"] == [None if row % 7 == 0 else f"row {row}" for row in rows]
            assert (batch["gappy"] == np.where(rows % 5, rows, -1)).all()
            assert (batch["run"].sum(axis=1) == rows * (rows % 3)).all()
        stats = loader.stats()
        assert stats.rows == 120_000 and stats.decoded_bytes < 0.51 * stats.needed_bytes and on_disk() > 0
    assert on_disk() == 0


def test_a_reordered_subset_is_read_through_the_disk(table, on_disk):
    rows = np.random.default_rng(0).permutation(60_000)[:50_000]
    with Loader(table.take(rows), 5000, shuffle=Shuffle("4MiB")) as loader:
        assert sorted(ids(loader)) == sorted(rows) and on_disk() > 0
        assert loader.stats().decoded_bytes < 1.3 * loader.stats().needed_bytes


def test_the_disk_stays_within_its_limit(tmp_path, on_disk):
    x = np.arange(64 * 4000 * 16, dtype=np.float32)
    pq.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(x, 16)}), tmp_path / "a.parquet", row_group_size=4000
    )
    with Loader(stoker.open(tmp_path / "a.parquet"), 2000, shuffle=Shuffle("512KiB", disk="4MiB"), epochs=2) as loader:
        taken = [on_disk() for _ in loader]
    assert 2 << 20 < max(taken) <= 4 << 20


def test_a_bad_row_costs_only_itself(on_disk):
    with Loader(Blocks([2000] * 4, bad=[2500]), 500, shuffle=Shuffle("256KiB"), skip_errors=1) as loader:
        assert sorted(ids(loader)) == [row for row in range(8000) if row != 2500]


@contextmanager
def small_disk(size):
    """The limit on a file's size fails writes as a full disk does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("skip_errors", [0, 5])
def test_a_full_disk_is_named_and_leaves_nothing_and_the_loop_can_go_on(table, on_disk, skip_errors):
    with Loader(table, 3000, shuffle=Shuffle("4MiB"), skip_errors=skip_errors, workers=0) as loader:
        batches = iter(loader)
        with small_disk(1 << 20), pytest.raises(OSError, match="decoded is full.*STOKER_CACHE.*disk=") as caught:
            next(batches)
        assert caught.value.errno == errno.EFBIG and on_disk() == 0
        assert sorted(ids(batches)) == list(range(60_000))


class Underestimated:
    """Its rows are a hundred times as large as it says."""

    block_starts, block_bytes = np.arange(0, 3000, 50), 50 * 100
    schema = {"id": Field(np.dtype("i8")), "text": Field(np.dtype(object)), "run": Field(np.dtype("f4"), (None, 2))}  # noqa: RUF012

    def __len__(self):
        return 3000

    def read(self, rows, columns):
        runs = Ragged.from_rows([np.full((row % 4 * 400, 2), row, "f4") for row in rows])
        return {"id": rows, "text": [None if row % 9 == 0 else f"{row:5000}" for row in rows], "run": runs}


@pytest.mark.parametrize("shuffle", [Shuffle("1MiB"), Shuffle("200KiB")])
def test_rows_beyond_a_windows_memory_are_kept_on_the_disk(on_disk, shuffle):
    with Loader(Underestimated(), 100, shuffle=shuffle, collate_fn=stoker.Pad(columns=[])) as loader:
        seen, most = [], 0
        for batch in loader:
            want = Underestimated().read(batch["id"], None)
            assert batch["text"] == want["text"] and np.array_equal(batch["run"].offsets, want["run"].offsets)
            assert np.array_equal(batch["run"].values, want["run"].values)
            seen, most = seen + batch["id"].tolist(), max(most, on_disk())
    assert sorted(seen) == list(range(3000)) and most > 5 << 20 and on_disk() == 0


def test_the_users_limit_on_the_disk_holds_when_the_estimate_is_wrong(on_disk):
    source = Underestimated()
    source.block_starts, source.block_bytes = np.arange(0, 3000, 250), 200_000
    with pytest.raises(OSError, match=r"larger than their metadata.*Shuffle\(disk"):
        list(Loader(source, 100, shuffle=Shuffle("512KiB", disk="4MiB")))
    assert on_disk() == 0 and Shuffle(disk="0B").disk == 0


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_strings_that_the_footer_hides_stay_within_their_window(tmp_path, options):
    long = ["a" * 20_000 + str(row % 2) for row in range(500)]
    values = pa.chunked_array([pa.array([str(row) for row in range(500)] + long)] * 40)
    pq.write_table(pa.table({"s": values}), tmp_path / "a.parquet", **options)
    code = """
        import sys, stoker
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        data = stoker.open(sys.argv[1])
        before = peak()
        next(iter(stoker.Loader(data, 32, shuffle=stoker.Shuffle("16MiB"), prefetch=2, workers=0)))
        print(peak() - before)
    """
    assert int(run_python(code, tmp_path / "a.parquet")) < 200  # of 400 MB
