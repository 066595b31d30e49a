"""500k rows of 64 float32 in a gzip HDF5 file, in chunks of 1,024 rows, shuffled through a 32 MiB window.

How fast gzip decodes depends on the values, so there are two files: one that it hardly shrinks, and one that it halves.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import deflate
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

import stoker
from benchmarks.harness import (
    CPUS,
    Figure,
    made,
    race,
    require_each_once,
    shuffled_rows,
    speeds_as_figures,
    warm,
    with_workers,
)

ROWS, WIDTH, CHUNK, BATCH = 500_000, 64, 1024, 1024
UNSHUFFLED, LIMIT = "h5py, unshuffled slices", "limit: libdeflate on every core"


def values(kind):
    """Uniform noise, or normal values to two decimals. The first value of a row is its number."""
    chance, shape = np.random.default_rng(0), (ROWS, WIDTH)
    x = chance.random(shape, np.float32) if kind == "noise" else chance.standard_normal(shape, np.float32).round(2)
    x[:, 0] = np.arange(ROWS)
    return x


def write(x, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(CHUNK, WIDTH), compression="gzip")


def file(kind):
    return made(f"hdf5-{kind}.h5", lambda path: write(values(kind), path))


def with_stoker(path, **settings):
    loader = stoker.Loader(stoker.open(path), BATCH, shuffle=stoker.Shuffle("32MiB"), output="torch", **settings)
    return (batch["x"] for batch in loader)


def in_order(path):
    with h5py.File(path) as file:
        x = file["x"]
        for start in range(0, ROWS, BATCH):
            yield torch.from_numpy(x[start : start + BATCH])


def sorted_index(path):
    with h5py.File(path) as file:
        x = file["x"]
        for rows in shuffled_rows(ROWS, BATCH):
            yield torch.from_numpy(x[np.sort(rows)])


def chunk_places(path):
    places = []
    with h5py.File(path) as file:
        file["x"].id.chunk_iter(places.append)
    return places


def decompress_only(path, places):
    """Every chunk in order, with the index read beforehand. Nothing is copied or shuffled."""

    def decode(some):
        raw = (os.pread(stream.fileno(), place.size, place.byte_offset) for place in some)
        return [deflate.zlib_decompress(data, CHUNK * WIDTH * 4) for data in raw]

    groups = [places[start : start + 4] for start in range(0, len(places), 4)]
    with open(path, "rb") as stream, ThreadPoolExecutor(CPUS) as threads:
        for some, chunks in zip(groups, threads.map(decode, groups), strict=True):
            for place, chunk in zip(some, chunks, strict=True):
                yield np.frombuffer(chunk, np.float32).reshape(CHUNK, WIDTH)[: ROWS - place.chunk_offset[0]]


class PerRow:
    """Opens the file in the process that reads it."""

    def __init__(self, path):
        self.path, self.x = path, None

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        if self.x is None:
            self.x = h5py.File(self.path)["x"]
        return self.x[row]


def per_row(path, workers):
    return DataLoader(PerRow(path), BATCH, shuffle=True, num_workers=workers)


def check(batches, x, whole):
    ids = []
    for batch in batches:
        ids.append(np.asarray(batch)[:, 0].astype(np.int64))
        assert np.array_equal(batch, x[ids[-1]])
        if not whole:
            return
    require_each_once(ids, ROWS)


def measure(kind, slow_peers):
    x = values(kind)
    warm(path := file(kind))
    fast = {
        "Stoker": partial(with_stoker, path),
        UNSHUFFLED: partial(in_order, path),
        LIMIT: partial(decompress_only, path, chunk_places(path)),
    }
    slow = {}
    if slow_peers:
        slow["hand loop (sorted index)"] = partial(sorted_index, path)
        slow |= with_workers("PyTorch per row", partial(per_row, path))
    for name, batches in (fast | slow).items():
        check(batches(), x, whole=name in fast)
    speeds = race(fast, slow, len)
    least = 2.5 if kind == "rounded" else None
    return [
        *speeds_as_figures({f"{kind}: {name}": speed for name, speed in speeds.items()}),
        Figure(f"{kind}: Stoker shuffled / h5py unshuffled", speeds["Stoker"] / speeds[UNSHUFFLED], "×", least=least),
        Figure(f"{kind}: Stoker / limit", 100 * speeds["Stoker"] / speeds[LIMIT], "%", aim=90),
    ]


def run():
    return measure("rounded", slow_peers=True) + measure("noise", slow_peers=False)
