"""Types are unified as DuckDB's union_by_name does, unless a value would change."""

import datetime as dt
from decimal import Decimal
from itertools import combinations

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker import DataError
from stoker.sources.arrow.unify import Union, conform, wider

INTEGERS = [pa.from_numpy_dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]
FAMILIES = {
    "numbers": [
        pa.array([True, None, False]),
        *(pa.array([1, None, 100], type) for type in INTEGERS),
        *(pa.array([0.5, None, -3.0], type) for type in (pa.float32(), pa.float64())),
        *(pa.array([Decimal("1.25"), None], type) for type in (pa.decimal128(5, 2), pa.decimal128(20, 4))),
    ],
    "times": [
        pa.array([dt.date(2020, 1, 2), None]),
        *(pa.array([dt.datetime(2021, 3, 4, 5, 6, 7, 8000)], pa.timestamp(unit)) for unit in ("ms", "us", "ns")),
    ],
    "texts": [pa.array(["a", None]), pa.array(["b", "b"]).dictionary_encode(), pa.array([b"c"], pa.large_binary())],
    "structs": [
        pa.array([{"a": 1, "b": "x"}, None], pa.struct({"a": pa.int8(), "b": pa.string()})),
        pa.array([{"c": [1], "a": 0.5}, {"c": None, "a": None}]),
        pa.array([{"B": "y", "c": [2.5, None]}]),
    ],
    "lists": [
        pa.array([[{"a": 1}], None, []]),
        pa.array([[{"b": "x", "a": 1.5}, None]]),
        pa.array([[], None], pa.list_(pa.null())),
    ],
    "maps": [
        pa.array([[(1, 2)], None], pa.map_(pa.int8(), pa.int8())),
        pa.array([[(300, 0.5), (2, None)]], pa.map_(pa.int32(), pa.float64())),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_pair_of_types_gives_what_duckdb_gives(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = FAMILIES[family]
    for number, array in enumerate(arrays):
        pq.write_table(pa.table({"x": array}), f"{number}.parquet")
    with duckdb.connect() as database:
        for i, j in combinations(range(len(arrays)), 2):
            query = f"select x from read_parquet(['{i}.parquet', '{j}.parquet'], union_by_name=true)"
            expected = pa.table(database.sql(query))["x"]
            type = wider(arrays[i].type, arrays[j].type)
            # A slice has an offset, which the arrays that are built around it must mind.
            parts = [conform(pa.concat_arrays([array, array])[len(array) :], type) for array in (arrays[i], arrays[j])]
            got = pa.chunked_array(parts, type)
            got.validate(full=True)
            assert got.to_pylist() == expected.to_pylist()
            if family == "numbers" and expected.type != pa.decimal128(38, 0):
                assert type == expected.type == wider(arrays[j].type, arrays[i].type)


@pytest.mark.parametrize(
    ("array", "other"),
    [
        (pa.array([2**53 + 1]), pa.float64()),
        (pa.array([2**63 - 1]), pa.float64()),
        (pa.array([2**24 + 1], pa.int32()), pa.float32()),
        (pa.array([2**63], pa.uint64()), pa.int8()),
        (pa.array([Decimal("0.12345678901234567891")]), pa.float64()),
        (pa.array([dt.datetime(9999, 1, 1)]), pa.timestamp("ns")),
        (pa.array([dt.date(9999, 1, 1)]), pa.timestamp("ns")),
        (pa.array([{"a": [2**53 + 1]}]), pa.struct({"a": pa.list_(pa.float64())})),
    ],
)
def test_a_value_that_would_change_names_both_files(array, other):
    union = Union()
    union.add("old", "x", array.type)
    union.add("new", "x", other)
    with pytest.raises(DataError, match=r"column 'x' is .* in old, and .* in new, .* would change a value"):
        union.conform("old", "x", array)


def test_a_map_converts_only_its_own_rows():
    maps = pa.array([[("a", 2**53 + 1)], None, [("b", 1)]], pa.map_(pa.string(), pa.int64()))
    assert conform(maps[1:], pa.map_(pa.string(), pa.float64())).to_pylist() == [None, [("b", 1.0)]]


def test_large_integers_and_decimals_that_a_float_holds_are_kept():
    assert conform(pa.array([2**60, -(2**63), None]), pa.float64()).to_pylist() == [2**60, -(2**63), None]
    assert conform(pa.array([Decimal("0.1")], pa.decimal128(38, 18)), pa.float64()).to_pylist() == [0.1]


@pytest.mark.parametrize("other", [pa.string(), pa.date32(), pa.list_(pa.int64()), pa.struct({"a": pa.int64()})])
def test_types_that_cannot_be_unified_name_the_files_that_disagree(other):
    union = Union()
    union.add("first", "x", pa.struct({"a": pa.int64()}))
    union.add("second", "x", pa.struct({"b": pa.int64()}))
    with pytest.raises(DataError, match=r"column 'x' is .* in third, and struct<b: int64> in second"):
        union.add("third", "x", pa.struct({"b": other}))
