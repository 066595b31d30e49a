import os
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.testing import check_source
from tests.support import run_python

DATA = {
    "id": list(range(60)),
    "even": [at % 2 == 0 for at in range(60)],
    "tokens": [list(range(at % 5)) for at in range(60)],
    "text": [None if at % 7 == 0 else f"row {at}" * (at % 4) for at in range(60)],
    "pair": [{"a": at, "b": "x"} for at in range(60)],
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hugging-face")))
        datasets = pytest.importorskip("datasets")
        import tqdm

        patch.setattr(tqdm.tqdm, "monitor_interval", 0)  # its thread would outlive these tests
        datasets.disable_progress_bars()
        yield datasets


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda data: pd.DataFrame(data, index=range(100, 40, -1), dtype=object),
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame,
        lambda data: pl.concat([pl.DataFrame(data)[:25], pl.DataFrame(data)[25:]], rechunk=False),
        pa.record_batch,
        lambda data: pa.Table.from_batches(pa.table(data).to_batches(7)),
    ],
)
def test_tables_keep_the_contract(make):
    table = make(DATA)
    check_source(stoker.from_arrays(table), DATA)
    assert len(stoker.from_arrays(table[:0])) == 0 and view_of(stoker.from_arrays(table)).access == "memory"


@pytest.mark.parametrize("make", [pd.Series, pd.Index, pd.array, pd.Categorical, pl.Series, pa.array])
def test_columns_stand_alone_or_beside_arrays(make):
    check_source(stoker.from_arrays(make([5, 3, 4])), {"data": [5, 3, 4]})
    both = stoker.from_arrays({"s": make(["a", "b", "a"]), "n": np.arange(3)})
    assert both[[2, 1]]["s"] == ["a", "b"] and both.columns == ["s", "n"]


def test_pandas_dtypes_keep_their_values_and_nulls():
    times = pd.to_datetime(["2024-01-01 01:00", None]).as_unit("s")
    frame = pd.DataFrame(
        {
            "big": pd.array([2**62 + 1, None], "Int64"),
            "flag": pd.array([True, None], "boolean"),
            "real": pd.array([0.5, None], "Float32"),
            "kind": pd.Categorical(["a", None]),
            "level": pd.Categorical([7, None]),
            "python": pd.array(["a", None], "string[python]"),
            "arrow": pd.array(["a", None], "string[pyarrow]"),
            "object": pd.Series(["a", np.nan], dtype=object),
            "zoned": times.tz_localize("Europe/Paris"),
            "sparse": pd.arrays.SparseArray([0, 3]),
            "vector": [np.ones(2, np.int8), np.zeros(2, np.int8)],
        }
    )
    expected = {
        "big": [2**62 + 1, -1],
        "flag": [True, False],
        "real": np.float32([0.5, np.nan]),
        "kind": ["a", None],
        "level": [7, -1],
        **{name: ["a", None] for name in ("python", "arrow", "object")},
        "zoned": np.array(["2024-01-01T00:00", "NaT"], "M8[s]"),
        "sparse": [0, 3],
        "vector": np.int8([[1, 1], [0, 0]]),
    }
    check_source(stoker.from_arrays(frame).fill_null({"big": -1, "flag": False, "level": -1}), expected)
    with pytest.raises(stoker.DataError, match=r"'big' is null in row 1 .*fill_null"):
        stoker.from_arrays(frame)[:]


def test_polars_dtypes_keep_their_values():
    token = object
    frame = pl.DataFrame(
        [
            pl.Series("kind", ["a", None], pl.Categorical),
            pl.Series("enum", ["y", "x"], pl.Enum(["x", "y"])),
            pl.Series("vector", np.eye(2, dtype=np.float32)),
            pl.Series("wide", [2**100, 1], pl.Int128),
            pl.Series("any", [token, None], pl.Object),
        ]
    )
    expected = frame.to_dict(as_series=False) | {"vector": np.eye(2, dtype=np.float32)}
    check_source(stoker.from_arrays(frame), expected)


def test_labels_become_names():
    assert stoker.from_arrays(pd.DataFrame(np.eye(2)))[1] == {"0": 0, "1": 1}
    assert stoker.from_arrays(pd.DataFrame({("a", "x"): [1], ("b", ""): [2]})).columns == ["a.x", "b"]
    with pytest.raises(ValueError, match="two columns named '1'"):
        stoker.from_arrays(pd.DataFrame({1: [1], "1": [2]}))
    with pytest.raises(ValueError, match="no columns"):
        stoker.from_arrays(pd.DataFrame())


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_frame_in_the_place_of_a_column_is_a_matrix(make):
    frame = make({"a": [1.0, 2.0], "b": [3.0, 4.0], "y": [0, 1]})
    expected = {"x": np.array([[1.0, 3.0], [2.0, 4.0]]), "y": [0, 1]}
    check_source(stoker.from_arrays({"x": frame[["a", "b"]], "y": frame["y"]}), expected)
    with pytest.raises(TypeError, match="one dtype"):
        stoker.from_arrays({"x": frame})


