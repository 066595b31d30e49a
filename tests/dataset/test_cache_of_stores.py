"""Every kind of store is cached once, and again after one value in its middle has changed."""

import sqlite3
from contextlib import closing

import duckdb
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr

import stoker


def hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)


def npz(save, path, x):
    with open(path, "wb") as stream:
        save(stream, x=x)


def sqlite(path, x):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS t (id INTEGER PRIMARY KEY, x INTEGER)")
        database.executemany("REPLACE INTO t VALUES (?, ?)", enumerate(x.tolist()))


def duck(path, x):
    with duckdb.connect(path) as database:
        database.register("given", pa.table({"x": x}))
        database.execute("CREATE OR REPLACE TABLE t AS SELECT * FROM given")


WRITERS = {
    "hdf5": hdf5,
    "chunked hdf5": lambda path, x: hdf5(path, x, chunks=(999,), compression="gzip"),
    "zarr": lambda path, x: zarr.open_group(path, mode="w").create_array("x", data=x, chunks=(999,)),
    "npz": lambda path, x: npz(np.savez, path, x),
    "compressed npz": lambda path, x: npz(np.savez_compressed, path, x),
    "parquet": lambda path, x: pq.write_table(pa.table({"x": x}), path, compression="none", use_dictionary=False),
    "arrow": lambda path, x: pyarrow.feather.write_feather(pa.table({"x": x}), path, "uncompressed"),
    "sqlite": sqlite,
    "duckdb": duck,
    "pandas": lambda path, x: pd.DataFrame({"x": x}),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_store_is_cached_once_and_never_stale(tmp_path, kind):
    x, path, folder = np.arange(9000), tmp_path / "store", tmp_path / "cache"
    for entries in (1, 2):
        x[2345] = -entries
        written = WRITERS[kind](path, x)
        for _ in range(2):
            with stoker.from_arrays(written) if kind == "pandas" else stoker.open(path) as data:
                assert np.array_equal(data.cache(folder)[:]["x"], x)
        assert sum(entry.is_dir() for entry in folder.iterdir()) == entries


def test_column_names_choose_among_a_stores_arrays_of_unequal_length(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for group in (file, zarr.open_group(tmp_path / "x.zarr", mode="w")):
            group["x"], group["meta"] = np.arange(5), np.arange(2)
            assert stoker.from_arrays(group, ["x"])[:]["x"].tolist() == [0, 1, 2, 3, 4]
