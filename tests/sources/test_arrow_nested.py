"""Lists of lists of numbers are arrays where their lengths allow."""

import pickle
import random

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import stoker
from stoker.columns.schema import OBJECT_BYTES
from stoker.dataset.dataset import view_of
from stoker.sources.arrow import survey
from stoker.sources.arrow.ipc_file import IpcFile
from stoker.sources.arrow.table_file import TableFile
from stoker.testing import check_source
from tests.sources.arrow_files import STORES, save, source_of, values

PAIR = [1, 2]
KINDS = [
    ([[PAIR] * 3] * 4, "int64[3, 2]"),
    ([[PAIR] * 3] * 3 + [[PAIR]], "int64[*, 2]"),
    ([[], [], [], [[0.5, 1.5]]], "float64[*, 2]"),
    ([[[[True], [False]]]] * 4, "bool[1, 2, 1]"),
    (pa.array([[PAIR]] * 4, pa.list_(pa.large_list(pa.uint8()), 1)), "uint8[1, 2]"),
    ([[PAIR]] * 3 + [[[1]]], "object"),
    ([[PAIR]] * 3 + [None], "object"),
    ([[PAIR]] * 3 + [[None]], "object"),
    ([[PAIR]] * 3 + [[[1, None]]], "object"),
    ([[["a"]]] * 4, "object"),
    (pa.array([[[]]] * 4, pa.list_(pa.list_(pa.int8()))), "object"),
    (pa.array([[]] * 4, pa.list_(pa.list_(pa.int8()))), "object"),
]


def opened(tmp_path, store, parts):
    if store in STORES:
        return stoker.open(save(tmp_path, store, parts))
    table = pa.concat_tables(parts)
    return stoker.from_arrays(
        {"arrow": pa.table, "polars": pl.from_arrow, "hugging face": datasets.Dataset}[store](table)
    )


@pytest.mark.parametrize("store", [*STORES, "arrow", "polars", "hugging face"])
def test_the_kind_depends_on_all_the_rows(tmp_path, store):
    table = pa.table({str(number): rows for number, (rows, _) in enumerate(KINDS)})
    data = opened(tmp_path, store, [table[:3], table[3:]])
    assert list(map(str, data.schema.values())) == [kind for _, kind in KINDS]
    assert values(data) == table.to_pydict()
    assert values(pickle.loads(pickle.dumps(data)), [3, 0, 3]) == table.take([3, 0, 3]).to_pydict()
    assert isinstance(data[:2]["1"], stoker.Ragged) and isinstance(data[:2]["5"], list)


@pytest.mark.parametrize("store", [*STORES, "arrow"])
@pytest.mark.parametrize("seed", range(3))
def test_random_arrays_come_back(tmp_path, store, seed):
    chance = random.Random(seed)
    inner = [chance.randint(1, 3) for _ in range(chance.randint(1, 3))]
    numbers = np.random.default_rng(seed)
    rows = {
        "even": [numbers.integers(99, size=(2, *inner)) for _ in range(20)],
        "ragged": [numbers.integers(99, size=(chance.randrange(4), *inner)) for _ in range(20)],
    }
    table = pa.table({name: [row.tolist() for row in column] for name, column in rows.items()})
    data = opened(tmp_path, store, [table[:7], table[7:]])
    assert [field.shape for field in data.schema.values()] == [(2, *inner), (None, *inner)]
    check_source(data, table.to_pydict())


def test_rows_outside_a_slice_have_no_say():
    array = pa.array([[[1]], [[1, 2]], [[3, 4], [5, 6]], [[1, 2, 3]]])
    assert stoker.from_arrays({"x": array[1:3]})[[1, 0]]["x"].values.tolist() == [[3, 4], [5, 6], [1, 2]]


@pytest.mark.parametrize("store", STORES)
def test_nested_lists_may_drift(tmp_path, store):
    shards = [{"x": [[PAIR]], "y": [[PAIR]]}, {"x": [[]]}, {"x": [[[0.5, 1.5]]]}]
    data = stoker.open(save(tmp_path, store, shards))
    assert list(map(str, data.schema.values())) == ["float64[*, 2]", "object"]
    assert values(data) == {"x": [[PAIR], [], [[0.5, 1.5]]], "y": [[PAIR], None, None]}


@pytest.fixture
def scanned(monkeypatch):
    """The paths of the files whose rows have been read while they were opened."""
    paths = set()
    for reader in (TableFile, IpcFile):
        scan = reader.scan
        monkeypatch.setattr(
            reader, "scan", lambda file, names, scan=scan: paths.add(file.file.path) or scan(file, names)
        )
    return paths


@pytest.mark.parametrize("store", STORES)
def test_the_axes_are_remembered_until_a_file_changes(tmp_path, store, scanned):
    save(tmp_path, store, [{"x": [[PAIR]]}, {"x": [[PAIR]]}])
    assert str(stoker.open(tmp_path).schema["x"]) == "int64[1, 2]" and len(scanned) == 2
    scanned.clear()
    assert str(stoker.open(tmp_path).schema["x"]) == "int64[1, 2]" and not scanned
    save(tmp_path, store, [{"x": [[[1], [2]]]}])
    assert stoker.open(tmp_path)[:]["x"] == [[[1], [2]], [PAIR]]


def test_a_large_file_is_not_read_again_when_another_joins_it(tmp_path, monkeypatch, scanned):
    monkeypatch.setattr(survey, "_SMALL_BYTES", 0)
    save(tmp_path, "parquet", [{"x": [[PAIR]]}, {"x": [[PAIR, PAIR]]}])
    stoker.open(tmp_path / "0.parquet")
    scanned.clear()
    assert str(stoker.open(tmp_path).schema["x"]) == "int64[*, 2]" and scanned == {str(tmp_path / "1.parquet")}


def test_a_damaged_block_has_no_say_and_is_not_remembered(tmp_path, scanned):
    path = save(tmp_path, "parquet", [{"x": [[PAIR]] * 6}]) / "0.parquet"
    with open(path, "r+b") as stream:
        stream.write(b"PAR1" + b"\xff" * 20)
    for _ in range(2):
        scanned.clear()
        data = stoker.open(path)
        assert data[3:]["x"].shape == (3, 1, 2) and scanned
    with pytest.raises(stoker.DataError, match="cannot be decoded"):
        data[0]


def test_sizes_and_fingerprints_stay_those_of_lists_of_objects(tmp_path):
    """States that were saved when such columns were lists depend on them."""
    even, uneven = ({"x": [[PAIR, PAIR]] * 2 + [last]} for last in ([PAIR, PAIR], [[1], [1, 2, 3]]))
    for store in STORES:
        data = stoker.open(save(tmp_path / store, store, [even]))
        assert view_of(data).blocks.total == 12 * OBJECT_BYTES
    one, other = (source_of(stoker.from_arrays(pa.table(columns))) for columns in (even, uneven))
    assert one.schema != other.schema and one.fingerprint == other.fingerprint
    assert one.estimate_row_bytes(["x"]) == other.estimate_row_bytes(["x"])
