"""Every format from a real S3 server, against the same files on a disk."""

import gzip
import json
import pickle
import sqlite3
import zipfile
from contextlib import closing

import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

import stoker
from stoker import DataError
from stoker.dataset.dataset import view_of
from stoker.testing import check_source
from tests import tfrecords
from tests.images.support import encoded, noise, write_tar
from tests.sources.test_documents import documents, write_datatrove, write_megatron
from tests.support import few_blocks

ROWS = 3000
X, Y = np.random.default_rng(0).random((ROWS, 32), np.float32), np.arange(ROWS)
WORDS = [f"word {row % 7}" for row in range(ROWS)]


def table():
    x, kinds = pa.FixedSizeListArray.from_arrays(X.ravel(), 32), pa.array(WORDS).dictionary_encode()
    return pa.table({"x": x, "y": Y, "word": WORDS, "kind": kinds})


def npy_shards(path):
    path.mkdir()
    for number, part in enumerate(np.array_split(X, 12)):
        np.save(path / f"part-{number}.npy", part)


def partitioned(path):
    pq.write_to_dataset(table().append_column("half", pa.array(Y // 1500)), path, ["half"], row_group_size=500)


def arrow(new, compression=None):
    def write(path):
        with new(str(path), table().schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table(), 500)

    return write


def hugging_face(path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_dict({"y": Y, "word": WORDS})).save_to_disk(path)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, chunks=(256, 16), compression="gzip")
        file["group/y"], file["word"] = Y, WORDS


def zarr_group(version=3, **options):
    def write(path):
        group = zarr.open_group(path, mode="w", zarr_format=version)
        group.create_array("x", shape=X.shape, dtype=X.dtype, chunks=(500, 32), **options)[500:] = X[500:]
        group.create_array("inner/y", data=Y, chunks=(1000,))

    return write


def zipped_zarr(path):
    zarr_group()(folder := path.with_name("unzipped"))
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))


def database(connect):
    def write(path):
        with closing(connect(str(path))) as connection:
            connection.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, word TEXT)")
            connection.execute(f"INSERT INTO t VALUES {', '.join(map(str, enumerate(WORDS[:200])))}")
            connection.commit()

    return write


def tfds(path):
    path.mkdir()
    for name in ("dataset_info.json", "features.json"):
        (path / name).write_text("{}")
    for number in range(2):
        tfrecords.write(path / f"set-train.tfrecord-0000{number}-of-00002", [{"y": row} for row in range(200)])


