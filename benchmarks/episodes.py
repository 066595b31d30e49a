"""Windows of 16 steps over 1M rows of Parquet, with a list of 16 floats in each, in batches of 256."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import Figure, made, race, speeds_as_figures, warm

ROWS, EPISODES, SIZE, BATCH = 1_000_000, 2000, 16, 256


def write(path):
    rng = np.random.default_rng(0)
    episode = np.sort(rng.integers(0, EPISODES, ROWS))
    state = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype="i4") * 16, rng.random(ROWS * 16, "f4"))
    pq.write_table(pa.table({"episode": episode, "step": np.arange(ROWS), "state": state}), path, row_group_size=50_000)


def windows(by):
    """The time includes `sliding` itself, which reads the column `by`."""
    data = stoker.open(made("episodes.parquet", write)).sliding(SIZE, by=by)
    return stoker.Loader(data, BATCH, shuffle=True, output="torch")


def run():
    warm(made("episodes.parquet", write))
    firsts = []
    for batch in windows("episode"):
        assert (batch["episode"] == batch["episode"][:, :1]).all() and (batch["step"].diff() == 1).all()
        firsts += batch["step"][:, 0].tolist()
    assert len(firsts) == len(set(firsts)) == ROWS - EPISODES * (SIZE - 1)
    fast = {"2,000 episodes": lambda: windows("episode"), "a single series": lambda: windows(None)}
    speeds = race(fast, {}, lambda batch: len(batch["step"]), rounds=5)
    cost = speeds["a single series"] / speeds["2,000 episodes"]
    return [*speeds_as_figures(speeds, "windows/s"), Figure("cost of a window in episodes", cost, "×", most=1.5)]
