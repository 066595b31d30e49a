"""A training step of about 5 ms of small torch calls: fed by Stoker, and from batches already in memory.

A machine's speed drifts by more than the difference, so the two take short turns. The loader is paused between its own.
"""

from functools import partial
from itertools import islice
from time import perf_counter

import torch

from benchmarks import map as mapped
from benchmarks import rows
from benchmarks.harness import Figure, warm

# A whole epoch, so the first batch and the filling of the prefetch count too.
TURNS, STEPS = 39, 50


def seconds(batches, calls):
    began = perf_counter()
    for batch in islice(batches, STEPS):
        state = batch["x"][:32]
        for _ in range(calls):
            state = torch.tanh(state) + 0.5
    return perf_counter() - began


def in_turns(seconds, ready, loader):
    """The seconds of an epoch's steps on batches that are ready, and on the loader's."""
    held, loaded, alone, fed = iter(ready), iter(loader), 0, 0
    for _ in range(TURNS):
        alone += seconds(held)
        loader.resume()
        fed += seconds(loaded)
        began = perf_counter()
        loader.pause()
        fed += perf_counter() - began
    return alone, fed


def run():
    warm(*rows.files().values())
    ready = list(islice(rows.by_hand(), TURNS * STEPS))
    calls = round(500 * 0.005 * STEPS / min(seconds(ready, 500) for _ in range(15)))
    for name, make, least in (("plain", rows.with_stoker, 96), ("with the map", mapped.with_stoker, 95)):
        epochs = []
        for _ in range(2):
            with make() as loader:
                epochs.append(in_turns(partial(seconds, calls=calls), ready, loader))
        alone, fed = map(sum, zip(*epochs, strict=True))
        yield Figure(f"{name}: step on batches in memory", 1000 * alone / (2 * TURNS * STEPS), "ms")
        yield Figure(f"{name}: speed when fed by Stoker", 100 * alone / fed, "%", least=least, aim=99)
