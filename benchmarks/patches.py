"""8,192 random 64³ crops, twice the volume, of 1,024³ uint16 (2.1 GB) in Zarr, zstd, chunks of 64³, batches of 8."""

import numpy as np
import tensorstore
import torch
import zarr

import stoker
from benchmarks.harness import Figure, in_new_process, made, race, speeds_as_figures

SIDE, PATCH, COUNT, BATCH = 1024, 64, 8192, 8


def write(path, depth):
    """A smooth image with noise in its low bits, which compresses as a scan does."""
    array = zarr.create_array(path, shape=(depth, SIDE, SIDE), dtype="u2", chunks=(PATCH,) * 3)
    rng, wave = np.random.default_rng(0), (1000 + 500 * np.sin(np.arange(SIDE) / 50)).astype("u2")
    for top in range(0, depth, PATCH):
        array[top : top + PATCH] = rng.integers(0, 32, (PATCH, SIDE, SIDE), "u2") + wave + wave[:, None] + top


def store(depth=SIDE):
    return made(f"volume-{depth}.zarr", lambda path: write(path, depth))


def box(corner):
    return tuple(slice(at, at + PATCH) for at in corner)


def corners():
    return np.random.default_rng().integers(0, SIDE - PATCH + 1, (COUNT, 3)).tolist()


def with_stoker():
    data = stoker.open(store()).patches((PATCH,) * 3, count=COUNT)
    with stoker.Loader(data, BATCH, shuffle=True, output="torch") as loader:
        yield from loader


class Crops(torch.utils.data.Dataset):
    def __init__(self):
        self.corners, self.array = corners(), None

    def __len__(self):
        return COUNT

    def __getitem__(self, row):
        self.array = zarr.open_array(store(), mode="r") if self.array is None else self.array
        return {"data": self.array[box(self.corners[row])], "corner": np.array(self.corners[row])}


def with_zarr():
    return torch.utils.data.DataLoader(Crops(), BATCH, num_workers=2)


def with_tensorstore(cache_bytes):
    """Two batches are in flight, and each crop is read straight into its batch."""
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store())}, "recheck_cached_data": False}
    array = tensorstore.open(spec | {"context": {"cache_pool": {"total_bytes_limit": cache_bytes}}}).result()

    def begin(some):
        out = np.empty((len(some), *(PATCH,) * 3), "u2")
        pairs = zip(out, some, strict=True)
        return (
            out,
            some,
            [tensorstore.array(row, copy=False).write(array[box(at)].translate_to[0]) for row, at in pairs],
        )

    drawn = corners()
    coming = begin(drawn[:BATCH])
    for first in range(BATCH, COUNT + 1, BATCH):
        (out, some, copies), coming = coming, begin(drawn[first : first + BATCH])
        for copy in copies:
            copy.result()
        yield {"data": torch.from_numpy(out), "corner": some}


def peak_memory(depth):
    data = f"stoker.open(sys.argv[1]).patches(({PATCH},) * 3, count={COUNT * depth // SIDE})"
    code = f"from benchmarks.probes import *; import sys; peak_memory({data}, stoker.Shuffle('64MiB'), {BATCH})"
    return in_new_process(code, store(depth))


def run():
    array, zarr_name = zarr.open_array(store(), mode="r"), "zarr-python in 2 PyTorch workers"
    # With 2 GiB it ends up holding the whole volume, so it is timed for a whole epoch.
    fast = {"Stoker": with_stoker, "tensorstore with a 2 GiB cache": lambda: with_tensorstore(2 << 30)}
    slow = {zarr_name: with_zarr, "tensorstore": lambda: with_tensorstore(0)}
    for batches in (fast | slow).values():
        batch = next(iter(batches()))
        for crop, corner in zip(batch["data"], np.asarray(batch["corner"]), strict=True):
            assert np.array_equal(crop, array[box(corner)])
    speeds = race(fast, slow, lambda batch: len(batch["data"]), rounds=3)
    small, large = peak_memory(128), peak_memory(1280)
    return [
        *speeds_as_figures(speeds, "patches/s"),
        Figure("Stoker / zarr-python", speeds["Stoker"] / speeds[zarr_name], "×", least=4, aim=10),
        Figure("Stoker / tensorstore", speeds["Stoker"] / speeds["tensorstore"], "×", least=2, aim=5),
        Figure("memory with 64 MiB windows, 270 MB", small, "MB"),
        Figure("memory, ten times the volume", large, "MB", most=round(1.15 * small + 10)),
    ]
