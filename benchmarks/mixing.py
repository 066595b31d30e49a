"""Label entropy of 256-row batches from 100 sorted classes in 5,000 blocks.

Also draws docs/mixing.svg.
"""

import numpy as np

import stoker
from benchmarks.harness import Figure
from benchmarks.page import save

BLOCKS, BLOCK_ROWS, BLOCK_BYTES, CLASSES, BATCH = 5000, 256, 1 << 20, 100, 256
WINDOWS = [2, 4, 8, 16, 32, 64, 128, 250, 512, 1024]


class Sorted:
    block_starts, block_bytes = np.arange(BLOCKS) * BLOCK_ROWS, np.full(BLOCKS, BLOCK_BYTES)

    def __len__(self):
        return BLOCKS * BLOCK_ROWS

    def read(self, rows, columns):
        return {"label": rows * CLASSES // len(self)}


def entropy(batches):
    shares = np.array([np.bincount(labels, minlength=CLASSES) for labels in batches if len(labels) == BATCH]) / BATCH
    return -(shares * np.log(np.maximum(shares, 1e-9))).sum(axis=1).mean()


def with_stoker(window, ranks=1):
    options = {"shuffle": stoker.Shuffle(window * BLOCK_BYTES), "world_size": ranks}
    return entropy(b["label"] for rank in range(ranks) for b in stoker.Loader(Sorted(), BATCH, rank=rank, **options))


def random_blocks(window):
    """Blocks in a random order, and the rows of each `window` of them shuffled."""
    generator = np.random.default_rng(0)
    labels = np.repeat(generator.permutation(BLOCKS) * CLASSES // BLOCKS, BLOCK_ROWS)
    for start in range(0, len(labels), window * BLOCK_ROWS):
        generator.shuffle(labels[start : start + window * BLOCK_ROWS])
    return entropy(labels.reshape(-1, BATCH))


def draw(curves):
    from matplotlib.figure import Figure as Plot

    plot = Plot(figsize=(6.4, 3.4), layout="constrained")
    axes = plot.add_subplot(xscale="log", ylim=(0, 103), xlabel="memory in MiB, with blocks of 1 MiB")
    for name, values in curves.items():
        axes.plot(WINDOWS, values, marker="o", markersize=4, label=name)
    axes.set_xticks(WINDOWS, map(str, WINDOWS))
    axes.set_ylabel("label entropy, % of a true shuffle's")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save(plot, "mixing.svg")


def run():
    true = random_blocks(BLOCKS) / 100
    curves = {
        "Stoker": [with_stoker(window) / true for window in WINDOWS],
        "blocks in a random order": [random_blocks(window) / true for window in WINDOWS],
    }
    draw(curves)
    return [
        Figure("blocks in a random order, 250 a window", curves["blocks in a random order"][WINDOWS.index(250)], "%"),
        *(
            Figure(f"Stoker, 250 a window, {ranks} rank(s)", with_stoker(250, ranks) / true, "%", least=97, aim=99.5)
            for ranks in (1, 3, 8)
        ),
    ]
