"""Small files of each format. Rows are wide and mostly zeros, so that they make several blocks and pack well."""

import io
import json
import sqlite3
import tarfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

import stoker
from tests import tfrecords
from tests.compatibility.archives import HERE

ROWS = 400
IDS = np.arange(ROWS)
WIDE = np.zeros((ROWS, 4096), np.uint8)
TEXT = "x" * 4096 * 2


class Sample(NamedTuple):
    write: Callable
    open: Callable  # gives the column `id`, which is each row's number
    needs: tuple = ()


def opening(name, **options):
    return lambda: stoker.open(HERE / name, **options)


def _npy():
    np.save("id.npy", IDS)
    np.save("wide.npy", WIDE)


def _tokens(pattern):
    rows = stoker.tokens(HERE / pattern, 1, dtype="uint16")
    return rows.map(lambda batch: {"id": batch["inputs"][:, 0]})


def _hdf5():
    import h5py

    with h5py.File("data.h5", "w") as file:
        file.create_dataset("id", data=IDS, chunks=(50,), compression="gzip")
        file.create_dataset("wide", data=WIDE, chunks=(20, 4096), compression="gzip")


def _zarr():
    import zarr

    group = zarr.open_group("data.zarr", mode="w")
    group.create_array("id", data=IDS, chunks=(50,))
    group.create_array("wide", data=WIDE, chunks=(20, 4096))


def _table():
    import pyarrow as pa

    return pa.table({"id": IDS, "text": [f"{row}{TEXT}" for row in IDS], "run": [[row] * (row % 4) for row in IDS]})


def _parquet():
    import pyarrow.parquet as pq

    Path("parts").mkdir()
    for number, part in enumerate([_table()[:150], _table()[150:]]):
        pq.write_table(part, f"parts/{number}.parquet", row_group_size=25, compression="zstd", write_statistics=False)


def _arrow():
    import pyarrow as pa

    with pa.ipc.new_file("data.arrow", _table().schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as out:
        out.write_table(_table(), 25)


def _sqlite():
    with closing(sqlite3.connect("data.db")) as connection, connection:
        connection.execute("create table rows (key integer primary key, id integer, text text)")
        connection.executemany("insert into rows values (?, ?, ?)", [(3 * row, row, TEXT) for row in range(ROWS)])


def _csv():
    return ("id,text\n" + "".join(f"{row},é{TEXT}\n" for row in IDS)).encode()


def _jsonl():
    Path("data.jsonl").write_text("".join(json.dumps({"id": row, "text": TEXT}) + "\n" for row in range(ROWS)))


def _tfrecord():
    tfrecords.write(Path("data.tfrecord"), [{"id": [row], "blob": [bytes(1000 + row % 3)]} for row in range(ROWS)])


def _webdataset():
    with tarfile.open("data.tar", "w") as tar:
        for row in range(ROWS):
            for name, content in {f"{row:03}.cls": b"%d" % row, f"{row:03}.bin": bytes(2000)}.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))


ARROW = ("pyarrow",)
SAMPLES = {
    "npy": Sample(_npy, lambda: stoker.open({"id": HERE / "id.npy", "wide": HERE / "wide.npy"})),
    "npz": Sample(lambda: np.savez_compressed("data.npz", id=IDS, wide=WIDE), opening("data.npz")),
    "tokens": Sample(lambda: np.arange(ROWS + 1, dtype="<u2").tofile("data.bin"), lambda: _tokens("data.bin")),
    "hdf5": Sample(_hdf5, opening("data.h5"), ("h5py",)),
    "zarr": Sample(_zarr, opening("data.zarr"), ("zarr",)),
    "parquet": Sample(_parquet, opening("parts"), ARROW),
    "arrow": Sample(_arrow, opening("data.arrow"), ARROW),
    "sqlite": Sample(_sqlite, lambda: stoker.sql(f"sqlite:///{HERE}/data.db", "rows"), ("adbc_driver_sqlite",)),
    "csv": Sample(lambda: Path("data.csv").write_bytes(_csv()), opening("data.csv"), ARROW),
    "jsonl": Sample(_jsonl, opening("data.jsonl"), ARROW),
    "tfrecord": Sample(_tfrecord, opening("data.tfrecord")),
    "webdataset": Sample(_webdataset, lambda: opening("data.tar")().rename({"cls": "id"})),
}
