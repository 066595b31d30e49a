import os

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import stoker
from stoker import DataError, Loader, StokerWarning
from stoker.testing import check_source
from tests.doubles import ids
from tests.support import corpus, run_python


def columns_of(array):
    return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"data": array}


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", ["example_f64_big_endian_fortran", "stable-loc-scale-sample-data", "win64python2"])
def test_the_corpus_equals_numpy_load(name):
    path = corpus(f"npy/{name}.npy")
    check_source(stoker.open(path), columns_of(np.load(path)))


@given(
    st.sampled_from(["?", "u1", ">i2", "<f4", ">f8", "c8", "S3", ">U2", "m8[s]", ">i4,u1", [("é€", "<i2", (2,))]]),
    st.lists(st.integers(0, 3), max_size=2),
    st.lists(st.tuples(st.integers(1, 30), st.sampled_from("CF")), min_size=1, max_size=3),
    st.sampled_from([(2, 0), (3, 0)]),
)
def test_any_files_equal_numpy_load(tmp_path_factory, dtype, shape, files, version):
    folder, arrays = tmp_path_factory.mktemp("npy"), []
    for number, (rows, order) in enumerate(files):
        arrays.append(np.zeros((rows, *shape), dtype, order))
        for column in columns_of(arrays[-1]).values():
            column[...] = np.random.default_rng(number).integers(0, 99, column.shape)
        with open(folder / f"{number}.npy", "wb") as stream:
            np.lib.format.write_array(stream, arrays[-1], (3, 0) if isinstance(dtype, list) else version)
    want, data = columns_of(np.concatenate(arrays)), stoker.open(folder)
    rows = np.random.default_rng(0).integers(0, len(data), 50)
    for name, column in data[rows].items():
        assert column.dtype.isnative and column.flags.c_contiguous and np.array_equal(column, want[name][rows])


def test_files_side_by_side_and_many_keep_the_contract(tmp_path):
    x, y = np.random.default_rng(0).random((3000, 40), np.float32), np.arange(3000)
    for number, part in enumerate(np.split(x, [10, 10, 1700])):
        np.save(tmp_path / f"x{number}.npy", part)
    np.save(tmp_path / "y.npy", y)
    before = set(tmp_path.iterdir())
    check_source(stoker.open({"x": tmp_path / "x*.npy", "y": tmp_path / "y.npy"}), {"x": x, "y": y})
    assert set(tmp_path.iterdir()) == before
    with pytest.raises(DataError, match=r"x0.npy\) has 10 rows, y .* has 3000 rows"):
        stoker.open({"x": tmp_path / "x0.npy", "y": tmp_path / "y.npy"})
    with pytest.raises(DataError, match=r"float32\[40\] in .*x0.npy and int64 in .*y.npy; .*side by side"):
        stoker.open(tmp_path)


def test_raw_files(tmp_path):
    table = np.arange(60, dtype=">f4").reshape(10, 2, 3)
    (path := tmp_path / "rows.bin").write_bytes(b"head" + table.tobytes())
    check_source(stoker.open(path, format="raw", dtype=">f4", shape=(2, 3), offset=4), {"data": table})
    with pytest.raises(DataError, match=r"rows\.bin has 244 bytes.*24-byte rows"):
        stoker.open(path, format="raw", dtype="f4", shape=6)
    with pytest.raises(ValueError, match="needs dtype="):
        stoker.open(path, format="raw")


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_no_code_unless_allowed(tmp_path):
    np.save(path := tmp_path / "x.npy", np.array([Bomb(tmp_path / "ran")]))
    with pytest.raises(DataError, match=r"x\.npy holds pickled.*allow_pickle=True"):
        stoker.open(path)
    assert not (tmp_path / "ran").exists()
    path = corpus("npy/py3-objarr.npy")
    assert stoker.open(path, allow_pickle=True)[:]["data"] == np.load(path, allow_pickle=True).tolist()


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(4))
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DataError, match=r"x\.npy is cut short.*again"):
            stoker.open(path)


