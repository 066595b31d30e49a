"""annbatch's side of the cells workload, run in its own environment. It answers "check", and "time" with a speed."""

import shutil
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter

import anndata
import numpy as np
import zarr
from annbatch import DatasetCollection, Loader


def rewrite(copy, paths):
    unfinished = copy.with_name(f"unfinished-{copy.name}")
    shutil.rmtree(unfinished, ignore_errors=True)
    with redirect_stdout(sys.stderr):
        DatasetCollection(unfinished).add_adatas(paths)
    unfinished.rename(copy)


def load(group):
    return anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"])[["id", "total"]])


def batches(copy, batch_size):
    """Its default of 512 rows a read is its fastest, and suits a copy that is shuffled already."""
    loader = Loader(batch_size=batch_size, shuffle=True, preload_to_gpu=False, to=None)
    return loader.use_collection(DatasetCollection(copy, mode="r"), load_adata=load)


def check(epoch):
    ids = []
    for batch in epoch:
        assert np.array_equal(batch["X"] @ np.arange(batch["X"].shape[1], dtype=np.float64), batch["obs"]["total"])
        ids += batch["obs"]["id"].tolist()
    assert sorted(ids) == list(range(epoch.n_obs))


def main(copy, batch_size, paths):
    warnings.simplefilter("ignore")
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if not copy.exists():
        rewrite(copy, paths)
    for line in sys.stdin:
        if line.strip() == "check":
            check(batches(copy, batch_size))
            print("right", flush=True)
        else:
            began = perf_counter()
            rows = sum(batch["X"].shape[0] for batch in batches(copy, batch_size))
            print(rows / (perf_counter() - began), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
