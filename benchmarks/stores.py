"""The ways to fetch from a store of one's own: 200k rows of 64 float32 as blobs in SQLite, shuffled by 256."""

import sqlite3
import threading
from contextlib import closing

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, get_worker_info

import stoker
from benchmarks.harness import made, race, require_each_once, speeds_as_figures, warm, with_workers

ROWS, BATCH, BLOCK = 200_000, 256, 512


def write(path):
    table = np.random.default_rng(0).random((ROWS, 64), np.float32)
    table[:, 0] = np.arange(ROWS)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, x BLOB)")
        database.executemany("INSERT INTO t VALUES (?, ?)", enumerate(map(np.ndarray.tobytes, table)))


class Store:
    def __init__(self):
        self.path, self.local = made("stores.db", write), threading.local()

    def __len__(self):
        return ROWS

    def fetch(self, where, values):
        if not hasattr(self.local, "database"):
            self.local.database = sqlite3.connect(self.path)
        blobs = self.local.database.execute(f"SELECT x FROM t WHERE {where} ORDER BY id", values)
        return np.frombuffer(bytearray().join(blob for (blob,) in blobs), np.float32).reshape(-1, 64)


class PerRow(Store):
    def __getitem__(self, row):
        return {"x": self.fetch("id = ?", [row])[0]}


class Batched(Store):
    def __getitem__(self, rows):
        distinct, order = np.unique(rows, return_inverse=True)
        return {"x": self.fetch(f"id IN ({','.join('?' * len(distinct))})", distinct.tolist())[order]}


class Blocked(Store):
    block_starts, block_bytes = np.arange(0, ROWS, BLOCK), 256 * BLOCK

    def read(self, rows, columns):
        distinct, order = np.unique(rows, return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        return {"x": np.concatenate([self.fetch("id BETWEEN ? AND ?", run[[0, -1]].tolist()) for run in runs])[order]}


class Stream(Store, IterableDataset):
    """Ranges in a random order, each of which is a batch. Its rows are not mixed."""

    def __iter__(self):
        worker, starts = get_worker_info(), np.random.default_rng(0).permutation(np.arange(0, ROWS, BATCH)).tolist()
        for start in starts[worker.id :: worker.num_workers] if worker else starts:
            yield {"x": torch.from_numpy(self.fetch("id BETWEEN ? AND ?", [start, start + BATCH - 1]))}


def batch_sampler(workers):
    return DataLoader(
        Batched(), None, sampler=BatchSampler(RandomSampler(range(ROWS)), BATCH, False), num_workers=workers
    )


def run():
    warm(Store().path)

    def loader(data, shuffle=True):
        return stoker.Loader(data, BATCH, shuffle=shuffle, output="torch")

    ways = {
        "an object, a row at a time": lambda: loader(PerRow()),
        "an object with batched=True": lambda: loader(stoker.Dataset(Batched(), batched=True)),
        "a Source with blocks": lambda: loader(Blocked(), stoker.Shuffle("16MiB")),
        **with_workers("a PyTorch batch sampler", batch_sampler),
        **with_workers("a PyTorch stream, rows not mixed", lambda n: DataLoader(Stream(), None, num_workers=n)),
    }
    for batches in ways.values():
        require_each_once([batch["x"][:, 0].numpy().copy() for batch in batches()], ROWS)
    speeds = race(ways, {}, lambda batch: len(batch["x"]), rounds=3)
    return speeds_as_figures(speeds)
