"""Types, layouts and filters, against h5py."""

import sys
import threading
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.hdf5 import filters
from stoker.sources.hdf5.reader import Reader
from stoker.testing import check_source
from tests.support import corpus

CORPUS = [
    "chunked_v4_datasets.hdf5",
    "compressed.hdf5",
    "fletcher32_datasets_latest.hdf5",
    "smpl_compound_chunked.h5",
    "test_compressed_chunked_datasets_earliest.hdf5",
    "test_string_datasets_earliest.hdf5",
    "test_vlen_datasets_latest.hdf5",
    "testhdf5_7.4_GLNX86.mat",
]
X = np.random.default_rng(0).integers(0, 999, (2500, 12)).astype(np.float32)
GZIP = {"chunks": (400, 12), "compression": "gzip"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def save(path, data, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, **options)
    return stoker.open(path)


def as_h5py_gives(dataset):
    text = h5py.check_string_dtype(dataset.dtype)
    if text and (text.length is None or text.encoding == "utf-8"):
        return dataset.asstr("utf-8")[:].tolist()
    return dataset[:].astype(dataset.dtype.base.newbyteorder("="))


def assert_as_h5py(path, name="x"):
    got = stoker.open(path, columns=[name])[:][name]
    with h5py.File(path) as file:
        want = as_h5py_gives(file[name])
    if isinstance(got, stoker.Ragged):
        assert got.dtype == want[0].dtype and got.tolist() == [row.tolist() for row in want]
    elif isinstance(got, list):
        assert got == want
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def create(file, kind, shape, options=None):
    return h5d.create(file.id, b"x", kind, h5s.create_simple(shape), options)


@pytest.mark.parametrize("name", CORPUS)
def test_public_files_give_what_h5py_gives(name):
    path, names = corpus(f"hdf5/{name}"), []
    with h5py.File(path) as file:
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    assert names
    for name in names:
        assert_as_h5py(path, name)


@pytest.mark.parametrize(
    ("options", "access"),
    [
        ({}, "mapped"),
        ({"dtype": ">f4"}, "mapped"),
        ({"chunks": (3, 5)}, "chunked"),
        (GZIP, "chunked"),
        ({**GZIP, "dtype": ">f4", "shuffle": True, "fletcher32": True}, "chunked"),
        ({"chunks": (700, 5), "compression": "gzip", "shuffle": True}, "chunked"),
        ({"chunks": (400, 12), "compression": "lzf"}, "chunked"),
    ],
)
def test_each_layout_keeps_the_contract(path, options, access):
    data = save(path, X, **options)
    assert view_of(data).access == access
    check_source(data, {"x": X})


@pytest.mark.parametrize(
    "plugin", [hdf5plugin.Zstd(), hdf5plugin.LZ4(), hdf5plugin.Blosc(), hdf5plugin.Bitshuffle(), hdf5plugin.BZip2()]
)
def test_plugin_filters(path, plugin):
    np.testing.assert_array_equal(save(path, X, chunks=(400, 12), **plugin)[:]["x"], X)


def test_random_grids_filters_and_gaps_give_what_h5py_gives(path, monkeypatch):
    monkeypatch.setattr("stoker.sources.hdf5.reader._LEAST_RAW_BYTES", 1)
    chance = np.random.default_rng(1)
    dtypes = ["u1", "<i2", ">i4", "<f8", "c8", "?", "S3", "f2", "i2,>f8,S9", "(2,)i4,u1"]
    for _ in range(150):
        shape = tuple(chance.integers(1, 14, chance.integers(1, 4)).tolist())
        dtype = np.dtype(dtypes[chance.integers(len(dtypes))])
        options = {name: bool(chance.integers(2)) for name in ("shuffle", "fletcher32")}
        options |= {"compression": [None, "gzip"][chance.integers(2)], "maxshape": (None,) * len(shape)}
        options |= {"chunks": tuple(chance.integers(1, 9, len(shape)).tolist())}
        with h5py.File(path, "w", libver=["earliest", "latest"][chance.integers(2)]) as file:
            x = file.create_dataset("x", shape, dtype, fillvalue=np.array(7).astype(dtype), **options)
            written = tuple(slice(chance.integers(size), None) for size in shape)
            x[written] = chance.integers(0, 99, shape).astype(dtype)[written]
            want = x[:].astype(dtype.newbyteorder("="))
        rows = chance.integers(0, shape[0], 9)
        data = stoker.open(path, columns=["x"])
        np.testing.assert_array_equal(data[:]["x"], want, strict=True)
        np.testing.assert_array_equal(data[rows]["x"], want[rows], strict=True)


def test_common_filters_are_decoded_without_h5py(path, monkeypatch):
    data = save(path, X, **GZIP, shuffle=True, fletcher32=True)
    monkeypatch.delattr(Reader, "_through_h5py")
    np.testing.assert_array_equal(data[:]["x"], X)


def test_gzip_is_decoded_without_the_gil():
    size, done = 1 << 26, []
    packed = np.frombuffer(zlib.compress(bytes(size), 1), np.uint8)
    steps = [filters.Filter(h5py.h5z.FILTER_DEFLATE, (1,))]
    filters.undo(packed, steps, size)
    thread = threading.Thread(target=lambda: done.append(filters.undo(packed, steps, size)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that this thread runs again only when the other lets go
    try:
        thread.start()
        ran_meanwhile = not done
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile and done


@pytest.mark.parametrize("value", [0, 255, None])
@pytest.mark.parametrize("size", [8193, 131_070, 1_000_001])
def test_checksums_equal_those_of_hdf5(path, size, value):
    x = np.random.default_rng(size).integers(0, 256, size, np.uint8) if value is None else np.full(size, value, "u1")
    np.testing.assert_array_equal(save(path, x, chunks=(size,), fletcher32=True)[:]["x"], x)


def test_a_chunk_may_skip_some_filters(path):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=X, shuffle=True, **GZIP)
        x.id.write_direct_chunk((0, 0), zlib.compress(X[:400].tobytes()), filter_mask=1)
        x.id.write_direct_chunk((400, 0), X[400:800].tobytes(), filter_mask=3)
    np.testing.assert_array_equal(stoker.open(path)[:]["x"], X)


def test_filters_may_come_in_any_order(path):
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_chunk((400, 12))
    options.set_fletcher32()
    options.set_deflate(1)
    options.set_shuffle()
    with h5py.File(path, "w") as file:
        create(file, h5t.IEEE_F32LE, X.shape, options).write(h5s.ALL, h5s.ALL, X)
    np.testing.assert_array_equal(stoker.open(path)[:]["x"], X)


@pytest.mark.parametrize("user_block", [0, 512])
def test_storage_that_was_never_written_gives_the_fill_value(path, user_block):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file.create_dataset("blank", (2500,), "i4", fillvalue=-3)
        file.create_dataset("holes", X.shape, "f4", fillvalue=np.nan, **GZIP)[900:1000] = 1
        file.create_dataset("never", X.shape, "f4", fill_time="never", **GZIP)
        file["x"] = X
    with h5py.File(path) as file:
        check_source(stoker.open(path), {name: file[name][:] for name in file})


def test_compact_storage(path):
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_layout(h5d.COMPACT)
    with h5py.File(path, "w") as file:
        create(file, h5t.IEEE_F32LE, (50, 12), options).write(h5s.ALL, h5s.ALL, X[:50])
    check_source(stoker.open(path), {"x": X[:50]})


@pytest.mark.parametrize("options", [{}, {"chunks": (2100,), "compression": "gzip"}])
def test_plain_types_keep_their_dtype(path, options):
    numbers = np.arange(2500)
    columns = {
        "bool": numbers % 3 == 0,
        "complex": numbers * (1 + 2j),
        "enum": (numbers % 2).astype(h5py.enum_dtype({"a": 0, "b": 1}, ">i4")),
        "half": numbers.astype("f2"),
        "opaque": numbers.view("V8"),
        "text": numbers.astype("S5"),
        "time": numbers.astype("M8[s]").astype(h5py.opaque_dtype("M8[s]")),
        "unsigned": numbers.astype("u8") + np.uint64(1 << 63),
    }
    with h5py.File(path, "w") as file:
        for name, column in columns.items():
            file.create_dataset(name, data=column, **options)
        file.create_dataset("vector", (2500,), np.dtype(("f4", (12,))), **options)[:] = X
    data = stoker.open(path)
    check_source(data, columns | {"vector": X})
    assert all(column.dtype.metadata is None for column in data[:3].values())


@pytest.mark.parametrize("chunked", [False, True])
def test_types_that_numpy_only_resembles_are_converted(path, chunked):
    narrow, spaced, ended = h5t.STD_I16LE.copy(), h5t.C_S1.copy(), h5t.C_S1.copy()
    narrow.set_precision(12)
    narrow.set_offset(3)
    for kind, padding in ((spaced, h5t.STR_SPACEPAD), (ended, h5t.STR_NULLTERM)):
        kind.set_size(4)
        kind.set_strpad(padding)
    options = h5p.create(h5p.DATASET_CREATE)
    if chunked:
        options.set_chunk((5000,))
        options.set_deflate(1)
    for kind, raw, want in ((narrow, b"\x28\0", 5), (spaced, b"ab  ", b"ab"), (ended, b"a\0zz", b"a")):
        with h5py.File(path, "w") as file:
            stored = np.frombuffer(raw * 5000, f"V{len(raw)}")
            create(file, kind, (5000,), options).write(h5s.ALL, h5s.ALL, stored, kind)
        assert stoker.open(path)[:]["x"].tolist() == [want] * 5000


@pytest.mark.parametrize("options", [{}, {"chunks": (500,), "compression": "gzip", "shuffle": True}, {"chunks": (9,)}])
def test_a_compound_gives_its_fields_or_itself(path, options):
    table = np.zeros(2500, np.dtype([("id", ">i2"), ("x", "f4", (12,)), ("in", [("a", "u1"), ("b", "f8")])], True))
    table["id"], table["x"], table["in"]["b"] = np.arange(2500), X, X[:, 0]
    check_source(save(path, table, **options), {f"x/{name}": table[name] for name in table.dtype.names})
    check_source(stoker.open(path, columns=["x/id", "x"]), {"x/id": table["id"], "x": table})
    check_source(stoker.open(path, columns=["x/x"]), {"x/x": X})


def test_a_compound_may_hold_strings_and_sequences(path):
    dtype = [("id", "i4"), ("name", h5py.string_dtype()), ("ids", h5py.vlen_dtype("i2"))]
    rows = [(row, f"é{row}", np.arange(row % 4 + 1, dtype="i2")) for row in range(60)]
    ids, names, sequences = zip(*rows, strict=True)
    want = {"x/id": np.array(ids, "i4"), "x/name": list(names), "x/ids": list(sequences)}
    check_source(save(path, np.array(rows, dtype)), want)
    number, name, sequence = stoker.open(path, columns=["x"])[5]["x"]
    assert (number, name, sequence.tolist()) == (5, "é5", [0, 1])


@pytest.mark.parametrize("options", [{}, {"chunks": (700,), "compression": "gzip"}])
@pytest.mark.parametrize("dtype", [h5py.string_dtype(), h5py.string_dtype("ascii"), h5py.string_dtype("utf-8", 12)])
def test_strings_are_utf8_unless_an_encoding_is_given(path, dtype, options):
    texts = ["", "naïve", b"caf\xe9", *map(str, range(1500))]
    stored = [text.encode() if isinstance(text, str) else text for text in texts]
    check_source(save(path, np.array(stored[:2] + stored[3:], dtype), **options), {"x": texts[:2] + texts[3:]})
    with pytest.raises(stoker.DataError, match=r"'x' in .*data.h5 holds a string that is not utf-8.*encoding="):
        save(path, np.array(stored, dtype), **options)[:]
    assert stoker.open(path, encoding=None)[:]["x"] == stored
    assert stoker.open(path, encoding="latin-1")[2]["x"] == "café"


@pytest.mark.parametrize("dtype", ["<i4", ">i4", ">f8", "u1"])
def test_sequences_become_ragged(path, dtype):
    rows = [np.arange(row % 7).astype(dtype) for row in range(200)]
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (210,), h5py.vlen_dtype(np.dtype(dtype)), chunks=(16,))
        for at, row in enumerate(rows):
            x[at] = row
    check_source(stoker.open(path), {"x": rows + rows[:1] * 10})


def test_sequences_on_several_axes_become_lists(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (3, 2), h5py.vlen_dtype("i4"))[1, 1] = [4, 5, 6]
    assert [part.tolist() for part in stoker.open(path)[1]["x"]] == [[], [4, 5, 6]]


@pytest.mark.parametrize("shape", [(0,), (0, 3), (5, 0)])
def test_empty_arrays(path, shape):
    check_source(save(path, np.zeros(shape)), {"x": np.zeros(shape)})
