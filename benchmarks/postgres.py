"""The table of the sqlite workload in a PostgreSQL server on loopback, which shares the machine's cores."""

import numpy as np
import pyarrow as pa
import torch

import stoker
from benchmarks.harness import Figure, race, speeds_as_figures
from benchmarks.sqlite import FEATURES, ROWS, check, ranges, shuffled, shuffled_keys, values
from tests.postgres import Server


def fill(server):
    table = pa.table({"id": np.arange(ROWS), **dict(zip(FEATURES, values().T, strict=True))})
    with server.connect() as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("t", table)
    server.run("ALTER TABLE t ADD PRIMARY KEY (id)", "VACUUM ANALYZE t", "CHECKPOINT")


def any_loop(server):
    """With ADBC and the keys written into the query, so that rows come as Arrow and never as Python's objects."""
    with server.connect() as connection, connection.cursor() as cursor:
        for keys in shuffled_keys():
            cursor.execute(f"SELECT * FROM t WHERE id = ANY ('{{{','.join(map(str, keys))}}}'::bigint[])")
            ids, *features = (column.to_numpy() for column in cursor.fetch_arrow_table().columns)
            yield {"id": torch.tensor(ids), "x": torch.from_numpy(np.stack(features, 1))}


def run():
    with Server() as server:
        fill(server)
        fast = {
            "Stoker": lambda: shuffled(stoker.sql(server.url(), "t")),
            "limit: ADBC ranges, 2 threads": lambda: ranges(server.connect, {}),
        }
        slow = {"hand loop (one = ANY query a batch)": lambda: any_loop(server)}
        for name, batches in (fast | slow).items():
            check(batches(), whole=name in fast)
        speeds = race(fast, slow, lambda batch: len(batch["id"]))
    ours = speeds["Stoker"]
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / hand loop", ours / speeds["hand loop (one = ANY query a batch)"], "×", least=3),
        Figure("Stoker / limit", 100 * ours / speeds["limit: ADBC ranges, 2 threads"], "%"),
    ]
