"""Small files of every format, each with the given numbers as its rows."""

import io
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from tests import tfrecords


def _hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=np.array(values, "i8"), **options)


def _arrow(path, values, compression=None):
    table = _table(values)
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table)


def _table(values):
    return pa.table({"v": pa.array(values, pa.int64())})


def _sqlite(path, values):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table t (v integer)")
        connection.executemany("insert into t values (?)", [(value,) for value in values])


def _tar(path, values):
    with tarfile.open(path, "w") as tar:
        for value in values:
            (member := tarfile.TarInfo(f"{value}.cls")).size = len(str(value))
            tar.addfile(member, io.BytesIO(str(value).encode()))


WRITERS = {
    ".npy": lambda path, values: np.save(path, np.array(values, "i8")),
    ".npz": lambda path, values: np.savez_compressed(path, v=np.array(values, "i8")),
    ".h5": _hdf5,
    ".hdf5": lambda path, values: _hdf5(path, values, compression="gzip", maxshape=(None,), chunks=(2,)),
    ".zarr": lambda path, values: zarr.open_group(path, mode="w").create_array("v", data=np.array(values, "i8")),
    ".parquet": lambda path, values: pq.write_table(_table(values), path, row_group_size=2),
    ".arrow": _arrow,
    ".feather": lambda path, values: _arrow(path, values, "zstd"),
    ".sqlite": _sqlite,
    ".csv": lambda path, values: path.write_text("v\n" + "".join(f"{value}\n" for value in values)),
    ".jsonl": lambda path, values: path.write_text("".join(json.dumps({"v": value}) + "\n" for value in values)),
    ".tfrecord": lambda path, values: tfrecords.write(path, [{"v": [value]} for value in values]),
    ".tar": _tar,
}


def write(path, values=(1,)):
    """The format is that of the first known extension in the name."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if ".png" in path.suffixes:
        Image.new("L", (2, 2), values[0]).save(path, "PNG")
    else:
        WRITERS[next(one for suffix in path.suffixes if (one := suffix.partition("-")[0]) in WRITERS)](path, values)
    return path


def values(data):
    name = next(name for name in ("v", "data", "cls") if name in data.columns)
    return np.ravel(data[:][name]).tolist()
