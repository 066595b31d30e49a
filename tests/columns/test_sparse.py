"""Sparse rows on every path, against the same matrix made dense by SciPy."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Loader, Pad, Processes, Shuffle, _kernels
from stoker.columns import sparse
from tests.support import run_python

pytestmark = [pytest.mark.filterwarnings("ignore:a shuffle window"), pytest.mark.filterwarnings("ignore:Sparse CSR")]

MATRIX = scipy.sparse.random_array((300, 40), density=0.1, dtype="f4", format="csr", rng=np.random.default_rng(0))
DENSE = MATRIX.toarray()


def cells(matrix=MATRIX):
    return stoker.from_arrays({"X": matrix, "id": np.arange(matrix.shape[0])})


def check(batches, dense=DENSE):
    seen = []
    for batch in batches:
        assert type(batch["X"]) is scipy.sparse.csr_array and batch["X"].dtype == dense.dtype
        batch["X"].check_format(full_check=True)
        np.testing.assert_array_equal(batch["X"].toarray(), dense[batch["id"]])
        seen += batch["id"].tolist()
    return sorted(seen)


@given(st.integers(0, 2**32), st.sampled_from(["?", "i2", "f4", ">f8", "c16"]), st.sampled_from(["i4", "i8"]))
def test_indices_may_be_unsorted_and_repeat_as_in_scipy(seed, dtype, index_type):
    rng = np.random.default_rng(seed)
    indptr, width = np.cumsum([0, *rng.integers(0, 6, rng.integers(1, 8))]), int(rng.integers(1, 9))
    values, indices = rng.integers(1, 9, indptr[-1]).astype(dtype), rng.integers(0, width, indptr[-1], index_type)
    expected = scipy.sparse.csr_array((values.astype(dtype.lstrip(">")), indices, indptr), (len(indptr) - 1, width))
    rows = sparse.from_csr(values, indices, indptr, width)
    assert (rows.to_dense(np.ones(expected.shape, rows.dtype)) == expected.toarray()).all()
    made = rows.to_scipy()
    assert (made.toarray() == expected.toarray()).all()
    assert scipy.sparse.csr_array((made.data, made.indices, made.indptr), made.shape).has_canonical_format


@pytest.mark.parametrize("make", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_any_of_scipys_formats_gives_csr_arrays(make):
    data = cells(make(MATRIX))
    assert str(data.schema["X"]) == "sparse float32[40]" and data.schema["X"] != stoker.Field(np.dtype("f4"), (40,))
    assert check([data[:]]) == check(data.batches(7)) == check(Loader(data, 64, shuffle=True)) == list(range(300))
    assert (data[5]["X"].toarray() == DENSE[5]).all() and data[:0]["X"].shape == (0, 40)
    assert (stoker.from_arrays(make(MATRIX)).dense("data")[:]["data"] == DENSE).all()


@pytest.mark.parametrize("workers", [0, 2, Processes(1)])
def test_users_functions_get_and_give_scipys_arrays(workers):
    data = cells().map(lambda batch: batch | {"X": batch["X"] * 2}).map_rows(lambda row: row | {"X": row["X"] * 2})
    with Loader(data, 50, shuffle=True, workers=workers) as loader:
        assert check(loader, DENSE * 4) == list(range(300))


def test_rows_are_chosen_by_their_sums(tmp_path):
    def is_large(batch):
        return batch["X"].sum(axis=1) > 2

    expected = np.flatnonzero(MATRIX.sum(axis=1) > 2).tolist()
    assert check(Loader(cells().where(is_large, "X"), 16)) == expected
    assert check(Loader(cells().filter(is_large), 16, shuffle=True)) == expected
    assert check(Loader(cells().filter(is_large).cache(tmp_path, key="1"), 16)) == expected


def test_a_cache_keeps_them_sparse_and_windows_hold_them(tmp_path):
    for _ in range(2):
        data = cells().cache(tmp_path)
        assert data.schema == cells().schema
        assert check(Loader(data, 32, shuffle=Shuffle(4000, mode="blocks"))) == list(range(300))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < DENSE.nbytes / 2


def test_parts_join_only_if_they_are_as_wide():
    assert check(Loader(stoker.concat([cells(), cells()]), 64, shuffle=True)) == sorted([*range(300)] * 2)
    assert len(check(Loader(stoker.mix([cells(), cells()], [1, 2]), 64, shuffle=True))) > 0
    for other in (MATRIX[:, :39], DENSE):
        with pytest.raises(stoker.DataError, match=r"'X' is sparse float32\[40\]"):
            stoker.concat([cells(), cells(other)])


def test_casts_and_nulls_change_only_the_values():
    assert check([cells().cast({"X": "float64"})[:]], DENSE.astype("f8"))
    gappy = scipy.sparse.csr_array([[0, np.nan], [300.0, 0]])
    assert cells(gappy).fill_null(7).dense("X")[:]["X"].tolist() == [[0, 7], [300, 0]]
    with pytest.raises(stoker.DataError, match="holds 300.0 in row 1"):
        cells(gappy).fill_null(7).cast({"X": "int8"})[:]


def test_dense_rows_and_torch_tensors_hold_the_same():
    for batch in Loader(cells().dense("X"), 64, shuffle=True):
        assert type(batch["X"]) is np.ndarray and (batch["X"] == DENSE[batch["id"]]).all()
    for batch in Loader(cells(), 64, shuffle=True, output="torch", device="cpu"):
        tensor = batch["X"]
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        torch.sparse_csr_tensor(*parts, tensor.shape, check_invariants=True)
        assert (tensor.to_dense().numpy() == DENSE[batch["id"]]).all()
    assert check([cells(torch.from_numpy(DENSE).to_sparse())[:]]) == list(range(300))
    assert next(iter(Loader(cells(), 4, output="torch", device="meta")))["X"].device.type == "meta"


def test_a_filled_batch_has_empty_rows_and_is_the_users_own():
    data = cells(MATRIX[:3])
    (batch,) = Loader(data, 5, collate_fn=Pad(fill_batch=True))
    assert (batch["X"].toarray() == np.pad(DENSE[:3], ((0, 2), (0, 0)))).all()
    batch["X"].data[:] = 0
    assert check([data[:]]) == [0, 1, 2]


def test_steps_that_need_sequences_or_arrays_say_so():
    with pytest.raises(ValueError, match="sparse rows have no length"):
        Loader(cells(), stoker.Packed("X", 64, 2))
    with pytest.raises(TypeError, match="SciPy cannot hold; call dense"):
        cells().cast({"X": "float16"})[:]
    with pytest.raises(ValueError, match="call dense before sliding"):
        cells().sliding(2).dense("X")
    assert (cells().dense("X").sliding(2)[4]["X"] == DENSE[4:6]).all()


def test_jax_is_told_to_use_dense():
    code = """
