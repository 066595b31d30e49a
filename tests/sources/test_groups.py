"""Groups of HDF5 files and Zarr stores that are splits or samples."""

import h5py
import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError
from stoker.readers import HDF5Reader
from stoker.testing import check_source

X = np.arange(12).reshape(4, 3)


def save_hdf5(folder, arrays, name="data"):
    with h5py.File(folder / f"{name}.h5", "w") as file:
        file.update(arrays)
    return folder / f"{name}.h5"


def save_zarr(folder, arrays):
    root = zarr.create_group(folder / "data.zarr")
    for name, array in arrays.items():
        root.create_array(name, data=np.asarray(array))
    return folder / "data.zarr"


either = pytest.mark.parametrize("save", [save_hdf5, save_zarr])


@either
@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}/{split}", "{name}_{split}"])
def test_splits_are_never_columns_nor_joined_unasked(tmp_path, save, pattern):
    splits = {"train": {"x": X, "y": X[:, 0]}, "val": {"x": -X, "y": -X[:, 0]}}
    arrays = {pattern.format(split=split, name=name): splits[split][name] for split in splits for name in "xy"}
    path = save(tmp_path, arrays | {"classes": np.arange(3)})
    with pytest.raises(DataError, match=r"data\.\w+ holds the splits 'train', 'val'; choose one with split="):
        stoker.open(path)
    check_source(stoker.open(path, split="train"), splits["train"])
    check_source(stoker.open(path, split="validation", columns=["x"]), {"x": -X})
    check_source(stoker.open(path, split="all", columns=["x"]), {"x": np.concatenate([X, -X])})
    name = pattern.format(split="val", name="x")
    check_source(stoker.open(path, columns=[name]), {name: -X})
    with pytest.raises(ValueError, match="has no split 'test'; its splits are 'train', 'val'"):
        stoker.open(path, split="test")


@either
def test_masks_and_unlike_groups_are_columns(tmp_path, save):
    arrays = {"inputs/x": X, "targets/y": X, "test_mask": X > 5, "train_mask": X <= 5}
    check_source(stoker.open(save(tmp_path, arrays)), arrays)


@either
@pytest.mark.parametrize("parent", ["", "data/"])
def test_a_group_for_each_sample_is_never_columns_unasked(tmp_path, save, parent):
    path = save(tmp_path, {f"{parent}{name}/pixels": X for name in ("ann", "bob", "cy")} | {f"{parent}cy/mask": X})
    with pytest.raises(DataError, match=rf"'pixels' in each of the groups '{parent}ann', .*columns=\["):
        stoker.open(path)
    names = [f"{parent}ann/pixels", f"{parent}bob/pixels"]
    check_source(stoker.open(path, columns=names), dict.fromkeys(names, X))


NUMBERED = {
    "groups": ({f"patient_{n}/scan_{n}": X * n for n in range(12)}, "/", "scan"),
    "named groups": ({f"{name}/scan_{n}": X * n for n, name in enumerate(["ann", "bob"])}, "/", "scan"),
    "arrays": ({f"images/{n}": X * n for n in range(12)}, "images", "data"),
    "arrays beside a group": ({f"{n}": X * n for n in range(3)}, "/", "data"),
    "many arrays": ({f"image_{n}": X * n for n in range(17)}, "/", "data"),
}


@pytest.mark.parametrize("layout", NUMBERED)
def test_numbered_samples_are_never_columns_unasked(tmp_path, layout):
    arrays, parent, column = NUMBERED[layout]
    path = save_hdf5(tmp_path, arrays | ({"about/x": X} if "beside" in layout else {}))
    with pytest.raises(DataError, match=rf"data.h5 has .* may be a sample; pass rows_in='{parent}' .*columns=\["):
        stoker.open(path)
    with pytest.raises(DataError, match=r"may be a sample.*keys="):
        stoker.open(path, reader=HDF5Reader)
    with pytest.raises(DataError, match=r"may be a sample.*columns=\["):
        stoker.open(save_zarr(tmp_path, arrays))
    check_source(stoker.open(path, rows_in=parent), {column: np.stack(list(arrays.values()))})
    assert stoker.open(path, columns=list(arrays)).columns == list(arrays)


@pytest.mark.parametrize(
    "arrays",
    [
        dict.fromkeys(["x1", "x2", "x3"], X),
        dict.fromkeys(["features/a", "features/b"], X),
        dict.fromkeys(["inputs/x1", "inputs/x2", "targets/y1", "conv2d/w"], X),
        {f"feature_{number}": X[:, 0] for number in range(30)},
    ],
)
def test_numbered_columns_are_columns(tmp_path, arrays):
    data = stoker.open(save_hdf5(tmp_path, arrays))
    assert {name: column.tolist() for name, column in data[:].items()} == {k: v.tolist() for k, v in arrays.items()}


