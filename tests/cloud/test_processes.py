"""Remote datasets in forked and spawned processes. Each program starts clean, since what it has loaded matters."""

import pickle

import h5py
import numpy as np
import pytest

import stoker
from tests.cloud.mocks import bucket, site
from tests.support import run_python

X = np.arange(40_000).reshape(-1, 4)


@pytest.fixture
def datasets(tmp_path):
    """Give a file with two pickled datasets of `X`: NPY in a bucket, and HDF5 on a web site."""
    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("data", data=X, chunks=(1000, 4), compression="gzip")
    with bucket(tmp_path) as store, site(tmp_path) as web:
        options = {"endpoint": store.url, "anonymous": True}
        opened = [stoker.open("s3://data/x.npy", storage_options=options), stoker.open(f"{web.url}/x.h5")]
        (tmp_path / "datasets").write_bytes(pickle.dumps(opened))
        yield tmp_path / "datasets"


def test_a_forked_torch_worker_reads_until_its_parent_has_and_then_says_to_use_spawn(datasets):
    code = """
        import pickle, sys
        from torch.utils.data import DataLoader
        datasets = pickle.load(open(sys.argv[1], "rb"))

        def total(data, method):
            loader = DataLoader(data, 2500, num_workers=2 if method == "fork" else 1, multiprocessing_context=method)
            batches, sums, refusals = iter(loader), [], []
            while True:  # PyTorch is slow to stop the workers of a loop that is left early
                try:
                    sums.append(int(next(batches)["data"].sum()))
                except ConnectionError as error:
                    refusals.append('multiprocessing_context="spawn"' in str(error))
                except StopIteration:
                    return "refused" if refusals == [True] * len(loader) else sum(sums)

        for data in datasets:
            print(total(data, "fork"))
        for data in datasets:
            print(data[:]["data"].sum(), total(data, "fork"), data[:]["data"].sum())
        print(total(datasets[1], "spawn"))
    """
    total = str(X.sum())
    assert run_python(code, datasets).split() == [total, total, *[total, "refused", total] * 2, total]


def test_a_forked_child_skips_no_rows_opens_nothing_and_exits_without_harm_to_its_parent(datasets):
    code = """
        import os, pickle, sys, stoker
        data, _ = pickle.load(open(sys.argv[1], "rb"))
        print(data[:]["data"].sum(), flush=True)
        if not (child := os.fork()):
            loader = stoker.Loader(data, 100, skip_errors=10**6)
            for attempt in (lambda: next(iter(loader)), lambda: stoker.open(os.environ["HF_ENDPOINT"] + "/x.npy")):
                try:
                    attempt()
                except ConnectionError as error:
                    print("refused" if "spawn" in str(error) else error)
            del data, loader
            sys.exit()
        print(os.waitpid(child, 0)[1], data[:]["data"].sum())
    """
    assert run_python(code, datasets).split() == [str(X.sum()), "refused", "refused", "0", str(X.sum())]
