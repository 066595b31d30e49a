"""Label entropy of 256-row batches from 100 sorted classes, with `shuffle=True`, as a share of a true shuffle's."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import Figure, made, require_each_once, timed, warm
from benchmarks.mixing import BATCH, CLASSES, entropy

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BLOCK_SIZES = [64 * KIB, 512 * KIB, 2 * MIB, 5 * MIB, 10 * MIB, 11 * MIB, 64 * MIB, GIB]
BLOCK_COUNTS = [1, 3, 20, 97, 130, 193, 256, 257, 390, 1000, 20_000]
GROUPS, GROUP_ROWS, WIDTH = 5, 1 << 20, 64


class Claimed:
    """Only claims the size of its blocks, so that the order of terabytes can be measured."""

    def __init__(self, blocks, size):
        rows = max(size >> 19, 256, -(-200_000 // blocks))
        self.count, self.block_starts, self.block_bytes = blocks * rows, np.arange(blocks) * rows, size
        self.schema = {"label": stoker.Field(np.dtype(np.int64))}

    def __len__(self):
        return self.count

    def read(self, rows, columns):
        return {"label": rows * CLASSES // self.count}


def first_batches(source):
    with stoker.Loader(source, BATCH, shuffle=True) as loader:
        return [batch["label"] for batch in islice(loader, 400)]


def write(path):
    generator, schema = np.random.default_rng(0), pa.schema({"x": pa.list_(pa.float32(), WIDTH), "id": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for group in range(GROUPS):
            x = pa.FixedSizeListArray.from_arrays(generator.random(GROUP_ROWS * WIDTH, np.float32), WIDTH)
            writer.write_table(pa.table({"x": x, "id": np.arange(GROUP_ROWS) + group * GROUP_ROWS}, schema))


def real_file(true):
    """1.3 GiB in pyarrow's default row groups, which goes through the disk."""
    warm(path := made("sorted.parquet", write))
    rows, name = GROUPS * GROUP_ROWS, f"Parquet of {GROUPS} default row groups"
    with stoker.Loader(stoker.open(path), BATCH, shuffle=True) as loader:
        first = timed(lambda: loader, lambda batch: len(batch["id"]))
        decoded = loader.stats().decoded_bytes
        steady = timed(lambda: loader, lambda batch: len(batch["id"]))
        ids = [batch["id"].copy() for batch in loader]
        again = (loader.stats().decoded_bytes - decoded) / decoded / 2
    require_each_once(ids, rows)
    with stoker.Loader(stoker.open(path), BATCH, shuffle=stoker.Shuffle("256MiB", disk=0)) as loader:
        whole_speed = timed(lambda: loader, lambda batch: len(batch["id"]))
        whole = entropy(batch["id"] * CLASSES // rows for batch in loader)
    return [
        Figure(name, entropy(own * CLASSES // rows for own in ids) / true, "%", least=95, aim=99.5),
        Figure("its first epoch", first, "rows/s"),
        Figure("a later epoch", steady, "rows/s"),
        Figure("decoded in a later epoch / the data", again, "×", most=1.5),
        Figure("the same in whole blocks, with disk=0", whole / true, "%"),
        Figure("an epoch of that", whole_speed, "rows/s"),
    ]


def run():
    true = entropy(np.random.default_rng(0).integers(CLASSES, size=(20_000, BATCH))) / 100
    figures = []
    for size in BLOCK_SIZES:
        worst = min(entropy(first_batches(Claimed(count, size))) for count in BLOCK_COUNTS)
        name = f"{size // KIB} KiB" if size < MIB else f"{size // MIB:,} MiB"
        figures.append(Figure(f"blocks of {name}, the worst of 1 to 20,000 of them", worst / true, "%", 95, aim=99.5))
    return [*figures, *real_file(true)]