def test_an_array_for_each_sample_may_differ_in_length_and_must_be_numbered(tmp_path):
    arrays = {f"clips/{number}": np.arange(number) for number in (1, 2, 10)}
    with pytest.raises(DataError, match="pass rows_in='clips' for a row from each array"):
        stoker.open(path := save_hdf5(tmp_path, arrays))
    assert stoker.open(path, rows_in="clips")[:]["data"].tolist() == [[0], [0, 1], list(range(10))]
    with pytest.raises(DataError, match="'clips/mean' is not numbered"):
        stoker.open(save_hdf5(tmp_path, arrays | {"clips/mean": X}, "other"), rows_in="clips")


def test_numbered_groups_with_nothing_in_common_are_refused_too(tmp_path):
    with pytest.raises(DataError, match="numbered groups 'patient_0', 'patient_1', so a group may be a sample"):
        stoker.open(save_hdf5(tmp_path, {"patient_0/ct": X, "patient_1/mri": X}))


def test_open_objects_and_the_reader_refuse_them_too(tmp_path):
    for first, second, problem in (("train", "test", "holds the splits"), ("s1", "s2", "a group may be a sample")):
        path = save_hdf5(tmp_path, {f"{first}/x": X, f"{second}/x": X})
        with h5py.File(path) as file, pytest.raises(DataError, match=problem):
            stoker.from_arrays(file)
        with pytest.raises(DataError, match=f"{problem}.*keys="):
            stoker.open(path, reader=HDF5Reader)
        root = zarr.create_group(zarr.storage.MemoryStore())
        for name in (first, second):
            root.create_array(f"{name}/x", data=X)
        with pytest.raises(DataError, match=problem):
            stoker.from_arrays(root)


def scan(number):
    return {"label": number, "name": f"n°{number}", "pixels": X * number, "steps": np.arange(number % 4, dtype="f4")}


def scans(parent, numbers):
    return {f"{parent}/scan_{number}/{name}": value for number in numbers for name, value in scan(number).items()}


def test_rows_in_reads_a_row_from_each_group(tmp_path):
    path = save_hdf5(tmp_path, scans("data", range(11)) | {"version": 2}, "a")
    save_hdf5(tmp_path, scans("data", [11]), "b")
    with pytest.raises(DataError, match="pass rows_in='data' for a row from each group"):
        stoker.open(path)
    rows = [scan(number) for number in range(12)]
    want = {name: [row[name] for row in rows] for name in rows[0]}
    want |= {"label": np.arange(12), "pixels": np.stack(want["pixels"])}
    steps = want.pop("steps")
    check_source(stoker.open(tmp_path, rows_in="data", columns=list(want)), want)
    data = stoker.open(tmp_path, rows_in="data")
    assert data[:]["steps"].tolist() == [row.tolist() for row in steps]
    assert data[[1, 5]]["steps"].tolist() == [[0], [0]] and isinstance(data[[1, 5]]["steps"], stoker.Ragged)
    with stoker.Loader(data.select("label"), 5, shuffle=True) as loader:
        assert sorted(np.concatenate([batch["label"] for batch in loader])) == list(range(12))


def test_rows_in_keeps_splits_apart(tmp_path):
    path = save_hdf5(tmp_path, scans("train", [1, 2]) | scans("test", [3]))
    with pytest.raises(DataError, match="holds the splits"):
        stoker.open(path, rows_in="/")
    assert stoker.open(path, rows_in="/", split="train")[:]["label"].tolist() == [1, 2]
    assert stoker.open(path, rows_in="test")[:]["label"].tolist() == [3]


def test_samples_that_differ_are_a_list_or_an_error(tmp_path):
    path = save_hdf5(tmp_path, {"a/x": X, "a/y": 1, "a/z": 1, "b/x": X.T, "b/y": 1.5})
    assert [row.tolist() for row in stoker.open(path, rows_in="/", columns="x")[:]["x"]] == [X.tolist(), X.T.tolist()]
    with pytest.raises(DataError, match=r"'b/y' in .*data.h5 is float64, and 'y' is int64"):
        stoker.open(path, rows_in="/", columns="y")
    with pytest.raises(DataError, match=r"'b/z' in .*data.h5 is missing"):
        stoker.open(path, rows_in="/")
    with pytest.raises(DataError, match="has no groups of arrays in 'a'"):
        stoker.open(path, rows_in="a")
