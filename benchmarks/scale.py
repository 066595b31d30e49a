"""The planner on 10^12 rows and 4,096 ranks, opening many Parquet files, and each rank's share of the reading."""

import json
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import stoker
from benchmarks.harness import Figure, in_new_process, made

FILES, FILE_ROWS = 512, 4096
# Prefetching runs on into an epoch that is never used, so costs are the mean of several.
EPOCHS = 8


class Virtual:
    """A million files of a million rows, with a block for each. A row is its own number, and is planned as 1 KiB."""

    def __init__(self):
        self.block_starts, self.block_bytes = np.arange(10**6) * 10**6, 1024 * 10**6

    def __len__(self):
        return 10**12

    def read(self, rows, columns):
        return {"id": rows.copy()}


def counter(file, name):
    return int(Path("/proc/self", file).read_text().split(f"{name}:")[1].split()[0])


def start(world_size, state, disk):
    """Prints the CPU seconds and memory that the last rank takes to its first batch, and its state after ten."""
    make, before, began = stoker.Loader, counter("status", "VmRSS"), time.process_time()
    with make(Virtual(), 256, shuffle=stoker.Shuffle(disk=disk), rank=world_size - 1, world_size=world_size) as loader:
        if state:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        seconds, kibibytes = time.process_time() - began, counter("status", "VmHWM") - before
        for _ in range(9):
            next(batches)
        print(json.dumps([seconds, kibibytes * 1024 / 1e6, loader.state_dict()]))


def planning(disk, suffix):
    state = None
    for name, world_size in (("4,096 ranks", 4096), ("resumed on 4,096", 4096), ("resumed on 3,000", 3000)):
        seconds, megabytes, state = in_new_process(
            f"from benchmarks.scale import *; start({world_size}, {state}, {disk})"
        )
        yield Figure(f"{name}{suffix}, first batch", seconds, "CPU s")
        yield Figure(f"{name}{suffix}, memory", megabytes, "MB")
        yield Figure(f"{name}{suffix}, state", len(json.dumps(state)), "bytes")


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(FILES):
        columns = {f"x{at}": random.random(FILE_ROWS) for at in range(4)}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=1024, use_dictionary=False)
    time.sleep(2)  # newer files are not recorded


def opening(folder):
    stoker.open(folder / "0.parquet")
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, STOKER_CACHE=cache):
        for name in ("first", "later"):
            read, began = counter("io", "rchar"), time.process_time()
            stoker.open(folder)
            yield Figure(f"{name} open, for each file", 1e6 * (time.process_time() - began) / FILES, "CPU µs")
            yield Figure(f"{name} open, read for each file", (counter("io", "rchar") - read) / FILES, "bytes")
        (record,) = Path(cache, "heads").iterdir()
        yield Figure("record, for each file", record.stat().st_size / FILES, "bytes")


def shares(folder):
    data = stoker.open(folder)

    def epoch(rank, world_size):
        read = counter("io", "rchar")
        with stoker.Loader(data, 4096, shuffle=stoker.Shuffle("4MiB"), rank=rank, world_size=world_size) as loader:
            for _ in range(EPOCHS):
                assert sum(len(batch["x0"]) for batch in loader) == len(data) // world_size
            return (counter("io", "rchar") - read) / EPOCHS, loader.stats().decoded_bytes / EPOCHS

    epoch(0, 64)  # imports are reads too
    costs = {size: np.max([epoch(rank, size) for rank in {0, size // 2, size - 1}], axis=0) for size in (1, 8, 64)}
    for size, own in costs.items():
        for what, amount, whole in zip(("read", "decoded"), own.tolist(), costs[1].tolist(), strict=True):
            yield Figure(f"a rank of {size}, {what}", amount / 1e6, "MB")
            if size > 1:
                yield Figure(f"a rank of {size}, {what}, over an even share", amount * size / whole, "×", most=1.25)


def run():
    folder = made("scale", write)
    return [*planning(None, ""), *planning(0, ", disk=0"), *opening(folder), *shares(folder)]
