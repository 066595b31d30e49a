"""500k rows of 64 float32 in Zarr v3, zstd, chunks of 1,024 rows, shuffled through a 32 MiB window."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numcodecs
import numpy as np
import tensorstore
import torch
import zarr

import stoker
from benchmarks.harness import CPUS, Figure, made, race, shuffled_rows, speeds_as_figures
from benchmarks.hdf5 import check
from stoker.sources.zarr.arrays import Local

ROWS, CHUNK, BATCH = 500_000, 1024, 1024
STARTS = range(0, ROWS, CHUNK)


def values():
    """The first value of a row is its number."""
    x = np.random.default_rng(0).random((ROWS, 64), np.float32)
    x[:, 0] = np.arange(ROWS)
    return x


def store():
    return made("rows.zarr", lambda path: zarr.create_array(path, data=values(), chunks=(CHUNK, 64)))


def with_stoker(**settings):
    loader = stoker.Loader(stoker.open(store()), BATCH, shuffle=stoker.Shuffle("32MiB"), output="torch", **settings)
    return (batch["data"] for batch in loader)


def slices():
    array = zarr.open_array(store(), mode="r")
    for start in range(0, ROWS, BATCH):
        yield torch.from_numpy(array[start : start + BATCH])


def by_index():
    array = zarr.open_array(store(), mode="r")
    return (torch.from_numpy(array.oindex[np.sort(rows)]) for rows in shuffled_rows(ROWS, BATCH))


def in_tensorstore():
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store())}}).result()


def over_tensorstore():
    """The same loader, with tensorstore reading each load's chunks into the window, in place of Stoker's own code."""
    array = in_tensorstore()

    def fill(_, wanted):
        copies = [tensorstore.array(out, copy=False).write(array[first : first + len(out)]) for first, out in wanted]
        for copy in copies:
            copy.result()
        return [len(out) for _, out in wanted]

    with mock.patch.object(Local, "fill", fill):
        yield from with_stoker()


def with_tensorstore():
    array = in_tensorstore()
    for first in range(0, len(STARTS), 32):
        for read in [array[start : min(start + CHUNK, ROWS)].read() for start in STARTS[first : first + 32]]:
            yield read.result()


def bare_decoding(keep=False):
    """Each thread decodes chunks into one buffer that stays in its cache. With `keep`, they can be checked."""
    folder, codec = store(), numcodecs.Zstd()

    def decode(starts):
        out, chunks = np.empty((CHUNK, 64), np.float32), []
        for start in starts:
            with open(f"{folder}/c/{start // CHUNK}/0", "rb", buffering=0) as file:
                codec.decode(file.read(), out)
            chunks.append((out.copy() if keep else out)[: ROWS - start])
        return chunks

    with ThreadPoolExecutor(CPUS) as threads:
        for chunks in threads.map(decode, [STARTS[first : first + 16] for first in range(0, len(STARTS), 16)]):
            yield from chunks


def run():
    limit, unshuffled = "limit: numcodecs on chunk files, unshuffled", "zarr slices, unshuffled"
    fast, slow = {"Stoker": with_stoker, unshuffled: slices}, {"hand loop (oindex)": by_index}
    fast["tensorstore chunk reads, unshuffled"] = with_tensorstore
    fast["Stoker over tensorstore"] = over_tensorstore
    x = values()
    # The checks also bring the chunks into the page cache.
    for name, batches in (fast | slow | {limit: lambda: bare_decoding(keep=True)}).items():
        check(batches(), x, whole=name not in slow)
    speeds = race(fast | {limit: bare_decoding}, slow, len, rounds=9)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / zarr unshuffled", speeds["Stoker"] / speeds[unshuffled], "×", least=2.5),
        Figure("Stoker / Stoker over tensorstore", speeds["Stoker"] / speeds["Stoker over tensorstore"], "×", least=1),
        Figure("Stoker / limit", 100 * speeds["Stoker"] / speeds[limit], "%", aim=90),
    ]
