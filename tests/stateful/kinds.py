"""A small dataset of every kind. Each has the column `id`, from which all its other values follow."""

import json
import sqlite3
from contextlib import closing
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import stoker
from tests import tfrecords
from tests.images.support import write_tar
from tests.readers import plugins
from tests.sources.test_documents import write_megatron

COUNTS = [9, 1, 14, 6, 11, 7]
ROWS = list(range(sum(COUNTS)))
PARTS = [part.tolist() for part in np.split(np.array(ROWS), np.cumsum(COUNTS)[:-1])]


def run_of(row):
    """The tokens of a row. No other row has any of them."""
    return [10 * row + 1 + at for at in range(row * 5 % 7 + 1)]


def record(row):
    return {"id": row, "run": run_of(row)}


def with_runs(batch):
    return batch | {"run": stoker.Ragged.from_rows(map(run_of, batch["id"].tolist()), np.int64)}


def _files(suffix, write, folder):
    """A file for each part, since a file of a test's size may be one block."""
    for number, rows in enumerate(PARTS):
        write(folder / f"{suffix}-{number}.{suffix}", rows)
    return str(folder / f"{suffix}-*.{suffix}")


def _table(rows):
    return pa.Table.from_pylist(list(map(record, rows)))


def _hdf5(path, rows):
    with h5py.File(path, "w") as file:
        file.create_dataset("id", data=rows, chunks=(1,), compression="gzip")
        runs = file.create_dataset("run", (len(rows),), h5py.vlen_dtype("int64"))
        for at, row in enumerate(rows):
            runs[at] = run_of(row)


def _zarr(path, rows):
    zarr.open_group(path, mode="w").create_array("id", data=np.array(rows), chunks=(4,))


def _arrow(path, rows):
    with pa.ipc.new_file(path, _table(rows).schema) as writer:
        writer.write_table(_table(rows), max_chunksize=5)


def _sqlite(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table numbers (id integer primary key)")
        database.executemany("insert into numbers values (?)", zip(rows))


_WRITERS = {
    "npy": np.save,
    "npz": lambda path, rows: np.savez_compressed(path, id=rows),
    "h5": _hdf5,
    "zarr": _zarr,
    "parquet": lambda path, rows: pq.write_table(_table(rows), path, row_group_size=4),
    "arrow": _arrow,
    "sqlite": _sqlite,
    "tfrecord": lambda path, rows: tfrecords.write(path, map(record, rows)),
    "csv": lambda path, rows: path.write_text("id,word\n" + "".join(f"{row},w{row}\n" for row in rows)),
    "jsonl": lambda path, rows: path.write_text("".join(json.dumps(record(row)) + "\n" for row in rows)),
    "tar": lambda path, rows: write_tar(path, [(f"{row}.id", b"%d" % row) for row in rows]),
}


def _opened(suffix, folder):
    data = stoker.open(_files(suffix, _WRITERS[suffix], folder))
    return data.rename({"data": "id"}) if suffix == "npy" else data


def _tokens(folder):
    files = _files("u16", lambda path, rows: np.array([*rows, 0], "uint16").tofile(path), folder)
    return stoker.tokens(files, 1, dtype="uint16").map(lambda batch: {"id": batch["inputs"][:, 0]})


def _documents(folder):
    files = _files("bin", lambda path, rows: write_megatron(path.with_suffix(""), list(map(run_of, rows))), folder)
    data = stoker.open(files).rename({"tokens": "run"})
    return data.with_index("id")


class _Object:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return record(row)


def _in_memory(rows):
    return stoker.from_arrays({"id": rows, "run": list(map(run_of, rows))})


def _views(folder):
    both = stoker.zip([_opened("zarr", folder), _opened("parquet", folder).select("run")])
    return both.where(lambda batch: batch["id"] % 9 > 0, "id").take(slice(None, None, -1)).cast({"id": "int32"})


def _mix(folder, weights, length):
    return stoker.mix([_opened("parquet", folder), _in_memory([50, 51, 52, 53])], weights, length=length)


_parquet = partial(_opened, "parquet")
_REPEATS = [row * row % 48 for row in ROWS]

# How to make each in an empty folder, and the rows of one epoch. None stands for rows that each epoch draws anew.
KINDS = {
    **{suffix: (partial(_opened, suffix), ROWS) for suffix in _WRITERS},
    "arrays": (lambda _: _in_memory(ROWS), ROWS),
    "three rows": (lambda _: _in_memory(ROWS[:3]), ROWS[:3]),
    "tokens": (_tokens, ROWS),
    "documents": (_documents, ROWS),
    "reader": (lambda at: stoker.open(plugins.write(at, COUNTS), reader=plugins.Numbers).rename({"n": "id"}), ROWS),
    "object": (lambda _: stoker.Dataset(_Object()), ROWS),
    "views": (_views, [row for row in ROWS if row % 9]),
    "repeats": (lambda at: _parquet(at).take(_REPEATS), _REPEATS),
    "sliding": (
        lambda at: _opened("zarr", at).sliding(3, across_files=True).map(lambda batch: {"id": batch["id"][:, 2]}),
        ROWS[2:],
    ),
    "cache": (lambda at: _parquet(at).cache(at / "cache"), ROWS),
    "concat": (lambda at: stoker.concat([_parquet(at), _in_memory([50, 51]), _opened("h5", at)]), ROWS * 2 + [50, 51]),
    "mix": (lambda at: _mix(at, [4, 1], 60), ROWS + [50, 51, 52, 53] * 3),
    "mix of broken passes": (lambda at: _mix(at, [7, 3], 53), None),
    "resample": (
        lambda at: _parquet(at).resample([row % 3 for row in ROWS]),
        [row for row in ROWS for _ in range(row % 3)],
    ),
    "resample with rounding": (lambda at: _parquet(at).resample([row % 5 + 0.5 for row in ROWS], length=55), None),
    "stream": (lambda _: stoker.from_iterable(lambda: map(record, ROWS), buffer=10, sharded=False), ROWS),
}
