"""NetCDF files, Zarr stores with named dimensions and netCDF4's objects, against xarray."""

import json
import os
import pickle
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError
from stoker.readers import HDF5Reader
from stoker.testing import check_source
from tests.support import corpus, few_blocks

# netCDF4 sets HDF5_PLUGIN_PATH to its own filters, which h5py cannot write with in other tests.
with warnings.catch_warnings(), mock.patch.dict(os.environ):
    warnings.filterwarnings("ignore", "numpy.ndarray size changed")
    netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings(
    "ignore::xarray.SerializationWarning", "ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning"
)

COUNTS = np.array([3, -7, 100, 0, -1, 25])
HOURS = np.array([0, 0.25, 1 / 3, 7.1, 1e5 / 7, 3])
f4, i2 = np.float32, np.int16
# By name: the stored values, and the attributes.
CASES = {
    "plain": (COUNTS.astype("i2"), {"units": "m"}),
    "packed": (COUNTS.astype("i2"), {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": i2(-7)}),
    "packed_single": (COUNTS.astype("i2"), {"scale_factor": f4(0.01), "add_offset": f4(273.15)}),
    "packed_long": (COUNTS.astype("i4"), {"scale_factor": f4(0.01), "add_offset": f4(273.15)}),
    "packed_mixed": (COUNTS.astype("i2"), {"scale_factor": f4(0.01), "add_offset": 273.15}),
    "scaled": (COUNTS.astype("i1"), {"scale_factor": f4(0.1), "missing_value": np.int8(-1)}),
    "shifted": (COUNTS.astype("f4"), {"add_offset": f4(0.1)}),
    "filled": (COUNTS.astype("i2"), {"_FillValue": i2(-7)}),
    "filled_long": (COUNTS.astype("i4"), {"_FillValue": np.int32(-7)}),
    "filled_float": (COUNTS.astype("f4"), {"_FillValue": f4(-7)}),
    "nan_filled": (COUNTS.astype("f4"), {"_FillValue": f4("nan")}),
    "many_missing": (COUNTS.astype("i2"), {"_FillValue": i2(-7), "missing_value": i2([0, 100])}),
    "unsigned": (COUNTS.astype("i1"), {"_Unsigned": "true"}),
    "unsigned_packed": (COUNTS.astype("i2"), {"_Unsigned": "true", "_FillValue": i2(-1), "scale_factor": f4(0.5)}),
    "signed": (COUNTS.astype("u1"), {"_Unsigned": "false"}),
    "flag": ((COUNTS > 0).astype("i1"), {"dtype": "bool"}),
    "duration": (COUNTS, {"units": "hours", "dtype": "timedelta64[s]", "_FillValue": -7}),
    "fine_duration": (HOURS.round(2) * 4, {"units": "minutes", "dtype": "timedelta64[ns]"}),
    "no_duration": (COUNTS, {"units": "days"}),
    "date": (COUNTS.astype("i4"), {"units": "days since 2020-02-28", "_FillValue": np.int32(100)}),
    "float_date": (np.where(COUNTS == 0, np.nan, HOURS), {"units": "hours since 1900-01-01 00:00:0.0"}),
    "fine_date": (COUNTS, {"units": "nanoseconds since 2020-01-01T00:00:00.123456789"}),
    "zoned_date": (COUNTS, {"units": "minutes since 2020-01-01 06:00:00 -06:00", "calendar": "Gregorian"}),
    "packed_date": (COUNTS.astype("i2"), {"units": "days since 2000-01-01", "scale_factor": 0.25}),
    "from_year_one": (HOURS + 17_500_000, {"units": "hours since 1-1-1 00:00:0.0"}),
    "from_long_ago": (HOURS + 117_000, {"units": "days since 1700-01-01"}),
    "far_date": (COUNTS, {"units": "days since 2300-01-01", "calendar": "proleptic_gregorian"}),
    "no_leap": (COUNTS + 59, {"units": "days since 2020-01-01", "calendar": "noleap"}),
    "even_months": (COUNTS, {"units": "months since 2020-01-01", "calendar": "360_day"}),
}


def write(path, variables, format="NETCDF4", **options):
    """Write stored values and attributes as they are. The first axis of each variable is `row`."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, (values, attributes) in variables.items():
            dimensions = ["row", *(f"axis{length}" for length in values.shape[1:])]
            for dimension, length in zip(dimensions, values.shape, strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, length)
            fill = attributes.get("_FillValue")
            variable = file.createVariable(name, values.dtype, dimensions, fill_value=fill, **options)
            variable.set_auto_maskandscale(False)
            variable[:] = values
            variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
    return path


def columns_of(dataset):
    """Return xarray's values, with its strings and objects in lists."""
    arrays = {name: variable.values for name, variable in dataset.variables.items() if variable.ndim}
    return {name: array.tolist() if array.dtype.kind in "OUT" else array for name, array in arrays.items()}


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name, column in want.items():
        if isinstance(column, list):
            assert got[name] == column, name
        else:
            np.testing.assert_array_equal(got[name], column, name, strict=True)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}], ids=["contiguous", "chunked"])
