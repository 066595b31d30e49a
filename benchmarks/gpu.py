"""Shuffled batches to a CUDA device: of 64 MB, of the rows and tokens workloads, and under a training step."""

import shutil
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np
import torch
from torch.utils.data import DataLoader

import stoker
from benchmarks import rows, tokens
from benchmarks.harness import Figure, check_rows, race, shuffled_rows, speeds_as_figures, warm
from benchmarks.step import STEPS, TURNS, in_turns

ROWS, BATCH, ROW_BYTES, EPOCHS = 16_384, 256, 250_000, 4


def finished(batches):
    """A copy counts once it has ended."""

    def epoch():
        yield from batches()
        torch.cuda.synchronize()

    return epoch


def moved(batches, move):
    for batch in batches():
        yield {name: move(part) for name, part in batch.items()} if type(batch) is dict else tuple(map(move, batch))


def pin_and_copy(tensor):
    return tensor.pin_memory().cuda(non_blocking=True)


def with_pytorch(data, batch_size, workers):
    loader = partial(DataLoader, data, batch_size, shuffle=True, num_workers=workers, pin_memory=True)
    return finished(partial(moved, loader, pin_and_copy))


def on_host(batches):
    return moved(batches, lambda tensor: tensor.cpu().numpy())


def large():
    x = np.random.default_rng(0).integers(0, 2**63, (ROWS, ROW_BYTES // 8)).view(np.uint8)
    pinned = torch.from_numpy(x[:BATCH]).pin_memory()
    data = {"x": x, "y": np.arange(ROWS)}
    loader = partial(stoker.Loader, data, BATCH, shuffle=True, output="torch", device="cuda")

    def bare():
        return ({"x": pinned.cuda(non_blocking=True)} for _ in range(EPOCHS * ROWS // BATCH))

    def by_hand():
        for some in shuffled_rows(ROWS, BATCH):
            out = torch.empty(pinned.shape, dtype=pinned.dtype, pin_memory=True)
            torch.index_select(torch.from_numpy(x), 0, torch.from_numpy(some), out=out)
            yield {"x": out.cuda(non_blocking=True)}

    check_rows(on_host(loader), x, whole=True)
    fast = {
        "Stoker": partial(loader, epochs=EPOCHS),
        "Stoker, prefetch=2GiB": partial(loader, epochs=EPOCHS, prefetch="2GiB"),
        "hand loop (index_select on every core)": by_hand,
        "limit: bare pinned copies": bare,
    }
    per_row = torch.utils.data.StackDataset(x=torch.from_numpy(x))
    # Each worker holds a few batches in shared memory.
    most = min(shutil.disk_usage("/dev/shm").free // (4 * pinned.nbytes), 8)
    slow = {f"PyTorch, {workers} workers": with_pytorch(per_row, BATCH, workers) for workers in (0, most)}
    speeds = race({name: finished(way) for name, way in fast.items()}, slow, lambda batch: batch["x"].nbytes, rounds=5)
    share = 100 * speeds["Stoker"] / speeds["limit: bare pinned copies"]
    return [*speeds_as_figures(speeds, "B/s"), Figure("Stoker / bare pinned copies", share, "%", least=80, aim=95)]


def small(workload, per_row, count, unit):
    fast = {
        "Stoker": partial(workload.with_stoker, device="cuda"),
        "Stoker, left on the host": workload.with_stoker,
        "hand loop, pinned": partial(moved, workload.by_hand, pin_and_copy),
        "hand loop, not pinned": partial(moved, workload.by_hand, torch.Tensor.cuda),
    }
    slow = {f"PyTorch, {workers} workers": with_pytorch(per_row, workload.BATCH, workers) for workers in (0, 8)}
    speeds = race({name: finished(way) for name, way in fast.items()}, slow, count, rounds=5)
    by_hand = max(speeds["hand loop, pinned"], speeds["hand loop, not pinned"])
    return [*speeds_as_figures(speeds, unit), Figure("Stoker / the better hand loop", speeds["Stoker"] / by_hand, "×")]


def of_rows():
    warm(*rows.files().values())
    check_rows(on_host(partial(rows.with_stoker, device="cuda")), rows.Mapped().x, whole=True)
    return small(rows, rows.Mapped(), lambda batch: len(batch["y"]), "rows/s")


def of_tokens():
    warm(tokens.file())
    for there, here in zip(tokens.with_stoker(device="cuda"), tokens.with_stoker(), strict=True):
        assert all(torch.equal(one.cpu(), other) for one, other in zip(there, here, strict=True))
    return small(tokens, tokens.Rows(), lambda batch: batch[0].numel(), "tokens/s")


def step():
    """Small layers, so the step waits for Python, which is where a loader's threads could slow it."""
    layers = [layer for _ in range(24) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds(batches):
        began = perf_counter()
        for batch in islice(batches, STEPS):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"] % 64).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return perf_counter() - began

    ready = list(moved(rows.by_hand, torch.Tensor.cuda))
    seconds(ready)
    with rows.with_stoker(device="cuda") as loader:
        alone, fed = in_turns(seconds, ready, loader)
    return [
        Figure("on batches already on the device", 1000 * alone / (TURNS * STEPS), "ms"),
        Figure("slowdown when fed by Stoker", 100 * (fed / alone - 1), "%", most=5, aim=1),
    ]


def run():
    if not torch.cuda.is_available():
        print("  skipped: torch finds no CUDA device")
        return
    for name, part in {"64 MB": large, "rows": of_rows, "tokens": of_tokens, "step": step}.items():
        for figure in part():
            figure.name = f"{name}: {figure.name}"
            yield figure
