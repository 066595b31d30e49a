"""1M rows of 74 float32 and 26 int64 columns in Parquet, in batches of 1,024."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stoker
from benchmarks.harness import Figure, made, race, require_each_once, speeds_as_figures, warm
from benchmarks.memory import compare

ROWS, GROUP, BATCH = 1_000_000, 50_000, 1024
FLOATS, INTEGERS = [f"f{at}" for at in range(74)], [f"i{at}" for at in range(26)]


def table(rows=ROWS, floats=FLOATS, integers=INTEGERS):
    """The first integer is the row's number, and the others are codes of 10 to 100,000 categories."""
    generator = np.random.default_rng(0)
    columns = {name: generator.random(rows, np.float32) for name in floats}
    columns |= {name: generator.integers(10 ** (1 + at % 5), size=rows) for at, name in enumerate(integers)}
    return pa.table(columns | {integers[0]: np.arange(rows)})


def file(group=GROUP):
    return made(f"wide-{group}.parquet", lambda path: pq.write_table(table(), path, row_group_size=group))


def as_columns(path):
    return stoker.Loader(stoker.open(path), BATCH, shuffle=True, output="torch")


def stacked(path):
    data = stoker.open(path).stack("dense", FLOATS).stack("sparse", INTEGERS, dtype="int64")
    return stoker.Loader(data, BATCH, shuffle=True, output="torch")


def by_hand(path):
    """Holds the whole table twice."""
    whole, order = pq.read_table(path), torch.randperm(ROWS)
    dense, sparse = (
        torch.from_numpy(np.stack([whole[n].to_numpy() for n in names], 1)) for names in (FLOATS, INTEGERS)
    )
    return ({"dense": dense[rows], "sparse": sparse[rows]} for rows in order.split(BATCH))


def scan(path):
    return [{"all": pq.read_table(path)}]


def rows_in(batch):
    return len(next(iter(batch.values())))


def check(batches, whole):
    ids = []
    for batch in batches:
        ids.append((batch["sparse"][:, 0] if "sparse" in batch else batch["i0"]).numpy().copy())
        if len(ids) % 100 == 1:
            last = batch["dense"][:, -1] if "dense" in batch else batch[FLOATS[-1]]
            assert np.array_equal(last, whole[FLOATS[-1]].to_numpy()[ids[-1]])
    require_each_once(ids, ROWS)


def more_columns():
    """100,000 rows under 100 columns and under 1,000, each of which is a tensor of the batch."""

    def write(copies, path):
        names = ([f"{name}_{copy}" for name in kind for copy in range(copies)] for kind in (FLOATS, INTEGERS))
        pq.write_table(table(100_000, *names), path, row_group_size=GROUP)

    narrow, wide = (made(f"wide-{100 * copies}-columns.parquet", partial(write, copies)) for copies in (1, 10))
    warm(narrow, wide)
    speeds = race({"narrow": partial(as_columns, narrow), "wide": partial(as_columns, wide)}, {}, rows_in, rounds=5)
    return Figure("time at ten times the columns", speeds["narrow"] / speeds["wide"], "×", most=15, aim=10)


def memory():
    def write(copies, path):
        rows = table(ROWS // 2)
        with pq.ParquetWriter(path, rows.schema) as writer:
            for _ in range(copies):
                writer.write_table(rows, row_group_size=2000)

    small, large = (made(f"wide-copies-{copies}.parquet", partial(write, copies)) for copies in (1, 10))
    return compare("memory", "stoker.open(path), stoker.Shuffle('64MiB')", small, large)


def run():
    groups, default = file(), file(None)
    warm(groups, default)
    contenders = {
        "Stoker, stacked": partial(stacked, groups),
        "Stoker, 100 tensors": partial(as_columns, groups),
        "Stoker, stacked, default row groups": partial(stacked, default),
        "by hand, all in memory": partial(by_hand, groups),
    }
    whole = table()
    for batches in contenders.values():
        check(batches(), whole)
    del whole
    limits = {
        "limit: read_table": partial(scan, groups),
        "limit: read_table, default row groups": partial(scan, default),
    }
    speeds = race(contenders | limits, {}, rows_in, rounds=7)

    def share(name, limit, least, aim):
        return Figure(f"{name} / read_table", 100 * speeds[name] / speeds[limit], "%", least=least, aim=aim)

    return [
        *speeds_as_figures(speeds),
        share("Stoker, stacked", "limit: read_table", 50, 90),
        share("Stoker, 100 tensors", "limit: read_table", 30, 60),
        share("Stoker, stacked, default row groups", "limit: read_table, default row groups", 35, 90),
        more_columns(),
        *memory(),
    ]
