"""Rows whose axes mean different things are never joined."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import stoker
from stoker import DataError
from tests.sources.test_labelled import save
from tests.sources.test_netcdf import xr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:Failed to open Zarr")
kinds = pytest.mark.parametrize("kind", ["netcdf", "zarr 2", "zarr 3"])


def cells(path, genes, matrix):
    adata = anndata.AnnData(matrix(np.eye(3)), var=pd.DataFrame(index=list(genes)))
    adata.raw = adata
    (adata.write_h5ad if path.suffix == ".h5ad" else adata.write_zarr)(path)
    return path


@pytest.mark.parametrize(
    ("matrix", "columns"), [(scipy.sparse.csr_matrix, None), (np.asarray, ["X"]), (np.asarray, ["raw/X"])]
)
def test_other_genes_are_refused(tmp_path, matrix, columns):
    files = {"a.h5ad": "abc", "b.zarr": "abc", "c.zarr": "cba"}
    first, same, other = (stoker.open(cells(tmp_path / name, files[name], matrix), columns=columns) for name in files)
    name = first.columns[0]
    assert len(stoker.concat([first, same])) == 6
    for change in (lambda data: data, lambda data: data.dense(name).rename({name: "y"}).cast({"y": "f4"}).take([0])):
        with pytest.raises(DataError, match=r"the genes of column .* differ between dataset 0 and dataset 1"):
            stoker.concat([change(first), change(other)])
    with pytest.raises(DataError, match=r"the genes of .*anndata\.concat"):
        stoker.mix([stoker.concat([first, same]), other], [1, 1])
    assert len(stoker.concat([first, other.map(lambda batch: batch)])) == 6


def square(year):
    time = np.datetime64(f"{year}-01-01", "ns") + np.arange(2) * np.timedelta64(1, "D")
    values = np.random.default_rng(year).random((2, 3, 3))
    return xr.Dataset({"t": (("time", "lat", "lon"), values)}, {"time": time, "lat": [1, 2, 3], "lon": [4, 5, 6]})


@kinds
def test_dimensions_in_another_order_are_refused(tmp_path, kind):
    first, second = save(square(2020), tmp_path / "a", kind), square(2021)
    turned = save(second.transpose("time", "lon", "lat"), tmp_path / "b", kind)
    message = r"'t' has the axes \('time', 'lat', 'lon'\) in .* and \('time', 'lon', 'lat'\) in .*transpose"
    for columns in (None, "t"):
        with pytest.raises(DataError, match=message):
            stoker.open([first, turned], columns=columns)
        with pytest.raises(DataError, match=message):
            stoker.concat([stoker.open(path, columns=columns).sliding(2) for path in (first, turned)])
    moved = save(second.transpose("lat", "time", "lon"), tmp_path / "c", kind)
    assert np.array_equal(stoker.open([first, moved], dim="time")[2:]["t"], second["t"].values)


def test_columns_that_share_a_box_need_one_order(tmp_path):
    dataset = square(2020).assign(u=lambda it: it["t"].transpose("time", "lon", "lat"))
    data = stoker.open(save(dataset, tmp_path / "a")).drop("time")
    assert len(data.patches((1,))) == 2 and len(data.sliding(2).patches((1, 1))) == 2
    assert len(data.select("u").patches((1, 3, 3))) == 2
    for count in (2, 3):
        with pytest.raises(DataError, match=r"column 't' has the axes .* column 'u' has .*transpose"):
            data.patches((1,) * count)


def test_objects_in_memory_and_caches_are_compared_too(tmp_path):
    def cells_of(genes):
        return stoker.from_arrays(anndata.AnnData(np.eye(3), var=pd.DataFrame(index=list(genes))))

    for change in (lambda data: data, lambda data: data.cache(tmp_path)):
        assert len(stoker.concat([change(cells_of("abc")), change(cells_of("abc"))])) == 6
        with pytest.raises(DataError, match="the genes of"):
            stoker.concat([change(cells_of("abc")), change(cells_of("cba"))])
    with pytest.raises(DataError, match="transpose"):
        stoker.concat(
            [stoker.from_arrays(square(2020)), stoker.from_arrays(square(2021).transpose("time", "lon", "lat"))]
        )


@kinds
def test_a_file_for_each_step_is_refused_with_fixes_that_work(tmp_path, kind):
    whole = square(2020)
    whole["time"].encoding = {"units": "days since 2020-01-01"} if kind != "zarr 2" else {}
    paths = [save(whole.isel(time=step), tmp_path / f"{step}", kind) for step in range(2)]
    with pytest.raises(DataError, match=r"same 'lat' and each a single 'time'.*concat_dim='time'.*dim='lat'"):
        stoker.open(paths)
    with xr.open_mfdataset(paths, combine="nested", concat_dim="time") as stacked:
        assert np.array_equal(stoker.from_arrays(stacked, dim="time")[:]["t"], whole["t"].values)
    assert len(stoker.open(paths, dim="lat")) == 6
    dated = [square(year).assign_coords(issued=np.datetime64(f"{year}", "ns")) for year in (2020, 2021)]
    assert len(stoker.open([save(one, tmp_path / f"run{at}", kind) for at, one in enumerate(dated)])) == 4
