"""Which dimension of a NetCDF file, a Zarr store or an xarray object is the rows. xarray gives the answers."""

import h5py
import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError
from stoker.testing import check_source
from tests.sources.test_netcdf import assert_same, netCDF4, xr
from tests.support import corpus, few_blocks

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning")
KINDS = ["netcdf", "chunked netcdf", "zarr 2", "zarr 3"]


def month(number, days, lats=(10, 20, 30)):
    chance = np.random.default_rng(number)
    time = np.datetime64(f"2020-{number:02}-01", "ns") + np.arange(days) * np.timedelta64(1, "D")
    dataset = xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), chance.integers(0, 99, (days, len(lats), 4)) / 4),
            "wind": (("time", "lat", "lon"), chance.random((days, len(lats), 4), np.float32)),
            "time_bounds": (("time", "side"), np.stack([time, time + np.timedelta64(1, "D")], 1)),
            "lat_bounds": (("lat", "side"), np.add.outer(lats, [-5, 5])),
            "land": (("lat", "lon"), chance.random((len(lats), 4)) > 0.5),
            "crs": ((), 0),
        },
        {
            "time": ("time", time, {"bounds": "time_bounds"}),
            "lat": ("lat", list(lats), {"bounds": "lat_bounds"}),
            "lon": np.arange(4) / 10,
        },
    )
    dataset["time"].encoding = {"units": f"hours since 2020-{number:02}-01"}
    dataset["t2m"].encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": float(number), "_FillValue": -999}
    return dataset


def save(dataset, stem, kind="netcdf", **options):
    dataset = dataset.copy()
    for variable in dataset.data_vars.values():
        if variable.ndim > 1 and kind != "netcdf":
            chunks = (2,) * variable.ndim
            variable.encoding |= {"chunks": chunks} if "zarr" in kind else {"chunksizes": chunks, "zlib": True}
    if "zarr" in kind:
        dataset.to_zarr(path := stem.with_suffix(".zarr"), zarr_format=int(kind[-1]), consolidated=False)
    else:
        dataset.to_netcdf(path := stem.with_suffix(".nc"), **options)
    return path


def along(dim, *datasets):
    """Return the variables that have a dimension, with that as their first axis, through several datasets."""
    names = [name for name, variable in datasets[0].variables.items() if dim in variable.dims]
    return {name: np.concatenate([one[name].transpose(dim, ...).values for one in datasets]) for name in sorted(names)}


def check(data, want):
    assert sorted(data.columns) == sorted(want)
    check_source(data, {name: want[name] for name in data.columns})


@pytest.mark.parametrize("kind", KINDS)
def test_monthly_files_are_one_series_of_the_variables_along_time(tmp_path, kind):
    # The second month is as long as a dimension that is not the rows.
    months = [month(1, 7), month(2, 4), month(10, 5)]
    for dataset, number in zip(months, (1, 2, 10), strict=True):
        save(dataset, tmp_path / f"2020-{number}", kind)
    data = stoker.open(tmp_path)
    assert data.columns == ["t2m", "time", "time_bounds", "wind"]
    check(data, along("time", *months))


@pytest.mark.parametrize("kind", KINDS)
def test_dim_chooses_any_axis(tmp_path, kind):
    months = [month(number, days).transpose("lat", "time", ...) for number, days in ((1, 7), (2, 5), (3, 5))]
    paths = [save(dataset, tmp_path / f"{at}", kind) for at, dataset in enumerate(months)]
    check(stoker.open(paths, dim="time"), along("time", *months))
    assert_same(stoker.open(paths[0], dim="lon")[:], along("lon", months[0]))
    assert_same(stoker.open(paths, columns="wind", dim="time")[:], {"wind": along("time", *months)["wind"]})
    with pytest.raises(DataError, match=r"differ in the coordinate 'time'.*dim='time'"):
        stoker.open(paths[1:], dim="lat")
    with pytest.raises(ValueError, match=r"'land' in .* has the dimensions 'lat', 'lon', and not 'time'"):
        stoker.open(paths, columns=["t2m", "land"], dim="time")
    with pytest.raises(ValueError, match=r"has no dimension 'day'; its dimensions are .*'time'"):
        stoker.open(paths, dim="day")