def test_values_equal_xarrays(tmp_path, options):
    path = write(tmp_path / "a.nc", CASES, **options)
    data, want = stoker.open(path), columns_of(xr.load_dataset(path))
    assert_same(data[:], want)
    assert_same(pickle.loads(pickle.dumps(data))[:], want)
    assert_same(data[3:4], {name: column[3:4] for name, column in want.items()})
    assert_same(data[:0], {name: column[:0] for name, column in want.items()})
    assert_same(stoker.open(path, decode_cf=False)[:], {name: values for name, (values, _) in CASES.items()})


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_values_equal_xarrays(tmp_path, version):
    stored = xr.load_dataset(write(tmp_path / "a.nc", CASES), decode_cf=False)
    stored.drop_encoding().to_zarr(path := tmp_path / "a.zarr", zarr_format=version, consolidated=False)
    want = columns_of(xr.load_dataset(path, engine="zarr", consolidated=False))
    assert want["packed"].dtype == "float64"
    assert_same(stoker.open(path)[:], want)
    assert_same(stoker.from_arrays(zarr.open_group(path))[:], want)
    assert_same(stoker.open(path / "packed")[:], {"data": want["packed"]})
    assert_same(stoker.open(path, decode_cf=False)[:], {name: one[:] for name, one in zarr.open_group(path).arrays()})


@pytest.mark.parametrize("kind", ["netcdf", "zarr 2", "zarr 3", "memory"])
def test_what_xarray_wrote_comes_back(tmp_path, kind):
    days = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]")
    dataset = xr.Dataset(
        {
            "t2m": (("time", "x"), np.array([[280.5, np.nan, 3]] * 4)),
            "time_bounds": (("time", "side"), np.stack([days, days + np.timedelta64(1, "D")], 1)),
            "wet": ("time", [True, False, True, True]),
            "lead": ("time", np.array([1, 2, "NaT", 4], "m8[h]").astype("m8[s]")),
            "code": ("time", np.array([b"a", b"bcd", b"", b"ef"])),
            "city": ("time", np.array(["Łódź", "Oslo", "", "Lima"], object)),
        },
        {"time": ("time", days, {"bounds": "time_bounds"})},
    )
    dataset["time"].encoding = {"units": "hours since 2000-01-01"}
    dataset["t2m"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    if kind == "netcdf":
        dataset["city"].encoding = {"dtype": "S1"}
        dataset.to_netcdf(tmp_path / "a.nc")
        data = stoker.open(tmp_path / "a.nc")
    elif kind == "memory":
        dataset.to_zarr(store := zarr.storage.MemoryStore(), consolidated=False)
        data = stoker.from_arrays(zarr.open_group(store))
    else:
        dataset.to_zarr(tmp_path / "a.zarr", zarr_format=int(kind[-1]), consolidated=False)
        data = stoker.open(tmp_path / "a.zarr")
    assert_same(data[:], columns_of(dataset))


def test_the_corpus_file_equals_xarrays():
    path = corpus("netcdf/cloud_top_height.nc")
    with xr.open_dataset(path) as dataset:
        for name, want in columns_of(dataset).items():
            assert_same(stoker.open(path, columns=[name])[:], {name: want})


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}], ids=["contiguous", "chunked"])
def test_each_file_has_its_own_attributes_and_the_column_one_dtype(tmp_path, options):
    grid = np.stack([COUNTS] * 3, 1)
    packings = [
        (grid.astype("i2"), {"scale_factor": f4(0.1), "add_offset": f4(3), "_FillValue": i2(-7)}),
        (grid.astype("i2"), {"scale_factor": f4(0.3), "add_offset": f4(-9), "_FillValue": i2(-7)}),
        (grid.astype("i2"), {"scale_factor": 0.7, "add_offset": 0.1, "_FillValue": i2(100)}),
        (grid.astype("i2"), {}),
        (grid.astype("f4"), {}),
    ]
    for month, packing in enumerate(packings, 1):
        time = COUNTS, {"units": f"hours since 2020-0{month}-01"}
        write(tmp_path / f"{month}.nc", {"x": packing, "time": time}, **options)
    parts = [columns_of(xr.load_dataset(path)) for path in sorted(tmp_path.iterdir())]
    want = {name: np.concatenate([part[name] for part in parts]) for name in ("time", "x")}
    check_source(stoker.open(tmp_path), want)
    check_source(stoker.open(tmp_path / "[12].nc", columns="x"), {"x": want["x"][:12].astype(f4)})


