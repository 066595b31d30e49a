"""The chunks of HDF5, Zarr and NPZ are decoded into the memory that is given, with at most one more copy alive."""

import gzip
import tracemalloc
import zlib
from functools import partial
from zipfile import ZIP_DEFLATED, ZipFile

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError, _kernels
from stoker.sources.formats import open_files

X = np.random.default_rng(0).integers(0, 50, (8192, 256)).astype("f4")


@given(st.integers(0, 3000), st.sampled_from([1, 2, 3, 4, 8, 16, 100]), st.data())
def test_any_part_of_a_chunk_is_unshuffled(size, width, data):
    plain, whole = np.random.default_rng(size).integers(0, 256, size, "u1"), size - size % width
    shuffled = np.concatenate([plain[:whole].reshape(-1, width).T.ravel(), plain[whole:]])
    start = data.draw(st.integers(0, size))
    out = np.empty(data.draw(st.integers(0, size - start)), "u1")
    _kernels.unshuffle(shuffled, width, start, out)
    assert np.array_equal(out, plain[start : start + len(out)])


@pytest.mark.parametrize(("width", "start"), [(0, 0), (4, -1), (4, 5), (4, 2**63 - 1)])
def test_unshuffling_checks_its_bounds(width, start):
    with pytest.raises(ValueError, match=r"at least one byte|does not fit"):
        _kernels.unshuffle(np.zeros(8, "u1"), width, start, np.zeros(4, "u1"))


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 16384, 100_001])
def test_fletcher32_gives_the_two_sums(size):
    for data in (np.random.default_rng(size).integers(0, 256, size, "u1"), np.full(size, 255, "u1")):
        words = np.pad(data, (0, size % 2)).view(">u2").astype(np.int64)
        assert _kernels.fletcher32(data) == (words.sum() % 65535, words.cumsum().sum() % 65535)


def in_hdf5(folder, steps, x=X, chunks=X.shape):
    """Write an array with these filters, in this order."""
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_chunk(chunks)
    for step in steps:
        getattr(options, f"set_{step}")(*[1] * (step == "deflate"))
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=x, dcpl=options)
    return folder / "x.h5"


def in_zarr(folder, x=X, **options):
    zarr.create_array(folder / "x.zarr", data=x, chunks=x.shape, **options)
    return folder / "x.zarr"


def in_npz(folder):
    with ZipFile(folder / "x.npz", "w", ZIP_DEFLATED, compresslevel=1) as archive, archive.open("x.npy", "w") as entry:
        np.save(entry, X)
    return folder / "x.npz"


@pytest.mark.parametrize(
    ("write", "copies"),
    [
        (partial(in_hdf5, steps=["deflate"]), 1),
        (partial(in_hdf5, steps=["shuffle", "deflate", "fletcher32"]), 1),
        (partial(in_hdf5, steps=["fletcher32", "shuffle", "deflate"]), 1),
        (partial(in_hdf5, steps=["shuffle"]), 1),
        (in_zarr, 0.5),
        (partial(in_zarr, compressors=zarr.codecs.GzipCodec(level=1)), 0.75),
        (partial(in_zarr, zarr_format=2, compressors=numcodecs.Zlib(1)), 0.75),
        (in_npz, 0),
    ],
)
def test_a_large_chunk_is_held_at_most_once_more(tmp_path, write, copies):
    source = open_files(write(tmp_path), None, None, None, {})[0].parts[0].parts[0]
    out = dict.fromkeys(source.schema, np.empty_like(X))
    source.read(np.arange(1), None)
    tracemalloc.start()
    try:
        source.read_into(np.arange(len(X)), out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(*out.values(), X) and peak < (copies + 0.25) * X.nbytes


@given(
    st.permutations(["shuffle", "deflate", "fletcher32"]),
    st.integers(1, 3),
    st.sampled_from(["u1", "i2", "f4", "f8", "S3"]),
    st.sampled_from([0, 1 << 20]),
    st.slices(100),
)
def test_filters_in_any_order_give_what_was_written(tmp_path_factory, steps, count, dtype, scratch, rows):
    x = X[:100].astype("i2").astype(dtype)
    path = in_hdf5(tmp_path_factory.mktemp("filters"), steps[:count], x, (33, 256))
    with pytest.MonkeyPatch.context() as patch, stoker.open(path) as data:
        patch.setattr("stoker.sources.hdf5.reader._MOST_SCRATCH_BYTES", scratch)
        assert np.array_equal(data[:]["x"], x) and np.array_equal(data[rows]["x"], x[rows])


def test_a_checksum_that_was_shuffled_is_verified(tmp_path):
    path = in_hdf5(tmp_path, ["fletcher32", "shuffle"], X[:16], (16, 256))
    with h5py.File(path, "r+") as file:
        stored = bytearray(file["x"].id.read_direct_chunk((0, 0))[1])
        stored[9] ^= 1
        file["x"].id.write_direct_chunk((0, 0), bytes(stored))
    with pytest.raises(DataError, match="checksum does not match"):
        stoker.open(path)[:]


def test_a_zarr_chunk_may_have_several_gzip_members_and_padding(tmp_path):
    path, plain = in_zarr(tmp_path, X[:9], zarr_format=2, compressors=numcodecs.GZip()), X[:9].tobytes()
    (path / "0.0").write_bytes(gzip.compress(plain[:99]) + gzip.compress(plain[99:]) + bytes(7))
    assert np.array_equal(stoker.open(path)[:]["data"], zarr.open_array(path)[:])


@pytest.mark.parametrize(
    ("size", "cut", "problem"), [(9216, 2, "cut short"), (9212, 0, "to 9,212 bytes"), (9220, 0, "more than 9,216")]
)
def test_a_zlib_chunk_of_another_size_is_damaged(tmp_path, size, cut, problem):
    path = in_zarr(tmp_path, X[:9], zarr_format=2, compressors=numcodecs.Zlib())
    (path / "0.0").write_bytes(zlib.compress(X[:10].tobytes()[:size])[: -cut or None])
    with pytest.raises(DataError, match=problem):
        stoker.open(path)[:]
