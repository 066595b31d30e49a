"""The sources that lie inside a larger view, where a check of the dataset does not reach their capabilities."""

import numpy as np

import stoker
from stoker.formats import File
from stoker.sources.cache.read import read_cache
from stoker.testing import check_source
from stoker.views.plugins.files import ReaderFiles, SampleIndex
from tests.doubles import expected
from tests.sources.test_netcdf import netCDF4


def test_each_column_of_a_cache(tmp_path):
    columns = expected(np.arange(30))
    stoker.from_arrays(columns).cache(tmp_path)
    (folder,) = {path.parent for path in tmp_path.rglob("0.npy")}
    opened = read_cache(str(folder))
    for name, source in zip(opened.labels, opened.parts, strict=True):
        check_source(source, {name: columns[name]})
    assert opened.labels == list(columns)


def test_the_files_of_a_reader(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    paths = [str(tmp_path / name) for name in "abc"]
    source = ReaderFiles("reader", list(map(File.opened, paths)), SampleIndex(paths, [2, 0, 3]), dict)
    check_source(source, {"file": np.array([0, 0, 2, 2, 2]), "sample": np.array([0, 1, 0, 1, 2])})


def test_a_variable_that_netcdf4_has_opened(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("row", 20)
        (variable := file.createVariable("x", "i2", ("row",))).scale_factor = 0.5
        variable[:] = np.arange(20) / 2
        check_source(stoker.from_arrays({"x": variable}), {"x": np.arange(20) / 2})
