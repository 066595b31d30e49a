"""Groups, links, many files, damage, and sharing a file with h5py and with other processes."""

import fcntl
import gc
import io
import multiprocessing
import os
import pickle
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest

import stoker
from stoker import DataError
from stoker.dataset.dataset import view_of
from stoker.readers import HDF5Reader
from stoker.sources.hdf5.reader import Reader
from stoker.testing import check_source
from tests.support import decode_ratio, epoch_on_ranks, few_blocks, run_python

X = np.arange(3000 * 8, dtype=np.float32).reshape(3000, 8)
Y = np.arange(3000)
GZIP = {"chunks": (500, 8), "compression": "gzip"}


def save(path, arrays, libver=None, **options):
    with h5py.File(path, "w", libver=libver) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if np.ndim(array) == 2 else {}))
    return path


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "data.h5", {"x": X, "y": Y}, **GZIP)


def descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def test_columns_are_paths_and_single_values_are_left_out(path):
    save(path, {"train/x": X, "train/deep/y é": Y, "version": 3, "nothing": h5py.Empty("f4")}, **GZIP)
    check_source(stoker.open(path), {"train/deep/y é": Y, "train/x": X})
    assert stoker.open(path, columns=["/train/x"]).columns == ["/train/x"]


def test_a_bad_choice_says_how_to_choose(path):
    save(path, {"train/x": X, "names": X[:9], "version": 3})
    with pytest.raises(DataError, match=r"data.h5 differ.*names has 9 rows, train/x has 3000 rows.*columns="):
        stoker.open(path)
    with pytest.raises(ValueError, match=r"data.h5: there is no column 'train'.*'train/x'"):
        stoker.open(path, columns=["train"])
    with pytest.raises(DataError, match="single value"):
        stoker.open(path, columns=["version"])
    with pytest.raises(ValueError, match="encoding must be"):
        stoker.open(path, encoding="hex")


def test_links_are_followed_and_never_loop(path, tmp_path):
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["group/z"] = -Y
        file["group/up"] = file["/"]
        file["alias"] = h5py.SoftLink("/group")
        file["soft"] = h5py.SoftLink("/group/z")
        file["dangling"], file["circle"] = h5py.SoftLink("/gone"), h5py.SoftLink("/circle")
        file["other"] = h5py.ExternalLink("data.h5", "/")
    with h5py.File(path, "a") as file:
        file["back"] = h5py.ExternalLink("links.h5", "/")
    check_source(stoker.open(tmp_path / "links.h5"), {"group/z": -Y, "other/x": X, "other/y": Y, "soft": -Y})
    assert stoker.open(tmp_path / "links.h5", columns=["alias/up/other/y"])[7] == {"alias/up/other/y": 7}
    with h5py.File(tmp_path / "links.h5") as file:
        check_source(stoker.from_arrays({"x": file["other/x"], "y": file["other/y"]}), {"x": X, "y": Y})


def test_what_cannot_be_a_column_is_never_left_out_unasked(path):
    with h5py.File(path, "a") as file:
        file["lost"] = h5py.ExternalLink("gone.h5", "/x")
        file.create_dataset("pointers", (3000,), h5py.ref_dtype)
        file.create_dataset("table", (3000,), [("n", "i4"), ("to", h5py.ref_dtype)])
    with pytest.raises(DataError, match=r"'lost' is a link.*'pointers' holds references; 'table' holds.*columns="):
        stoker.open(path)
    assert list(stoker.open(path, columns=["table/n", "x"])[0]) == ["table/n", "x"]
    with pytest.raises(DataError, match=r"'pointers' in .*data.h5 holds references"):
        stoker.open(path, columns=["pointers"])


def test_matlab_bookkeeping_is_left_out(tmp_path):
    with h5py.File(tmp_path / "data.mat", "w", userblock_size=512) as file:
        file["x"], file["#refs#/a"], file["none"] = X, [0, 0], np.zeros(2, "u8")
        file["none"].attrs["MATLAB_empty"] = 1
    check_source(stoker.open(tmp_path / "data.mat"), {"x": X})


