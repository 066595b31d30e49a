"""1M rows of 20 Parquet string columns, with 10 to 10,000 distinct values each, through `encode`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import stoker
from benchmarks.harness import Figure, made, race, require_each_once, speeds_as_figures, warm

ROWS, BATCH = 1_000_000, 1024
VALUES = {f"c{at}": [f"value {at}-{code}" for code in range(10 ** (1 + at % 4))] for at in range(20)}


def codes():
    generator = np.random.default_rng(0)
    return {name: generator.integers(len(values), size=ROWS) for name, values in VALUES.items()}


def write(path):
    columns = {name: pa.array(VALUES[name]).take(own) for name, own in codes().items()}
    pq.write_table(pa.table(columns | {"id": np.arange(ROWS)}), path, row_group_size=50_000)


def file():
    return made("categories.parquet", write)


def with_stoker():
    data = stoker.open(file())
    for name, values in VALUES.items():
        data = data.encode(name, values)
    return stoker.Loader(data, BATCH, shuffle=True, output="torch")


def by_hand():
    table = pq.read_table(file())
    columns = [pc.index_in(table[name], pa.array(values)).to_numpy() for name, values in VALUES.items()]
    matrix = torch.from_numpy(np.stack([*columns, table["id"].to_numpy()], 1))
    for rows in torch.randperm(ROWS).split(BATCH):
        yield dict(zip([*VALUES, "id"], matrix[rows].unbind(1), strict=True))


def run():
    warm(file())
    contenders, right = {"Stoker": with_stoker, "pyarrow's read, index_in and a gather": by_hand}, codes()
    for batches in contenders.values():
        ids = []
        for batch in batches():
            ids.append(batch["id"].numpy().copy())
            assert all(np.array_equal(batch[name], own[ids[-1]]) for name, own in right.items())
        require_each_once(ids, ROWS)
    speeds = race(contenders, {}, lambda batch: len(batch["id"]), rounds=7)
    ours, theirs = speeds.values()
    return [*speeds_as_figures(speeds), Figure("Stoker / pyarrow by hand", ours / theirs, "×", least=1, aim=3)]
