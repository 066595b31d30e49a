"""Trains a small model under torchrun, and takes a batch from a loader of each kind in every step.

`train.py FOLDER [STEP]` goes on from the checkpoint in the folder. At that step it is killed, with no warning and
two steps after its last checkpoint.
"""

import os
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import stoker
from stoker import Loader, Packed, Shuffle

GLOBAL_BATCH, ROWS = 24, 600


def loaders(folder, world_size):
    table, blocks = stoker.open(folder / "table.parquet"), Shuffle("8KiB")
    small = table.take(slice(50)).map(lambda batch: batch | {"id": batch["id"] + ROWS})
    size = GLOBAL_BATCH // world_size
    return {
        "full": Loader(table, size, shuffle=True, output="torch"),
        "blocks": Loader(table, size, shuffle=blocks, output="torch"),
        "mix": Loader(stoker.mix([table, small], [4, 1], length=750), size, shuffle=blocks, output="torch"),
        "packed": Loader(table, Packed("tokens", 8, size // 2), shuffle=blocks, output="torch"),
    }


def everyones(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


def train_step(weights, batch):
    """The mean over the global batch, however unevenly the ranks share it."""
    loss = ((batch["x"].double() @ weights - batch["y"]) ** 2).sum()
    sums = torch.cat([torch.autograd.grad(loss, weights)[0], torch.tensor([loss.item(), len(batch["y"])])])
    dist.all_reduce(sums)
    with torch.no_grad():
        weights -= 0.05 * sums[:-2] / sums[-1]
    return (sums[-2] / sums[-1]).item()


def main(folder, last_step):
    warnings.simplefilter("ignore", stoker.StokerWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    checkpoint, feeds = folder / "checkpoint.pt", loaders(folder, dist.get_world_size())
    run = {
        "step": 0,
        "weights": torch.zeros(3, dtype=torch.float64),
        "losses": [],
        "seen": {name: [] for name in feeds},
    }
    if checkpoint.exists():
        run = torch.load(checkpoint)
        for name, loader in feeds.items():
            loader.load_state_dict(run["data"][name])
    for loader in feeds.values():
        loader.check_ranks()
    weights, loops = run["weights"].requires_grad_(), {name: iter(loader) for name, loader in feeds.items()}
    while batches := {name: batch for name, loop in loops.items() if (batch := next(loop, None)) is not None}:
        if "full" in batches:
            run["losses"].append(train_step(weights, batches["full"]))
        for ids in everyones({name: batch["id"].tolist() for name, batch in batches.items()}):
            for name, own in ids.items():
                run["seen"][name] += own
        run["step"] += 1
        if run["step"] == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 0 and run["step"] <= last_step - 2:
            torch.save(run | {"data": {name: loader.state_dict() for name, loader in feeds.items()}}, checkpoint)
    dist.destroy_process_group()


def write_table(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    x = np.random.default_rng(0).normal(size=(ROWS, 3))
    columns = {"id": range(ROWS), "x": pa.FixedSizeListArray.from_arrays(x.ravel(), 3), "y": x @ [1, -2, 3]}
    tokens = [[1] * (row % 7 + 1) for row in range(ROWS)]
    pq.write_table(pa.table(columns | {"tokens": tokens}), folder / "table.parquet", row_group_size=10)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1 << 30)
