"""2M rows of 64 float32 and an int64 label in NPY files, fully shuffled in batches of 1,024."""

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import stoker
from benchmarks.harness import Figure, best_torch, check_rows, made, race, speeds_as_figures, warm, with_workers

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


def with_stoker():
    return stoker.Loader(stoker.open(files()), BATCH, shuffle=True, output="torch")


def by_hand():
    data, order = Mapped(), np.random.default_rng(0).permutation(ROWS)
    for start in range(0, ROWS, BATCH):
        rows = order[start : start + BATCH]
        yield {"x": torch.from_numpy(data.x.take(rows, axis=0)), "y": torch.from_numpy(data.y.take(rows))}


def in_order():
    data = Mapped()
    for start in range(0, ROWS, BATCH):
        yield {name: column.copy() for name, column in data[start : start + BATCH].items()}


def per_row(workers):
    return DataLoader(Mapped(), BATCH, shuffle=True, num_workers=workers)


def batch_sampler(workers):
    return DataLoader(
        Mapped(), None, sampler=BatchSampler(RandomSampler(range(ROWS)), BATCH, False), num_workers=workers
    )


def run():
    warm(*files().values())
    fast = {"Stoker": with_stoker, "hand loop (take)": by_hand, "limit: unshuffled copy, one core": in_order}
    slow = with_workers("PyTorch per row", per_row) | with_workers("PyTorch BatchSampler", batch_sampler)
    for name, batches in (fast | slow).items():
        check_rows(batches(), Mapped().x, whole=name in fast)
    speeds = race(fast, slow, lambda batch: len(batch["y"]))
    best_torch(speeds, "PyTorch per row")
    best_torch(speeds, "PyTorch BatchSampler")
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / PyTorch per row", speeds["Stoker"] / speeds["PyTorch per row"], "×", least=70),
        Figure("Stoker / hand loop", speeds["Stoker"] / speeds["hand loop (take)"], "×", least=1.2),
    ]
