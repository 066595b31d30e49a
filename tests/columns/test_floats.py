"""Python floats become float32 only while they stay recognisable."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError, Dataset, Loader

LOST = [1_700_000_001.0, 2.0**24 + 1, -1e300, 1e-60]


class Source:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def read(self, rows, columns):
        return {"t": [self.values[row] for row in rows]}


USER_CODE = {
    "object": lambda values: Dataset([{"t": value} for value in values]),
    "source": lambda values: Dataset(Source(values)),
    "stream": lambda values: stoker.from_iterable([{"t": value} for value in values]),
    "map": lambda values: Dataset(np.arange(len(values))).map(lambda b: {"t": [values[at] for at in b["data"]]}),
    "map_rows": lambda values: Dataset(range(len(values))).map_rows(lambda row: {"t": values[row]}),
}


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5))
def test_from_arrays_narrows_only_what_stays_recognisable(values):
    column = stoker.from_arrays({"t": values})[:]["t"]
    with np.errstate(over="ignore"):
        single = np.array(values).astype("f4").tolist()
    harmless = all(new == old or (abs(old) < 2**24 and new != 0) for new, old in zip(single, values, strict=True))
    assert (column.dtype, column.tolist()) == ((np.float32, single) if harmless else (np.float64, values))


@pytest.mark.parametrize("value", LOST)
def test_it_holds_inside_lists_and_rows(value):
    assert stoker.from_arrays({"t": [[0.5], [1, value]]})[1]["t"].tolist() == [1, value]
    assert stoker.from_arrays([{"t": None}, {"t": value}])[1]["t"] == value


@pytest.mark.parametrize("make", USER_CODE.values(), ids=USER_CODE)
@pytest.mark.parametrize("value", LOST)
def test_rows_from_user_code_raise_and_the_fix_works(make, value):
    with pytest.raises(DataError, match=r'cast\(\{"t": "float64"\}\)'):
        list(Loader(make([0.5, value]), 2))
    (batch,) = Loader(make([0.1, value]).cast({"t": "float64"}).select("t"), 2)
    assert batch["t"].tolist() == [0.1, value]
    assert next(iter(Loader(make([0.1, 2.0**40, float("inf")]), 3)))["t"].dtype == np.float32


def test_a_cast_sees_the_values_as_given_through_other_views():
    data = stoker.from_arrays({"t": [0.1, 2.9999999999], "n": [1, 2]})
    views = stoker.concat([data.take([0]), data.take([1]).fill_null(0)]).rename({"t": "u"}).with_index()
    assert views.cast({"u": "float64"})[:]["u"].tolist() == [0.1, 2.9999999999]
    assert views.cast({"u": "int64"})[:]["u"].tolist() == [0, 2]
    assert data.stack("x", ["t", "n"], "float64")[0]["x"].tolist() == [0.1, 1]
    assert views[:]["u"].dtype == data[:]["t"].dtype == np.float32


@pytest.mark.parametrize("value", [1_700_000_001.5, 1_700_000_001, 1e-60])
def test_a_filler_is_not_lost_in_float32(value):
    data = stoker.from_arrays({"t": [0.5, None]})
    for fill in (value, {"t": value}):
        with pytest.raises(ValueError, match="'t' is float32.*cast"):
            data.fill_null(fill)[:]
    assert data.cast({"t": "float64"}).fill_null(value)[1]["t"] == value
    assert data.fill_null(np.float32(value))[1]["t"] == np.float32(value)


@pytest.mark.parametrize("times", [[0.1, 1_700_000_001.5], np.array([0, 2**24 + 1]), np.array([0, 1e-60])])
def test_stack_loses_a_value_only_when_given_the_dtype(times):
    data = stoker.from_arrays({"x": np.array([0, 2.0**30]), "t": times})
    for source in (data, data.map(lambda batch: {"x": batch["x"], "t": batch["t"].tolist()})):
        with pytest.raises(DataError, match="'t' holds .* row 1.*dtype="):
            source.stack("both", ["x", "t"]).select("both")[:]
    assert data.stack("both", ["x"])[1]["both"] == 2**30
    for dtype in (np.float32, np.float64):
        assert data.stack("both", ["x", "t"], dtype)[1]["both"][1] == dtype(times[1])


@pytest.mark.parametrize("value", LOST)
def test_ragged_rows_are_not_lost_in_float32(value):
    with pytest.raises(ValueError, match='dtype="float64"'):
        stoker.Ragged.from_rows([[0.1], [value]])
    assert stoker.Ragged.from_rows([[value]], "float64").tolist() == [[value]]
