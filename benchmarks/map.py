"""The files of `rows` with `x * 2` in a `map`, beside a hand loop that calls the same function."""

import sys
from functools import partial

import numpy as np
import torch

import stoker
from benchmarks import rows
from benchmarks.harness import Figure, check_rows, race, shuffled_rows, speeds_as_figures, warm

# The ratio that each batch size must reach, and its aim.
TARGETS = {32: (0.6, 1.2), 256: (1, 2), 1024: (1.2, 2.5)}


def doubled(batch):
    return {"x": batch["x"] * 2, "y": batch["y"]}


def with_stoker(batch_size=rows.BATCH, function=doubled, **settings):
    return stoker.Loader(stoker.open(rows.files()).map(function), batch_size, shuffle=True, output="torch", **settings)


def by_hand(batch_size):
    data = rows.Mapped()
    for numbers in shuffled_rows(rows.ROWS, batch_size):
        batch = doubled({"x": data.x.take(numbers, axis=0), "y": data.y.take(numbers)})
        yield {"x": torch.from_numpy(batch["x"]), "y": torch.from_numpy(batch["y"])}


def calls_a_batch(loader):
    """Count the Python functions that are entered, and the generators that are resumed, over an epoch."""
    calls = batches = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        for _ in loader:
            batches += 1
    finally:
        sys.setprofile(None)
    return calls / batches


def run():
    warm(*rows.files().values())
    expected = np.load(rows.files()["x"]) * 2
    for size, (least, aim) in TARGETS.items():
        ways = {"Stoker": partial(with_stoker, size), "hand loop": partial(by_hand, size)}
        for batches in ways.values():
            check_rows(batches(), expected, whole=True)
        speeds = race(ways, {}, lambda batch: len(batch["y"]), rounds=5 if size == 32 else 11)
        yield from speeds_as_figures({f"batches of {size:,}: {name}": speed for name, speed in speeds.items()})
        ratio = speeds["Stoker"] / speeds["hand loop"]
        yield Figure(f"batches of {size:,}: Stoker / hand loop", ratio, "×", least=least, aim=aim)
    identity = with_stoker(32, lambda batch: batch, workers=0)
    yield Figure("Python calls a batch, with an identity map", calls_a_batch(identity), "", most=25, aim=10)
    yield Figure("Python calls a batch, with no map", calls_a_batch(rows.with_stoker(32, workers=0)), "")
