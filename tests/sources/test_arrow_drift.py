"""Parquet and Arrow files whose schemas differ, and the columns that they have without storing them."""

import datetime as dt
import pickle
import random
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.arrow.table_file import TableFile
from stoker.testing import check_source
from tests.sources.arrow_files import STORES, save, source_of, values

# The types that each column may have in a file.
DRIFTS = {
    "count": [pa.bool_(), pa.int8(), pa.uint16(), pa.int64(), pa.null()],
    "score": [pa.int32(), pa.float32(), pa.float64(), pa.decimal128(6, 2)],
    "time": [pa.date32(), pa.timestamp("ms"), pa.timestamp("us")],
    "text": [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())],
    "ids": [pa.list_(pa.int16()), pa.large_list(pa.int64()), pa.list_(pa.float64())],
    "user": [
        pa.struct({"age": pa.int8()}),
        pa.struct({"name": pa.string(), "age": pa.int64()}),
        pa.struct({"tags": pa.list_(pa.struct({"k": pa.int8()})), "name": pa.string()}),
        pa.struct({"tags": pa.list_(pa.struct({"v": pa.string(), "k": pa.float64()}))}),
    ],
}


def random_value(type, chance):
    types, number = pa.types, chance.randrange(100)
    if types.is_null(type) or number < 15:
        return None
    if types.is_struct(type):
        return {field.name: random_value(field.type, chance) for field in type}
    if type.num_fields:
        return [random_value(type.value_type, chance) for _ in range(number % 3)]
    if types.is_temporal(type):
        return dt.date(1950 + number, 1, 2) if types.is_date(type) else dt.datetime(1950 + number, 3, 4, 5)
    if "string" in str(type):
        return f"text {number % 7}"
    if types.is_decimal(type):
        return Decimal(number) / 4
    return number % 2 == 0 if types.is_boolean(type) else number


def random_shards(chance):
    for first in range(0, 28, 7):
        types = {name: chance.choice(options) for name, options in DRIFTS.items() if chance.random() < 0.8}
        columns = [(name, pa.array([random_value(t, chance) for _ in range(7)], t)) for name, t in types.items()]
        columns.append(("id", pa.array(range(first, first + 7))))
        chance.shuffle(columns)
        yield dict(columns)


@pytest.mark.parametrize("seed", range(6))
def test_drifting_shards_give_duckdbs_rows(tmp_path, seed):
    chance = random.Random(seed)
    shards = list(random_shards(chance))
    folders = [save(tmp_path / store, store, shards) for store in STORES]
    with duckdb.connect() as database:
        query = f"from read_parquet('{folders[0]}/*.parquet', union_by_name=true) order by id"
        expected = pa.table(database.sql(query)).to_pydict()
    for folder in folders:
        data = stoker.open(folder)
        assert data.columns == list(expected)
        assert values(data) == values(pickle.loads(pickle.dumps(data))) == expected
        rows = chance.choices(range(len(data)), k=9)
        assert values(data, rows) == {name: [column[row] for row in rows] for name, column in expected.items()}
        if "ids" in expected and (lengths := getattr(source_of(data), "lengths", lambda _: None)("ids")) is not None:
            assert lengths.tolist() == [len(row or ()) for row in expected["ids"]]
        for field in next(filter(None, expected["user"])):
            inner = values(stoker.open(folder, columns=f"user.{field}"))[f"user.{field}"]
            assert inner == [user and user[field] for user in expected["user"]]


@pytest.mark.parametrize("store", STORES)
def test_drifting_shards_keep_the_contract(tmp_path, store):
    def vectors(rows, type):
        return pa.array(rows, pa.list_(type, len(rows[0])))

    old = {"Id": [0, 1], "x": vectors([[1, 2], [3, 4]], pa.int32()), "y": vectors([[1], [2]], pa.int8())}
    new = {"y": vectors([[3, 4]], pa.int8()), "x": vectors([[0.5, 1.5]], pa.float32()), "id": [2], "z": [[7]]}
    data = stoker.open(save(tmp_path, store, [old, new]))
    assert list(map(str, data.schema.values())) == ["int64", "float32[2]", "int8[*]", "int64[*]"]
    expected = {"Id": [0, 1, 2], "x": [[1, 2], [3, 4], [0.5, 1.5]], "y": [[1], [2], [3, 4]], "z": [[], [], [7]]}
    check_source(data.fill_null(0), expected | {"y": stoker.Ragged.from_rows(expected["y"], np.int8)})
    assert stoker.open(tmp_path, columns="id")[:]["id"].tolist() == [0, 1, 2]
    with pytest.raises(stoker.DataError, match=r"'z' is null in row 0 of .*0\.(parquet|arrow).*fill_null"):
        data[0]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([0, 0, 0, -(2**60), 2**53 + 1, 2**60], [0.5]),
        (pa.array([1, 2**64 - 1], pa.uint64()), [-1]),
        ([dt.datetime(9999, 1, 1)], pa.array([1], pa.timestamp("ns"))),
        ([{"a": "x", "b": [2**53 + 1]}], [{"b": [0.5]}]),
        ([Decimal("0.12345678901234567891")], [0.5]),
    ],
)
def test_a_value_that_would_change_is_an_error_at_open(tmp_path, store, old, new):
    save(tmp_path, store, [{"x": old}, {"x": new}])
    with pytest.raises(stoker.DataError, match=r"'x' is .* in .*0\.\w+, and .* in .*1\.\w+, .* would change a value"):
        stoker.open(tmp_path)


