"""Tables as pandas, Polars, R and Spark write them. The texts follow the output of R 4 and Spark 4."""

import json
import math
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import stoker
from stoker import DataError
from stoker.sources.text import json_scan

FRAME = {"x": [0.5, None, 2.0], "n": [3, 1, 2], "s": ['a "b"/é', "c", "%s"], "ok": [True, False, True]}
JOB = "d168e537-c943-4eaf-8e16-03f0d91783f7"


def values(path, **options):
    """Return the columns as lists, with None for NaN."""
    columns = stoker.open(path, **options)[:].items()
    lists = {name: column if isinstance(column, list) else column.tolist() for name, column in columns}
    return {name: [value if value == value else None for value in column] for name, column in lists.items()}


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return saved


@pytest.fixture
def parts(tmp_path):
    def parts(*texts, ending="csv", job=JOB):
        for number, text in enumerate(texts):
            (tmp_path / f"part-{number:05}-{job}-c000.{ending}").write_bytes(text.encode())
        (tmp_path / "_SUCCESS").touch()
        return tmp_path

    return parts


@pytest.mark.parametrize("index", [None, [7, -2, 5], ["p", "q", "r"]])
@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
def test_every_orient_of_pandas_gives_the_frame(saved, orient, index):
    frame = pd.DataFrame(FRAME, index)
    for indent in (None, 2):
        path = saved(frame.to_json(orient=orient, indent=indent), f"{indent}.json")
        assert values(path) == values(path, orient=orient or "columns") == FRAME
    if orient != "records":
        assert values(path, columns=["index", "n"]) == {"index": frame.index.tolist(), "n": FRAME["n"]}


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_an_orient_is_told_from_the_start_of_a_long_file(saved, monkeypatch, orient):
    frame = pd.DataFrame({"x": np.arange(700) / 4, "ids": [[number, 1] for number in range(700)]})
    text = frame.to_json(orient=orient)
    monkeypatch.setattr(json_scan, "_head", lambda plain: (text[:1000], False))
    assert values(saved(text, "long.json")) == frame.to_dict("list")


def test_an_object_that_may_be_by_columns_or_by_rows_names_the_option(saved):
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 4]}, ["p", "q"])
    for orient, text in [("columns", frame.to_json()), ("index", frame.to_json(orient="index"))]:
        with pytest.raises(DataError, match='orient="columns" if each is a column, orient="index"'):
            stoker.open(path := saved(text, f"{orient}.json"))
        assert values(path, orient=orient) == frame.to_dict("list")
    assert values(saved(pd.DataFrame(np.eye(2, 3)).to_json(), "a.json")) == {"0": [1, 0], "1": [0, 1], "2": [0, 0]}
    assert values(saved(pd.Series([5, 6]).to_json(), "series.json"), orient="index") == {"data": [5, 6]}
    assert values(saved('{"x": [1, 2], "s": ["a", "b"]}', "b.json"), orient="columns") == {"x": [1, 2], "s": ["a", "b"]}


@pytest.mark.parametrize(
    ("text", "orient", "message"),
    [
        ('{"x": {"0": 1, "1": 2}, "y": {"1": 2, "0": 1}}', "columns", "'x' and 'y' .* same rows in the same order"),
        ('{"x": [1, 2], "y": [1]}', "columns", "same rows"),
        ('{"0": 0.5, "1": 1.5}', None, 'orient="index" if each is a row'),
        ('{"x": {"0": 1}} 2', "columns", "goes on after the end"),
        ('{"x": 1}', "columns", "not a column"),
        ("[1]", "index", "not a JSON object"),
        ('{"columns": ["a", "b"], "data": [[1, 2], [3]]}', None, "item 2 .* a value for each column"),
        ('{"columns": ["a", "a"], "data": [[1, 2]]}', None, "two columns of one name"),
        ('{"data": [[1, 2]]}', "split", "no key 'columns'"),
    ],
)
def test_an_object_that_is_no_table_is_refused(saved, text, orient, message):
    with pytest.raises(DataError, match=message):
        stoker.open(saved(text, "a.json"), orient=orient)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(FRAME),
        pd.DataFrame(np.arange(6).reshape(3, 2)),
        pd.DataFrame([[9, 3, 4], [1, 0, 1]], [5, 2]),
        pd.Series([0.5, 1.5]).to_frame(),
        pd.DataFrame({"q": ["q", "q", "q"]}),
    ],
)
def test_the_index_of_pandas_is_a_column_without_a_name(saved, frame):
    expected = frame.astype(object).where(frame.notna(), None).rename(columns=str).to_dict("list")
    assert values(saved(frame.to_csv())) == {"column_0": frame.index.tolist(), **expected}