import scipy.sparse, stoker
try:
    next(iter(stoker.Loader(stoker.from_arrays(scipy.sparse.eye_array(3)), 2, output="jax")))
except TypeError as error:
    print(error)
"""
    assert "call dense on it first" in run_python(code)


@pytest.mark.parametrize("index", [-1, 40, 2**31 - 1])
def test_an_index_outside_the_shape_is_an_error_and_no_crash(index):
    for broken in (MATRIX.copy(), MATRIX.T.copy()):
        broken.indices[7] = index
        with pytest.raises(stoker.DataError, match="column 'X' is not a valid sparse matrix"):
            cells(broken)
    entries = np.array([(index, 1.0)], sparse.entry_dtype(sparse.field("f4", 40)))
    with pytest.raises(IndexError):
        _kernels.scatter_sparse(entries, np.array([0]), np.array([0, 1]), np.empty((1, 40), "f4"))


@pytest.mark.parametrize(("start", "offsets"), [(-1, [0, 1]), (2, [0, 1]), (0, [0, 3]), (0, [1, 0]), (0, [2, 3])])
def test_the_kernel_refuses_rows_outside_the_entries(start, offsets):
    entries, outs = np.zeros(2, "i4,f4"), (np.empty(2, "i4"), np.empty(2, "f4"))
    with pytest.raises(ValueError, match="offsets must|outside the entries"):
        _kernels.split_sparse(entries, np.array([start]), np.array(offsets), *outs)
