"""`check_source` passes what keeps the contract, and finds each way of breaking it."""

import threading

import numpy as np
import pytest

import stoker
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
