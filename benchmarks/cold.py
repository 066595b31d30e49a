"""256-byte rows of a 4 GiB raw file that is not in the page cache, shuffled in batches of 1,024."""

import mmap

import numpy as np
import torch

import stoker
from benchmarks.harness import Figure, evict, made, race, require_each_once, speeds_as_figures

ROWS, WIDTH, BATCH = 1 << 24, 64, 1024


def write(path, rows):
    """Each row starts with its own number."""
    generator = np.random.default_rng(0)
    with open(path, "wb") as stream:
        for start in range(0, rows, 1 << 16):
            piece = generator.integers(0, 1 << 31, (min(1 << 16, rows - start), WIDTH), np.int32)
            piece[:, 0] = np.arange(start, start + len(piece))
            stream.write(piece.data)


def file():
    return made("cold.raw", lambda path: write(path, ROWS))


def with_stoker(**settings):
    data = stoker.open(file(), format="raw", dtype="int32", shape=WIDTH)
    return stoker.Loader(data, BATCH, shuffle=True, output="torch", **settings)


def memory_map(advice):
    with open(file(), "rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ)
    mapped.madvise(advice)
    table, generator = np.frombuffer(mapped, np.int32).reshape(ROWS, WIDTH), np.random.default_rng(0)
    while True:  # drawn as it goes, so that no time is spent on a permutation it would never finish
        yield {"data": torch.from_numpy(table.take(generator.integers(0, ROWS, BATCH), axis=0))}


def in_order():
    buffer = np.empty((16 * BATCH, WIDTH), np.int32)
    with open(file(), "rb", buffering=0) as stream:
        while stream.readinto(buffer):
            yield {"data": buffer}


def run():
    require_each_once([batch["data"][:, 0].numpy().copy() for batch in with_stoker()], ROWS)
    fast = {"Stoker": with_stoker, "limit: sequential read": in_order}
    slow = {
        "memory map": lambda: memory_map(mmap.MADV_NORMAL),
        "memory map, MADV_RANDOM": lambda: memory_map(mmap.MADV_RANDOM),
    }
    speeds = race(fast, slow, lambda batch: len(batch["data"]), rounds=5, before=lambda: evict(file()))
    best_map = max(speeds[name] for name in slow)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / the better memory map", speeds["Stoker"] / best_map, "×", least=100),
        Figure("Stoker / sequential read", 100 * speeds["Stoker"] / speeds["limit: sequential read"], "%", least=90),
    ]