@pytest.mark.parametrize("seed", range(12))
def test_any_axis_of_any_chunks_equals_numpy(tmp_path, seed):
    chance = np.random.default_rng(seed)
    shape = chance.integers(1, 40, chance.integers(2, 5))
    chunks = tuple(int(chance.integers(size // 3 + 1, size + 1)) for size in shape)
    values, dims, axis = chance.random(shape), list("abcd"[: len(shape)]), int(chance.integers(1, len(shape)))
    encodings = {".zarr": {"chunks": chunks}, ".nc": {"chunksizes": chunks, "zlib": True} if seed % 3 else {}}
    dataset, path = xr.Dataset({"x": (dims, values)}), tmp_path / f"a{'.zarr' if seed % 2 else '.nc'}"
    (dataset.to_zarr if seed % 2 else dataset.to_netcdf)(path, encoding={"x": encodings[path.suffix]})
    rows = chance.integers(0, shape[axis], 20)
    assert_same(stoker.open(path, dim=dims[axis])[rows], {"x": np.moveaxis(values, axis, 0)[rows]})


def of_dimensions(**variables):
    sizes = {"time": 5, "sample": 6, "station": 3, "feature": 2}
    dims = {name: names.split() for name, names in variables.items()}
    return xr.Dataset({name: (names, np.ones([sizes[one] for one in names])) for name, names in dims.items()})


@pytest.mark.parametrize("kind", ["netcdf", "zarr 3", "xarray"])
def test_the_rows_are_clear_or_an_error_that_names_dim(tmp_path, kind):
    cases = [
        (of_dimensions(x="time station", height="station", depth="station"), ["x"]),
        (of_dimensions(x="sample feature", y="sample", mean="feature"), ["x", "y"]),
        (of_dimensions(x="sample time", y="sample"), ["x", "y"]),
        (of_dimensions(a="time", b="station"), None),
        (of_dimensions(x="feature sample", y="sample"), None),
        (of_dimensions(a="time station", b="station time"), None),
    ]
    for number, (dataset, columns) in enumerate(cases):
        given = dataset if kind == "xarray" else save(dataset, tmp_path / f"{number}", kind)
        opener = stoker.from_arrays if kind == "xarray" else stoker.open
        if columns is None:
            with pytest.raises(DataError, match=r"unclear which dimension .* is the rows.*dim='"):
                opener(given)
        else:
            assert opener(given).columns == columns


def test_the_unlimited_dimension_is_the_records(tmp_path):
    path = save(of_dimensions(a="time", b="station"), tmp_path / "a", unlimited_dims=["station"])
    with netCDF4.Dataset(path) as file, h5py.File(path) as plain, xr.open_dataset(path) as dataset:
        opened = [stoker.open(path), *map(stoker.from_arrays, (file, plain, dataset))]
        assert [data.columns for data in opened] == [["b"]] * 4


@pytest.mark.parametrize("kind", ["netcdf", "zarr 2"])
def test_a_coordinate_that_is_as_long_as_the_rows_is_no_column(tmp_path, kind):
    cube = xr.Dataset({"x": (("z", "y"), np.eye(3))}, {"z": [1, 2, 3], "y": [7, 8, 9]})
    check(stoker.open(save(cube, tmp_path / "a", kind)), along("z", cube))


@pytest.mark.parametrize("kind", ["netcdf", "zarr 3"])
def test_files_on_other_grids_are_refused_unless_the_columns_are_named(tmp_path, kind):
    save(month(1, 5), tmp_path / "1", kind), save(month(2, 5, lats=(30, 20, 10)), tmp_path / "2", kind)
    with pytest.raises(DataError, match=r"1\.\w+ and .*2\.\w+ differ in the coordinate 'lat'.*columns="):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, columns="t2m")) == 10


def test_many_numbered_variables_are_columns(tmp_path):
    dataset = of_dimensions(**{f"band_{number}": "time station" for number in range(20)})
    assert len(stoker.open(save(dataset, tmp_path / "a")).columns) == 20


def test_a_zipped_store_takes_dim(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zarr.zip", mode="w") as store:
        zarr.create_group(store).create_array("x", data=np.eye(3)[:2], dimension_names=["a", "b"])
    assert_same(stoker.open(tmp_path / "a.zarr.zip", dim="b")[:], {"x": np.eye(3)[:2].T})


def test_dim_is_refused_where_nothing_has_that_name(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.ones((3, 2))
    with pytest.raises(ValueError, match="no named dimensions, so leave dim out"):
        stoker.open(tmp_path / "a.h5", dim="time")
    with pytest.raises(TypeError, match="dim must be the name of a dimension"):
        stoker.open(tmp_path / "a.h5", dim=1)
    with pytest.raises(TypeError, match="xarray"):
        stoker.from_arrays({"x": np.ones(3)}, dim="time")
    path = save(xr.Dataset({"name": (("a", "b"), [["x", "y"]])}), tmp_path / "b")
    with pytest.raises(DataError, match=r"'name' in .*b\.nc holds strings.*columns="):
        stoker.open(path, dim="b")


def test_the_corpus_file_opens_with_no_columns():
    path = corpus("netcdf/cloud_top_height.nc")
    with xr.open_dataset(path) as dataset:
        assert_same(stoker.open(path)[:], along("y", dataset))
        assert_same(stoker.open(path, dim="x")[:], along("x", dataset))
        assert_same(stoker.from_arrays(dataset)[:], along("y", dataset))


@pytest.mark.parametrize("state", ["loaded", "backend", "dask", "many files"])
def test_from_arrays_equals_xarray(tmp_path, state):
    want = month(1, 9).assign(city=("time", np.array(list("abcdefghi"), object)))
    path = save(want, tmp_path / "a", "chunked netcdf")
    opener = {"loaded": xr.load_dataset, "many files": xr.open_mfdataset}.get(state, xr.open_dataset)
    with opener(path, **({"chunks": {"time": 4}} if state == "dask" else {})) as dataset:
        data, columns = stoker.from_arrays(dataset), along("time", want)
        assert list(data[:]["city"]) == columns.pop("city").tolist()
        check(data.select(list(columns)), columns)
        assert_same(stoker.from_arrays(dataset, dim="lon")[:], along("lon", want))
        assert_same(stoker.from_arrays(dataset, ["land"])[:], {"land": want["land"].values})
        assert_same(stoker.from_arrays(dataset["t2m"])[:], {"data": columns["t2m"]})
        beside = stoker.from_arrays({"x": dataset["wind"], "y": np.arange(4)}, dim="lon")
        assert_same(beside[:], {"x": along("lon", want)["wind"], "y": np.arange(4)})
        assert dataset["t2m"].variable._in_memory == (state == "loaded")
        with pytest.raises(ValueError, match="there is no column 't2'; did you mean 't2m'"):
            stoker.from_arrays(dataset, ["t2"])


def test_a_stacked_dimension_gives_its_levels():
    stacked = month(1, 2)[["t2m"]].stack(sample=("time", "lat"))
    got = stoker.from_arrays(stacked, dim="sample")[:]
    assert_same(got, {name: values for name, values in along("sample", stacked).items() if name != "sample"})


def test_dask_computes_nothing_at_first_and_each_chunk_once_an_epoch():
    dask = pytest.importorskip("dask.array")
    computed = []

    def noted(chunk):
        computed.append(chunk[0, 0])
        return chunk

    values = np.arange(600.0)[:, None].repeat(1000, 1)
    lazy = dask.from_array(values, chunks=((10, 30, 20) * 10, -1)).map_blocks(noted, meta=values[:0])
    data = stoker.from_arrays(xr.Dataset({"x": (("time", "place"), lazy)}))
    with stoker.Loader(data, 50, shuffle=stoker.Shuffle("1MiB", disk=0), workers=0) as loader, few_blocks():
        assert not computed
        rows = np.concatenate([batch["x"][:, 0] for batch in loader])
    assert sorted(rows) == list(range(600)) != rows.tolist()
    assert len(computed) == len(set(computed)) == 30