@pytest.mark.parametrize("make", [pd.DataFrame, lambda data: pd.DataFrame(data, dtype="Int64"), pl.DataFrame, pa.table])
def test_a_table_is_not_copied_and_a_batch_is(make):
    table = make({"v": np.arange(1_000_000)})
    stoker.from_arrays(table)[0]
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    dataset = stoker.from_arrays(table)
    dataset[:10]["v"][:] = -1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < 4_000_000 and dataset[3]["v"] == 3


def test_a_frame_of_numpy_arrays_needs_no_pyarrow():
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import pandas as pd, stoker
        frame = pd.DataFrame({"n": [1, 2], "s": ["a", "b"], "c": pd.Categorical(["x", "y"])})
        print(*stoker.from_arrays(frame)[1].values())
    """
    assert run_python(code).split() == ["2", "b", "y"]


def test_other_rows_give_another_fingerprint():
    prints = {view_of(stoker.from_arrays(pa.table({"s": list(text)}))).fingerprint for text in ("ab", "ab", "ba")}
    assert len(prints) == 2


def test_what_holds_no_rows_is_refused(datasets):
    dataset = datasets.Dataset.from_dict(DATA)
    for table, words in [
        (pl.DataFrame(DATA).lazy(), r"collect\(\)"),
        (pa.table(DATA).to_reader(), r"read_all\(\)"),
        (datasets.DatasetDict(train=dataset, test=dataset), "'train', 'test'"),
        (dataset.to_iterable_dataset(), "streaming=True"),
    ]:
        with pytest.raises(TypeError, match=words):
            stoker.from_arrays(table)
    with pytest.raises(ValueError, match="transform"):
        stoker.from_arrays(dataset.with_transform(lambda batch: batch))


def test_a_hugging_face_dataset_keeps_its_order_and_columns(datasets):
    dataset = datasets.Dataset.from_dict(DATA).shuffle(0).filter(lambda row: row["id"] % 3).select(range(30, 0, -1))
    check_source(stoker.from_arrays(dataset), dataset[:])
    assert stoker.from_arrays(dataset.with_format("numpy", ["text", "id"])).columns == ["id", "text"]
    assert stoker.from_arrays({"y": dataset["id"]})[:]["y"].tolist() == dataset[:]["id"]
    assert len(stoker.from_arrays(dataset.filter(lambda row: False))) == 0


def test_a_mapped_hugging_face_dataset_is_not_loaded(datasets, tmp_path):
    datasets.Dataset.from_dict({"v": np.arange(200_000)}).save_to_disk(tmp_path, num_shards=2)
    mapped, before = datasets.load_from_disk(tmp_path), pa.total_allocated_bytes()
    dataset = stoker.from_arrays(mapped)
    assert dataset[[199_999, 0]]["v"].tolist() == [199_999, 0] and pa.total_allocated_bytes() <= before
    assert len(saved := pickle.dumps(dataset)) < 20_000 and pickle.loads(saved)[7]["v"] == 7


def test_hugging_face_arrays_are_dense_with_or_without_the_library(datasets, tmp_path):
    even = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    data = {"even": even, "uneven": [even[0, :1], even[1], even[2], even[3, :1]]}
    features = {"even": datasets.Array2D((2, 3), "float32"), "uneven": datasets.Array2D((None, 3), "float32")}
    dataset = datasets.Dataset.from_dict(data, datasets.Features(features))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "t.parquet")
    for opened in (stoker.from_arrays(dataset), stoker.open(tmp_path / "saved"), stoker.open(tmp_path / "t.parquet")):
        check_source(opened, data)
    code = """
        import sys, stoker
        for path in sys.argv[1:]:
            print(*stoker.open(path).schema.values(), stoker.open(path)[3]["even"][1, 2])
    """
    assert run_python(code, *tmp_path.iterdir()) == "float32[2, 3] float32[*, 3] 23.0\n" * 2


def test_saved_folders_follow_their_state(datasets, tmp_path):
    dataset = datasets.Dataset.from_dict(DATA).shuffle(0)
    splits = datasets.DatasetDict(train=dataset, test=dataset.with_format(None, ["id"]))
    splits.save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    (tmp_path / "train" / "cache-0123.arrow").write_bytes(b"left by map")
    check_source(stoker.open(tmp_path, split="train"), dataset[:])
    assert stoker.open(tmp_path / "test").columns == ["id"]
    for split in (None, "dev"):
        with pytest.raises(ValueError, match="'test', 'train'.*split=|split=.*'test', 'train'"):
            stoker.open(tmp_path, split=split)
    shard = tmp_path / "train" / "data-00001-of-00003.arrow"
    os.truncate(shard, shard.stat().st_size - 8)
    with pytest.raises(stoker.DataError, match=r"00001-of-00003\.arrow is cut short"):
        stoker.open(tmp_path / "train")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        stoker.open(tmp_path / "train")
