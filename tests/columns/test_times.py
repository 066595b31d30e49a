from datetime import date, datetime, timedelta

import numpy as np
import pytest

from stoker import DataError, from_arrays

NEAR, FAR = np.datetime64("2024-02-29"), np.datetime64("9999-12-31")


@pytest.mark.parametrize(
    "values",
    [
        np.array([NEAR, "NaT", FAR], "M8[D]"),
        np.array([NEAR, "NaT", "1600-01-01"], "M8[us]"),
        ["2024-02-29", None, "9999-12-31T23:59:59.999999999"],
        [date(2024, 2, 29), None, date.max],
        [datetime(2024, 2, 29), None, datetime.min],
        np.array([1709164800e9, np.nan, 1e30]),
    ],
)
def test_a_cast_refuses_a_time_that_its_unit_cannot_hold(values):
    data = from_arrays({"t": values}).cast({"t": "datetime64[ns]"})
    assert data[:2]["t"].astype(str).tolist() == ["2024-02-29T00:00:00.000000000", "NaT"]
    with pytest.raises(DataError, match="'t' holds .* in row 2 of"):
        data[:]


@pytest.mark.parametrize(
    "values", [np.array([1, 10**6], "m8[D]"), [timedelta(1), timedelta(10**6)], np.array([86400 * 10**9, 2**63], "u8")]
)
def test_so_it_does_a_duration(values):
    data = from_arrays({"t": values}).cast({"t": "timedelta64[ns]"})
    assert data[0]["t"] == np.timedelta64(1, "D")
    with pytest.raises(DataError, match="'t' holds .* in row 1 of"):
        data[:]


def test_the_ends_of_the_range_and_coarser_units_are_kept():
    ends = ["1677-09-22", "2262-04-11"]
    for values in (ends, np.array(ends, "M8[D]"), np.array(ends, "M8[ns]")):
        data = from_arrays({"t": values}).cast({"t": "datetime64[ns]"})
        assert data[:]["t"].astype(str).tolist() == [f"{day}T00:00:00.000000000" for day in ends]
    assert from_arrays({"t": np.array([FAR], "M8[us]")}).cast({"t": "datetime64[D]"})[0]["t"] == FAR


@pytest.mark.parametrize("spelled", [np.datetime64, str, np.datetime64.item])
def test_fill_null_refuses_a_time_that_the_column_cannot_hold(spelled):
    data = from_arrays({"t": np.array(["NaT"], "M8[ns]")})
    assert data.fill_null({"t": spelled(NEAR)})[0]["t"] == NEAR
    with pytest.raises(ValueError, match="cannot hold"):
        data.fill_null({"t": spelled(FAR)})[0]


def test_values_of_several_units_are_joined_only_if_none_changes():
    fine = np.datetime64(1, "ns")
    assert from_arrays({"t": [NEAR, fine]})[:]["t"].dtype == fine.dtype
    assert list(map(str, from_arrays({"t": [FAR, fine]})[:]["t"])) == [str(FAR), str(fine)]
    assert from_arrays({"t": [np.array([NEAR]), np.array([fine, fine])]})[0]["t"] == NEAR
    with pytest.raises(DataError, match="no dtype holds"):
        from_arrays({"t": [np.array([FAR]), np.array([fine, fine])]})