def test_polars_tells_a_null_from_an_empty_text_and_its_times_take_any_unit(saved):
    table = {"s": ["", None, "a"], "u": ["b", "None", None], "d": [date(2024, 1, 2), None, date(2024, 3, 4)]}
    table["t"] = [datetime(2024, 1, 2, 3, 4, 10), None, datetime(2024, 1, 2)]
    frame = pl.DataFrame(table).with_columns(z=pl.col("t").dt.replace_time_zone("UTC").dt.convert_time_zone("CET"))
    path = saved(frame.write_csv())
    assert values(path)["d"] == ["2024-01-02", None, "2024-03-04"]
    dtypes = {"d": "datetime64[D]", "t": "datetime64[s]", "z": "datetime64[ms]"}
    assert values(path, dtypes=dtypes) == table | {"z": table["t"]}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("names", ["x", "xy"])
def test_rows_of_nulls_may_be_kept(saved, names, header, end):
    column = [None, 0.5, None, None, 1.5, None]
    path = saved(pl.DataFrame(dict.fromkeys(names, column)).write_csv(include_header=header, line_terminator=end))
    assert list(values(path, keep_empty_rows=True).values()) == [column] * len(names)
    assert list(values(path).values()) == [[0.5, 1.5]] * len(names)


@pytest.mark.parametrize(
    "text",
    [
        '"","x","s","ok"\n"1",1.234,"a ""b"", c",TRUE\n"2",NA,NA,FALSE\n"3",Inf,"NA",TRUE\n"4",1e-05,"C:\\\\d",TRUE\n',
        '"";"x";"s";"ok"\n"1";1,234;"a ""b"", c";TRUE\n"2";NA;NA;FALSE\n"3";Inf;"NA";TRUE\n"4";1e-05;"C:\\\\d";TRUE\n',
        *(
            '"x"|"s"|"ok"\n"1"|1.234|"a \\"b\\", c"|TRUE\n"2"|NA|NA|FALSE\n"3"|Inf|"NA"|TRUE\n'
            '"4"|1e-05|"C:\\\\d"|TRUE\n'.replace("|", mark)
            for mark in " \t,"
        ),
    ],
    ids=["write.csv", "write.csv2", "write.table", "with tabs", "with commas"],
)
def test_tables_of_r(saved, text):
    assert values(saved(text)) == {
        "column_0": [1, 2, 3, 4],
        "x": [1.234, None, math.inf, 1e-5],
        "s": ['a "b", c', None, "NA", "C:\\\\d"],
        "ok": [True, False, True, True],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"mpg"\n"Mazda RX4" 21\n"Datsun 710" 22.8\n', {"column_0": ["Mazda RX4", "Datsun 710"], "mpg": [21, 22.8]}),
        ('"a" "b"\n"p" "x" "y"\n', {"column_0": ["p"], "a": ["x"], "b": ["y"]}),
        ('"a" "b"\n1 "x y"\n2 NA\n', {"a": [1, 2], "b": ["x y", None]}),
        ('"","1","2"\n"1",5,6\n"2",7,8\n', {"column_0": [1, 2], "1": [5, 7], "2": [6, 8]}),
        ('"land","n"\nNA,1\nPE,2\n', {"land": ["NA", "PE"], "n": [1, 2]}),
    ],
)
def test_other_shapes_of_r(saved, text, expected):
    assert values(saved(text)) == expected


def test_jsonlite_spells_missing_numbers_as_strings(saved):
    path = saved('[{"x": 1, "v": [1, "NA", "-Inf"], "_row": "a"}, {"v": [2.5], "_row": "b"}]', "a.json")
    data = stoker.open(path).fill_null(9)[:]
    assert (data["x"].tolist(), data["v"].tolist()) == ([1, 9], [[1, 9, -math.inf], [2.5]])