def test_external_storage_is_found_beside_the_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        save("data.h5", {"x": X}, external=[("a.bin", 16, 1000), ("b.bin", 0, h5py.h5f.UNLIMITED)])
    check_source(stoker.open(tmp_path / "data.h5"), {"x": X})
    (tmp_path / "a.bin").unlink()
    with pytest.raises(DataError, match=r"'x' in .*data.h5 keeps its values in a.bin, which is missing"):
        stoker.open(tmp_path / "data.h5")


def virtual(folder):
    layout = h5py.VirtualLayout((3010, 8), X.dtype)
    for name, rows in (("a.h5", slice(0, 1200)), ("b.h5", slice(1200, 3000))):
        save(folder / name, {"x": X[rows]}, **GZIP)
        layout[rows] = h5py.VirtualSource(name, "x", X[rows].shape)
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return folder / "all.h5"


def test_a_virtual_dataset_is_read_even_while_h5py_holds_a_source(tmp_path):
    path = virtual(tmp_path)
    with h5py.File(tmp_path / "a.h5"):
        check_source(stoker.open(path), {"x": np.concatenate([X, np.full((10, 8), -1, "f4")])})


def test_a_missing_virtual_source_is_never_read_as_fill_values(tmp_path):
    data = stoker.open(virtual(tmp_path))
    (tmp_path / "b.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.h5"):
        data[2000]
    with pytest.raises(DataError, match=r"takes rows from b\.h5, which is missing"):
        stoker.open(tmp_path / "all.h5")
    save(tmp_path / "b.h5", {"other": X})
    with pytest.raises(DataError, match=r"takes rows from 'x' in b\.h5, which cannot be read"):
        stoker.open(tmp_path / "all.h5")


def test_files_stored_in_different_ways_are_one_dataset(tmp_path):
    ways = [GZIP, {"chunks": (7, 3)}, {}, {}, {"dtype": ">f4"}, GZIP]
    for number, options in enumerate(ways):
        rows = slice(500 * number, 500 * number + 500)
        save(tmp_path / f"{number}.h5", {"x": X[rows], "y": Y[rows]}, **options)
    save(tmp_path / "2b.h5", {"x": [], "y": []})
    check_source(stoker.open(tmp_path), {"x": X, "y": Y})


def test_files_whose_schemas_differ_name_the_file_and_column(path, tmp_path):
    save(tmp_path / "more.h5", {"x": X, "y": Y.astype("i2")})
    with pytest.raises(DataError, match=r"'y' is int64 in .*data.h5 and int16 in .*more.h5"):
        stoker.open(tmp_path)
    save(tmp_path / "more.h5", {"x": X})
    with pytest.raises(DataError, match=r"data.h5 has the column 'y' and .*more.h5 does not"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, columns=["x"])) == 6000


