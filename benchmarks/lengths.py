"""Padding with `ByLength` and fill with `Packed` on the ragged workload, and the time to plan 10M sequences."""

from time import perf_counter

import numpy as np

import stoker
from benchmarks import ragged
from benchmarks.harness import Figure, require_each_once, timed

GROUPINGS = {"ByLength": stoker.ByLength("ids", max_tokens=32 * 1024), "Packed": stoker.Packed("ids", 1024, 32)}


def empty_share(data, batch_size):
    """In percent, counted from the batches."""
    cells, tokens, rows = 0, 0, []
    for batch in stoker.Loader(data.with_index(), batch_size, shuffle=True):
        cells, tokens = cells + batch["ids"].size, tokens + np.count_nonzero(batch["ids"])
        rows.append(batch["index"])
    require_each_once(rows, len(data))
    return 100 * (1 - tokens / cells)


def seconds_to_first_batch(lengths, grouping):
    offsets = np.append(0, np.cumsum(lengths))
    data = stoker.from_arrays({"ids": stoker.Ragged(np.zeros(offsets[-1], np.uint8), offsets)})
    began = perf_counter()
    with stoker.Loader(data, grouping, shuffle=True) as loader:
        next(iter(loader))
        return perf_counter() - began


def run():
    _, offsets, values = ragged.sequences()
    data = stoker.from_arrays({"ids": stoker.Ragged(values, offsets)})
    figures = [
        Figure("padding of random batches", empty_share(data, ragged.BATCH), "%"),
        Figure("padding with ByLength", empty_share(data, GROUPINGS["ByLength"]), "%", most=5, aim=1),
        Figure("fill with Packed", 100 - empty_share(data, GROUPINGS["Packed"]), "%", least=99, aim=99.9),
    ]
    many = ragged.lengths_of(10_000_000, np.random.default_rng(0))
    for name, grouping in GROUPINGS.items():

        def batches(grouping=grouping):
            return stoker.Loader(data, grouping, shuffle=True, output="torch")

        speed = np.median([timed(batches, lambda batch: batch["ids"].numel()) for _ in range(5)])
        seconds = np.median([seconds_to_first_batch(many, grouping) for _ in range(3)])
        figures += [
            Figure(f"{name}, planning included", speed, "tokens/s"),
            Figure(f"{name}, first batch of 10M sequences", seconds, "s", most=5),
        ]
    return figures
