"""80,000 cells of 20,000 genes, about 1,000 counts each, as CSR in ten `.h5ad` files, plain and gzip; batch 1,024.

annbatch reads its own shuffled copy in Zarr, whose making is not timed. It needs Python 3.12, and runs in an
environment of its own: the folder in STOKER_BENCH_ANNBATCH, or one that is made on first use.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import anndata
import deflate
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch

import stoker
from benchmarks import memory
from benchmarks.environments import command, conversation, environment, python_from
from benchmarks.harness import CPUS, DATA, Figure, made, race, require_each_once, shuffled_rows, speeds_as_figures, warm

FILES, FILE_CELLS, GENES, BATCH = 10, 8000, 20_000, 1024
CELLS = FILES * FILE_CELLS
COLUMNS = ["X", "obs/id", "obs/total"]
BACKED, HAND, LIMIT = (
    "backed anndata, sorted random rows",
    "hand loop (runs of 64 rows in a buffer)",
    "limit: unshuffled",
)


def cells(number):
    """Some genes are far more common than others, and most counts are 1. `total` is the sum of a cell's indices."""
    chance = np.random.default_rng(number)
    common = np.random.default_rng(0).beta(0.3, 5.7, GENES).astype(np.float32)
    depths = chance.uniform(0.4, 1.6, (FILE_CELLS // 500, 500, 1)).astype(np.float32)
    parts = [scipy.sparse.csr_matrix(chance.random((500, GENES), np.float32) < common * depth) for depth in depths]
    x = scipy.sparse.vstack(parts, "csr", np.float32)
    x.data[:] = chance.geometric(0.6, x.nnz)
    ids = number * FILE_CELLS + np.arange(FILE_CELLS)
    obs = pd.DataFrame({"id": ids, "total": x @ np.arange(GENES, dtype=np.float64)}, ids.astype(str))
    return anndata.AnnData(x, obs, pd.DataFrame(index=[f"gene{gene}" for gene in range(GENES)]))


def files(compression):
    def write(folder):
        folder.mkdir()
        for number in range(FILES):
            cells(number).write_h5ad(folder / f"{number}.h5ad", compression=compression)

    return sorted(made(f"cells-{compression or 'plain'}", write).iterdir())


def as_batch(x, ids, totals):
    parts = (torch.from_numpy(part) for part in (x.indptr, x.indices, x.data))
    x = torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)
    return {"X": x, "obs/id": torch.from_numpy(ids), "obs/total": torch.from_numpy(totals)}


def with_stoker(paths, dense=False):
    data = stoker.open(paths, columns=COLUMNS)
    return stoker.Loader(data.dense("X") if dense else data, BATCH, shuffle=True, output="torch")


def with_anndata(matrices, ids, totals):
    for rows in map(np.sort, shuffled_rows(CELLS, BATCH)):
        owners, within = np.divmod(rows, FILE_CELLS)
        x = scipy.sparse.vstack([matrices[owner][within[owners == owner]] for owner in np.unique(owners)], "csr")
        yield as_batch(x, ids[rows], totals[rows])


def by_hand(matrices, ids, totals):
    """It reads 128 random runs of rows with h5py and shuffles those, which mixes less than a window does."""
    stored = [(one.group["data"], one.group["indices"], one.group["indptr"][:]) for one in matrices]

    def run_at(row):
        data, indices, indptr = stored[row // FILE_CELLS]
        offsets = indptr[row % FILE_CELLS :][:65]
        span = slice(offsets[0], offsets[-1])
        return scipy.sparse.csr_array((data[span], indices[span], offsets - offsets[0]), (64, GENES))

    for starts in np.array_split(np.random.default_rng(0).permutation(np.arange(0, CELLS, 64)), CELLS // 8000):
        x, rows = scipy.sparse.vstack(list(map(run_at, starts)), "csr"), (starts[:, None] + np.arange(64)).ravel()
        for places in shuffled_rows(len(rows), BATCH):
            yield as_batch(x[places], ids[rows[places]], totals[rows[places]])


def bare_decoding(paths):
    """Every core reads the chunks of `data` and `indices` in order, and inflates them if they are compressed."""

    def decode(path):
        with h5py.File(path) as file:
            for array in (file["X/data"], file["X/indices"]):
                for start in range(0, len(array), array.chunks[0]):
                    _, stored = array.id.read_direct_chunk((start,))
                    if array.compression:
                        deflate.zlib_decompress(stored, array.chunks[0] * array.dtype.itemsize)
        return {"obs/id": range(FILE_CELLS)}

    with ThreadPoolExecutor(CPUS) as threads:
        yield from threads.map(decode, paths)


def check(batches, whole):
    ids = []
    for batch in batches:
        x = batch["X"]
        if x.layout == torch.sparse_csr:
            x = scipy.sparse.csr_array((x.values(), x.col_indices(), x.crow_indices()), x.shape)
        else:
            x = scipy.sparse.csr_array(x.numpy())
        assert np.array_equal(x @ np.arange(GENES, dtype=np.float64), batch["obs/total"])
        ids.append(batch["obs/id"].numpy().copy())
        if not whole:
            return
    require_each_once(ids, CELLS)


def compare(compression, before):
    paths = files(compression)
    warm(*paths)
    fast = {"Stoker": lambda: with_stoker(paths), "Stoker, dense batches": lambda: with_stoker(paths, True)}
    # The slow ones are timed over part of an epoch, so their opening is not counted. Stoker's is.
    backed = [anndata.read_h5ad(path, backed="r") for path in paths]
    obs = pd.concat([one.obs for one in backed])
    opened = [one.X for one in backed], obs["id"].to_numpy(), obs["total"].to_numpy()
    slow = {BACKED: lambda: with_anndata(*opened), HAND: lambda: by_hand(*opened)}
    for name, batches in (fast | slow).items():
        check(batches(), whole=name == "Stoker")
    fast[LIMIT] = lambda: bare_decoding(paths)
    return race(fast, slow, lambda batch: len(batch["obs/id"]), rounds=3 if compression else 5, before=before)


@contextmanager
def annbatch():
    """Give a function that times one epoch of annbatch, or None if it cannot be installed."""
    if (python := python_from("3.12")) is None:
        print("  annbatch is left out, as it needs Python 3.12 or micromamba on the PATH")
        yield None
        return
    folder = environment("annbatch", "annbatch[zarrs]==0.3.1", python=python)
    words = command(folder, "cells_peer.py", DATA / "cells-annbatch.zarr", BATCH, *files(None))
    with conversation(words, TQDM_DISABLE="1") as ask:
        assert ask("check") == "right", "annbatch has failed"
        yield lambda: float(ask("time"))


def run():
    figures, theirs, turns = [], [], count()
    with annbatch() as time_annbatch:

        def take_turn():
            """annbatch runs once for every five runs of the others."""
            if time_annbatch and next(turns) % 5 == 0:
                theirs.append(time_annbatch())

        speeds = {compression: compare(compression, take_turn) for compression in (None, "gzip")}
    if theirs:
        figures.append(Figure("annbatch on its own copy, as SciPy batches", statistics.median(theirs), "cells/s"))
    for compression, speed in speeds.items():
        kind, ours = compression or "plain", speed["Stoker"]
        figures += speeds_as_figures({f"{kind}: {name}": value for name, value in speed.items()}, "cells/s")
        figures.append(Figure(f"{kind}: Stoker / backed anndata", ours / speed[BACKED], "×", least=10))
        figures.append(Figure(f"{kind}: Stoker / hand loop", ours / speed[HAND], "×"))
        if theirs:
            figures.append(Figure(f"{kind}: Stoker / annbatch", ours / statistics.median(theirs), "×", aim=1))
    paths = files(None)
    arguments = f"stoker.open(path, columns={COLUMNS}), stoker.Shuffle('24MiB'), 256"
    return figures + memory.compare("memory in 24 MiB windows", arguments, paths[0], paths[0].parent)