def test_thousands_of_files_need_few_descriptors(tmp_path):
    first = save(tmp_path / "0.h5", {"x": np.full((2, 1), 0x7A7B7C7D, "<i4")}, chunks=(2, 1)).read_bytes()
    for number in range(5000):
        rows = np.array([2 * number, 2 * number + 1], "<i4").tobytes()
        (tmp_path / f"{number}.h5").write_bytes(first.replace(b"}|{z" * 2, rows))
    code = """
        import resource, sys, numpy as np, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        loader = stoker.Loader(stoker.open(sys.argv[1]), 500, shuffle=stoker.Shuffle(mode="full"), workers=4)
        assert sorted(np.concatenate([batch["x"][:, 0] for batch in loader])) == list(range(10_000))
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("count", [1000, 10_000, 100_000])
def test_unsorted_rows_with_repeats_decode_each_chunk_once(path, monkeypatch, count):
    corners, decode = [], Reader._decode
    monkeypatch.setattr(Reader, "_decode", lambda self, at, *rest: corners.append(at) or decode(self, at, *rest))
    rows = np.random.default_rng(count).integers(0, 3000, count)
    got = stoker.open(path)[rows]
    assert np.array_equal(got["x"], X[rows]) and np.array_equal(got["y"], rows)
    assert len(corners) == 6


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("chunks", [(1000, 16), (1000, 5), (7, 16)])
def test_a_shuffled_epoch_decodes_the_data_about_once(tmp_path, ranks, chunks):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=np.ones((100_003, 16), "f4"), chunks=chunks, compression=1)
        file.create_dataset("y", data=np.arange(100_003), chunks=(768,), compression=1)
    data = stoker.open(tmp_path / "data.h5")
    rows, stats = epoch_on_ranks(data, 512, ranks, "y", shuffle=stoker.Shuffle("600KiB"))
    assert np.array_equal(np.sort(rows), np.arange(100_003))
    assert 1 <= round(decode_ratio(stats), 2) <= 1.2


def test_tiny_chunks_are_grouped_and_never_listed(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", (10**9,), "u1", chunks=(1,), compression="gzip")[-1] = 9
    data = stoker.open(tmp_path / "data.h5")
    assert np.diff(view_of(data).blocks.edges).max() == 1 << 16
    assert data[-1]["x"] == 9


def test_long_sequences_make_short_blocks(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        x = file.create_dataset("x", (64,), h5py.vlen_dtype("u1"), chunks=(64,), compression="gzip")
        for row in range(64):
            x[row] = np.zeros(100_000, "u1")
    blocks = view_of(stoker.open(tmp_path / "data.h5")).blocks
    assert blocks.total == pytest.approx(6_400_000, rel=0.01) and blocks.sizes.max() <= 1 << 20


def test_the_fingerprint_follows_the_array_and_not_the_folder(path, tmp_path):
    save(path, {"a": X, "b": X, "c": Y, "d": Y}, **GZIP)
    moved = shutil.copy(path, tmp_path / "moved.h5")
    prints = [[view_of(stoker.open(at, columns=[name])).fingerprint for name in "abcd"] for at in (path, moved)]
    assert prints[0] == prints[1] and len(set(prints[0])) == 4


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}, {**hdf5plugin.BZip2()}])
def test_a_damaged_chunk_names_its_file_column_and_rows(path, options):
    with h5py.File(save(path, {"x": X, "y": Y}, chunks=(500, 8), **options)) as file:
        place = file["x"].id.get_chunk_info(2)
    with open(path, "r+b") as stream:
        stream.seek(place.byte_offset + place.size // 2)
        stream.write(b"damage")
    data = stoker.open(path)
    with pytest.raises(DataError, match=r"rows 1000-1499 of column 'x' in .*data.h5 cannot be read"):
        list(stoker.Loader(data, 100))
    assert np.array_equal(data[:1000]["x"], X[:1000]) and np.array_equal(data[1500:]["x"], X[1500:])


def test_a_chunk_of_the_wrong_size_is_damage(path):
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((0, 0), zlib.compress(X[:499].tobytes()))
    with pytest.raises(DataError, match=r"rows 0-499 .* holds 15,968 bytes, not 16,000"):
        stoker.open(path)[0]


def test_an_unknown_filter_is_named(path):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (4,), "u1", chunks=(4,), compression=499, allow_unknown_filter=True)
        x.id.write_direct_chunk((0,), b"????")
    with pytest.raises(DataError, match=r"'x' in .*data.h5 needs HDF5 filter 499.*HDF5_PLUGIN_PATH"):
        stoker.open(path)


def test_files_that_are_not_whole_hdf5_say_what_they_are(path):
    whole = path.read_bytes()
    for content, words in [
        (whole[:-100], "cut short"),
        (whole[:9], "cut short"),
        (whole.replace(b"SNOD", b"????"), "damaged HDF5 metadata"),
        (b"MATLAB 5.0 MAT-file" + bytes(200), "-v7.3"),
        (b"CDF\x01" + bytes(200), "classic NetCDF"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=rf"data.h5 .*{words}"):
            stoker.open(path)


def test_a_missing_library_gives_its_install_command(path):
    code = """
        import sys, stoker
        sys.modules["h5py"] = None
        try:
            stoker.open(sys.argv[1])
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install h5py" in run_python(code, path)


def test_a_file_that_is_rewritten_is_never_read_stale(path):
    old = stoker.open(path, columns=["x"])
    old[0]
    save(path, {"pad": Y, "x": -X[:2000]}, **GZIP)
    assert np.array_equal(stoker.open(path, columns=["x"])[:]["x"], -X[:2000])
    with pytest.raises(DataError, match="open it again"):
        old[0]


