"""What holds for all three databases."""

import gc
import itertools
import json
import os
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.sql import adbc, held, keys
from stoker.sources.sql import duckdb as stoker_duckdb
from stoker.testing import check_source
from tests.postgres import Server
from tests.support import decode_ratio, epoch_on_ranks, few_blocks, run_python

_schemas = itertools.count()


class InFile:
    def __init__(self, kind, folder):
        self.kind, self.path = kind, folder / f"data.{kind}"
        self.url = f"{kind}:///{self.path}"
        self.connect = sqlite3.connect if kind == "sqlite" else duckdb.connect

    def run(self, *statements):
        with closing(self.connect(self.path)) as connection:
            for statement in statements:
                connection.execute(statement)
            connection.commit()

    def rows(self, query):
        with closing(self.connect(self.path)) as connection:
            return connection.execute(query).fetchall()


class OnServer:
    kind = "postgresql"

    def __init__(self, server):
        self.server, self.schema = server, f"test{next(_schemas)}"
        self.url = f"{server.url()}?options=-csearch_path%3D{self.schema}"
        server.run(f"CREATE SCHEMA {self.schema}")

    def run(self, *statements):
        self.server.run(f"SET search_path = {self.schema}", *statements)


@pytest.fixture(scope="module")
def server():
    with Server() as started:
        yield started


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def db(request, tmp_path):
    if request.param == "postgresql":
        return OnServer(request.getfixturevalue("server"))
    return InFile(request.param, tmp_path)


def fill(db, count, key="PRIMARY KEY", step=3):
    """Row n has the id `step * n`."""
    integer = "INTEGER" if db.kind == "sqlite" else "BIGINT"
    numbers = {
        "sqlite": f"(WITH RECURSIVE r(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM r LIMIT {count}) SELECT n FROM r)",
        "duckdb": f"range({count}) AS r(n)",
        "postgresql": f"generate_series(0, {count - 1}) AS r(n)",
    }[db.kind]
    db.run(
        f"CREATE TABLE t (id {integer} {key}, x DOUBLE PRECISION, name TEXT)",
        f"INSERT INTO t SELECT n * {step}, n / 4.0, 'it''s ' || n FROM {numbers}",
    )
    rows = np.arange(count)
    return {"id": rows * step, "x": rows / 4, "name": [f"it's {n}" for n in range(count)]}


def picked(columns, order):
    return {n: [c[at] for at in order] if isinstance(c, list) else c[order] for n, c in columns.items()}


@pytest.fixture
def queries(monkeypatch):
    """Every query that is run, with its connection."""
    seen = []

    def spy(stream):
        return lambda self, sql, rows: seen.append((self, sql)) or stream(self, sql, rows)

    for kind in (adbc.AdbcConnection, stoker_duckdb._Connection):
        monkeypatch.setattr(kind, "stream", spy(kind.stream))
    return seen


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_table_keeps_the_contract(db, key):
    expected = fill(db, 1500, key)
    check_source(stoker.sql(db.url, "t"), expected)


@pytest.mark.parametrize("key", ["id", ["name", "x"], None])
def test_a_view_comes_in_the_order_of_its_key(db, key):
    expected = fill(db, 300)
    db.run("CREATE VIEW v AS SELECT * FROM t")
    order = np.arange(300) if key in ("id", None) else np.argsort(expected["name"])
    check_source(stoker.sql(db.url, "v", key=key), picked(expected, order))


def test_a_composite_primary_key_finds_every_row(db):
    expected = fill(db, 400)
    plain = "WITHOUT ROWID" if db.kind == "sqlite" else ""
    db.run(
        f"CREATE TABLE c (a TEXT, id BIGINT, PRIMARY KEY (a, id)) {plain}",
        "INSERT INTO c SELECT 'k,' || (id % 2), id FROM t ORDER BY 1, 2",
    )
    ids = np.concatenate([expected["id"][::2], expected["id"][1::2]])
    check_source(stoker.sql(db.url, "c"), {"a": ["k,0"] * 200 + ["k,1"] * 200, "id": ids})


