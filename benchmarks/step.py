"""A training step of about 5 ms of small torch calls: fed by Stoker, and from batches already in memory."""

import statistics
from itertools import islice
from time import perf_counter

import torch

from benchmarks import rows
from benchmarks.harness import Figure, warm

# More than are prefetched, so that most are made while the loop runs.
STEPS, ROUNDS = 1900, 3


def step(batch, calls):
    state = batch["x"][:32]
    for _ in range(calls):
        state = torch.tanh(state) + 0.5


def seconds_a_step(batches, calls, steps=STEPS):
    began = perf_counter()
    for batch in islice(batches(), steps):
        step(batch, calls)
    return (perf_counter() - began) / steps


def run():
    warm(*rows.files().values())
    ready = list(islice(rows.by_hand(), STEPS))
    calls = round(500 * 0.005 / min(seconds_a_step(lambda: ready, 500, 50) for _ in range(3)))
    pairs = [(seconds_a_step(lambda: ready, calls), seconds_a_step(rows.with_stoker, calls)) for _ in range(ROUNDS)]
    alone, fed = (statistics.median(times) for times in zip(*pairs, strict=True))
    return [
        Figure("step on batches in memory", 1000 * alone, "ms"),
        Figure("step fed by Stoker", 1000 * fed, "ms"),
        Figure("slowdown", 100 * (fed / alone - 1), "%", most=5),
    ]
