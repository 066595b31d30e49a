"""The soak's files, and the ways in which they are read and made to fail. Every value follows from its row."""

import os
import random
import sqlite3
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

import stoker
from stoker import ByLength, Processes, Shuffle
from tests import tfrecords

ROWS, FEW, WIDTH, BLOCK = 60_000, 6000, 64, 250
DAMAGED = (1500, 3001, 5999)
WINDOW = Shuffle("3MiB")


class Passing(OSError):
    """A failure that does not come again."""


class Recipe(NamedTuple):
    data: stoker.Dataset
    batch_size: object
    options: dict
    rows: int = ROWS
    lost: tuple = ()


def vectors(rows):
    return (rows[:, None] + np.arange(WIDTH)).astype(np.float32)


def runs(rows):
    lengths = rows % 23 + 1
    return stoker.Ragged(np.repeat(rows + 1, lengths), np.append(0, np.cumsum(lengths)))


def check_values(batch):
    rows = batch["id"]
    if len(rows) and "x" in batch:
        assert np.array_equal(batch["x"], vectors(rows)), f"x is wrong among the rows {rows}"
    if len(rows) and "run" in batch:
        filled = np.arange(max(rows % 23) + 1) <= rows[:, None] % 23
        assert np.array_equal(batch["run"], filled * (rows[:, None] + 1)), f"run is wrong among the rows {rows}"


def write(folder):
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zarr

    rows = np.arange(ROWS)
    x, run = vectors(rows), runs(rows)
    np.save(folder / "id.npy", rows)
    np.save(folder / "x.npy", x)
    table = {
        "id": rows,
        "x": pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH),
        "run": pa.LargeListArray.from_arrays(run.offsets, run.values),
    }
    pq.write_table(pa.table(table), folder / "rows.parquet", row_group_size=BLOCK, compression="zstd")
    with h5py.File(folder / "rows.h5", "w") as file:
        group = zarr.open_group(folder / "rows.zarr", mode="w")
        for name, values in {"id": rows, "x": x}.items():
            chunks = (BLOCK, *values.shape[1:])
            file.create_dataset(name, data=values, chunks=chunks, compression="gzip")
            group.create_array(name, data=values, chunks=chunks)
    with closing(sqlite3.connect(folder / "rows.db")) as database, database:
        database.execute("create table numbers (id integer primary key)")
        database.executemany("insert into numbers values (?)", zip(range(ROWS)))
    records = [bytearray(tfrecords.framed(tfrecords.example({"id": row}))) for row in range(FEW)]
    for row in DAMAGED:
        records[row][-5] ^= 1
    (folder / "rows.tfrecord").write_bytes(b"".join(records))


class Flaky:
    """A chunked source, of which one read in ten fails."""

    block_starts, block_bytes = np.arange(0, ROWS, BLOCK), BLOCK * WIDTH * 4

    def __init__(self):
        self.schema = {"id": stoker.Field(np.dtype("int64")), "x": stoker.Field(np.dtype("float32"), (WIDTH,))}

    def __len__(self):
        return ROWS

    def read(self, rows, columns):
        if random.random() < min(0.1, len(rows) / 2000):
            raise Passing("the disk hiccuped")
        batch = {"id": rows, "x": vectors(rows)}
        return {name: batch[name] for name in columns or batch}


def _sometimes_fails(batch):
    if random.random() < 0.02:
        raise Passing("the augmentation hiccuped")
    return batch


def _stamped(batch):
    return batch | {"pid": np.full(len(batch["id"]), os.getpid())}


def _stream():
    return ({"id": row, "run": [row + 1] * (row % 23 + 1)} for row in range(FEW))


def recipes(folder, url):
    arrays = stoker.open({"id": folder / "id.npy", "x": folder / "x.npy"})
    parquet, hdf5, zarr = (stoker.open(folder / f"rows.{kind}") for kind in ("parquet", "h5", "zarr"))
    remote = stoker.open(f"{url}/rows.parquet", storage_options={"timeout": 0.5})
    halves = [hdf5.take(slice(ROWS // 2)), arrays.take(slice(ROWS // 2, None))]
    threaded = partial(dict, shuffle=WINDOW, workers=3)
    return {
        "parquet by length": Recipe(parquet, ByLength("run", max_tokens=4096), threaded()),
        "zarr": Recipe(zarr, 256, threaded(workers=None)),
        "sqlite": Recipe(stoker.sql(f"sqlite:///{folder}/rows.db", "numbers"), 256, threaded(shuffle=Shuffle("80kB"))),
        "mix with a failing map": Recipe(stoker.mix(halves, [1, 1]).map(_sometimes_fails), 256, threaded()),
        "failing source": Recipe(stoker.Dataset(Flaky()), 256, threaded()),
        "failing store": Recipe(remote, 256, threaded()),
        "damaged tfrecord": Recipe(
            stoker.open(folder / "rows.tfrecord"), 64, threaded(skip_errors=len(DAMAGED)), FEW, DAMAGED
        ),
        "stream": Recipe(stoker.from_iterable(_stream, buffer=500, sharded=False), 64, threaded(shuffle=True), FEW),
        "processes": Recipe(hdf5.map(_stamped), 512, threaded(workers=Processes(2))),
    }
