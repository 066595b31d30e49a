"""`check_source` passes what keeps the contract, and finds each way of breaking it."""

import threading

import numpy as np
import pytest

import stoker
from stoker.formats import Coded, ColumnSource, Dictionary, Extent, File
from stoker.testing import check_source
from tests.doubles import Blocks, Numbers, expected

WANT = expected(np.arange(60))


class Filling(Numbers):
    schema = (("id", np.int64),)

    def __init__(self):
        super().__init__(60)
        self.schema, self.closed = dict(self.schema), 0

    def read(self, rows, columns):
        return super().read(rows, ["id"])

    def read_into(self, rows, out):
        out["id"][:] = rows

    def close(self):
        self.closed += 1


def test_sources_that_keep_the_contract_pass():
    check_source(Blocks([7, 1, 52]), WANT)
    check_source(Numbers(60), Numbers(60).read(np.arange(60), None))
    check_source(source := Filling(), {"id": np.arange(60)})
    with stoker.Dataset(source) as data:
        source.reads.clear()
        assert data[[3]]["id"] == 3 and not source.reads
    assert source.closed == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", 59, r"len\(\) is 59"),
        ("read", lambda rows, columns: Blocks([60]).read(np.sort(rows), columns), "row 59 of column 'id' is"),
        (
            "read",
            lambda rows, columns: Blocks([60]).read(rows[np.sort(np.unique(rows, True)[1])], columns),
            "has 1. rows",
        ),
        ("read", lambda rows, columns: expected(rows), "the columns are"),
        ("read", lambda rows, columns: Blocks([60]).read(rows + 0 * rows.min(), columns), "zero-size"),
        ("read", lambda rows, columns: expected(rows) | {"id": rows.astype("f8")}, "is float64, not int64"),
        ("read_into", lambda rows, out: None, "in read_into"),
        ("lengths", lambda column: np.ones(60), "lengths"),
        ("block_starts", np.array([1, 30]), "block_starts"),
        ("block_bytes", np.array([1, 2, 3]), "block_bytes"),
        ("schema", Blocks([1]).schema | {"id": np.int32}, "schema says"),
        ("lock", threading.Lock(), "after pickling"),
    ],
)
def test_each_breach_is_found(name, value, message):
    source = Blocks([30, 30])
    setattr(source, name, value)
    with pytest.raises(AssertionError, match=message):
        check_source(source, WANT)


def test_the_loader_refuses_a_source_that_drops_rows():
    source = Numbers(4)
    source.read = lambda rows, columns: {"id": np.unique(rows)}
    with pytest.raises(stoker.DataError, match="returned 1 rows of 'id' when asked for 2"):
        stoker.Dataset(source)[[1, 1]]


class Words(ColumnSource):
    """Has every capability that concerns finished columns and files."""

    format, file_starts = "words", np.array([0, 20, 60])

    def __init__(self, folder):
        for name in "ab":
            (folder / name).write_bytes(bytes(60))
        self.files = [File.opened(str(folder / name)) for name in "ab"]
        self.schema = {"id": stoker.Field(np.dtype(np.int64)), "word": stoker.Field(np.dtype(object))}

    def __len__(self):
        return 60

    def read_columns(self, rows, columns, place):
        return {name: getattr(self, f"{name}s")(rows, place) for name in columns}

    def ids(self, rows, place):
        return np.add(rows, 0, out=place("id", rows.shape, np.dtype(np.int64)))

    def words(self, rows, place):
        return self.coded(rows) if "word" in place.coded else [["even", "odd"][row % 2] for row in rows]

    def coded(self, rows):
        return Coded(rows % 2, [Dictionary(2, lambda: ["even", "odd"])])

    def locate_row(self, row):
        return f"in {self.files[row >= 20].path}"

    def byte_ranges(self, rows, columns):
        return [Extent(self.files[0], rows, np.ones_like(rows))]


WORDS = {"id": np.arange(60), "word": ["even", "odd"] * 30}


def test_a_source_with_finished_columns_and_files_passes(tmp_path):
    check_source(Words(tmp_path), WORDS)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ids", lambda self, rows, place: WORDS["id"] if rows.tolist() == [*range(60)] else +rows, "shares memory"),
        ("ids", lambda self, rows, place: np.frombuffer(rows.tobytes(), np.int64), "shares memory"),
        (
            "coded",
            lambda self, rows: Coded(rows % 2, [Dictionary(2, lambda: ["odd", "even"])]),
            "column 'word' is 'odd'",
        ),
        ("coded", lambda self, rows: Coded(rows % 2, [Dictionary(3, lambda: ["even", "odd"])]), "wrong count"),
        ("coded", lambda self, rows: Coded(rows % 3, [Dictionary(2, lambda: ["even", "odd"])]), "from -1 to 1"),
        ("file_starts", np.array([0, 20, 59]), "end with the number of rows"),
        ("file_starts", np.array([0, 20, 30, 60]), "one more entry than the 2 files"),
        ("locate_row", lambda self, row: f"in {self.files[row > 20].path}", r"locate_row\(20\): it says"),
        ("locate_row", lambda self, row: None, "some words"),
        ("byte_ranges", lambda self, rows, columns: [Extent.between(self.files[0], 1, 61)], "outside the 60 bytes"),
    ],
)
def test_each_breach_of_a_capability_is_found(tmp_path, name, value, message):
    with pytest.raises(AssertionError, match=message):
        check_source(type("Broken", (Words,), {name: value})(tmp_path), WORDS)
