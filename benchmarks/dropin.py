"""PyTorch datasets, unchanged, through the drop-in and through PyTorch's own DataLoader with the same arguments."""

import numpy as np
import torch
from torch.utils import data as td

from benchmarks.harness import Figure, race
from stoker.compat.torch import DataLoader


class Rows(td.Dataset):
    def __init__(self, count, shape, work=0):
        self.count, self.table, self.work = count, torch.rand(min(count, 64), *shape), work

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        sum(range(self.work))
        return self.table[row % 64], row


class Stream(td.IterableDataset):
    def __iter__(self):
        info = td.get_worker_info()
        for row in range(info.id, 30_000, info.num_workers) if info else range(30_000):
            yield np.full(64, row, np.float32), row


def workloads():
    tensors = td.TensorDataset(torch.rand(200_000, 64), torch.arange(200_000))
    yield "single rows", Rows(10_000, [64]), {"batch_size": 1}, 0.95
    for workers in (0, 2):
        shuffled = {"shuffle": True, "num_workers": workers}
        yield f"small rows, {workers} workers", Rows(40_000, [64]), {"batch_size": 32, **shuffled}, 0.95
        yield f"Python-bound rows, {workers} workers", Rows(4000, [64], 10_000), {"batch_size": 32, **shuffled}, 0.95
        yield f"a stream, {workers} workers", Stream(), {"batch_size": 64, "num_workers": workers}, 0.95
        large = Rows(2560, [3, 224, 224]), {"batch_size": 32, **shuffled}
        yield f"batches of 19 MB, {workers} workers", *large, 2 if workers else 0.95
    yield "TensorDataset, batches of 1,024", tensors, {"batch_size": 1024, "shuffle": True}, 20


def run():
    figures = []
    for name, dataset, options, least in workloads():

        def loader(kind, dataset=dataset, options=options):
            return kind(dataset, generator=torch.Generator().manual_seed(0), **options)

        for ours, theirs in zip(loader(DataLoader), loader(td.DataLoader), strict=True):
            assert all(map(torch.equal, ours, theirs)), name
        contenders = {"ours": lambda: loader(DataLoader), "theirs": lambda: loader(td.DataLoader)}
        # Reading a value from each page counts the cost of mapping a batch, which a training step would pay.
        speeds = race(contenders, {}, lambda batch: (batch[0].view(-1)[::1024].sum(), len(batch[1]))[1], rounds=7)
        figures += [Figure(f"{name}: PyTorch", speeds["theirs"], "rows/s")]
        figures += [
            Figure(f"{name}: ratio", speeds["ours"] / speeds["theirs"], "×", least=least, aim=3 if least == 2 else None)
        ]
    return figures