def test_no_lock_is_taken_and_nothing_is_left(path, tmp_path):
    before = descriptors()
    data = stoker.open(path, columns=["x"])
    data[0]
    with open(path, "rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stoker.open(path)[0]
    data[0]
    h5py.File(path, "r+").close()
    data.close()
    data.close()
    assert descriptors() == before
    assert np.array_equal(data[5]["x"], X[5])
    del data
    assert descriptors() == before and os.listdir(tmp_path) == ["data.h5"]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_h5py_holds_can_be_opened(path, mode, libver):
    want = X.copy()
    with h5py.File(save(path, {"x": X, "y": Y}, libver, **GZIP), mode) as file:
        x = file["x"]
        if mode == "r+":
            x[3] = want[3] = 0
        data = stoker.open(path)
        check_source(data, {"x": want, "y": Y})
        data.close()
        assert np.array_equal(x, want)
    assert np.array_equal(data[:]["x"], want)


def test_objects_that_are_open_for_reading_outlive_their_file(path):
    with h5py.File(save(path, {"g/x": X, "g/y": Y}, **GZIP)) as file:
        table, columns = stoker.from_arrays(file["g"]), stoker.from_arrays((file["g/x"], file["g/y"], -Y))
        assert stoker.from_arrays(file).columns == ["g/x", "g/y"]
        assert stoker.from_arrays(file["g/x"]).columns == ["data"]
    check_source(table, {"x": X, "y": Y})
    check_source(columns, dict(zip(columns.columns, (X, Y, -Y), strict=True)))


@pytest.mark.parametrize("kind", ["writable", "core", "stream"])
def test_objects_in_memory_or_being_written_are_read_through_their_handle(tmp_path, kind):
    options = {"driver": "core", "backing_store": False} if kind == "core" else {}
    with h5py.File(io.BytesIO() if kind == "stream" else tmp_path / "data.h5", "w", **options) as file:
        x = file.create_dataset("x", X.shape, X.dtype, maxshape=(None, 8), **GZIP)
        file["y"] = Y
        table, column = stoker.from_arrays(file), stoker.from_arrays({"a": x})
        x.resize(4000, axis=0)
        x[:3000] = X
        check_source(table, {"x": X, "y": Y}, picklable=False)
        check_source(column, {"a": X}, picklable=False)
        if kind == "writable":
            assert np.array_equal(pickle.loads(pickle.dumps(table))[:]["x"], X)
            assert np.array_equal(pickle.loads(pickle.dumps(column))[:]["a"], X)
        else:
            with pytest.raises(TypeError, match="another process"):
                pickle.dumps(table)
        table.close()
        x.resize(10, axis=0)
        with pytest.raises(DataError, match="has changed"):
            column[0]
    with pytest.raises(DataError, match="was closed"):
        table[0]
    with pytest.raises(ValueError, match="closed file"):
        stoker.from_arrays(x)


def reads_rightly(data, seed):
    rows = np.random.default_rng(seed).integers(0, 3000, (30, 20))
    return all(np.array_equal(data[some]["x"], X[some]) for some in rows)


def test_threads_and_forks_share_a_dataset(path):
    data = stoker.open(path)
    data[0]
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(reads_rightly, [data] * 9, range(9))
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=lambda: os._exit(not reads_rightly(data, 9)), daemon=True) for _ in range(4)]
        for child in children:
            child.start()
        for child in children:
            child.join(30)
        assert all(results) and [child.exitcode for child in children] == [0] * 4


def test_a_new_process_reads_a_pickled_dataset_and_loads_its_plugin(path, tmp_path):
    data = stoker.open(save(path, {"x": X, "y": Y}, chunks=(500, 8), **hdf5plugin.Zstd()))
    data[0]
    (tmp_path / "pickle").write_bytes(pickle.dumps(data))
    code = """
        import pickle, sys
        print(pickle.load(open(sys.argv[1], "rb"))[[2999, 1]]["x"].tolist())
    """
    assert run_python(code, tmp_path / "pickle").strip() == str(X[[2999, 1]].tolist())


