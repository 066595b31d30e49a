"""A small file of each format, with one column of the given numbers."""

import gzip
import io
import json
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

import stoker
from tests import tfrecords


def _lines(values, line):
    return "".join(line.format(value) + "\n" for value in values.tolist())


def _tar(path, values):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for row, value in enumerate(values.tolist()):
            member = tarfile.TarInfo(f"{row}.cls")
            member.size = len(content := b"%d" % value)
            archive.addfile(member, io.BytesIO(content))


def _tfrecord(path, values):
    tfrecords.write(path, [{"x": value} for value in values[:, None]], gzip.compress if path.suffix == ".gz" else bytes)


def _sqlite(path, values):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (x)")
        database.executemany("INSERT INTO t VALUES (?)", values[:, None].tolist())


WRITERS = {
    "npy": np.save,
    "raw": lambda path, values: values.tofile(path),
    "tokens": lambda path, values: values.astype(np.uint32).tofile(path),
    "npz": lambda path, values: np.savez(path, x=values),
    "deflated.npz": lambda path, values: np.savez_compressed(path, x=values),
    "parquet": lambda path, values: pq.write_table(
        pa.table({"x": values}), path, compression="none", use_dictionary=False, write_statistics=False
    ),
    "arrow": lambda path, values: pyarrow.feather.write_feather(pa.table({"x": values}), path, "uncompressed"),
    "csv": lambda path, values: path.write_text("x\n" + _lines(values, "{}")),
    "csv.gz": lambda path, values: path.write_bytes(gzip.compress(b"x\n" + _lines(values, "{}").encode())),
    "wide.csv": lambda path, values: path.write_text("x\n" + _lines(values, "{}"), "utf-16"),
    "jsonl": lambda path, values: path.write_text(_lines(values, '{{"x": {}}}')),
    "json": lambda path, values: path.write_text(json.dumps([{"x": value} for value in values.tolist()])),
    "tfrecord": _tfrecord,
    "tfrecord.gz": _tfrecord,
    "tar": _tar,
    "tar.gz": _tar,
    "sqlite": _sqlite,
}


def write(folder, kind, values, stem="a"):
    WRITERS[kind](path := folder / f"{stem}.{kind}", values)
    return path


def opened(kind, paths):
    if kind == "tokens":
        return stoker.tokens(paths, 1, dtype="uint32").select("inputs")
    if kind == "raw":
        return stoker.open(paths, format="raw", dtype="int64")
    if kind == "wide.csv":
        return stoker.open(paths, encoding="utf-16")
    return stoker.open(paths, columns=["cls"] if "tar" in kind else None)


def numbers(batch):
    (column,) = batch.values()
    return np.ravel(column).tolist()
