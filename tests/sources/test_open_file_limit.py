"""Few descriptors are enough for many files, and too few give an error that says so."""

import sqlite3
from contextlib import closing

import duckdb
import h5py
import numpy as np
import zarr

from tests.support import run_python


def write_sqlite(path, rows, mode="WAL"):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = {mode}; CREATE TABLE t (x INTEGER)")
        connection.executemany("INSERT INTO t VALUES (?)", [(row,) for row in rows])


def test_all_formats_share_one_bound_on_idle_files(tmp_path):
    for number in range(70):
        write_sqlite(tmp_path / f"{number}.db", [number], "WAL" if number % 2 else "DELETE")
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=[70 + number], compression=1)
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        data = stoker.concat([stoker.open(f"{sys.argv[1]}/*.{ending}") for ending in ("db", "h5")])
        loader = stoker.Loader(data, 10, shuffle=True, workers=2)
        assert sorted(row for batch in loader for row in batch["x"]) == list(range(140))
    """
    run_python(code, tmp_path)


def test_with_any_number_of_spare_descriptors_rows_are_right_or_the_limit_is_named(tmp_path):
    x = np.arange(1, 13)
    write_sqlite(tmp_path / "a.db", x.tolist())
    with duckdb.connect(tmp_path / "a.duckdb") as connection:
        connection.execute("CREATE TABLE t AS SELECT range AS x FROM range(1, 13)")
    zarr.create_group(tmp_path / "a.zarr").create_array("x", data=x, chunks=(4,))
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    for start in range(0, 12, 2):
        with h5py.File(tmp_path / f"{start}.h5", "w") as file:
            layout[start : start + 2] = h5py.VirtualSource(file.create_dataset("x", data=x[start : start + 2]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=x, compression=1)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    code = """
        import contextlib, itertools, os, resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        def outcome(read, spare):
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            list(map(os.close, taken[:spare]))
            try:
                with read() as data:
                    return data[:]["x"].tolist() == list(range(1, 13)) or "wrong rows"
            except Exception as error:
                return False if "open files" in str(error) and "ulimit -n" in str(error) else repr(error)
            finally:
                list(map(os.close, taken[spare:]))

        for name in ("a.db", "a.duckdb", "a.zarr", "a.h5", "virtual.h5", "linked.h5"):
            with stoker.open(path := f"{sys.argv[1]}/{name}") as data:
                data[:]
            for read in (lambda: stoker.open(path), lambda: data):
                outcomes = [outcome(read, spare) for spare in (0, 1, 2, 3, 5, 16)]
                assert set(outcomes) == {False, True} and outcomes[-1], (name, outcomes)
    """
    run_python(code, tmp_path)