@given(st.integers(0, 127), st.integers(0, 255))
@example(7, 1)
def test_a_damaged_header_is_refused_or_read_as_numpy_reads_it(tmp_path, at, byte):
    np.save(path := tmp_path / "x.npy", np.arange(12).reshape(4, 3))
    content = bytearray(path.read_bytes())
    content[at] = byte
    path.write_bytes(content)
    try:
        data = stoker.open(path)
    except (DataError, StokerWarning) as error:
        assert "x.npy" in str(error)
    else:
        assert np.array_equal(data[:]["data"], np.load(path))


def test_other_odd_files(tmp_path):
    np.save(tmp_path / "scalar.npy", 3)
    with pytest.raises(DataError, match="single value"):
        stoker.open(tmp_path / "scalar.npy")
    np.arange(9).tofile(tmp_path / "bare.npy")
    with pytest.raises(DataError, match='no NPY header.*format="raw"'):
        stoker.open(tmp_path / "bare.npy")
    with open(tmp_path / "two.npy", "wb") as stream:
        np.save(stream, np.arange(2))
        np.save(stream, np.arange(2))
    with pytest.raises(DataError, match="bytes after its array"):
        stoker.open(tmp_path / "two.npy")


@pytest.mark.parametrize("change", ["cut", "replaced", "rewritten", "removed"])
def test_a_file_that_changes_between_epochs_is_named(tmp_path, change):
    np.save(path := tmp_path / "x.npy", np.arange(5000))
    os.utime(path, (1, 1))
    loader = Loader(stoker.open(path), 100, shuffle=True)
    list(loader)
    os.utime(path, (2, 2))
    assert len(list(loader)) == 50
    if change == "cut":
        os.truncate(path, 1000)
    elif change == "replaced":
        np.save(tmp_path / "new.npy", -np.arange(5000))
        (tmp_path / "new.npy").replace(path)
    elif change == "rewritten":
        np.save(path, np.arange(5000.0))
    else:
        path.unlink()
    with pytest.raises((DataError, FileNotFoundError), match=r"x\.npy"):
        next(iter(loader))


def test_a_file_cut_short_under_its_map_is_an_error_and_no_crash(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(50_000))
    code = """
        import os, sys, stoker
        data = stoker.open(sys.argv[1])
        data[[5, 40_000]]
        os.truncate(sys.argv[1], 1000)
        try:
            data[[5, 40_000]]
        except stoker.DataError as error:
            print(error)
    """
    assert "x.npy had 400,128 bytes when it was opened and has 1,000 now" in run_python(code, path)


def test_five_thousand_files_with_256_descriptors(tmp_path):
    for number in range(5000):
        np.save(tmp_path / f"{number}.npy", np.arange(2) + 2 * number)
    code = """
        import resource, sys, stoker
        from tests.doubles import ids
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        loader = stoker.Loader(stoker.open(sys.argv[1]), 64, shuffle=True, workers=4)
        print(sorted(ids(loader, "data")) == list(range(10_000)))
    """
    assert run_python(code, tmp_path) == "True\n"
    assert ids(stoker.open(tmp_path).batches(), "data") == list(range(10_000))


def test_names_outside_latin_1_and_a_long_header(tmp_path):
    names = ["é", "温度", "\U0001f600", "a\\u0041", "\\温", *(f"column_{number}" for number in range(1000))]
    with open(tmp_path / "x.npy", "wb") as stream:
        np.lib.format.write_array(stream, np.ones(2, [(name, "u1") for name in names]), (3, 0))
    data = stoker.open(tmp_path / "x.npy")
    assert data.columns == names and data[1]["温度"] == 1


@pytest.mark.parametrize(
    ("start", "problem"), [(b"\2\0\xff\xff\xff\xff", "over 1 MiB"), (b"\4\0", "unknown NPY version")]
)
def test_a_header_that_cannot_be_is_not_read(tmp_path, start, problem):
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY" + start + bytes(100))
    with pytest.raises(DataError, match=problem):
        stoker.open(tmp_path / "x.npy")