def test_dates_that_outgrow_datetime64_in_a_later_file_are_objects_in_all(tmp_path):
    for year in (2200, 2300):
        write(tmp_path / f"{year}.nc", {"time": (COUNTS, {"units": f"days since {year}-01-01"})})
    coder = xr.coders.CFDatetimeCoder(use_cftime=True)
    want = [columns_of(xr.load_dataset(path, decode_times=coder))["time"] for path in sorted(tmp_path.iterdir())]
    assert stoker.open(tmp_path)[:]["time"] == want[0] + want[1]
    assert stoker.open(tmp_path)[:2]["time"] == want[0][:2]


def test_what_cannot_be_decoded_names_the_file_and_the_way_out(tmp_path):
    path = tmp_path / "a.nc"
    for attributes in ({"units": "months since 1960-01-01"}, {"units": "days since then"}, {"scale_factor": "half"}):
        with pytest.raises(DataError, match=r"'x' in .*a\.nc cannot be applied.*decode_cf=False"):
            stoker.open(write(path, {"x": (COUNTS, attributes)}))
    data = stoker.open(write(path, {"x": (np.array([0, 10**6, 1]), {"units": "days since 2000-01-01"})}))
    with pytest.raises(DataError, match=r"a\.nc cannot be decoded.*out of range.*decode_cf=False"):
        data[:]
    with pytest.raises(DataError, match=r"'x' holds dates in .*a\.nc and numbers in .*b\.nc"):
        stoker.open([path, write(tmp_path / "b.nc", {"x": (COUNTS, {})})])


def test_a_missing_count_of_days_is_nan(tmp_path):
    path = write(tmp_path / "a.nc", {"frost": (COUNTS.astype("i2"), {"units": "days", "_FillValue": i2(-7)})})
    assert_same(stoker.open(path)[:], {"frost": np.where(COUNTS == -7, np.nan, COUNTS).astype(f4)})


@pytest.mark.parametrize("first", ["step", "other"], ids=["coordinates", "bare"])
def test_a_variable_that_stops_short_of_its_dimension_is_refused(tmp_path, first):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("step", None)
        file.createVariable(first, "i8", ("step",))[:] = COUNTS
        file.createVariable("whole", "i8", ("step",))[:] = COUNTS
        file.createVariable("short", "i8", ("step",))[:2] = COUNTS[:2]
    with pytest.raises(DataError, match=r"'short' in .*a\.nc was written for only 2 of the 6.*decode_cf=False"):
        stoker.open(path, columns="short")
    assert_same(stoker.open(path, columns="short", decode_cf=False)[:], {"short": COUNTS[:2]})
    assert_same(stoker.open(path, columns="whole")[:], {"whole": COUNTS})


