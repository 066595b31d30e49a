"""Shuffled batches of 64 MB to a CUDA device, against copies of one pinned buffer."""

import numpy as np
import torch

import stoker
from benchmarks.harness import Figure, race, require_each_once, speeds_as_figures

ROWS, BATCH, ROW_BYTES, EPOCHS = 16_384, 256, 250_000, 4


def run():
    if not torch.cuda.is_available():
        print("  skipped: torch finds no CUDA device")
        return []
    data = {"x": np.ones((ROWS, ROW_BYTES), np.uint8), "y": np.arange(ROWS)}
    pinned = torch.ones(BATCH, ROW_BYTES, dtype=torch.uint8).pin_memory()

    def with_stoker(epochs=EPOCHS):
        yield from stoker.Loader(
            data, BATCH, shuffle=True, epochs=epochs, output="torch", device="cuda", prefetch="2GiB"
        )
        torch.cuda.synchronize()

    def bare():
        yield from ({"x": pinned.cuda(non_blocking=True)} for _ in range(EPOCHS * ROWS // BATCH))
        torch.cuda.synchronize()

    require_each_once([batch["y"].cpu().numpy() for batch in with_stoker(1)], ROWS)
    speeds = race({"Stoker": with_stoker, "bare pinned copies": bare}, {}, lambda batch: batch["x"].nbytes, rounds=5)
    share = 100 * speeds["Stoker"] / speeds["bare pinned copies"]
    return [*speeds_as_figures(speeds, "bytes/s"), Figure("Stoker / bare pinned copies", share, "%", least=80, aim=95)]
