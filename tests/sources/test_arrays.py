import numpy as np
import pytest
import torch

from stoker import DataError, Loader, Ragged, from_arrays
from stoker.testing import check_source


def test_every_kind_of_column_keeps_the_contract():
    table = np.arange(240.0).reshape(20, 3, 4)
    columns = {
        "plain": table,
        "strided": table[::-1, :, ::2],
        "fortran": np.asfortranarray(table),
        "swapped": table.astype(">i4"),
        "tensor": torch.arange(20).bfloat16(),
        "times": np.arange(20).astype("M8[D]"),
        "ragged": Ragged(
            np.arange(190, dtype=">i2"), np.arange(20).cumsum().tolist()[:1] + np.arange(20).cumsum().tolist()
        ),
        "text": [f"é{row}" for row in range(20)],
        "objects": [{"row": [row]} for row in range(20)],
    }
    check_source(from_arrays(columns), columns)


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([1, 2], "int64"),
        ([True, False], "bool"),
        ([1, 2.5], "float32"),
        ([np.float64(1), np.float64(2)], "float64"),
        ([np.int8(1), np.int8(2)], "int8"),
        ([2**63, 1], "uint64"),
        ([2**63, -1], "object"),
        ([np.uint64(2**60 + 1), -1], "int64"),
        ([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], "int64[2, 2]"),
        ([[0.5], []], "float32[*]"),
        ([np.array([]), np.array([1], np.int32)], "int32[*]"),
        ([[[1, 2]], [[3, 4], [5, 6]]], "int64[*, 2]"),
        ([[[1], [2, 3]], [[4]]], "object"),
        ([torch.ones(1), torch.ones(2)], "float32[*]"),
        (np.array(["a", 1], object), "object"),
        ([b"a\0", b""], "object"),
    ],
)
def test_python_values_keep_their_meaning(values, field):
    data = from_arrays({"x": values})
    assert str(data.schema["x"]) == field

    def exact(value):
        return value.tolist() if hasattr(value, "tolist") else value

    assert [exact(row["x"]) for row in data] == list(map(exact, values))


def test_names():
    x = np.zeros((3, 2))
    assert from_arrays(x).columns == from_arrays([[1], [2]]).columns == ["data"]
    assert from_arrays(x, "x").columns == ["x"]
    assert from_arrays((x, x)).columns == ["column_0", "column_1"]
    assert from_arrays((x, x), ["a", "b"]).columns == from_arrays([x, x], ["a", "b"]).columns == ["a", "b"]
    assert from_arrays([(1, "p"), (2, "q")], ["a", "b"])[:]["b"] == ["p", "q"]
    assert from_arrays([(2**24 + 1, 0.5)])[0] == {"column_0": 2**24 + 1, "column_1": 0.5}
    assert from_arrays({"a": x, "b": x}, ["b"]).columns == ["b"]
    assert from_arrays(np.zeros(3, "i4,f4")).columns == ["f0", "f1"]


def test_arrays_and_tensors_are_not_copied():
    array, tensor = np.zeros(3), torch.zeros(3, requires_grad=True)
    data = from_arrays((array, tensor))
    array[1], tensor.data[1] = 5, 6
    assert list(data[1].values()) == [5, 6]


def test_what_torch_cannot_hold_stays_as_it_is():
    columns = {"u": np.ones(2, np.ulonglong), "t": np.ones(2, "M8[s]"), "s": np.array(["a", "b"]), "l": ["a", "b"]}
    (batch,) = Loader(from_arrays(columns), 2, output="torch")
    assert list(map(type, batch.values())) == [torch.Tensor, np.ndarray, np.ndarray, list]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (({"x": np.zeros(1000), "meta": [1, 2, 3]},), DataError, "x has 1000 rows, meta has 3 rows"),
        (({},), ValueError, "no columns"),
        (({"x": 3},), TypeError, "'x' must be an array"),
        (({"x": {"y": [1]}},), TypeError, "'x' must be an array"),
        (("x.npy",), TypeError, "stoker.open"),
        ((np.zeros(3), ["a", "b"]), ValueError, "2 names for 1 column"),
    ],
)
def test_bad_input(arguments, kind, message):
    with pytest.raises(kind, match=message):
        from_arrays(*arguments)
