"""INT96 timestamps neither wrap nor lose digits."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.testing import check_source

FAR = np.array(["9999-12-31T23:59:59.999999", "0001-01-01", "NaT", "1960-05-05T12:00:00.5"], "M8[us]")
FINE = np.array(["2020-01-01T00:00:00.000000001", "NaT", "1960-05-05T12:00:00.123456789"], "M8[ns]")
NEAR = np.array(["2020-01-01"], "M8[us]")


def write(path, times, spark=False, **others):
    with pq.ParquetWriter(
        path, (table := pa.table({"t": times, **others})).schema, use_deprecated_int96_timestamps=True
    ) as writer:
        writer.write_table(table)
        if spark:
            writer.add_key_value_metadata({"org.apache.spark.version": "3.5.0"})
    return path


@pytest.mark.parametrize(("times", "spark"), [(FAR, False), (FAR, True), (FINE, False)])
def test_times_are_those_that_were_written(tmp_path, times, spark):
    check_source(stoker.open(write(tmp_path / "t.parquet", times, spark)), {"t": times})


def test_times_inside_other_types_do_not_wrap(tmp_path):
    last = datetime(9999, 12, 31)
    maps = pa.array([[("to", last)], None], pa.map_(pa.string(), pa.timestamp("us")))
    path = write(tmp_path / "t.parquet", [[last, None], []], span=[{"n": 1, "to": last}, None], map=maps)
    row = stoker.open(path, columns=["t", "span", "span.to", "map"])[0]
    assert row["t"].tolist() == [last, None] and row["span.to"] == last
    assert (row["span"], row["map"]) == ({"n": 1, "to": last}, [("to", last)])
    for name in row:
        with pytest.raises(stoker.DataError, match=f"'{name}' of .*t.parquet has a time outside.*int96_unit=\"us\""):
            stoker.open(path, columns=[name], int96_unit="ns")


@pytest.mark.parametrize(("first", "second", "words"), [(FINE, FAR, "a time outside"), (NEAR, FINE, "nanoseconds")])
def test_a_later_time_that_does_not_fit_the_unit_is_refused(tmp_path, first, second, words):
    write(tmp_path / "1.parquet", first), write(tmp_path / "2.parquet", second)
    with pytest.raises(stoker.DataError, match=f"'t' of .*2.parquet has .*{words}.*int96_unit="):
        stoker.open(tmp_path)[:]
    check_source(
        stoker.open(tmp_path, int96_unit="us"), {"t": np.append(first.astype("M8[us]"), second.astype("M8[us]"))}
    )


def test_files_that_store_times_in_two_ways_have_the_finer_unit(tmp_path):
    write(tmp_path / "1.parquet", NEAR)
    pq.write_table(pa.table({"t": FINE}), tmp_path / "2.parquet")
    for unit in (None, "ns"):
        check_source(stoker.open(tmp_path, int96_unit=unit), {"t": np.append(NEAR, FINE)})
    write(tmp_path / "1.parquet", FAR)
    with pytest.raises(stoker.DataError, match=r"1\.parquet.* would change a value"):
        stoker.open(tmp_path)


def test_only_columns_that_may_have_wrapped_have_a_new_version(tmp_path):
    path = write(tmp_path / "t.parquet", NEAR, id=[1], span=[{"to": datetime(2020, 1, 1)}])

    def is_as_before(name, **options):
        source = view_of(stoker.open(path, **options)).source
        return source.content_version([name]) == source.files_version()

    assert is_as_before("id") and is_as_before("t", int96_unit="us")
    assert not (is_as_before("t", int96_unit="ns") or is_as_before("span") or is_as_before("span", int96_unit="us"))
