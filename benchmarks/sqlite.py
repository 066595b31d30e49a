"""500k rows of 16 reals in a SQLite table, shuffled in batches of 1,024 with a window of 16 MiB."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import adbc_driver_sqlite.dbapi
import numpy as np
import torch
from torch.utils.data import DataLoader

import stoker
from benchmarks.harness import (
    Figure,
    empty_cache,
    made,
    race,
    require_each_once,
    shuffled_rows,
    speeds_as_figures,
    warm,
    with_workers,
)

ROWS, BATCH, RANGE = 500_000, 1024, 16_384
FEATURES = [f"x{number}" for number in range(16)]


def values():
    return np.random.default_rng(0).random((ROWS, len(FEATURES)))


def write(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE t (id INTEGER PRIMARY KEY, {', '.join(f'{x} REAL' for x in FEATURES)})")
        rows = ((number, *row) for number, row in enumerate(values().tolist()))
        connection.executemany(f"INSERT INTO t VALUES (?{', ?' * len(FEATURES)})", rows)


def file():
    return made("table.sqlite", write)


def shuffled(dataset, **settings):
    return stoker.Loader(dataset, BATCH, shuffle=stoker.Shuffle("16MiB"), output="torch", **settings)


def with_stoker(**settings):
    return shuffled(stoker.open(file()), **settings)


def first_time():
    with empty_cache():
        return with_stoker()


def shuffled_keys():
    return (rows.tolist() for rows in shuffled_rows(ROWS, BATCH))


def as_batch(rows):
    table = torch.from_numpy(np.array(rows))
    return {"id": table[:, 0].long(), "x": table[:, 1:]}


def in_loop():
    with closing(sqlite3.connect(file())) as connection:
        for keys in shuffled_keys():
            query = f"SELECT * FROM t WHERE id IN ({','.join('?' * len(keys))})"
            yield as_batch(connection.execute(query, keys).fetchall())


def ranges(connect, options):
    """The driver alone: each of two threads reads half of the table in order, as Arrow."""

    def read(starts):
        with connect() as connection, connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**options)
            queries = (f"SELECT * FROM t WHERE id >= {start} AND id < {start + RANGE}" for start in starts)
            return [cursor.execute(query).fetch_arrow_table() for query in queries]

    with ThreadPoolExecutor(2) as threads:
        for tables in threads.map(read, np.array_split(np.arange(0, ROWS, RANGE), 2)):
            yield from tables


def limit():
    options = {"adbc.sqlite.query.batch_rows": str(RANGE)}
    return ranges(lambda: adbc_driver_sqlite.dbapi.connect(str(file()), autocommit=True), options)


class PerRow:
    connection = None

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.connection = self.connection or sqlite3.connect(file())
        found = self.connection.execute("SELECT * FROM t WHERE id = ?", (row,)).fetchone()
        return {"id": found[0], "x": np.array(found[1:])}


def check(batches, whole):
    expected, ids = values(), []
    for batch in batches:
        ids.append(np.array(batch["id"]))
        joined = isinstance(batch, dict) and "x" in batch
        got = batch["x"] if joined else np.stack([np.asarray(batch[name]) for name in FEATURES], 1)
        assert np.array_equal(got, expected[ids[-1]])
        if not whole:
            return
    require_each_once(ids, ROWS)


def run():
    warm(file())
    fast = {"Stoker": with_stoker, "Stoker, with the scan of types": first_time, "limit: ADBC ranges, 2 threads": limit}
    slow = {"hand loop (one IN query a batch)": in_loop} | with_workers(
        "PyTorch per row", lambda workers: DataLoader(PerRow(), BATCH, shuffle=True, num_workers=workers)
    )
    for name, batches in (fast | slow).items():
        check(batches(), whole=name in fast)
    speeds = race(fast, slow, lambda batch: len(batch["id"]))
    ours, first = speeds["Stoker"], speeds["Stoker, with the scan of types"]
    by_hand = speeds["hand loop (one IN query a batch)"]
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / hand loop", ours / by_hand, "×", least=4.5),
        Figure("the same, with the scan", first / by_hand, "×", least=4),
        Figure("Stoker / limit", 100 * ours / speeds["limit: ADBC ranges, 2 threads"], "%", aim=90),
    ]