@pytest.mark.parametrize(("large", "statistics", "reads"), [(5, True, 0), (5, False, 1), (2**60, True, 1)])
def test_a_widened_column_is_read_once_unless_statistics_clear_it(tmp_path, monkeypatch, large, statistics, reads):
    save(tmp_path, "parquet", [{"x": [None, None, None, 1, large]}, {"x": [0.5]}], write_statistics=statistics)
    scanned, scan = [], TableFile.scan
    monkeypatch.setattr(TableFile, "scan", lambda file, columns: scanned.append(file) or scan(file, columns))
    for _ in range(2):
        assert stoker.open(tmp_path)[3:]["x"].tolist() == [1, large, 0.5]
    assert len(scanned) == reads


def test_a_field_is_not_looked_for_in_what_is_no_struct(tmp_path):
    save(tmp_path, "parquet", [{"user": [{"age": 1}]}, {"user": ["Bo"]}])
    with pytest.raises(stoker.DataError, match=r"'user' is string in .*1\.parquet, and struct.* in .*0\.parquet"):
        stoker.open(tmp_path, columns="user.age")


def test_files_with_no_column_in_common_are_one_table_only_by_choice(tmp_path):
    save(tmp_path, "parquet", [{"film": ["a"]}, {"city": ["b"]}])
    with pytest.raises(stoker.DataError, match=r"1\.parquet and .*0\.parquet have no column in common"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, columns=["film", "city"])[:] == {"film": ["a", None], "city": [None, "b"]}


@pytest.mark.parametrize("codec", [None, "lz4"])
def test_hive_folders_give_columns_to_arrow_files_and_leave_their_sizes(tmp_path, codec):
    table = pa.table({"id": range(4), "year": [2023, 2023, 2024, 2024], "city": ["New York", None, "a/b", "a/b"]})
    options = pa.dataset.IpcFileFormat().make_write_options(compression=codec)
    pa.dataset.write_dataset(
        table, tmp_path, format="ipc", partitioning=["year", "city"], partitioning_flavor="hive", file_options=options
    )
    data, bare = stoker.open(tmp_path), stoker.open(tmp_path, partitions=False)
    expected = pa.dataset.dataset(tmp_path, format="ipc", partitioning="hive").to_table()
    check_source(data, table.take(data[:]["id"]).to_pydict())
    assert data.columns == expected.column_names and bare.columns == ["id"]
    assert stoker.open(tmp_path, columns="year")[:]["year"].tolist() == [2023, 2023, 2024, 2024]
    # States that were saved before these columns existed depend on the sizes.
    assert view_of(data).blocks.total == view_of(bare).blocks.total


def test_a_key_that_only_some_arrow_files_have_is_no_column(tmp_path):
    save(tmp_path / "lr=1", "mapped", [{"id": [0]}])
    save(tmp_path / "usual", "mapped", [{"id": [1]}])
    assert stoker.open(tmp_path).columns == ["id"]
    with pytest.raises(stoker.DataError, match=r"usual.0\.arrow has no column 'lr'"):
        stoker.open(tmp_path, columns="lr")


@pytest.mark.parametrize("store", STORES)
def test_a_folder_gives_the_key_that_its_file_does_not_store(tmp_path, store):
    save(tmp_path / "k=1", store, [{"id": [0]}])
    save(tmp_path / "k=2", store, [{"id": [1], "k": pa.array([2], pa.int8())}])
    check_source(stoker.open(tmp_path), {"id": [0, 1], "k": [1, 2]})


@pytest.mark.parametrize("store", STORES)
def test_a_named_range_index_is_a_column_as_in_pandas(tmp_path, store):
    frame = pd.DataFrame({"v": np.arange(8)}, index=pd.RangeIndex(50, 34, -2, name="key"))
    data = stoker.open(save(tmp_path / "ranges", store, [frame[:5], frame[5:]]))
    check_source(data, frame.reset_index()[["v", "key"]].to_dict("list"))
    assert view_of(data).blocks.total == 8 * len(frame)
    # The second part's index is no range, so pandas stores it.
    mixed = stoker.open(save(tmp_path / "mixed", store, [frame[:5], frame.iloc[[7, 5, 6]]]))
    assert mixed[:]["key"].tolist() == [50, 48, 46, 44, 42, 36, 40, 38]
    # A table that was cut keeps the description of the whole index.
    assert stoker.open(save(tmp_path / "cut", store, [pa.table(frame)[:3]])).columns == ["v"]
