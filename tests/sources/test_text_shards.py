"""Shards whose columns drift, Hive's folders, nested lists, and tables that are wide or full of strings."""

import json

import duckdb
import numpy as np
import pytest

import stoker
from stoker import DataError
from stoker.columns.coded import Coded
from stoker.dataset.dataset import view_of
from stoker.sources.protocol import Place
from stoker.testing import check_source


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_shards_are_unified_as_duckdb_unifies_them(tmp_path, kind, seed):
    rng = np.random.default_rng(seed)
    for number in range(4):
        columns = {"n": [number, 2**40], "x": [[1, 2], [0.5, 3.5]][number % 2], "s": ["a", "b"], "ok": [True, False]}
        names = ["id", *rng.permutation(list(columns))[: rng.integers(1, 5)].tolist()]
        columns["id"] = [2 * number, 2 * number + 1]
        cased = str.upper if kind == "csv" and number == 3 else str
        write(tmp_path / f"{number}.{kind}", [{cased(name): columns[name][row] for name in names} for row in (0, 1)])
    reader = "read_csv" if kind == "csv" else "read_json"
    with duckdb.connect() as database:
        table = database.sql(f"FROM {reader}('{tmp_path}/*.{kind}', union_by_name = true) ORDER BY id")
        expected = dict(zip(table.columns, zip(*table.fetchall(), strict=True), strict=True))
    fills = {name: {"n": -1, "x": -1, "s": "?", "ok": False, "id": -1}[name.lower()] for name in expected}
    got = stoker.open(tmp_path).fill_null(fills)[:]
    assert list(got) == list(expected)
    for name, column in expected.items():
        assert list(got[name]) == [fills[name] if value is None else value for value in column]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("v\n0.5\n", "v\n9007199254740993\n", r"'v' holds decimals in .*a\.csv, and in .*b\.csv integers too long"),
        ("k,v\n" + "a,1\n" * 50, "k,v\nb,high\n", r"'v' holds numbers in .*a\.csv, and 1 other cell .*b\.csv"),
        ("x,y\n1,2\n", "3,4\n5,6\n", r"a\.csv and .*b\.csv have no column in common.*header="),
        ("1,2\n3,4\n", "1,2,3\n4,5,6\n", "no header, and 2 and 3 columns"),
        ("ham,hello\nspam,win\n", "ham,bye\nspam,cash\n", "may be names or values; pass header="),
    ],
)
def test_shards_that_cannot_be_unified_are_both_named(tmp_path, first, second, message):
    (tmp_path / "a.csv").write_text(first)
    (tmp_path / "b.csv").write_text(second)
    with pytest.raises(DataError, match=message):
        stoker.open(tmp_path)


def test_a_column_may_be_chosen_that_some_shards_lack(tmp_path):
    write(tmp_path / "a.csv", [{"id": 1}])
    write(tmp_path / "b.csv", [{"id": 2, "Day": "2024-01-02"}])
    write(tmp_path / "c.csv", [{"id": 3, "day": "2024-01-03"}])
    data = stoker.open(tmp_path, columns=["day"], dtypes={"day": "datetime64[D]"})
    check_source(data, {"day": np.array(["NaT", "2024-01-02", "2024-01-03"], "M8[D]")})


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_hive_folders_give_columns_and_leave_the_order_as_it_is(tmp_path, kind):
    for number, folder in enumerate(["year=2023/city=New%20York", "year=2024/city=__HIVE_DEFAULT_PARTITION__"]):
        write(tmp_path / folder / f"a.{kind}", [{"id": 2 * number}, {"id": 2 * number + 1}])
    expected = {"id": np.arange(4), "year": np.repeat([2023, 2024], 2), "city": ["New York"] * 2 + [None] * 2}
    data, without = stoker.open(tmp_path), stoker.open(tmp_path, partitions=False)
    check_source(data, expected)
    check_source(stoker.open(tmp_path, columns=["year"]), {"year": expected["year"]})
    assert list(without.schema) == ["id"] and view_of(data).blocks.total == view_of(without).blocks.total


def test_a_stored_column_comes_before_a_folder_of_its_name(tmp_path):
    write(tmp_path / "k=1" / "a.csv", [{"id": 0, "k": 7}])
    assert stoker.open(tmp_path)[0] == {"id": 0, "k": 7}
    write(tmp_path / "k=2" / "a.csv", [{"id": 1}])
    with pytest.raises(DataError, match="k=2/a.csv has the column 'k' only as a folder.*partitions=False"):
        stoker.open(tmp_path)


@pytest.mark.parametrize("beside", [{}, {"meta": {"a": 1}}], ids=["by Arrow", "by Python"])
def test_nested_lists_are_settled_over_all_shards(tmp_path, beside):
    boxes = np.arange(24.0).reshape(2, 3, 4)
    write(tmp_path / "a.jsonl", [{"b": box, **beside} for box in [*boxes.tolist(), None, [[None] * 4] * 3]])
    np.testing.assert_array_equal(stoker.open(tmp_path)[:]["b"], np.concatenate([boxes, boxes * np.nan]))
    write(tmp_path / "b.jsonl", [{"b": [[1, 2, 3, 4]]}])
    data = stoker.open(tmp_path).fill_null({"b": 0})
    assert str(data.schema["b"]) == "float64[*, 4]"
    assert data[:]["b"].tolist() == [*boxes.tolist(), [], [[0] * 4] * 3, [[1, 2, 3, 4]]]
    size = view_of(stoker.open(tmp_path)).source.block_bytes["b"][0]
    write(tmp_path / "c.jsonl", [{"b": [[1]]}])
    assert stoker.open(tmp_path)[-1]["b"] == [[1]]
    assert view_of(stoker.open(tmp_path)).source.block_bytes["b"][0] == size


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_strings_reach_encode_as_codes(tmp_path, kind):
    write(tmp_path / "k=x" / f"a.{kind}", [{"id": number, "s": "abc"[number % 3]} for number in range(9)])
    write(tmp_path / "k=y" / f"a.{kind}", [{"id": 9}])
    source = view_of(stoker.open(tmp_path)).source
    got = source.read_columns(np.array([9, 4, 0, 5]), ["s", "k"], Place(coded=frozenset("sk")))
    assert all(isinstance(column, Coded) for column in got.values())
    assert (got["s"].tolist(), got["k"].tolist()) == ([None, "b", "a", "c"], [*"yxxx"])


@pytest.mark.parametrize(("kind", "width", "count"), [("csv", 130, 1100), ("jsonl", 600, 250), ("jsonl", 11_000, 3)])
def test_blocks_of_a_wide_table_are_parsed_together(tmp_path, kind, width, count):
    table = np.random.default_rng(0).integers(0, 99, (count, width))
    names = [f"c{number}" for number in range(width)]
    write(path := tmp_path / f"a.{kind}", [dict(zip(names, row, strict=True)) for row in table.tolist()])
    data = stoker.open(path)
    for rows in (np.arange(count), np.array([count - 1, 0, 2]), np.arange(count // 3, count // 2 + 1)):
        assert np.array_equal(np.column_stack(list(data[rows].values())), table[rows])


def test_a_bad_cell_among_blocks_that_are_parsed_together_is_placed(tmp_path):
    rows = [{f"c{number}": 300 if (row, number) == (1000, 5) else 1 for number in range(130)} for row in range(1100)]
    write(tmp_path / "a.csv", rows)
    with pytest.raises(DataError, match="row 1000 of .* has '300' in column 'c5'"):
        stoker.open(tmp_path / "a.csv", dtypes={"c5": "int8"})[:]
