"""`head` and `drop`, and the examples in the help of a dataset's methods."""

import inspect
import re
import textwrap
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import stoker


def test_nulls_of_every_kind_are_shown(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    columns = {
        "n": [1, None, 3],
        "x": [0.25, None, 1.0],
        "text": ["null", None, ""],
        "ids": [[1, None], None, []],
        "day": pa.array([0, None, 1], pa.date32()),
    }
    head = stoker.from_arrays(pa.table(columns)).head(2)
    assert [values[1] for values in head.values()] == [None] * 5 and head["ids"][0] == [1, None]
    assert str(head).splitlines() == [
        "    n        x  text    ids                  day",
        "int64  float64  object  int64[*]   datetime64[D]",
        "    1     0.25  'null'  [1, null]     1970-01-01",
        " null     null  null    null                null",
        "",
        "2 of 3 rows",
    ]


def test_the_users_text_stays_text():
    name, text = "<i>\x1b[2J\n", "<script>&\x1b]0;x\x07\u202e\x9b[red]"
    head = stoker.from_arrays({name: [text], "nested": [{name: text}]}).head()
    assert head[name] == [text] and str(head).replace("\n", "").isprintable()
    page = ElementTree.fromstring(head._repr_html_())
    assert {part.tag for part in page.iter()} == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert page.find(".//td").text.startswith("'<script>&\\x1b")


def test_wide_tables_wrap_and_large_values_are_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    columns = {"text": ["word " * 1000], "image": np.zeros((1, 64, 64, 3))} | {f"c{n}": [n] for n in range(300)}
    printed = str(stoker.from_arrays(columns).head())
    assert max(map(len, printed.splitlines())) <= 60 and "c97" in printed and "100 of 302 columns" in printed


def test_sparse_rows_show_what_they_store():
    head = stoker.from_arrays({"x": scipy.sparse.csr_array([[0, 2.5, 0], [0, 0, 0]])}).head()
    assert head["x"] == [{1: 2.5}, {}] and "{1: 2.5}" in str(head) and "sparse float64[3]" in str(head)


def test_every_kind_of_dataset_has_a_head():
    data = stoker.from_arrays({"x": np.arange(200_000)})
    assert data.filter(lambda batch: batch["x"] % 70_000 == 1).head(2) == {"x": [1, 70_001]}
    assert data.map_rows(lambda row: {"y": -row["x"]}).head(2) == {"y": [0, -1]}
    assert stoker.from_iterable(lambda: ({"x": row} for row in range(10**12))).head(2) == {"x": [0, 1]}
    assert len(stoker.mix([data, data], [1, 1]).head()["x"]) == 5
    assert data.take(slice(0)).head() == data.head(0) == {"x": []} and "0 of 200,000 rows" in str(data.head(0))


@pytest.mark.parametrize("mapped", [False, True])
def test_drop(mapped):
    data = stoker.from_arrays({"a": [1], "b": ["x"], "c": [3]}).encode("b")
    data = data.map(dict) if mapped else data
    assert data.drop("b")[0] == {"a": 1, "c": 3} and data.drop("a", "c").columns == data.drop(["a", "c"]).columns == [
        "b"
    ]
    with pytest.raises(ValueError, match="no vocabulary"):
        data.drop("b").vocabulary("b")
    with pytest.raises(ValueError, match="no column 'd'"):
        data.drop("d")[0]
    with pytest.raises(ValueError, match="leave no column"):
        data.drop("a", "b", "c")[0]


def test_a_dropped_column_is_not_read():
    data = stoker.from_arrays({"a": [1, 2], "bad": [300, None]}).cast({"bad": "int8"})
    assert data.drop("bad")[:]["a"].tolist() == [1, 2]


DOCUMENTED = "__class__ head describe fill_null encode stack normalize split where map filter cache"


@pytest.mark.parametrize("name", DOCUMENTED.split())
def test_help_shows_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = stoker.from_arrays({"x": np.linspace(0, 1, 60), "y": np.arange(60) % 3, "text": ["word"] * 60})
    example = re.search(r"\n\n((?:    .*\n)+)", inspect.getdoc(getattr(data, name)))[1]
    exec(textwrap.dedent(example), {"stoker": stoker, "np": np, "data": data, "__name__": "__main__"})
