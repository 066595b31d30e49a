"""2M rows of 64 float32 and an int64 label in NPY files, fully shuffled in batches of 1,024."""

from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import stoker
from benchmarks import peers
from benchmarks.harness import Figure, check_rows, made, race, shuffled_rows, speeds_as_figures, warm, with_workers

ROWS, BATCH = 2_000_000, 1024


def files():
    return {
        "x": made("rows-x.npy", lambda path: np.save(path, np.random.default_rng(0).random((ROWS, 64), np.float32))),
        "y": made("rows-y.npy", lambda path: np.save(path, np.arange(ROWS))),
    }


class Mapped:
    def __init__(self):
        self.x, self.y = (np.asarray(np.load(path, mmap_mode="r")) for path in files().values())

    def __len__(self):
        return ROWS

    def __getitem__(self, rows):
        return {"x": self.x[rows], "y": self.y[rows]}

    def take(self, rows):
        return {"x": torch.from_numpy(self.x.take(rows, axis=0)), "y": torch.from_numpy(self.y.take(rows))}


def with_stoker(batch_size=BATCH, **settings):
    return stoker.Loader(stoker.open(files()), batch_size, shuffle=True, output="torch", **settings)


def by_hand(batch_size=BATCH):
    return map(Mapped().take, shuffled_rows(ROWS, batch_size))


def in_order(batch_size):
    data = Mapped()
    for start in range(0, ROWS, batch_size):
        yield {name: column.copy() for name, column in data[start : start + batch_size].items()}


def slow_peers(batch_size):
    def per_row(workers):
        return DataLoader(Mapped(), batch_size, shuffle=True, num_workers=workers)

    def batch_sampler(workers):
        lists = BatchSampler(RandomSampler(range(ROWS)), batch_size, False)
        return DataLoader(Mapped(), None, sampler=lists, num_workers=workers)

    data = Mapped()
    x = pa.FixedSizeListArray.from_arrays(data.x.ravel(), 64)
    table = peers.hugging_face().Dataset(pa.table({"x": x, "y": data.y}), fingerprint="rows")
    return {
        **with_workers("PyTorch per row", per_row),
        **with_workers("PyTorch BatchSampler", batch_sampler),
        **peers.loaders(lambda: Mapped().take, ROWS, batch_size),
        "Hugging Face": partial(peers.shuffled_by_hugging_face, table, batch_size),
    }


def measure(batch_size, rounds):
    warm(*files().values())
    ways = {"Stoker": with_stoker, "hand loop (take)": by_hand, "limit: unshuffled copy, one core": in_order}
    fast, slow = {name: partial(way, batch_size) for name, way in ways.items()}, slow_peers(batch_size)
    for name, batches in (fast | slow).items():
        check_rows(batches(), Mapped().x, whole=name in fast)
    return race(fast, slow, lambda batch: len(batch["y"]), rounds)


def run():
    speeds = measure(BATCH, rounds=11)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / PyTorch per row", speeds["Stoker"] / speeds["PyTorch per row"], "×", least=80, aim=200),
        Figure("Stoker / hand loop", speeds["Stoker"] / speeds["hand loop (take)"], "×", least=1.5, aim=2.5),
    ]
