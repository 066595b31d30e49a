"""Blank cells, files whose columns drift, Hive's folders, and strings on their way to `encode`."""

import pickle
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError
from stoker.columns.coded import Coded
from stoker.sources.protocol import Place
from stoker.sources.sql import open_duckdb, open_sqlite
from stoker.sources.sql.adbc import AdbcConnection
from stoker.testing import check_source
from tests.sources.test_sql_files import as_python, make

# A table is read by its key, and a query without one is held in memory.
both_ways = pytest.mark.parametrize("how", [{}, {"query": "SELECT * FROM t"}], ids=["keyed", "held"])


def duck(path, select):
    path.parent.mkdir(parents=True, exist_ok=True)
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE t AS {select}")
    return path


@both_ways
@pytest.mark.parametrize(
    ("declared", "early", "late", "dtype", "expected"),
    [
        ("REAL", 1.5, "", "float64", (1.5, None)),
        ("INTEGER", "  ", 2**60 + 1, "int64", (None, 2**60 + 1)),
        ("", "", 2.5, "float64", (None, 2.5)),
        ("REAL", "", "n/a", "object", ("", "n/a")),
        ("TEXT", "", "7", "object", ("", "7")),
        ("DATE", "", None, "object", ("", None)),
        ("", b"a", "", "object", (b"a", "")),
    ],
)
def test_a_blank_among_numbers_is_missing(tmp_path, how, declared, early, late, dtype, expected):
    path = make(tmp_path / "a.db", f"CREATE TABLE t (v {declared})", rows=[(early,)] * 300 + [(late,)])
    data = stoker.open(path, **how)
    assert data.schema["v"].dtype == dtype
    assert as_python(data) == [expected[:1]] * 300 + [expected[1:]]


def test_only_blanks_are_missing_numbers_if_numbers_are_declared(tmp_path):
    data = stoker.open(make(tmp_path / "a.db", "CREATE TABLE t (dose REAL, note)", rows=[("", "")]))
    assert data.schema["dose"].dtype == "float64" and as_python(data) == [(None, "")]


def test_words_after_numbers_and_blanks_keep_the_column_as_it_is_stored(tmp_path):
    rows = [(1.5,), ("",)] * 200 + [("n/a",)]
    assert as_python(stoker.open(make(tmp_path / "a.db", "CREATE TABLE t (v REAL)", rows=rows))) == rows


CELLS = {"a": [1, 2.5, None], "b": ["x", None], "c": [7, None]}
SHARD = st.dictionaries(st.sampled_from("abc"), st.integers(0, 5), min_size=1)


@given(st.lists(SHARD, min_size=2, max_size=3), st.booleans())
def test_sqlite_files_are_joined_by_name(tmp_path_factory, shards, held):
    folder, rows = tmp_path_factory.mktemp("shards"), []
    for number, shard in enumerate(shards):
        rows.append({name: CELLS[name][pick % len(CELLS[name])] for name, pick in shard.items()})
        make(folder / f"{number}.db", f"CREATE TABLE t ({', '.join(shard)})", rows=[tuple(rows[-1].values())])
    data = stoker.open(folder, query="SELECT * FROM t" if held else None)
    assert data.columns == list(dict.fromkeys(name for shard in shards for name in shard))
    assert as_python(data) == [tuple(map(row.get, data.columns)) for row in rows]


@both_ways
def test_duckdb_files_equal_its_own_union_by_name(tmp_path, how):
    selects = [
        "SELECT 1::TINYINT AS n, {'a': 1} AS point, [1, 2] AS ids",
        "SELECT 'x' AS word, 1::BIGINT << 40 AS N, {'b': 'y', 'a': 2} AS point, [0.5::DOUBLE] AS ids",
    ]
    paths = [duck(tmp_path / f"{number}.duckdb", select) for number, select in enumerate(selects)]
    duck(tmp_path / "2.duckdb", "SELECT 'made up' AS n, 1 AS other WHERE false")
    expected = duckdb.sql(" UNION ALL BY NAME ".join(selects))
    data = pickle.loads(pickle.dumps(stoker.open(tmp_path, **how)))
    assert data.columns == expected.columns
    assert [tuple(np.asarray(value).tolist() for value in data[row].values()) for row in (0, 1)] == expected.fetchall()
    assert stoker.open(paths, columns=["word"], **how)[[1, 0, 1]]["word"] == ["x", None, "x"]
    with pytest.raises(ValueError, match="no column 'wrod'; did you mean 'word'"):
        stoker.open(paths, columns=["wrod"], **how)