@pytest.mark.parametrize("key", ["id", None])
def test_a_query_may_end_in_comments_and_hold_any_text(db, key):
    fill(db, 10)
    query = "WITH w AS (SELECT id FROM t) SELECT id, '?; %s -- $1' AS s FROM w WHERE id > 20 -- why\n; /* ; */"
    got = stoker.sql(db.url, query=query, key=key)[:]
    assert (got["id"].tolist(), got["s"]) == ([21, 24, 27], ["?; %s -- $1"] * 3)


def test_a_query_without_a_key_keeps_its_own_order(db):
    expected = fill(db, 3000)
    data = stoker.sql(db.url, query="SELECT id, name FROM t ORDER BY x DESC", columns="id")
    assert np.array_equal(data[:]["id"], expected["id"][::-1])


def test_a_query_without_a_key_must_be_small_and_repeatable(db, monkeypatch):
    fill(db, 3000)
    with pytest.raises(stoker.DataError, match=r"run twice.*key="):
        stoker.sql(db.url, query="SELECT id FROM t ORDER BY random()")
    for limit in ("MOST_BYTES", "MOST_ROWS"):
        monkeypatch.setattr(held, limit, 1000)
        with pytest.raises(stoker.DataError, match=r"keep in memory; pass key="):
            stoker.sql(db.url, query="SELECT id FROM t")


@pytest.mark.parametrize("key", ["id", "name"])
def test_a_key_with_repeats_or_nulls_is_refused(db, key):
    fill(db, 20, key="")
    db.run("INSERT INTO t SELECT * FROM t WHERE id = 9")
    with pytest.raises(stoker.DataError, match=f"key '{key}' .* more than once; pass key="):
        stoker.sql(db.url, "t", key=key)
    db.run("DELETE FROM t WHERE id = 9", "INSERT INTO t VALUES (NULL, 1, NULL)")
    with pytest.raises(stoker.DataError, match="has nulls; pass key="):
        stoker.sql(db.url, "t", key=key)


@pytest.mark.parametrize("key", [None, "name"])
def test_a_batch_of_any_rows_is_one_query(db, key, queries):
    # SQLite allows the fewest bound variables, and the others are slow to parse long lists of text.
    expected = fill(db, 70_000 if key is None or db.kind == "sqlite" else 5000)
    data = stoker.sql(db.url, "t", key=key, columns=["id", "x"]).select("id")
    ids = expected["id"] if key is None else expected["id"][np.argsort(expected["name"])]
    rows = np.random.default_rng(0).integers(0, len(ids), 50_000)
    queries.clear()
    assert np.array_equal(data[rows]["id"], ids[rows])
    [(_, sql)] = queries
    assert '"x" AS' not in sql


def test_threads_have_a_connection_each_and_an_epoch_reads_ranges_once(db, queries):
    expected = fill(db, 120_000)
    data = stoker.sql(db.url, "t", columns=["id", "name"])
    batches = np.random.default_rng(0).integers(0, len(data), (8, 50_000))
    queries.clear()
    with ThreadPoolExecutor(4) as threads:
        for rows, got in zip(batches, threads.map(data.select("id").__getitem__, batches), strict=True):
            assert np.array_equal(got["id"], expected["id"][rows])
    assert len({connection for connection, _ in queries}) <= 4
    for world_size in (1, 8):
        queries.clear()
        ids, stats = epoch_on_ranks(data, 1024, world_size, "id", shuffle=stoker.Shuffle("1MiB"))
        assert np.array_equal(np.sort(ids), expected["id"])
        assert decode_ratio(stats) <= 1.2
        assert len(queries) < 100 and max(len(sql) for _, sql in queries) < 10_000


@pytest.mark.parametrize(("key", "primary"), [(None, "PRIMARY KEY"), (None, ""), ("name", "")])
def test_added_rows_are_left_out_and_do_not_hide_a_deleted_one(db, key, primary):
    expected = fill(db, 200, primary)
    with stoker.sql(db.url, "t", key=key) as data:
        ids = data[:]["id"]
    db.run("INSERT INTO t VALUES (-1, 0, 'a'), (4, 0, 'it''s 1 more'), (5000, 0, 'z')")
    assert np.array_equal(np.sort(ids), expected["id"])
    assert np.array_equal(data[:]["id"], ids) and np.array_equal(data[::-7]["id"], ids[::-7])
    data.close()
    db.run("DELETE FROM t WHERE id = 3")
    for rows in (slice(None), [1, 50]):
        with pytest.raises(stoker.DataError, match="has vanished"):
            data[rows]
    with pytest.raises(stoker.DataError, match="has vanished"), few_blocks():
        list(stoker.Loader(data, 50, shuffle=True))


