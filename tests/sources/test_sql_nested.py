"""The rule for each of DuckDB's types holds at any depth."""

import pickle
from datetime import date, datetime, timedelta

import duckdb
import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.testing import check_source

VALUES = {
    "'infinity'::DATE": None,
    "'-infinity'::TIMESTAMP": None,
    "'infinity'::TIMESTAMPTZ": None,
    "'infinity'::TIMESTAMP_NS": None,
    "DATE '2020-02-29'": date(2020, 2, 29),
    "'2020-02-29 01:02:03'::TIMESTAMP_S": datetime(2020, 2, 29, 1, 2, 3),
    "INTERVAL 25 HOUR": timedelta(hours=25),
    "'101'::BIT": "101",
    "'12:00:00+05'::TIMETZ": "12:00:00+05",
    "(-12345)::BIGNUM": -12345,
    f"{2**127 - 1}::HUGEINT": 2**127 - 1,
    f"{2**128 - 1}::UHUGEINT": 2**128 - 1,
    "{'a': [1]}::VARIANT": '{"a":[1]}',
    "NULL::HUGEINT": None,
}
NESTINGS = {
    "[[@, NULL], NULL, []]": lambda v: [[v, None], None, []],
    "{'it''s \"a\"': @, 'n': [1, 2]::INT[2]}": lambda v: {'it\'s "a"': v, "n": [1, 2]},
    "[{'item0': array_value(@)}, NULL]": lambda v: [{"item0": [v]}, None],
    "[MAP {'k': [@]}, MAP {}, NULL]": lambda v: [[("k", [v])], [], None],
    "[union_value(u := @), NULL]": lambda v: [v, None],
    "row(1, @)": lambda v: {"element1": 1, "element2": v},
}


def table_of(path, values):
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE t AS SELECT {', '.join(f'{v} AS c{at}' for at, v in enumerate(values))}")
    return path


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_value_is_the_same_at_any_depth(tmp_path, nesting):
    path = table_of(tmp_path / "t.duckdb", [nesting.replace("@", value) for value in VALUES])
    expected = list(map(NESTINGS[nesting], VALUES.values()))
    for data in (pickle.loads(pickle.dumps(stoker.open(path))), stoker.open(path, query="FROM t")):
        assert repr(list(data[0].values())) == repr(expected)


def test_lists_of_times_are_arrays_and_keys_follow_the_rules_too(tmp_path):
    days = np.array(["NaT", "2020-02-29"], "M8[D]")
    columns = {
        "['infinity', '2020-02-29']::DATE[]": stoker.Ragged(days, [0, 2]),
        "['infinity', '2020-02-29']::DATE[2]": days[None],
        "[['infinity', '2020-02-29']]::DATE[2][]": stoker.Ragged(days[None], [0, 1]),
        "[INTERVAL 1 SECOND, NULL]": stoker.Ragged(np.array([10**6, "NaT"], "m8[us]"), [0, 2]),
        "array_value(INTERVAL 1 SECOND)": np.array([[10**6]], "m8[us]"),
        "MAP {'infinity'::DATE: 'a'}": [[(None, "a")]],
        f"MAP {{{2**128 - 1}::UHUGEINT: 'a'}}": [[(2**128 - 1, "a")]],
    }
    expected = {f"c{at}": column for at, column in enumerate(columns.values())}
    check_source(stoker.open(table_of(tmp_path / "t.duckdb", columns)), expected)


@pytest.mark.parametrize("value", ["TIME '24:00'", "[TIME '24:00']", "{'a': DATE '20000-01-01'}"])
def test_a_value_that_python_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(stoker.DataError, match="column 'c0' .*cannot hold.*CAST"):
        stoker.open(table_of(tmp_path / "t.duckdb", [value]))[0]


def test_only_columns_that_were_misread_have_a_new_version(tmp_path):
    same, new = ["[1]", "'infinity'::DATE", "1::HUGEINT", "[DATE '2020-01-01']"], ["['infinity'::DATE]", "['1'::BIT]"]
    source = view_of(stoker.open(table_of(tmp_path / "t.duckdb", same + new))).source
    assert [source.content_version([name]) == source.content_version([]) for name in source.schema] == [True] * 4 + [
        False
    ] * 2