def test_types_that_do_not_unify_name_both_files(tmp_path):
    values = {"long": 2**53 + 1, "real": 0.5, "text": "a"}
    paths = {name: make(tmp_path / f"{name}.db", "CREATE TABLE t (v)", rows=[(v,)]) for name, v in values.items()}
    with pytest.raises(DataError, match=r"'v' is string in .*text\.db, and double in .*real\.db"):
        stoker.open([paths["real"], paths["text"]])
    with pytest.raises(DataError, match=r"'v' is int64 in .*long\.db.*real\.db.*would change a value"):
        stoker.open([paths["long"], paths["real"]])[:]


@both_ways
def test_hive_folders_give_columns_and_leave_the_order_alone(tmp_path, how):
    for year, city in ((2023, "New%20York"), (2024, "Oslo")):
        (folder := tmp_path / f"year={year}" / f"city={city}").mkdir(parents=True)
        make(folder / "part.db", "CREATE TABLE t (x)", rows=[(year * 10 + row,) for row in range(5)])
    data, plain = stoker.open(tmp_path, **how), stoker.open(tmp_path, partitions=False, **how)
    assert as_python(data)[4:6] == [(20234, 2023, "New York"), (20240, 2024, "Oslo")] and plain.columns == ["x"]
    assert next(iter(stoker.Loader(data, 10, shuffle=True)))["x"].tolist() == (
        next(iter(stoker.Loader(plain, 10, shuffle=True)))["x"].tolist()
    )
    cities = stoker.open(tmp_path, columns=["city"], **how).encode("city")
    assert sorted(next(iter(stoker.Loader(cities, 10, shuffle=True)))["city"]) == [0] * 5 + [1] * 5
    source = open_sqlite(sorted(map(str, tmp_path.rglob("*.db"))), None, **how).parts[1]
    check_source(source, {"x": np.arange(20240, 20245), "year": np.full(5, 2024), "city": ["Oslo"] * 5})


def test_a_column_that_is_stored_in_one_file_and_a_folder_of_another_is_refused(tmp_path):
    duck(tmp_path / "year=1" / "a.duckdb", "SELECT 1 AS x, 1 AS year")
    duck(tmp_path / "year=2" / "a.duckdb", "SELECT 2 AS x")
    with pytest.raises(DataError, match="'year' only as a folder.*partitions=False"):
        stoker.open(tmp_path)


@both_ways
def test_strings_are_coded_where_that_is_allowed(tmp_path, how):
    words = ["b", None, "a", "b"]
    lite = make(tmp_path / "a.db", "CREATE TABLE t (word TEXT)", rows=[(word,) for word in words])
    other = duck(tmp_path / "a.duckdb", "SELECT unnest(['b', NULL, 'a', 'b'])::ENUM ('a', 'b') AS word")
    for source in (open_sqlite([str(lite)], None, **how), open_duckdb([str(other)], None, **how)):
        for rows in ([0, 1, 2, 3], [3, 1, 1, 2]):
            column = source.read_columns(np.array(rows), ["word"], Place(coded=frozenset(["word"])))["word"]
            assert isinstance(column, Coded) and column.tolist() == [words[row] for row in rows]


def test_coded_text_that_is_not_utf8_names_its_column(tmp_path):
    path = make(tmp_path / "a.db", "CREATE TABLE t (word TEXT)", rows=[("a",)] * 9)
    source = open_sqlite([str(path)], None)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE t SET word = CAST(x'ff' AS TEXT) WHERE rowid = 2")
    with pytest.raises(DataError, match="'word'.*not UTF-8"):
        source.read_columns(np.arange(9), ["word"], Place(coded=frozenset(["word"])))


def test_sqlite_is_asked_for_the_last_stored_column_first(tmp_path, monkeypatch):
    """In any other order, a row that overflows its page takes time that is quadratic in its columns."""
    data = stoker.open(make(tmp_path / "a.db", "CREATE TABLE t (a, b, c)", rows=[(1, 2, 3)]), columns=["b", "c", "a"])
    asked, stream = [], AdbcConnection.stream
    monkeypatch.setattr(AdbcConnection, "stream", lambda self, sql, rows: asked.append(sql) or stream(self, sql, rows))
    assert data[0] == {"b": 2, "c": 3, "a": 1} and 'SELECT s."c" AS c0, s."b" AS c1' in asked[-1]