SPARK = [
    '4,"",\n8,#x,2.0\n,,\n5,,1.0E-7\n',
    "",
    '3,"x,\\\\y\\\\",Infinity\n2,C:\\\\d\\,1.5\n',
    '7,"two\n\\\\\\"",NaN\n',
]
SPARK_ROWS = [
    [4, 8, 0, 5, 3, 2, 7],
    ["", "#x", None, None, "x,\\y\\", "C:\\\\d\\", 'two\n\\"'],
    [-1, 2, -1, 1e-7, math.inf, 1.5, -1],
]


@pytest.mark.parametrize("header", ["", "id,s,x\n"])
def test_parts_of_spark(parts, header):
    data = stoker.open(parts(*(header + text for text in SPARK)))
    names = ["id", "s", "x"] if header else ["column_0", "column_1", "column_2"]
    got = data.fill_null({names[0]: 0, names[2]: -1})[:]
    assert [list(got[name]) for name in got] == SPARK_ROWS and list(got) == names


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a,b\nc,d\n", "e,f\n"], {"column_0": [*"ace"], "column_1": [*"bdf"]}),
        (["a,b\nc,d\n", ""], {"column_0": [*"ac"], "column_1": [*"bd"]}),
        (["q,a\nc,d\n", "q,a\n", "q,a\ne,f\n"], {"q": [*"ce"], "a": [*"df"]}),
        (["a,b\nc,d\n", "e;g;h,f\n", ",\n"], {"column_0": ["a", "c", "e;g;h", None], "column_1": [*"bdf", None]}),
        (["a\t1\nb\t2\n", "Total\t3\n"], {"column_0": ["a", "b", "Total"], "column_1": [1, 2, 3]}),
        (['1,"a ""b"" \\\\"\n'], {"column_0": [1], "column_1": ['a "b" \\\\']}),
    ],
)
def test_the_parts_of_a_job_are_read_alike(parts, texts, expected):
    assert values(parts(*texts)) == expected


def test_a_lone_part_of_text_names_the_option_until_another_job_tells(parts):
    folder = parts("q,a\nwhy,so\n")
    with pytest.raises(DataError, match="may be names or values, as Spark .* header=True or header=False"):
        stoker.open(folder)
    assert len(stoker.open(folder, header=False)) == len(stoker.open(folder, names=["k", "v"])) == 2
    assert values(parts("q,a\nhow,thus\n", job=JOB.replace("d", "e"))) == {"q": ["why", "how"], "a": ["so", "thus"]}


def test_json_parts_of_spark_leave_out_nulls(parts):
    rows = [{"items": [{"a": 1}]}], [], [{"x": "NaN"}, {}, {"x": 1.5, "s": "NaN"}], [{"x": "-Infinity"}]
    folder = parts(*("".join(json.dumps(row) + "\n" for row in part) for part in rows), ending="json")
    expected = {"x": [None, None, None, 1.5, -math.inf], "s": [None, None, None, "NaN", None]}
    assert values(folder) == expected | {"items": [[{"a": 1}], None, None, None, None]}
    assert values(folder, columns=["x", "s"]) == expected


@pytest.mark.parametrize("seed", range(8))
def test_any_text_comes_back_from_backslash_escapes(parts, saved, seed):
    rng = np.random.default_rng(seed)
    cells = ["".join(rng.choice(list('a\\\\"",\né'), size)) for size in rng.integers(1, 6, 40)] + ['a "b" c']

    def spelled(cell):
        return '"{}"'.format(cell.replace("\\", "\\\\").replace('"', '\\"')) if set(cell) & set('",\n') else cell

    text = "".join(f"{number},{spelled(cell)}\n" for number, cell in enumerate(cells))
    assert values(parts(text))["column_1"] == cells
    assert values(saved("n,s\n" + text), quote='"')["s"] == cells


def test_escapes_are_found_far_down_a_file(saved):
    path = saved("n,s\n" + '1,"a, b"\n' * 300_000 + '2,"a \\"b\\""\n')
    assert stoker.open(path)[-1] == {"n": 2, "s": 'a "b"'}
    with pytest.raises(DataError, match="line 300,002 .*escape="):
        stoker.open(path, escape='"')
