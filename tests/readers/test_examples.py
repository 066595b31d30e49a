import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stoker
from stoker.readers import HDF5Reader, NPZReader, TFRecordReader
from tests import tfrecords

X, Y = np.arange(60, dtype=np.uint8).reshape(10, 2, 3), np.arange(10)
PARTS = {"a": slice(0, 4), "b": slice(4, 10)}


def check(data, x="x", y="y"):
    with stoker.Loader(data, 10, shuffle=True, workers=2) as loader:
        [batch] = loader
    assert sorted(batch[y]) == list(range(10))
    assert_array_equal(batch[x].reshape(X.shape), X[batch[y]])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("axis", [0, -1])
def test_npz(tmp_path, save, axis):
    for name, rows in PARTS.items():
        save(tmp_path / name, x=np.moveaxis(X[rows], 0, axis), y=Y[rows])
    check(stoker.open(tmp_path, reader=NPZReader, axis=axis))


def test_hdf5(tmp_path):
    for name, rows in PARTS.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("train/x", data=X[rows], compression="gzip")
            file["y"], file["version"] = Y[rows], 3
    with pytest.raises(stoker.DataError, match=r"a.h5 must be equally long.*version is \(\).*keys="):
        stoker.open(tmp_path, reader=HDF5Reader)
    with pytest.raises(stoker.DataError, match="a.h5 has no array 'x'; choose keys= among 'train/x'"):
        stoker.open(tmp_path, reader=HDF5Reader, keys="x")
    check(stoker.open(tmp_path, reader=HDF5Reader, keys=["train/x", "y"]), x="train/x")
    # HDF5 refuses this while the file is open to read.
    h5py.File(tmp_path / "a.h5", "w").close()


def test_tfrecord(tmp_path):
    for name, rows in PARTS.items():
        examples = [tfrecords.example({"x": X[y].ravel().tolist(), "y": [int(y)]}) for y in Y[rows]]
        tfrecords.write(tmp_path / f"{name}.tfrecord", examples)
    check(stoker.open(tmp_path, reader=TFRecordReader))


def test_a_subclass_changes_what_a_sample_is(tmp_path):
    class Pairs(NPZReader):
        keys = ("y",)

        def get_sample(self, filename, sample_index):
            y = super().get_sample(filename, sample_index)["y"]
            return y, y * y

    np.savez(tmp_path / "a", y=Y, other=np.zeros(3))
    [(ys, squares)] = stoker.Loader(stoker.open(tmp_path, reader=Pairs), 10)
    assert_array_equal(squares, ys**2)


def test_npz_never_unpickles(tmp_path):
    np.savez(tmp_path / "a", x=np.array([{}, {}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        stoker.open(tmp_path, reader=NPZReader)[0]
