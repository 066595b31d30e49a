import h5py
import numpy as np
import pytest

import stoker
from stoker.readers import HDF5Reader, NPZReader, TFRecordReader
from tests import tfrecords
from tests.cloud.test_schemes import site


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["n"] = values


WRITERS = {
    NPZReader: ("npz", lambda path, values: np.savez(path, n=values)),
    HDF5Reader: ("h5", write_hdf5),
    TFRecordReader: (
        "tfrecord",
        lambda path, values: tfrecords.write(path, [tfrecords.example({"n": [n]}) for n in values]),
    ),
}


@pytest.mark.parametrize("workers", [2, stoker.Processes(1)], ids=["threads", "processes"])
@pytest.mark.parametrize("reader", WRITERS, ids=lambda reader: reader.__name__)
def test_the_example_readers_read_addresses(tmp_path, reader, workers):
    extension, write = WRITERS[reader]
    for part in range(2):
        write(tmp_path / f"{part}.{extension}", list(range(5 * part, 5 * part + 5)))
    with site(tmp_path) as server:
        data = stoker.open([f"{server.url}/{part}.{extension}" for part in range(2)], reader=reader)
        with stoker.Loader(data, 4, shuffle=True, workers=workers) as loader:
            assert sorted(n for batch in loader for n in batch["n"]) == list(range(10))
            loader.state_dict()


def test_a_servers_refusal_is_not_taken_for_damage(tmp_path):
    write_hdf5(tmp_path / "a.h5", np.arange(2_000_000))
    with site(tmp_path) as server:
        data = stoker.open(f"{server.url}/a.h5", reader=HDF5Reader)
        server.fault = lambda asked: (403, {}, b"")
        with pytest.raises(PermissionError, match="a.h5"):
            data[1_000_000]