def images(path):
    for number in range(24):
        (folder := path / f"class {number % 3}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(encoded(noise(8, 8, number)))


def webdataset(path):
    write_tar(path, [(f"{row}.{kind}", b"%d" % row) for row in range(200) for kind in ("cls", "txt")])


def megatron(path):
    path.mkdir()
    write_megatron(path / "text", documents(200))


def datatrove(path):
    path.mkdir()
    write_datatrove(path / "0.ds", documents(200), loss=True)


CASES = {
    "shards": (npy_shards, {}),
    "fortran.npy": (lambda path: np.save(path, np.asfortranarray(X)), {}),
    "objects.npy": (lambda path: np.save(path, np.array(WORDS, object)), {"allow_pickle": True}),
    "x.raw": (X.astype(">f4").tofile, {"format": "raw", "dtype": ">f4", "shape": 32}),
    "stored.npz": (lambda path: np.savez(path, x=X, y=Y), {}),
    "deflated.npz": (lambda path: np.savez_compressed(path, x=np.tile(X, 6), y=Y), {}),
    "one.parquet": (lambda path: pq.write_table(table(), path, row_group_size=500), {}),
    "partitioned": (partitioned, {}),
    "file.arrow": (arrow(pa.ipc.new_file), {}),
    "zstd.arrow": (arrow(pa.ipc.new_file, "zstd"), {}),
    "stream.arrows": (arrow(pa.ipc.new_stream), {}),
    "saved": (hugging_face, {"split": "train"}),
    "data.h5": (hdf5, {}),
    "v2.zarr": (zarr_group(2), {}),
    "sharded.zarr": (zarr_group(shards=(1500, 32)), {}),
    "zarr.zip": (zipped_zarr, {}),
    "data.sqlite": (database(sqlite3.connect), {}),
    "data.duckdb": (database(duckdb.connect), {}),
    "tfds": (tfds, {}),
    "x.tfrecord.gz": (lambda path: tfrecords.write(path, [{"y": row} for row in range(200)], gzip.compress), {}),
    "x.csv": (lambda path: path.write_text("y;word\n" + "".join(f"{y};{WORDS[y]}\n" for y in Y)), {}),
    "x.jsonl.gz": (lambda path: path.write_bytes(gzip.compress(b'{"y": [1, 2]}\n' * 200)), {}),
    "x.json": (lambda path: path.write_text(json.dumps([{"y": row} for row in range(200)])), {}),
    "x.txt": (lambda path: path.write_text("\n".join(WORDS)), {}),
    "images": (images, {}),
    "shard.tar": (webdataset, {}),
    "megatron": (megatron, {}),
    "datatrove": (datatrove, {}),
}


# The whole contract takes hundreds of requests, so it is run once for each way of reading an object.
_CHECKED_IN_FULL = ("x.raw", "one.parquet", "data.h5")


def plain(batch):
    return {
        name: (column.dtype, column.tobytes())
        if type(column) is np.ndarray
        else [np.asarray(row).tolist() for row in column]
        for name, column in batch.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_a_format_gives_what_it_gives_from_a_disk(s3, tmp_path, name):
    write, options = CASES[name]
    write(path := tmp_path / name)
    with stoker.open(path, **options) as local, s3.open(s3.put(path), **options) as remote:
        assert remote.schema == local.schema and view_of(remote).fingerprint == view_of(local).fingerprint
        rows = np.random.default_rng(0).integers(len(local), size=50)
        assert plain(pickle.loads(pickle.dumps(remote))[rows]) == plain(local[rows])
        shuffle = stoker.Shuffle(view_of(remote).blocks.total // 3 + 1, mode="blocks")
        options = {"shuffle": shuffle, "collate_fn": stoker.Pad(columns=[])}
        with few_blocks(), stoker.Loader(remote.with_index(), 500, **options) as loader:
            batches = list(loader)
        assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(len(local)))
        assert all(plain(local[batch.pop("index")]) == plain(batch) for batch in batches)
        if name in _CHECKED_IN_FULL:
            check_source(remote, local[:])


@pytest.mark.parametrize("dtype", ["<u2", ">i4"])
def test_tokens(s3, tmp_path, dtype):
    (folder := tmp_path / "tokens").mkdir()
    for number in range(3):
        np.random.default_rng(number).integers(0, 50_000, 40_000).astype(dtype).tofile(folder / f"{number}.bin")
    options, url = {"dtype": dtype, "stride": 100}, s3.put(folder)
    remote, local = (
        stoker.tokens(url, 128, storage_options=s3.options, **options),
        stoker.tokens(folder, 128, **options),
    )
    assert plain(remote[::-3]) == plain(local[::-3])
    assert plain(next(iter(stoker.Loader(remote, 99, shuffle=True)))) == plain(
        next(iter(stoker.Loader(local, 99, shuffle=True)))
    )
    with pytest.raises(DataError, match=r"0\.bin is \d+ as .*vocab_size is 100"):
        stoker.tokens(url, 128, vocab_size=100, storage_options=s3.options, **options)[0]


def test_an_hdf5_array_in_another_file_is_refused(s3, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["y"] = -Y
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["y"], file["linked"] = Y, h5py.ExternalLink("other.h5", "y")
        layout = h5py.VirtualLayout(Y.shape, Y.dtype)
        layout[:] = h5py.VirtualSource("other.h5", "y", Y.shape)
        file.create_virtual_dataset("virtual", layout)
    url = s3.put(tmp_path / "links.h5")
    for column in ("linked", "virtual"):
        with pytest.raises(DataError, match=f"'{column}' in {url} keeps its values in another file"):
            s3.open(url, columns=column)


def test_prefixes_patterns_and_lists_find_what_they_find_on_a_disk(s3, tmp_path):
    names = [
        "a/part-10.npy",
        "a/part-2.npy",
        "a/b c%20#é/1.npy",
        "a/_tmp/0.npy",
        "a/.hidden.npy",
        "ab/7.npy",
        "[x].npy",
    ]
    for number, name in enumerate(names):
        (path := tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, [number])
    (tmp_path / "top/a/README.md").write_text("notes")
    url = s3.put(tmp_path / "top")
    for tails in (["a"], ["a/"], [""], ["a/*.npy"], ["*/?.npy"], ["**/*.npy"], ["a*"], ["[x].npy"], ["ab", *names[:3]]):
        expected = stoker.open([f"{tmp_path}/top/{tail}" for tail in tails])[:]["data"]
        assert_array_equal(s3.open([f"{url}/{tail}" for tail in tails])[:]["data"], expected, str(tails))
    assert s3.open([f"{url}/ab", tmp_path / "top" / names[0]])[:]["data"].tolist() == [5, 0]
    for tail, message in (("a/part", "No such object or prefix"), ("a/*.h5", "No object matches")):
        with pytest.raises(FileNotFoundError, match=message):
            s3.open(f"{url}/{tail}")


@pytest.mark.parametrize("name", ["one.parquet", "shards", "data.h5", "sharded.zarr"])
def test_a_state_saved_on_a_disk_goes_on_in_the_store(s3, tmp_path, name):
    CASES[name][0](path := tmp_path / name)
    shuffle = stoker.Shuffle("150kB", mode="blocks")
    with few_blocks(), stoker.Loader(stoker.open(path), 100, shuffle=shuffle) as local:
        states, batches = zip(*((local.state_dict(), batch) for batch in local), strict=True)
        with stoker.Loader(s3.open(s3.put(path)), 100, shuffle=shuffle) as remote:
            remote.load_state_dict(states[10])
            np.testing.assert_equal(list(remote), list(batches[11:]))


def test_uncompressed_rows_come_in_blocks_with_many_in_flight(s3, tmp_path):
    rows = np.arange(1 << 20).reshape(-1, 8)
    np.save(path := tmp_path / "rows.npy", rows)
    data, s3.proxy.delay = s3.open(s3.put(path)), 0.05
    with stoker.Loader(data, 1024, shuffle=stoker.Shuffle("3MiB"), workers=1) as loader:
        seen = np.concatenate([batch["data"] for batch in loader])
    assert_array_equal(seen[np.argsort(seen[:, 0])], rows)
    assert len(s3.proxy.asked) < 200 and s3.proxy.deepest >= 16


def test_only_the_wanted_columns_are_fetched_and_a_huge_row_group_once(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.storage.remote.streams._MOST_AHEAD_BYTES", 1 << 20)
    values = np.random.default_rng(0).random((3, 400_000))
    pq.write_table(
        pa.table(dict(zip("abc", values, strict=True))), path := tmp_path / "t.parquet", use_dictionary=False
    )
    data = s3.open(s3.put(path), columns=["a", "c"])
    with few_blocks(), stoker.Loader(data, 4096, shuffle=stoker.Shuffle("1MiB"), workers=0) as loader:
        assert_array_equal(np.sort(np.concatenate([batch["c"] for batch in loader])), np.sort(values[2]))
    assert s3.proxy.sent < 1.1 * 2 / 3 * path.stat().st_size


def test_many_files_are_opened_together(s3, tmp_path):
    npy_shards(path := tmp_path / "shards")
    url, s3.proxy.delay = s3.put(path), 0.05
    assert_array_equal(pickle.loads(pickle.dumps(s3.open(url)))[:1]["data"], X[:1])
    assert s3.proxy.deepest >= 6


def test_large_row_groups_are_fetched_once_and_mixed_through_the_disk(tmp_path, s3):
    rows = np.arange(60_000)
    x = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(len(rows) * 32, np.float32), 32)
    pq.write_table(pa.table({"id": rows, "x": x}), path := tmp_path / "a.parquet", row_group_size=20_000)
    s3.put(path)
    with stoker.Loader(s3.open(f"{s3.url}/a.parquet"), 3000, shuffle=stoker.Shuffle("4MiB"), epochs=2) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == np.repeat(rows, 2).tolist()
    for batch in batches:
        assert len(set(batch["id"] // 20_000)) == 3
        assert_array_equal(batch["x"], x.values.to_numpy().reshape(-1, 32)[batch["id"]])
    assert s3.proxy.sent < 1.2 * path.stat().st_size
