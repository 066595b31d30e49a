"""Columns whose values differ from release 0.2.0's, with the same schema, must not find its `cache` entries."""

import sqlite3
from contextlib import closing

import duckdb
import pytest

import stoker
from stoker.columns.schema import OBJECTS
from stoker.dataset.dataset import view_of
from stoker.views.layout import leaves

SPARK = "part-00000-1b2c3d4e-aaaa-bbbb-cccc-123456789012-c000.csv"


def revised(data):
    """Return the columns that have another version than no column has, which is that of release 0.2.0."""
    sources = [leaf.source for leaf in leaves(view_of(data))]
    return {name for name in data.columns for one in sources if one.content_version([name]) != one.content_version([])}


@pytest.mark.parametrize(
    ("name", "text", "options", "values", "is_revised"),
    [
        ("r.csv", '"","s","t","n"\n"1","x","a",NA\n"2",NA,"b",2.5\n', {}, ["x", None], True),
        ("r.csv", '"","s","t","n"\n"1","x","a",NA\n"2","y","b",2.5\n', {}, ["x", "y"], False),
        ("polars.csv", 's,t,n\n,a,\n"",b,2.5\nx,c,1\n', {}, [None, "", "x"], True),
        ("polars.csv", 's,t,n\n,a,\n"",b,2.5\nx,c,1\n', {"null_values": [""]}, [None, None, "x"], False),
        ("pandas.csv", "s,t,n\n,a,\nNA,b,2.5\nx,c,1\n", {}, ["", "NA", "x"], False),
        (SPARK, "s,t,n\nx,a,\n,b,2.5\n", {}, ["x", None], True),
        (SPARK, "s,t,n\nx,a,\ny,b,2.5\n", {}, ["x", "y"], False),
        (SPARK, 's,t,n\n"x,\\\\",a,1\ny,b,2.5\n', {}, ["x,\\", "y"], True),
        ("plain.csv", 's,t,n\n"x,\\\\",a,1\ny,b,2.5\n', {}, ["x,\\\\", "y"], False),
    ],
)
def test_only_text_with_nulls_or_escapes_is_revised(tmp_path, name, text, options, values, is_revised):
    (tmp_path / name).write_text(text)
    data = stoker.open(tmp_path / name, header=True, **options)
    assert data[:]["s"] == values
    assert revised(data) == ({"s"} if is_revised else set())


def test_a_quoted_empty_cell_revises_the_other_files_too(tmp_path):
    (tmp_path / "a.csv").write_text('s,t,n\n"",a,1\nx,b,2\n')
    (tmp_path / "b.csv").write_text("n,T,s\n3,,y\n4,c,z\n")
    data = stoker.open(tmp_path)
    assert data[:]["t"] == ["a", "b", None, "c"] and "t" in revised(data) and "n" not in revised(data)


def test_a_lone_list_in_a_spark_part_is_revised(tmp_path):
    (path := tmp_path / SPARK.replace("csv", "json")).write_text('{"d": [{"d": "a"}]}\n')
    data = stoker.open(path)
    assert data[0] == {"d": [{"d": "a"}]} and revised(data) == {"d"}


def test_structs_that_gain_members_are_revised(tmp_path):
    for number, struct in enumerate(["{'a': 1}", "{'a': 2, 'b': 3}"]):
        with duckdb.connect(tmp_path / f"{number}.duckdb") as database:
            database.execute(f"CREATE TABLE t AS SELECT {struct} AS s, {{'c': 1}} AS same")
    data = stoker.open(tmp_path)
    assert data[0]["s"] == {"a": 1, "b": None} and revised(data) == {"s"}


def test_numbers_among_blanks_or_spelled_nulls_were_objects_so_their_schema_tells(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1.5, "y": [1]}\n{"x": "NaN", "y": ["NA"]}\n')
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.executescript("CREATE TABLE t (x REAL, y INTEGER); INSERT INTO t VALUES (1.5, ''), (' ', '')")
    for name in ("a.jsonl", "a.db"):
        assert OBJECTS not in stoker.open(tmp_path / name).schema.values()
