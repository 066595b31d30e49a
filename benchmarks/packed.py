"""300k lists of 1 to 2,048 tokens in Parquet, packed into batches of 8 × 2,048, planning included."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import Figure, made, race, speeds_as_figures, warm

DOCUMENTS, SEQ_LEN = 300_000, 2048


def documents():
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(5.3, 0.9, DOCUMENTS).astype(np.int32).clip(1, SEQ_LEN)
    tokens = generator.integers(1, 50_000, lengths.sum(), np.int32)
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens)


def file():
    return made(
        "packed.parquet", lambda path: pq.write_table(pa.table({"ids": documents()}), path, row_group_size=10_000)
    )


def with_stoker():
    return stoker.Loader(stoker.open(file()), stoker.Packed("ids", SEQ_LEN, 8), shuffle=True, output="torch")


def run():
    warm(file())
    tokens = documents().values.to_numpy()
    sums = np.array([(int(batch["ids"].sum()), int(batch["ids"].count_nonzero())) for batch in with_stoker()])
    assert sums.sum(0).tolist() == [tokens.sum(dtype=np.int64), len(tokens)], "tokens were lost or repeated"
    contenders = {"Stoker": with_stoker, "limit: read_table": lambda: [pq.read_table(file())]}
    # Each delivers every token, so a whole pass counts for that many.
    counts = {dict: len(tokens) / len(sums), pa.Table: len(tokens)}
    speeds = race(contenders, {}, lambda batch: counts[type(batch)], rounds=7)
    ours, limit = speeds.values()
    return [
        *speeds_as_figures(speeds, "tokens/s"),
        Figure("Stoker / read_table", 100 * ours / limit, "%", least=35, aim=80),
    ]
