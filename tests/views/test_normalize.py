"""`normalize`, against the arithmetic in float64."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import stoker

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize(
    ("dtype", "offset"), [("uint8", 100), ("int64", 10**12), ("float16", 0), ("float32", 1e6), ("float64", 1e13)]
)
def test_the_test_set_takes_the_training_sets_figures(dtype, offset, shape):
    values = (offset + 10 * RANDOM.normal(size=(100, *shape))).astype(dtype)
    train, test = stoker.from_arrays({"x": values}).split([80, 20], shuffle=False)
    normal = test.normalize("x", json.loads(json.dumps(train.describe())))
    exact = values.astype(np.float64) - offset
    assert normal.schema["x"] == (np.float32, shape) and normal[:]["x"].dtype == np.float32
    assert_allclose(
        normal[:]["x"], (exact[80:] - exact[:80].mean(0)) / exact[:80].std(0), atol=3e-4 if offset > 1e9 else 4e-6
    )


def test_a_constant_gives_zero_and_a_null_gives_nan():
    columns = {"a": [0.1] * 3, "b": [2**60 + 1] * 3, "c": [1, None, 3], "d": np.array([[7, np.nan]] * 3)}
    data = stoker.from_arrays(columns)
    normal = data.normalize(data.columns, data.describe())
    expected = {"a": [0] * 3, "b": [0] * 3, "c": [-1, np.nan, 1], "d": [[0, np.nan]] * 3}
    for name, values in expected.items():
        assert_array_equal(normal[:][name], values)
    assert normal.fill_null(0)[:]["c"].tolist() == [-1, 0, 1]
    assert normal.cast(dict.fromkeys("ac", "float64")).fill_null(0)[:]["a"].tolist() == [0] * 3


def test_channels_windows_and_ragged_rows():
    images = RANDOM.integers(0, 255, (10, 3, 4, 4), np.uint8)
    data = stoker.from_arrays({"x": images})
    found = data.normalize("x", data.describe(axis=(0, 2, 3)), dtype="float64")[:]["x"]
    assert_allclose([found.mean((0, 2, 3)), found.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-12)
    data = stoker.from_arrays({"x": RANDOM.normal(size=(10, 3)), "ids": [[1], [3, 1, 3]] * 5})
    stats = data.describe()
    assert_array_equal(data.sliding(4).normalize("x", stats)[:]["x"], data.normalize("x", stats).sliding(4)[:]["x"])
    assert data.normalize("ids", stats)[:2]["ids"].tolist() == [[-1], [1, -1, 1]]


@pytest.mark.parametrize("workers", [2, stoker.Processes(1)])
def test_a_shuffled_loader_over_blocks_gives_the_same_values(workers, tmp_path):
    pq.write_table(pa.table({"x": np.arange(3000.0), "y": np.arange(3000)}), tmp_path / "t.parquet", row_group_size=20)
    data = stoker.open(tmp_path / "t.parquet")
    stats = data.describe("x")
    for normal in (data.normalize("x", stats).map(dict), data.map(dict).normalize("x", stats)):
        with stoker.Loader(normal, 500, shuffle=stoker.Shuffle("32KiB"), workers=workers) as loader:
            x, y = np.concatenate([[batch["x"], batch["y"]] for batch in loader], axis=1)
        assert sorted(y) == list(range(3000))
        assert_allclose(x, (y - y.mean()) / y.std(), atol=1e-6)


def test_a_cache_needs_no_key_and_follows_every_figure(tmp_path):
    np.save(tmp_path / "x.npy", values := np.ones((4, 2000)))
    data, mean = stoker.open(tmp_path / "x.npy"), np.zeros(2000)
    for mean[1000] in (0, 5):
        stats = {"data": {"mean": mean, "std": 2}}
        assert_array_equal(data.normalize("data", stats).cache(tmp_path / "cache")[:]["data"], (values - mean) / 2)


def test_the_source_is_left_alone():
    data = stoker.from_arrays({"x": (values := np.arange(4, dtype=np.float32))})
    data.normalize("x", data.describe())[:]
    assert values.tolist() == [0, 1, 2, 3]


def test_bad_input():
    columns = {"x": np.ones((2, 3)), "text": ["a", "b"], "inf": [1, np.inf], "s": scipy.sparse.csr_array(np.eye(2))}
    data = stoker.from_arrays(columns)
    stats, unit = data.describe(), {"mean": 0, "std": 1}
    for name, given, error, words in [
        ("s", stats, stoker.DataError, r"call dense\('s'\) first"),
        ("text", stats, ValueError, "no finite mean"),
        ("text", {"text": unit}, stoker.DataError, "takes numbers"),
        ("inf", stats, ValueError, "an infinity"),
        ("x", {"y": unit}, ValueError, "stats has no column 'x'"),
        ("y", {"y": unit}, ValueError, "no column 'y'"),
        ("x", {"x": stats["s"]}, stoker.DataError, r"shape \[2\]"),
        ("x", {"x": {"mean": 0}}, ValueError, 'a "mean" and a "std"'),
        ("x", data, TypeError, "describe"),
    ]:
        with pytest.raises(error, match=words):
            data.normalize(name, given)
    with pytest.raises(TypeError, match="gives floats"):
        data.normalize("x", stats, dtype="int32")
    assert data.dense("s").normalize("s", stats)[:]["s"].tolist() == [[1, -1], [-1, 1]]
