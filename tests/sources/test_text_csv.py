"""Delimited files, however they were saved."""

import csv
import gzip
import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError
from stoker.testing import check_source
from tests.support import corpus

NAMES = ["id", "name", "price", "note"]
ROWS = [[1, "Zoë", 1.5, 'a "b", c;d'], [2, "André", -1234.25, "two\nlines"], [3, "NA", 0.125, ""], [4, "Bo", 7.0, "x"]]
TABLE = {name: list(column) for name, column in zip(NAMES, zip(*ROWS, strict=True), strict=True)}
NAN = pytest.approx(math.nan, nan_ok=True)


def written(rows=(NAMES, *ROWS), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def with_commas(rows):
    return [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows]


def values(data):
    return {name: column if isinstance(column, list) else column.tolist() for name, column in data[:].items()}


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return values(stoker.open(tmp_path / name, **options))

    return read


SAVED = {
    "clean": written(),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "mark": written().encode("utf-8-sig"),
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r", quoting=csv.QUOTE_NONNUMERIC),
    "cr cr lf": written(lineterminator="\r\r\n"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "decimal commas": written([NAMES, *with_commas(ROWS)], delimiter=";"),
    "empty lines": "\n" + written([NAMES, [], *ROWS[:2], [], ["  "], *ROWS[2:], [], []]),
    "empty rows": written([[""] * 4, NAMES, *ROWS[:2], [""] * 4, *ROWS[2:], [""] * 4]),
    "quoted empty rows": written([NAMES, *ROWS, [""] * 4], quoting=csv.QUOTE_ALL),
    "title": "Sales\n" + written(),
    "title with a comma": "Sales, 2024\n\n" + written(),
    "title with another delimiter": "Sales, north, 2024\n" + written(delimiter=";"),
    "padded title": written([["Sales report", "", "", ""], [""] * 4, NAMES, *ROWS]),
    "notes": written([["Report"], ["From:", "2024-01-01"], ["Rows:", 4], [], NAMES, *ROWS]),
    "padded notes": written([["By", "Ann", "", ""], ["Rows", 4, "", ""], NAMES, *ROWS], delimiter=";"),
    "comments": "# made by a, b, c, d\n# more, of, it, than, fits\n" + written(),
    "sep line": "sep=:\r\n" + written(delimiter=":"),
    "delimiter at each end": written([[*row, ""] for row in (NAMES, *ROWS)]),
    "delimiter at the ends of rows": written([NAMES, *([*row, ""] for row in ROWS)]),
    "spaces": "".join(", ".join(written([[c]]).strip() if c != "" else "" for c in r) + "\n" for r in (NAMES, *ROWS)),
    "no last line break": written().rstrip("\n"),
    "ctrl-z": written() + "\x1a",
    "gzip": gzip.compress(written().encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_is_the_same_however_it_was_saved(read, how):
    got = read(SAVED[how])
    assert got == TABLE
    assert [type(column[0]) for column in got.values()] == [int, str, float, str]


@pytest.mark.parametrize("name", ["aggregate_test_100.csv.gz", "chicago_taxi.csv", "multi_line_string.csv"])
def test_the_corpus_gives_the_values_of_pythons_csv(name):
    path = corpus(f"csv/{name}")
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", newline="") as stream:
        names, *rows = csv.reader(stream)
    data, expected = stoker.open(path), {}
    for column, cells in zip(names, zip(*rows, strict=True), strict=True):
        dtype = data.schema[column].dtype
        number = float if dtype.kind == "f" else int
        expected[column] = list(cells) if dtype.hasobject else np.array([number(c or -1) for c in cells], dtype)
        assert not dtype.hasobject or not all(cell.replace(".", "").isdigit() for cell in cells if cell)
    check_source(data.fill_null(-1), expected)


CELLS = st.text("a \"',;\t\r\né\ufeff", max_size=6)


@given(st.lists(st.tuples(CELLS, st.floats(), CELLS), max_size=8), st.sampled_from(",;\t"), st.sampled_from([0, 1, 2]))
def test_what_pythons_csv_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    rows = [["x", 0.5, "y"], *map(list, rows)]
    path = tmp_path_factory.mktemp("round") / "table.csv"
    path.write_bytes(
        written([["a", "b", "c"], *rows], delimiter=delimiter, quoting=quoting, lineterminator="\r\n").encode()
    )
    got = stoker.open(path, quote='"')[:]
    assert (got["a"], got["c"]) == ([row[0] for row in rows], [row[2] for row in rows])
    np.testing.assert_array_equal(got["b"], [row[1] for row in rows])


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        ("1|-2|+3| 4 ", "int64", [1, -2, 3, 4]),
        ("1|2.5|1e3|.5|-inf|NA|| nan", "float64", [1, 2.5, 1000, 0.5, -math.inf, NAN, NAN, NAN]),
        ("1.234|2.500", "float64", [1.234, 2.5]),
        ("1,5|2|1.234,5|1.000", "float64", [1.5, 2, 1234.5, 1000]),
        ("1,234.5|2,000|3", "float64", [1234.5, 2000, 3]),
        ("1 234,5|\u22122|3\u202f000", "float64", [1234.5, -2, 3000]),
        ("true|FALSE|True", "bool", [True, False, True]),
        ("9007199254740993|-9223372036854775808", "int64", [2**53 + 1, -(2**63)]),
        ("1|18446744073709551615", "uint64", [1, 2**64 - 1]),
        ("0.5|100000000000000000000", "float64", [0.5, 1e20]),
        ("|NA", "float64", [NAN, NAN]),
        *(
            (cells, "object", cells.split("|"))
            for cells in (
                "10|007|0",
                "0.5|001.5",
                "-1|18446744073709551615",
                "1|18446744073709551616",
                "1|" + "9" * 5000,
                "1|0x1F",
                "1|true",
                "612 345 678|699 000 111",
                "192.168.100.200|10.100.100.100",
                "2024-01-02|NA|",
            )
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_column_has_the_type_that_changes_none_of_its_cells(read, tmp_path, cells, dtype, expected):
    assert read("k;v\n" + "".join(f"7;{cell}\n" for cell in cells.split("|")))["v"] == expected
    assert stoker.open(tmp_path / "table.csv").schema["v"].dtype == dtype


def test_other_columns_settle_which_mark_is_the_decimal(read):
    assert read("a;b;c\n1,5;1.234;1,234\n") == {"a": [1.5], "b": [1234], "c": [1.234]}
    assert read('a,b,c,d\n1.5,1.234,"1,234","1,2"\n') == {"a": [1.5], "b": [1.234], "c": [1234], "d": ["1,2"]}
    assert read("a;b\n1,5;2.5\n", decimal=",") == {"a": [1.5], "b": ["2.5"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2.5,a\n3,4.5,b\n", {"column_0": [1, 3], "column_1": [2.5, 4.5], "column_2": ["a", "b"]}),
        ("1,5;2,5\n3,5;4,5\n", {"column_0": [1.5, 3.5], "column_1": [2.5, 4.5]}),
        ("5\n6\n", {"column_0": [5, 6]}),
        ("a,a,,a_2,a\n1,2,3,4,5\n", {"a": [1], "a_3": [2], "column_2": [3], "a_2": [4], "a_4": [5]}),
        (",x\n0,a\n1,b\n", {"column_0": [0, 1], "x": ["a", "b"]}),
        ("name,,n\nAl,1,2\n", {"name": ["Al"], "column_1": [1], "n": [2]}),
        ("0,1\n0.5,2.5\n", {"0": [0.5], "1": [2.5]}),
        ("land,2019,2020\nPeru,5,6\n", {"land": ["Peru"], "2019": [5], "2020": [6]}),
        ("# x,y\n1,2\n", {"x": [1], "y": [2]}),
        ("#,y\n1,2\n", {"#": [1], "y": [2]}),
        ("#fff,1\n#000,2\n", {"column_0": ["#fff", "#000"], "column_1": [1, 2]}),
        ('"a\nb", c \n1,2\n', {"a\nb": [1], "c": [2]}),
        ('text\none; two\n"three, four"\n""\nfive\n', {"text": ["one; two", "three, four", "", "five"]}),
        ("A title\nq,a\nwhy,so\n", {"q": ["why"], "a": ["so"]}),
        ("q,a\nwhy,\n\nhow,thus\n", {"q": ["why", "how"], "a": ["", "thus"]}),
        ('size,n\n5" nails,1\n"a ""b""",2\n', {"size": ['5" nails', 'a "b"'], "n": [1, 2]}),
        ('a,b\n",",","\n', {"a": [","], "b": [","]}),
        ("a,b\nx\0,1\n", {"a": ["x\0"], "b": [1]}),
        ("k,v,\na,1,\nb,x,y\nc,2,\n", {"k": ["a", "b", "c"], "v": ["1", "x", "2"], "column_2": ["", "y", ""]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a, b, c\nx, 1.5, 2.5\ny, NA, 3.5\nz, 2, \n", {"a": [*"xyz"], "b": [1.5, NAN, 2], "c": [2.5, 3.5, NAN]}),
        ('"A title"\n"q","a"\n"why","so"\n', {"q": ["why"], "a": ["so"]}),
    ],
)
def test_headers_and_odd_cells(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("k;v\na;1,234\n", "'1,234' in row 0 .*decimal=", {"decimal": ","}, {"v": [1.234]}),
        ("k;v\na;1,234\n", "decimal=", {"decimal": "."}, {"v": [1234]}),
        ('k,v\na,"1,5"\n', "decimal=", {"decimal": ","}, {"v": [1.5]}),
        ('k,v\na,"1,5"\n', "dtypes=", {"dtypes": {"v": str}}, {"v": ["1,5"]}),
        ("k;v\na;1,5\nb;2.5\n", "points and decimal commas.*dtypes=", {"dtypes": {"v": str}}, {"v": ["1,5", "2.5"]}),
        ("k,v\na,1\nb,#DIV/0!\nc,2\n", "#DIV/0!.*dtypes=", {"dtypes": {"v": str}}, {"v": ["1", "#DIV/0!", "2"]}),
        ("v\n0.5\n9007199254740993\n", "too long for a float64", {"dtypes": {"v": float}}, {"v": [0.5, 2.0**53]}),
        ("a,b;c\nd,e;f\n", "parted by ';' or by ','.*delimiter=", {"delimiter": ";"}, {"c": ["f"]}),
        ("v\n1,5\n2,5\n", "delimiter=", {"delimiter": ";"}, {"v": [1.5, 2.5]}),
        ("v\na; b\nc; d\n", "delimiter=", {"delimiter": ","}, {"v": ["a; b", "c; d"]}),
        ("ham,a\nham,b\nham,c\n", "names or values.*header=", {"header": False}, {"column_1": ["a", "b", "c"]}),
        ("ham,a\nham,b\nham,c\n", "header=", {"names": ["k", "v"]}, {"v": ["a", "b", "c"]}),
        ("a\tb\n1,2\t2.5\n", "'1,2' .*dtypes=", {"dtypes": {"a": str}}, {"a": ["1,2"], "b": [2.5]}),
        ("Sales, north\nk,v\na,1\nb,2\n", "skip_rows=1 if the second", {"skip_rows": 1}, {"v": [1, 2]}),
        ("Al,,\nBo,1,2\n", "header=", {"header": True}, {"column_2": [2]}),
        ("0,1\n9,3\n", "header=", {"header": True}, {"1": [3]}),
        ("My data\n1,2\n3,4\n", "no header.*skip_rows=1", {"skip_rows": 1}, {"column_1": [2, 4]}),
        ("a,b\nr,1,2\ns,3,4\n", "names=", {"skip_rows": 1, "names": ["k", "a", "b"]}, {"b": [2, 4]}),
        ("a,b\nr,1,2\ns,3,4\n", "row_names=True", {"row_names": True}, {"column_0": ["r", "s"], "b": [2, 4]}),
        (",0\n7,1\n3,0\n", "header=", {"header": True}, {"0": [1, 0]}),
        ("a,b\nkg,m\n1,2\n3,4\n", "skip_rows=2 with names", {"skip_rows": 2, "names": ["a", "b"]}, {"b": [2, 4]}),
        ("a,b\nx,1\ny,2\nTotal,3\n", "sum of the others.*skip_footer=", {"skip_footer": 1}, {"b": [1, 2]}),
        ("a,b\nx,1\ny,2\nTotal,3\n", "skip_footer=0", {"skip_footer": 0}, {"b": [1, 2, 3]}),
        ("a,b\n1,2\n3,4\n(2 rows)\n\n", "line 4 .* has 1 cell.*skip_footer=", {"skip_footer": 1}, {"b": [2, 4]}),
        ("a,b,c\n1,2,x\n3,4\n5,6\n", "line 3 .* has 2 cells.*fill_rows=", {"fill_rows": True}, {"c": ["x", "", ""]}),
        ('a\tb\n"Hi" you\t1\n', "line 2 .*text after its end.*quote=None", {"quote": None}, {"a": ['"Hi" you']}),
        ('a,b\n1,"x\n2,y\n', "line 2 .*never closed.*quote=None", {"quote": None}, {"b": ['"x', "y"]}),
        ("a,b\n1,Привет\n".encode("cp1251"), "line 2 .*encoding=", {"encoding": "cp1251"}, {"b": ["Привет"]}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(read, text, message, options, expected):
    with pytest.raises(DataError, match=message) as caught:
        read(text)
    assert "table.csv" in str(caught.value)
    assert expected.items() <= read(text, **options).items()


def test_a_stray_word_among_numbers_is_refused(read):
    text = "k,v\n" + "a,1.5\n" * 50 + "b,unknown\n"
    with pytest.raises(DataError, match=r"'unknown' in row 50 of .*null_values=\['unknown'\]"):
        read(text)
    assert list(read(text, columns=["k"])) == ["k"]
    assert read(text, null_values=["unknown", "b"]) == {"k": ["a"] * 50 + [None], "v": [1.5] * 50 + [NAN]}
    with pytest.raises(DataError, match="row 50 of .*table.csv has 'unknown' in column 'v', which is no float32"):
        read(text, dtypes={"v": "float32"})


def test_a_missing_integer_is_null_and_never_a_float(read, tmp_path):
    with pytest.raises(DataError, match="column 'v' is null in row 1 of .*fill_null"):
        read("k,v\na,1\nb,\n")
    assert values(stoker.open(tmp_path / "table.csv").fill_null(9))["v"] == [1, 9]


def test_types_may_be_given(read, tmp_path):
    dtypes = {"a": "int8", "b": "str", "c": "bool", "d": "datetime64[D]", "t": "datetime64[s]"}
    read("a,b,c,d,t\n007,1,1,2024-01-02,2024-01-02 03:04:05\n2.0,2,false,,2024-01-02T03:00:00+01:00\n", dtypes=dtypes)
    expected = {
        "a": np.array([7, 2], np.int8),
        "b": ["1", "2"],
        "c": np.array([True, False]),
        "d": np.array(["2024-01-02", "NaT"], "M8[D]"),
        "t": np.array(["2024-01-02T03:04:05", "2024-01-02T02:00"], "M8[s]"),
    }
    check_source(stoker.open(tmp_path / "table.csv", dtypes=dtypes), expected)
    for cell in ("300", "1.5"):
        with pytest.raises(DataError, match=f"row 1 of .* has '{cell}' in column 'a', which is no int8"):
            read(f"a\n1\n{cell}\n", dtypes={"a": "int8"})


def test_files_may_differ_in_types_order_and_dialect(tmp_path):
    (tmp_path / "1.csv").write_text("id,x\n1,2\n")
    (tmp_path / "2.csv.gz").write_bytes(gzip.compress(b"x;id\n2,5;007\n"))
    (tmp_path / "3.csv").write_text("")
    (tmp_path / "4.tsv").write_text("id\tx\n3\t\n")
    data = stoker.open(tmp_path)
    check_source(data, {"id": ["1", "007", "3"], "x": np.array([2, 2.5, np.nan])})
    (tmp_path / "5.csv").write_text("x,y\n1,2\n")
    assert stoker.open(tmp_path).fill_null(0)[:]["id"] == ["1", "007", "3", None]
    assert len(stoker.open(tmp_path, columns=["x"])) == 4


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("", {}, DataError, "is empty"),
        ("a,b\n1,2\n\n3,4,5\n6,7\n", {}, DataError, "line 4 of .* has 3 cells, and the table has 2: '3,4,5'"),
        ("a,b\r1,2\r3,4\r5", {}, DataError, "line 4 of .*cut short"),
        (bytes(range(128)), {}, DataError, "not text"),
        ("," * 100_001 + "a", {}, DataError, "over 100,000 columns"),
        ("a,b\n1,2\n", {"columns": ["bb"]}, ValueError, "did you mean 'b'"),
        ("a,b\n1,2\n", {"dtypes": {"c": int}}, ValueError, "no column 'c'"),
        ("a,b\n1,2\n", {"dtypes": {"a": "text"}}, TypeError, "dtypes gives 'a'"),
        ("a,b\n1,2\n", {"names": ["x"]}, ValueError, "names has 1 name"),
        ("a,b\n1,2\n", {"delimiter": "::"}, ValueError, "one ASCII character"),
        ("a,b\n1,2\n", {"escape": "^"}, ValueError, "escape must be"),
        ("a,b\n1,2\n", {"row_names": True, "header": False}, ValueError, "cannot go with"),
        ("a,b\n1,2\n", {"header": 0}, TypeError, "skip_rows="),
        ("a,b\n1,2\n", {"null_values": [-1]}, TypeError, "must be strings"),
        ("a,b\n1,2\n", {"sep": ";"}, TypeError, "no option 'sep'; it has delimiter"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_refused(read, text, options, error, message):
    with pytest.raises(error, match=message):
        read(text, **options)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("dialect", [{}, {"lineterminator": "\r\n", "quoting": csv.QUOTE_ALL, "delimiter": ";"}])
def test_files_joined_end_to_end_lose_their_repeated_headers(read, mark, dialect):
    for times in (2, 5000):
        joined = read((mark + written(**dialect)) * times, f"{times}.csv")
        assert joined == {name: column * times for name, column in TABLE.items()}


def test_only_a_whole_row_under_a_header_of_several_names_is_a_repeat(read):
    assert read('q,a\nx,"y\nq,a\nz"\nq,b\nq,a\n') == {"q": ["x", "q"], "a": ["y\nq,a\nz", "b"]}
    assert read("word\na\nword\n", "one.csv") == {"word": ["a", "word"]}
    assert read("q,a\nx,y\nq,a\n", "bare.csv", header=False)["column_0"] == ["q", "x", "q"]


@pytest.mark.parametrize("text", ["5%,$1.20\n6%,$2\n", "1 234;5 678\n2 345;6 789\n", "€5\n€6\n"])
def test_a_first_row_of_figures_is_not_taken_for_names(read, text):
    with pytest.raises(DataError, match="may be names or values; pass header="):
        read(text)
    assert len(read(text, header=False)["column_0"]) == 2


def test_numbers_parted_by_spaces_name_the_delimiter(read, tmp_path):
    np.savetxt(tmp_path / "saved", [[0.5, -1], [2, 3], [4, 5]])
    with pytest.raises(DataError, match='delimiter=" " if spaces part its cells'):
        read(text := (tmp_path / "saved").read_text())
    assert read(text, delimiter=" ") == {"column_0": [0.5, 2, 4], "column_1": [-1, 3, 5]}


@pytest.mark.parametrize("mark", ";|\t")
def test_one_column_of_text_may_hold_the_other_delimiters(read, mark):
    cells = [cell.replace("|", mark) for cell in ("Action|Comedy", "Drama|War", "Western", "a|b|c", "x, y|z", "p|q")]
    assert read(written([["genres"], *zip(cells)])) == {"genres": cells}


def test_a_lone_row_is_not_lost_as_the_header_of_an_empty_file(tmp_path):
    for name, text in {"a": "q,a\nx,y\n", "b": "q,a\n", "c": '""\n', "d": ""}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert len(stoker.open(tmp_path)) == 1
    (tmp_path / "d.csv").write_text("why,because\n")
    with pytest.raises(DataError, match=r"d\.csv has one row, which begins with 'why'.*pass header= and names="):
        stoker.open(tmp_path)


@pytest.mark.parametrize(("dtype", "fit", "unfit"), [("float32", "inf", "-1e300"), ("int8", "-1", "0xFF")])
def test_a_number_too_large_for_the_dtype_that_was_given_is_refused(read, dtype, fit, unfit):
    options = {"header": True, "dtypes": {"a": dtype}}
    assert read(f"a,b\n{fit},1\n2,1\n", **options)["a"] == [float(fit), 2]
    with pytest.raises(DataError, match=f"row 2 of .* has '{unfit}' in column 'a', which is no {dtype}"):
        read(f"a,b\n{fit},1\n,1\n{unfit},1\n", "other.csv", **options)