@pytest.mark.parametrize("gone", ["id < 30", "id = 597"])
def test_rows_without_a_key_are_never_shifted_by_a_vacuum(db, gone):
    expected = fill(db, 200, key="")
    data = stoker.sql(db.url, "t")
    data.close()
    db.run(f"DELETE FROM t WHERE {gone}")
    db.run("VACUUM FULL t" if db.kind == "postgresql" else "VACUUM")
    db.run("INSERT INTO t SELECT id + 1, 0, 'new' FROM t")
    for row in (20, 199):
        try:
            assert data[row]["id"] == expected["id"][row]
        except stoker.DataError as error:
            assert "open it again" in str(error)


def test_a_key_that_comes_to_repeat_is_an_error(db):
    fill(db, 20, key="")
    with stoker.sql(db.url, "t", key="id") as data:
        pass
    db.run("INSERT INTO t VALUES (3, 0, 'twin')")
    with pytest.raises(stoker.DataError, match="shares its key"):
        data[:]


@pytest.mark.parametrize("name", ["it's.a%s? $1 :a \\ é", 'x"; DROP TABLE t; --'])
def test_names_stay_names(db, name):
    fill(db, 1)
    quoted = '"' + name.replace('"', '""') + '"'
    db.run(f"CREATE TABLE {quoted} ({quoted} TEXT, c0 BIGINT)", f"INSERT INTO {quoted} VALUES ('b', 1), ('a', 2)")
    assert stoker.sql(db.url, name)[:][name] == ["b", "a"]
    assert stoker.sql(db.url, name, key=name, columns=["c0"])[:]["c0"].tolist() == [2, 1]
    assert len(stoker.sql(db.url, "t")) == 1


def test_a_query_that_writes_is_refused(db):
    fill(db, 5)
    for query in ("DELETE FROM t RETURNING id", "SELECT 1; DELETE FROM t", "DROP TABLE t"):
        with pytest.raises(ValueError, match=r"one (valid )?SELECT"):
            stoker.sql(db.url, query=query)
    assert len(stoker.sql(db.url, "t")) == 5


def test_nulls_leave_integers_whole(db):
    db.run(
        "CREATE TABLE t (n BIGINT, x DOUBLE PRECISION, s TEXT)",
        f"INSERT INTO t VALUES (NULL, NULL, NULL), ({2**62 + 1}, 0.5, '')",
    )
    for data in (stoker.sql(db.url, "t"), stoker.sql(db.url, query="SELECT * FROM t ORDER BY n NULLS FIRST")):
        with pytest.raises(stoker.DataError, match=r"'n' is null in row 0 .*fill_null"):
            data[:]
        got = data.fill_null({"n": -1, "x": -1})[:]
        assert (got["n"].tolist(), got["x"].tolist(), got["s"]) == ([-1, 2**62 + 1], [-1, 0.5], [None, ""])


def test_no_rows_and_extreme_keys(db):
    db.run("CREATE TABLE t (id BIGINT PRIMARY KEY, s TEXT)")
    for options in ({"table": "t"}, {"table": "t", "key": "s"}, {"query": "SELECT * FROM t"}):
        with stoker.sql(db.url, **options) as data:
            check_source(data, {"id": np.empty(0, np.int64), "s": []})
    ids = [-(2**63), -1, *range(10), 2**63 - 1]
    db.run(f"INSERT INTO t VALUES {', '.join(f'({number}, NULL)' for number in ids)}")
    check_source(stoker.sql(db.url, "t", key="id", columns="id"), {"id": ids})


