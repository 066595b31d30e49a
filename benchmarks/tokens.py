"""300M uint16 tokens, shuffled, as int64 inputs and targets of 32 × 1,024."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import DataLoader

import stoker
from benchmarks import peers
from benchmarks.harness import CPUS, Figure, made, race, shuffled_rows, speeds_as_figures, warm, with_workers

TOKENS, BATCH, LENGTH = 300_000_000, 32, 1024
ROWS = (TOKENS - 1) // LENGTH


def file():
    return made("tokens.bin", lambda path: np.random.default_rng(0).integers(0, 50257, TOKENS, np.uint16).tofile(path))


def mapped():
    return np.memmap(file(), np.uint16, "r")


def with_stoker(**settings):
    data = stoker.tokens(file(), LENGTH, dtype="uint16")
    return stoker.Loader(data, BATCH, shuffle=True, output="torch", **settings).tuples()


def with_reader():
    with stoker.TokenReader(
        file(), BATCH, LENGTH, dtype="uint16", shuffle=True, output="torch", drop_last=False
    ) as reader:
        for _ in range(len(reader)):
            yield reader.next_batch()


def fetcher():
    table = np.lib.stride_tricks.sliding_window_view(np.asarray(mapped()), LENGTH + 1)[::LENGTH]

    def fetch(rows):
        both = table[rows]
        return torch.from_numpy(both[:, :-1].astype(np.int64)), torch.from_numpy(both[:, 1:].astype(np.int64))

    return fetch


def by_hand():
    return map(fetcher(), shuffled_rows(ROWS, BATCH))


def filling():
    """An epoch's bytes, written over and over to 28 MiB for each core. Nothing is read."""

    def fill(count):
        memory = np.zeros(28 << 20, np.uint8)
        for _ in range(count):
            memory.fill(1)

    with ThreadPoolExecutor(CPUS) as threads:
        list(threads.map(fill, [16 * ROWS * LENGTH // (CPUS * 28 << 20)] * CPUS))
    yield [torch.empty(ROWS, LENGTH, device="meta")]


def like_nanogpt():
    """A new map for each batch, random starts, and a tensor for each row."""
    path = file()
    while True:
        tokens = np.memmap(path, np.uint16, "r")
        starts = torch.randint(TOKENS - LENGTH, (BATCH,))
        yield tuple(
            torch.stack([torch.from_numpy(tokens[at + shift : at + shift + LENGTH].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        )


class Rows:
    def __init__(self):
        self.tokens = np.asarray(mapped())

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        both = torch.from_numpy(self.tokens[row * LENGTH : (row + 1) * LENGTH + 1].astype(np.int64))
        return both[:-1], both[1:]


def run():
    warm(file())
    fast = {"Stoker": with_stoker, "TokenReader": with_reader, "hand loop (strided view)": by_hand}
    slow = {"nanoGPT's way": like_nanogpt} | with_workers(
        "PyTorch per row", lambda workers: DataLoader(Rows(), BATCH, shuffle=True, num_workers=workers)
    )
    slow |= peers.loaders(fetcher, ROWS, BATCH)
    row_sums = np.sort(mapped()[: ROWS * LENGTH].reshape(ROWS, LENGTH).sum(axis=1, dtype=np.int64))
    for batches in fast.values():
        assert np.array_equal(
            np.sort(np.concatenate([inputs.numpy().sum(axis=1) for inputs, _ in batches()])), row_sums
        )
    for batches in (fast | slow).values():
        inputs, targets = next(iter(batches()))
        assert inputs.shape == (BATCH, LENGTH) and torch.equal(inputs[:, 1:], targets[:, :-1])
    speeds = race(fast | {"limit: filling memory on every core": filling}, slow, lambda batch: batch[0].numel())
    figures = speeds_as_figures(speeds, "tokens/s")
    for name in ("Stoker", "TokenReader"):
        figures += [
            Figure(f"{name} / nanoGPT's way", speeds[name] / speeds["nanoGPT's way"], "×", least=40, aim=60),
            Figure(f"{name} / hand loop", speeds[name] / speeds["hand loop (strided view)"], "×", least=1, aim=2),
        ]
    return figures
