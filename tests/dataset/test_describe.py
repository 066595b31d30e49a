"""`describe`, against NumPy on the whole column."""

import json
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import stoker


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("stoker.engine.scan._MOST_ROWS", 16)


def assert_describes(figures, values, axis=0):
    values = np.asarray(values, np.float64)
    assert_array_equal(np.squeeze(figures["count"]), np.squeeze((~np.isnan(values)).sum(axis)), strict=True)
    assert_array_equal(np.squeeze(figures["nulls"]), np.squeeze(np.isnan(values).sum(axis)))
    for name, twin in {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}.items():
        assert_allclose(np.squeeze(figures[name]), np.squeeze(twin(values, axis)), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", ">f8"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((), 0), ((3,), 0), ((3,), None), ((4, 20), 0), ((2, 3, 4), (0, 1, 2)), ((2, 3, 4), (0, 2, 3))]
)
def test_figures_equal_numpys(dtype, shape, axis, small_batches):
    random = np.random.default_rng(0)
    values = (random.integers(0, 2, (70, *shape)) * random.uniform(1, 100, (70, *shape))).astype(dtype)
    if values.dtype.kind == "f":
        values[random.random(values.shape) < 0.3] = values[16:32] = np.nan
    figures = stoker.from_arrays({"x": values}).describe(axis=axis)["x"]
    assert_describes(figures, values, axis)
    assert np.broadcast_shapes(np.shape(figures["mean"]), shape) == shape


def test_a_table_with_nulls_of_every_kind_is_plain_json(tmp_path):
    columns = {
        "n": [2**62 + 1, None, -5],
        "flag": [True, None, False],
        "text": ["a", None, None],
        "day": pa.array([None, 365, 0], pa.date32()),
        "ids": [[1, None, 3], None, [8]],
        "none": pa.array([None] * 3, pa.float64()),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    stats = stoker.open(tmp_path / "t.parquet").describe()
    assert stats == json.loads(json.dumps(stats, allow_nan=False)) == pickle.loads(pickle.dumps(stats))
    assert [(one["count"], one["nulls"]) for one in stats.values()] == [(2, 1), (2, 1), (1, 2), (2, 1), (3, 2), (0, 3)]
    assert (stats["n"]["min"], stats["n"]["max"], stats["flag"]["mean"], stats["ids"]["mean"]) == (
        -5,
        2**62 + 1,
        0.5,
        4,
    )
    assert (stats["day"]["min"], stats["day"]["max"]) == ("1970-01-01", "1971-01-01")
    assert stats["text"]["mean"] is stats["none"]["mean"] is stats["none"]["min"] is None


def test_offsets_extremes_and_constants_cost_no_digits(small_batches):
    noise = np.random.default_rng(0).integers(-1000, 1000, 500) / 1024
    columns = {"far": 1e9 + noise, "huge": noise * 1e200, "tiny": noise * 1e-200, "same": np.full(500, 0.1)}
    stats = stoker.from_arrays(columns | {"inf": np.append(noise[1:], np.inf)}).describe()
    assert_allclose([stats[name]["std"] for name in columns], noise.std() * np.array([1, 1e200, 1e-200, 0]), rtol=1e-8)
    assert stats["same"]["mean"] == 0.1
    assert stats["inf"]["mean"] is None and stats["inf"]["max"] == np.inf


def test_no_digit_depends_on_workers_or_on_the_order_of_a_list(tmp_path, small_batches):
    paths, values = [tmp_path / f"{n}.parquet" for n in range(3)], np.random.default_rng(0).normal(size=(3, 100))
    for path, part in zip(paths, values, strict=True):
        pq.write_table(pa.table({"x": part}), path, row_group_size=30)
    found = [stoker.open(paths).describe(workers=workers) for workers in (None, 0, 3)]
    assert found == [stoker.open(paths[::-1]).describe("x")] * 3
    assert_describes(found[0]["x"], values.ravel())


def test_ragged_and_stacked_columns(small_batches):
    random = np.random.default_rng(0)
    frames = [random.normal(size=(length, 3)) for length in random.integers(0, 5, 50)]
    a, b = random.normal(size=(2, 50)).astype(np.float32)
    data = stoker.from_arrays({"frames": stoker.Ragged.from_rows(frames), "a": a, "b": b}).stack("x", ["a", "b"])
    assert_describes(data.describe()["frames"], np.concatenate(frames))
    assert_describes(data.describe(axis=(0, 2))["frames"], np.concatenate(frames), None)
    assert_describes(data.describe()["x"], np.stack([a, b], axis=1))


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_the_zeros_of_a_sparse_column_count(dtype, axis, small_batches):
    random = np.random.default_rng(0)
    values = random.integers(-9, 9, (50, 6)) * (random.random((50, 6)) < 0.2)
    values[:, 0], values[:, 1] = 0, 7
    if (values := values.astype(dtype)).dtype.kind == "f":
        values[3, 4] = np.nan
    assert_describes(stoker.from_arrays({"x": scipy.sparse.csr_array(values)}).describe(axis=axis)["x"], values, axis)


def test_maps_filters_and_streams():
    data = stoker.from_arrays({"x": np.arange(3000)})
    doubled = data.map(lambda batch: {"x": 2 * batch["x"]})
    assert_describes(doubled.describe(workers=stoker.Processes(1))["x"], 2 * np.arange(3000))
    assert_describes(data.filter(lambda batch: batch["x"] > 2500).describe()["x"], np.arange(2501, 3000))
    stream = stoker.from_iterable(lambda: ({"x": None if row < 1500 else float(row)} for row in range(2000)))
    assert_describes(stream.describe()["x"], [np.nan] * 1500 + list(range(1500, 2000)))
    assert data.take(slice(0)).describe()["x"] == dict.fromkeys(["mean", "std", "min", "max"]) | {
        "count": 0,
        "nulls": 0,
    }


def test_memory_is_far_below_the_size_of_the_data():
    data = stoker.from_arrays({"x": np.broadcast_to(np.arange(1000.0), (25_000, 1000))})
    tracemalloc.start()
    try:
        assert data.describe(workers=0)["x"]["max"] == list(range(1000))
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_it_prints_a_line_for_each_of_the_first_features():
    stats = stoker.from_arrays({"a": [1, 2, None], "<b>\x1b": np.ones((3, 25))}).describe()
    lines = [line.split() for line in str(stats).splitlines()]
    assert lines[:2] == [["count", "nulls", "mean", "std", "min", "max"], ["a", "2", "1", "1.5", "0.5", "1", "2"]]
    assert lines[2][0] == r"<b>\x1b[0]" and lines[-1][:3] == ["and", "5", "more"] and "<b>" not in stats._repr_html_()


def test_bad_arguments():
    data = stoker.from_arrays({"x": np.zeros((1, 1100, 1000), np.uint8)})
    with pytest.raises(ValueError, match="axis=None"):
        data.describe()
    with pytest.raises(ValueError, match="must include 0"):
        data.describe(axis=1)
    with pytest.raises(ValueError, match="no column 'y'"):
        data.describe("y")
    assert data.describe(axis=None)["x"]["count"] == 1_100_000