def test_mistakes_name_the_choices(db):
    fill(db, 3)
    db.run("CREATE TABLE u (a BIGINT)")
    for options, message in [
        ({}, "'t'.*'u'.*choose one with table="),
        ({"table": "nope"}, "no table or view 'nope'; it has .*'t'"),
        ({"table": "SELECT * FROM t"}, "pass query="),
        ({"table": "t", "query": "SELECT 1"}, "pass one of them"),
        ({"table": "t", "columns": ["nme"]}, "did you mean 'name'"),
        ({"table": "t", "key": "nope"}, "no column 'nope'"),
        ({"table": "t", "columns": []}, "columns is empty"),
        ({"query": " ; "}, "query is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            stoker.sql(db.url, **options)


def test_a_changed_column_is_an_error(db):
    fill(db, 30)
    with stoker.sql(db.url, "t") as data:
        pass
    db.run("ALTER TABLE t DROP COLUMN x")
    with pytest.raises(stoker.DataError, match="opened again"):
        data[:]
    data.close()
    db.run("ALTER TABLE t ADD COLUMN x TEXT DEFAULT 'a'")
    with pytest.raises(stoker.DataError, match="open it again"):
        data[:]


def test_the_fingerprint_follows_the_data(db):
    fill(db, 50)

    def fingerprint():
        with stoker.sql(db.url, "t") as data:
            return view_of(data).fingerprint

    first = fingerprint()
    db.run("CREATE TABLE other (a BIGINT)")
    assert fingerprint() == first
    db.run("UPDATE t SET x = -x")
    assert fingerprint() != first


def test_a_fork_and_a_spawn_read_beside_the_parent(db, tmp_path):
    expected = fill(db, 2000)
    code = """
        import json, os, sys, pickle, stoker
        data = stoker.sql(sys.argv[1], "t")
        pickle.dump(data, open(sys.argv[2], "wb"))
        child = os.fork()
        sums = {int(data[::7]["id"].sum()) for _ in range(5)}
        if not child:
            data.close()
            sys.exit(sums != {int(sys.argv[3])})
        status = os.waitpid(child, 0)[1]
        # The parent's own connection must have outlived the child.
        from stoker.sources.sql import pool
        pool.PAUSES = (0,)
        print(json.dumps([status, *sums, int(data[::7]["id"].sum())]))
    """
    total = int(expected["id"][::7].sum())
    assert json.loads(run_python(code, db.url, tmp_path / "pickle", total)) == [0, total, total]
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[::7]['id'].sum())"
    assert int(run_python(code, tmp_path / "pickle")) == total


def test_dropping_a_dataset_frees_its_connections(db):
    fill(db, 100)
    stoker.sql(db.url, "t")[:]
    gc.collect()
    before = len(os.listdir("/dev/fd")), threading.active_count()
    data = stoker.sql(db.url, "t")
    data.close()
    data.close()
    assert len(os.listdir("/dev/fd")) == before[0]
    assert len(pickle.loads(pickle.dumps(data))[:]["id"]) == len(data[:]["id"]) == 100
    del data
    gc.collect()
    assert (len(os.listdir("/dev/fd")), threading.active_count()) == before


@pytest.mark.parametrize("seed", range(20))
def test_integer_keys_are_kept_exactly_however_they_arrive(seed):
    chance = np.random.default_rng(seed)
    count = int(chance.integers(1, 9000))
    gaps = (chance.random(count) < 10 ** -chance.uniform(0, 4)) * chance.integers(0, 2 ** chance.integers(1, 50), count)
    values = np.cumsum(gaps + 1) - 2**62
    kept = keys.IntegerKeys.of(np.split(values, np.sort(chance.integers(0, count, 5))))
    assert np.array_equal(kept.at(np.arange(count)), values)
    assert kept.digest == keys.IntegerKeys.of([values]).digest


def test_keys_take_a_few_bytes_a_row():
    rows = np.arange(1_000_000)
    assert keys.IntegerKeys.of([rows + 7]).digest == keys.IntegerKeys.consecutive(7, len(rows)).digest
    assert len(pickle.dumps(keys.IntegerKeys.of([rows + (rows > 500)]))) < 0.02 * len(rows)
    assert len(pickle.dumps(keys.IntegerKeys.of([rows * 10]))) < 2.1 * len(rows)
    names = np.array([f"'user-{number:09}'" for number in range(100_000)], object)
    assert len(pickle.dumps(keys.LiteralKeys([names]))) < 3 * len(names)