def test_dimensions_are_no_columns_and_variables_keep_their_names(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, length in {"sample": 4, "label": 3, "letters": 5}.items():
            file.createDimension(name, length)
        file.createVariable("label", "i4", ("sample", "label"))[:] = right = np.arange(12, dtype="i4").reshape(4, 3)
        file.createVariable("title", "S1", ("letters",))[:] = np.frombuffer(b"hello", "S1")
        file.createVariable("grade", "S1", ("sample",))[:] = grades = np.frombuffer(b"ABBA", "S1")
        file.createVariable("name", "S1", ("sample", "letters"), fill_value=b"-")[:3, 0] = grades[:3]
    with h5py.File(path) as file:
        assert "_nc4_non_coord_label" in file
    want = {"label": right, "grade": grades, "name": [b"A----", b"B----", b"B----", b"-----"]}
    assert_same(stoker.open(path)[:], want)
    assert xr.load_dataset(path)["name"].values.tolist() == want["name"]
    assert_same(stoker.open(path, columns=["label"])[:], {"label": right})
    with netCDF4.Dataset(path) as file:
        assert_same(stoker.from_arrays(file)[:], want)
    with pytest.raises(ValueError, match="there is no column 'sample'"):
        stoker.open(path, columns=["sample"])
    with h5py.File(path) as file, pytest.raises(DataError, match="is a NetCDF dimension"):
        stoker.from_arrays(file["sample"])


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT_DATA"])
def test_open_netcdf4_objects_equal_xarrays(tmp_path, format):
    path = write(tmp_path / "a.nc", CASES, format)
    want = columns_of(xr.load_dataset(path))
    with netCDF4.Dataset(path) as file:
        whole, some = stoker.from_arrays(file), stoker.from_arrays(file, ["date"])
        beside = stoker.from_arrays({"x": file["packed"], "y": COUNTS})
        assert file["packed"][:].mask.tolist() == (COUNTS == -7).tolist()
        file.set_auto_maskandscale(False)
        assert_same(stoker.from_arrays(file["packed"])[:], {"data": CASES["packed"][0]})
    assert_same(whole[:], want)
    assert_same(some[:], {"date": want["date"]})
    assert_same(beside[:], {"x": want["packed"], "y": COUNTS})


def test_h5py_objects_and_the_reader_decode_netcdf_too(tmp_path):
    path = write(tmp_path / "a.h5", {name: CASES[name] for name in ("packed", "date")})
    want = columns_of(xr.load_dataset(path, engine="netcdf4"))
    with h5py.File(path) as file:
        assert_same(stoker.from_arrays(file)[:], want)
        assert_same(stoker.from_arrays({"packed": file["packed"]})[:], {"packed": want["packed"]})
    assert_same(stoker.open(path, reader=HDF5Reader)[:], want)
    assert stoker.open(path, reader=HDF5Reader, decode_cf=False)[0]["packed"] == 3


def test_plain_hdf5_asks_and_plain_zarr_keeps_its_values(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = COUNTS
        file["x"].attrs["scale_factor"] = 0.5
    with pytest.raises(DataError, match=r"a\.h5 has attributes \(scale_factor\).*decode_cf=True.*decode_cf=False"):
        stoker.open(path)
    assert_same(stoker.open(path, decode_cf=True)[:], {"x": COUNTS / 2})
    assert_same(stoker.open(path, decode_cf=False)[:], {"x": COUNTS})
    with h5py.File(path) as file:
        assert_same(stoker.from_arrays(file)[:], {"x": COUNTS})
    for version in (2, 3):
        store = tmp_path / f"{version}.zarr"
        zarr.create_array(store, data=COUNTS, attributes={"scale_factor": 0.5}, zarr_format=version)
        assert_same(stoker.open(store)[:], {"data": COUNTS})


def test_a_zarr_attribute_that_changes_after_opening_is_an_error(tmp_path):
    array = zarr.create_array(tmp_path, data=COUNTS, attributes={"scale_factor": 0.5}, dimension_names=["row"])
    data = stoker.open(tmp_path)
    array.attrs["scale_factor"] = 2.0
    with pytest.raises(DataError, match="open it again"):
        data[:]


def test_a_cache_of_stored_values_is_not_served_for_decoded_ones(tmp_path):
    path = write(tmp_path / "a.nc", {"x": CASES["filled_float"]})
    stored, unpacked = (stoker.open(path, columns="x", decode_cf=on).cache(tmp_path / "cache") for on in (False, True))
    assert stored[1]["x"] == -7 and np.isnan(unpacked[1]["x"])


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "chunksizes": (500,)}], ids=["contiguous", "chunked"])
def test_decoding_leaves_the_order_and_the_state_as_they_were(tmp_path, options):
    count = np.arange(30_000)
    path = write(tmp_path / "a.nc", {"x": (count.astype("i2"), {"scale_factor": 0.5})}, **options)
    shuffle = stoker.Shuffle("40KiB", mode="blocks")
    stored, unpacked = (stoker.Loader(stoker.open(path, decode_cf=on), 5000, shuffle=shuffle) for on in (False, True))
    with stored, unpacked, few_blocks():
        batches = iter(stored)
        next(batches), next(batches)
        unpacked.load_state_dict(stored.state_dict())
        assert [(batch["x"] * 2).tolist() for batch in unpacked] == [batch["x"].tolist() for batch in batches]


def test_a_state_of_release_0_2_0_finishes_its_epoch(tmp_path):
    """That release gave the file's packed int16 and its bare dimension as columns. The archive has the rows left."""
    with zipfile.ZipFile(Path(__file__).with_name("netcdf-state-0.2.0.zip")) as archive:
        archive.extractall(tmp_path)
    saved = json.loads((tmp_path / "state.json").read_text())
    data = stoker.open(tmp_path / "packed.nc")
    with stoker.Loader(data, 500, shuffle=stoker.Shuffle("8KiB", mode="blocks")) as loader, few_blocks():
        loader.load_state_dict(saved["state"])
        rest = np.concatenate([batch["x"] for batch in loader])
    assert data.columns == ["x"] and (rest * 2).tolist() == saved["left"]
