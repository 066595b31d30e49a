"""JSON Lines and JSON lists."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError
from stoker.sources.text import json_scan
from stoker.sources.text.json_layout import Layout
from stoker.sources.text.json_lines import as_lines
from stoker.sources.text.json_reader import Reader
from stoker.sources.text.json_types import settle
from stoker.testing import check_source
from tests.support import corpus

ROWS = [
    {"id": 1, "text": 'Zoë "],\\', "ids": [1, 2], "score": 1, "meta": {"a": 1}},
    {"id": 2, "text": "two\nlines\u2028{", "ids": [], "score": 0.1, "meta": {"b": [{"c": None}]}},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def plain(column):
    return [value.tolist() if hasattr(value, "tolist") else value for value in column]


@pytest.fixture
def opened(tmp_path):
    def opened(text, name="rows.jsonl", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return stoker.open(tmp_path / name, **options)

    return opened


SAVED = {
    "lines": LINES,
    "crlf and gaps": "\r\n" + LINES.replace("\n", " \r\n\t\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "a mark on each line": "\ufeff" + LINES.replace("\n", "\n\ufeff"),
    "zstd": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "list": json.dumps(ROWS),
    "indented list": gzip.compress(json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "objects with no gap": LINES.replace("\n", ""),
    "commas after lines": LINES.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize("how", SAVED)
def test_rows_are_the_same_however_they_were_saved(opened, how, name):
    data = opened(SAVED[how], name)
    assert list(map(str, data.schema.values())) == ["int64", "object", "int64[*]", "float64", "object"]
    for key in ROWS[0]:
        assert plain(data[:][key]) == plain(data.select(key)[:][key]) == [row[key] for row in ROWS]


def test_the_corpus_gives_the_values_of_pythons_json():
    path = corpus("jsonl/seed_tasks.jsonl")
    rows = list(map(json.loads, path.read_bytes().splitlines()))
    check_source(stoker.open(path), {key: [row[key] for row in rows] for key in rows[0]})


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([True, False], "bool"),
        ([2**53 + 1, -(2**63)], "int64"),
        ([1, 2**64 - 1], "uint64"),
        ([-1, 2**64 - 1], "object"),
        ([10**30, 1], "object"),
        ([2**53 + 1, 0.5], "object"),
        ([2**60, 0.5, 1e300], "float64"),
        ([float("inf"), 1], "float64"),
        ([1, "1", True], "object"),
        (["2024-01-02", "2024-01-02T03:04:05Z", None], "object"),
        (["007", "\ud83d", "\0"], "object"),
        ([None, None], "object"),
        ([[1], [], [0.5, 2]], "float64[*]"),
        ([[2**64 - 1], [0]], "uint64[*]"),
        ([[True], []], "bool[*]"),
        ([[], []], "int64[*]"),
        ([["a"], [], None], "object"),
        ([[[1, 2]], [[3]]], "object"),
        ([[[1, 2]], [[3, 4.5]]], "float64[1, 2]"),
        ([[[1, 2]], [], [[3, 4], [5, 6]]], "int64[*, 2]"),
        ([[[[True], [False]]], [[[True], [True]]]], "bool[1, 2, 1]"),
        ([[[2**64 - 1]], [[0], [1]]], "uint64[*, 1]"),
        ([[[1, 2], None], [[3, 4]]], "object"),
        ([[[1, 2], 3]], "object"),
        ([[[]], [[]]], "object"),
        ([[["a"]], [["b"]]], "object"),
        (["NaN", "NA", "Infinity"], "object"),
        ([["NA"], []], "object"),
        (["NaN", "x", 1.5], "object"),
        ([[1], 2], "object"),
        ([{"a": 1}, {"b": 0.5, "a": 1.5}, {}], "object"),
    ],
    ids=ascii,
)
def test_a_column_has_the_type_that_changes_none_of_its_values(opened, values, field):
    data = opened("".join(json.dumps({"v": value}) + "\n" for value in values))
    assert str(data.schema["v"]) == field
    assert plain(data[:]["v"]) == values


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\[{,\né', max_size=40)
KEYS = st.sampled_from(["a", "b", '"'])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5)
OBJECTS = st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=4)


@given(OBJECTS)
def test_both_parsers_give_the_same_blocks_and_types(rows):
    data = "\n".join(map(json.dumps, rows)).encode()
    starts, ends, _ = json_scan._split(data, True)
    surveys = [survey(False, ["a.b"], data, starts, ends, 99) for survey in (json_scan._survey, json_scan._survey_rows)]
    assert surveys[0].weights.tolist() == surveys[1].weights.tolist()
    for name in surveys[1].kinds:
        assert len({int(survey.sizes[name][1].sum()) for survey in surveys}) == 1
        assert len({settle(survey.kinds[name].keys() - {"key"}) for survey in surveys}) == 1


@given(OBJECTS, st.sampled_from([None, 1]), st.integers(1, 9), st.sampled_from([0, 1, 2]))
def test_rows_are_found_wherever_the_pieces_end(rows, indent, size, level):
    whole = [rows, {"x": ["rows", [1]], '"rows': [2], "rows": rows, "z": {"rows": [3]}}]
    text = "".join(json.dumps(value, indent=indent) for value in ([whole[level - 1]] if level else rows))
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    layout = [Layout("values"), Layout("list"), Layout("field", "rows")][level]
    lines = b"".join(as_lines(lambda: Reader("file", pieces), layout)).splitlines()
    assert list(map(json.loads, lines)) == rows


def test_keys_and_types_may_differ_between_files(opened, tmp_path):
    opened('{"a": 1, "ids": [1, null]}\n{"a": 2, "a": 3}\n', "1.jsonl")
    opened('{"a": NaN, "b": "x", "ids": [2]}\n', "2.jsonl")
    (tmp_path / "3.jsonl").touch()
    data = stoker.open(tmp_path)
    expected = {"a": np.array([1, 3, -1.0]), "ids": [[1, -1], [], [2]], "b": [None, None, "x"]}
    check_source(data.fill_null(-1), expected)
    with pytest.raises(DataError, match="column 'ids' is null in row 1 of .*1.jsonl"):
        data[1]


def test_fields_inside_objects_are_columns(opened):
    text = '{"u": {"age": 3, "at": {"x": 0.5}}, "a.b": 1}\n{"u": {"age": 4, "at": null}, "a.b": 2}\n'
    expected = {"u.age": np.array([3, 4]), "u.at.x": np.array([0.5, np.nan]), "a.b": np.array([1, 2])}
    check_source(opened(text, columns=list(expected)), expected)
    assert opened(text + '{"u": 7}', columns=["u.age"]).fill_null(0)[:]["u.age"].tolist() == [3, 4, 0]
    with pytest.raises(ValueError, match="no column 'u.agee'"):
        opened(text, columns=["u.agee"])


def test_keys_that_are_data_cost_no_column_each(opened):
    rows = [{"counts": {f"word{number}": number}} for number in range(30_000)]
    before = pa.default_memory_pool().max_memory()
    assert opened("\n".join(map(json.dumps, rows)))[:]["counts"] == [row["counts"] for row in rows]
    assert pa.default_memory_pool().max_memory() < before + (100 << 20)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("[1, 2]\n[3]\n", [[1, 2], [3]]), ("[[1, 2], [3]]", [[1, 2], [3]]), ('"a"\nnull\n', ["a", None]), ("[5]", [5])],
)
def test_rows_that_are_not_objects_are_the_column_data(opened, text, expected):
    assert plain(opened(text)[:]["data"]) == expected


def test_a_lone_object_is_a_row_or_a_wrapping(opened):
    assert len(opened('{\n"a": 1, "ids": [1, 2]}', "one.json")) == 1
    assert len(opened(json.dumps({"data": ROWS}), "only.json")) == 2
    text = json.dumps({"version": 1, "data": ROWS})
    with pytest.raises(DataError, match="field='data', or pass format=\"jsonl\""):
        opened(text, "rows.json")
    assert opened(text, "rows.json", field="data")[:]["text"] == [row["text"] for row in ROWS]
    assert opened(text, "rows.json", format="jsonl")[0]["data"] == ROWS
    with pytest.raises(DataError, match="no list under the key 'version'"):
        opened(text, "rows.json", field="version")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("[]", "no rows"),
        ('{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "line 3 of .*rows.json is not valid JSON"),
        ('{"a": 1\n{"a": 2}\n{"a": 3}\n', "line 1 of .*rows.json is not valid JSON"),
        ('{"a": 1}\n{"a": "cut', "line 2 of .*not valid JSON"),
        ('{"a": 1}\n{"a": 2}{"a": 3}\n', "line 2 of .*not valid JSON"),
        ('{"a": 1}\nnull\n', "line 2 of .* is null, and the rows before it are objects"),
        ('[{"a": 1}, {"a": oops}]', r"rows.json is not valid JSON \(Expecting value at line 1, character 18.*oops"),
        ('[{"a": 1}] x', "not valid JSON"),
        ("[" * 10**5, "nested over 64"),
        ('[{"a": 1}, {"a": 2}', "never closed"),
        ('{"a": {"p": 1}, "b": {"q": 2}}', 'orient="columns"'),
        ("a,b\n1,2\n", "line 1 of .*not valid JSON"),
        *(
            (f'{{"a": 1}}\n{{"a": {"[" * depth}{"]" * depth}}}', "line 2 .*nested over 64")
            for depth in (64, 900, 10**5)
        ),
        ("\n".join(f'{{"k{number}": 1}}' for number in range(10_001)), "keys to over 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_is_refused(opened, text, message):
    with pytest.raises(DataError, match=message):
        opened(text, "rows.json")


def test_nesting_up_to_the_limit_is_read(opened):
    text = "[" * 63 + "]" * 63
    assert opened(f'{{"a": {text}}}')[0]["a"] == json.loads(text)


@pytest.mark.parametrize("columns", [None, ["a.b"], ["a.b", "a"]])
def test_a_key_with_a_dot_is_that_key_in_every_row_whichever_parser_reads_it(opened, columns):
    data = opened('{"a.b": 1}\n{"a": {"b": 2.7}}\n', columns=columns).fill_null({"a.b": -1})
    assert data[:]["a.b"].tolist() == [1, -1]