def test_a_virtual_dataset_may_have_more_sources_than_descriptors(tmp_path):
    layout = h5py.VirtualLayout((300, 8), X.dtype)
    for number in range(150):
        rows = slice(2 * number, 2 * number + 2)
        layout[rows] = h5py.VirtualSource(save(tmp_path / f"{number}.h5", {"x": X[rows]}).name, "x", (2, 8))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        assert stoker.open(sys.argv[1])[:]["x"].ravel().tolist() == list(range(2400))
    """
    run_python(code, tmp_path / "all.h5")


def test_a_cache_follows_the_file_and_the_array(path, tmp_path):
    def cached(name):
        return stoker.open(path, columns=[name]).rename({name: "x"}).cache(tmp_path / "cache")[:]["x"]

    save(path, {"a": X, "b": -X}, chunks=(500, 8))
    assert np.array_equal(cached("a"), X) and np.array_equal(cached("b"), -X)
    with h5py.File(path, "r+") as file:
        file["a"][700] = 1
        with pytest.raises(ValueError, match="key"):
            stoker.from_arrays(file).cache(tmp_path / "cache")
    assert cached("a")[700].tolist() == [1] * 8


def test_a_contiguous_array_written_again_at_the_same_size_is_not_misread(tmp_path):
    def write(values, time):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["x"] = values
        os.utime(tmp_path / "x.h5", (time, time))

    write(np.arange(4), 1)
    loader = stoker.Loader(stoker.open(tmp_path / "x.h5"), 4)
    write(np.arange(4.0), 2)
    with pytest.raises(stoker.DataError, match=r"x\.h5 was replaced"):
        list(loader)


@pytest.mark.parametrize("options", [{}, {"chunks": (500, 8)}], ids=["contiguous", "chunked"])
@pytest.mark.parametrize("how", ["renamed", "in place", "linked"])
def test_a_file_that_is_replaced_mid_epoch_never_gives_its_new_values(tmp_path, options, how):
    path = opened = save(tmp_path / "a.h5", {"x": X}, **options)
    if how == "linked":
        with h5py.File(opened := tmp_path / "link.h5", "w") as file:
            file["x"] = h5py.ExternalLink("a.h5", "/x")
    data = stoker.open(opened)
    copy, shuffle = pickle.loads(pickle.dumps(data)), stoker.Shuffle("32KiB", mode="blocks")
    with stoker.Loader(data, 100, shuffle=shuffle, prefetch=1, workers=0) as loader, few_blocks():
        batches = iter(loader)
        next(batches)
        new = save(path if how == "in place" else tmp_path / "b.h5", {"x": -1 - X}, **options)
        os.replace(new, path)
        with pytest.raises(DataError, match=r"a\.h5.*open it again"):
            for batch in batches:
                assert (batch["x"] >= 0).all()
    with pytest.raises(DataError, match="open it again"):
        copy[:]


def test_matlab_objects_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "data.mat", "w", userblock_size=512) as file:
        file["x"], file["labels"] = X[:1], np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")
        file["labels"].attrs.update(MATLAB_class=np.bytes_("categorical"), MATLAB_object_decode=np.int32(3))
        file["sparse/data"] = [1.0]
        file["sparse"].attrs["MATLAB_sparse"] = 1
    with pytest.raises(DataError, match=r"data.mat, 'labels' is a MATLAB object.*'sparse' is a sparse.*columns="):
        stoker.open(path)
    with pytest.raises(DataError, match="MATLAB object"):
        stoker.open(path, columns=["labels"])
    with pytest.raises(DataError, match="MATLAB object"):
        stoker.open(path, reader=HDF5Reader, keys=["labels"])
    with h5py.File(path) as file, pytest.raises(DataError, match="MATLAB object"):
        stoker.from_arrays(file["labels"])
    check_source(stoker.open(path, columns=["x"]), {"x": X[:1]})


def test_a_raw_chunk_is_not_read_while_another_thread_is_inside_hdf5(tmp_path):
    save(path := tmp_path / "a.h5", {"x": X}, **GZIP)
    readers, real = [], Reader._decode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "_decode", lambda reader, *where: (readers.append(reader), real(reader, *where))[1])
        (data := stoker.open(path))[:500]
    with data, ThreadPoolExecutor(1) as other:
        with h5py._objects.phil:
            chunk = other.submit(readers[0]._decode, (0, 0), (500, 8))
            with pytest.raises(TimeoutError):
                chunk.result(0.1)
        assert chunk.result().tobytes() == X[:500].tobytes()
