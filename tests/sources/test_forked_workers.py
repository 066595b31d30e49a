"""A dataset of each format is read in the parent, and then in the forked workers of PyTorch's own loader."""

import io
import json
import sqlite3
import tarfile
import threading
import zipfile
from contextlib import closing
from functools import partial

import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pytest
import zarr
from PIL import Image
from pyarrow import feather, parquet
from torch.utils.data import DataLoader

import stoker
from stoker.readers import HDF5Reader
from tests import tfrecords
from tests.sources.test_documents import write_datatrove, write_megatron

IDS = np.arange(40)
TABLE = pa.table({"id": IDS})


def npy(folder):
    np.save(folder / "a.npy", IDS)
    return stoker.open(folder / "a.npy"), "data"


def npz(method, folder):
    with zipfile.ZipFile(folder / "a.npz", "w", method) as archive, archive.open("id.npy", "w") as entry:
        np.save(entry, IDS)
    return stoker.open(folder / "a.npz"), "id"


def raw(folder):
    IDS.tofile(folder / "a.bin")
    return stoker.open(folder / "a.bin", format="raw", dtype="int64"), "data"


def hdf5(folder, **options):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("id", data=IDS, chunks=(8,), compression="gzip")
    return stoker.open(folder / "a.h5", **options), "id"


def hdf5_groups(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update({f"{number}/id": number for number in IDS})
    return stoker.open(folder / "a.h5", rows_in="/"), "id"


def zarr_array(folder):
    zarr.create_array(folder / "a.zarr", data=IDS, chunks=(8,))
    return stoker.open(folder / "a.zarr"), "data"


def parquet_files(folder):
    for number in range(10):
        parquet.write_table(TABLE.slice(4 * number, 4), folder / f"{number}.parquet")
    return stoker.open(folder), "id"


def arrow(compression, folder):
    feather.write_feather(TABLE, folder / "a.arrow", compression=compression, chunksize=16)
    return stoker.open(folder / "a.arrow"), "id"


def database(connect, name, folder):
    with closing(connect(folder / name)) as connection:
        connection.execute("CREATE TABLE t (id INTEGER)")
        connection.execute(f"INSERT INTO t VALUES {', '.join(f'({number})' for number in IDS)}")
        connection.commit()
    return stoker.open(folder / name), "id"


def text(name, lines, column, folder):
    (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return stoker.open(folder / name), column


def tfrecord(folder):
    for number in range(2):
        tfrecords.write(folder / f"{number}.tfrecord", [{"id": [one]} for one in IDS.reshape(2, -1)[number]])
    return stoker.open(folder), "id"


def webdataset(folder):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for number in IDS:
            member, content = tarfile.TarInfo(f"{number}.cls"), str(number).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stoker.open(folder / "a.tar"), "cls"


def megatron(folder):
    write_megatron(folder / "a", [[number] for number in IDS])
    return (data := stoker.open(folder / "a.idx")), data.columns[0]


def datatrove(folder):
    write_datatrove(folder / "a.ds", [[number] for number in IDS])
    return (data := stoker.open(folder / "a.ds")), data.columns[0]


def images(folder):
    for number in IDS:
        (folder / f"{number:02}").mkdir()
        Image.new("L", (1, 1)).save(folder / f"{number:02}" / "a.png")
    return stoker.open(folder), "label"


def cache(folder):
    data, column = npy(folder)
    return data.cache(folder / "cache"), column


FORMATS = {
    "npy": npy,
    "npz stored": partial(npz, zipfile.ZIP_STORED),
    "npz deflated": partial(npz, zipfile.ZIP_DEFLATED),
    "npz bzip2": partial(npz, zipfile.ZIP_BZIP2),
    "raw": raw,
    "hdf5": hdf5,
    "hdf5 groups": hdf5_groups,
    "reader": partial(hdf5, reader=HDF5Reader),
    "zarr": zarr_array,
    "parquet": parquet_files,
    "arrow": partial(arrow, "uncompressed"),
    "arrow zstd": partial(arrow, "zstd"),
    "sqlite": partial(database, sqlite3.connect, "a.sqlite"),
    "duckdb": partial(database, duckdb.connect, "a.duckdb"),
    "csv": partial(text, "a.csv", ["id", *IDS], "id"),
    "jsonl": partial(text, "a.jsonl", [json.dumps({"id": number}) for number in IDS.tolist()], "id"),
    "json": partial(text, "a.json", [json.dumps([{"id": number} for number in IDS.tolist()])], "id"),
    "text": partial(text, "a.txt", IDS, "text"),
    "tfrecord": tfrecord,
    "webdataset": webdataset,
    "megatron": megatron,
    "datatrove": datatrove,
    "images": images,
    "cache": cache,
}


def numbers(rows, column):
    return [int(np.ravel(row[column])[0]) for row in rows]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("name", FORMATS)
def test_forked_workers_read_beside_a_parent_that_is_reading(tmp_path, name):
    data, column = FORMATS[name](tmp_path)
    rows, done, seen = [25, 3, 39], threading.Event(), []

    def read():
        seen.append(numbers([data[row] for row in rows], column))

    def keep_reading():
        while not done.wait(0.001):
            read()

    read()
    collate = partial(numbers, column=column)
    loader = DataLoader(data, 8, num_workers=2, multiprocessing_context="fork", collate_fn=collate, timeout=60)
    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        batches = list(loader)
    finally:
        done.set()
        reader.join()
    read()
    assert batches == IDS.reshape(5, 8).tolist()
    assert all(found == rows for found in seen)
