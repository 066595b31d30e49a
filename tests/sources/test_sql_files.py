"""SQLite and DuckDB: their types, and their files."""

import os
import pkgutil
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from decimal import Decimal

import duckdb
import numpy as np
import pytest

import stoker
from stoker.sources.sql import sqlite_types
from stoker.testing import check_source
from tests.support import corpus, run_python


def make(path, *statements, rows=()):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            connection.execute(statement)
        if rows:
            connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return path


def as_python(data):
    """Rows as sqlite3 gives them."""
    blank = -987_654_321
    got = data.fill_null({name: blank for name, field in data.schema.items() if field.dtype.kind == "i"})[:]
    columns = (column if isinstance(column, list) else column.tolist() for column in got.values())
    return [tuple(None if v == blank or v != v else v for v in row) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("name", ["Chinook_Sqlite.sqlite", "some-empty-tiles.mbtiles"])
def test_public_files_give_what_sqlite3_gives(name):
    path = corpus(f"sqlite/{name}")
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as connection:
        for table, kind in connection.execute("SELECT name, type FROM sqlite_master WHERE type != 'index'").fetchall():
            expected = connection.execute(f"SELECT * FROM {table} {'ORDER BY rowid' * (kind == 'table')}").fetchall()
            assert as_python(stoker.open(path, table=table)) == expected, table


@pytest.mark.parametrize(
    ("declared", "early", "late", "dtype"),
    [
        ("", None, 1.5, "float64"),
        ("", None, "a", "object"),
        ("", None, b"\xff", "object"),
        ("", None, 2**62 + 1, "int64"),
        ("INTEGER", 1, 2.5, "float64"),
        ("NUMERIC", 2.5, 1, "float64"),
        ("", 2**53 + 1, 0.5, "object"),
        ("", 0.5, -(2**63), "object"),
        ("REAL", 0.1 + 0.2, "?", "object"),
        ("INTEGER", 7, "n/a", "object"),
        ("TEXT", "a\0b", b"\xff", "object"),
        ("REAL", None, None, "float64"),
        ("INTEGER", None, None, "int64"),
        ("", None, None, "object"),
    ],
)
def test_a_column_has_one_type_wherever_its_odd_values_lie(tmp_path, declared, early, late, dtype):
    rows = [(early,)] * 3000 + [(late,)] * 5
    path = make(tmp_path / "a.db", f"CREATE TABLE t (v {declared})", rows=rows)
    make(path, "CREATE VIEW w AS SELECT v FROM t")
    for data in (stoker.open(path), stoker.open(path, table="w")):
        assert data.schema["v"].dtype == dtype
        assert as_python(data) == rows
        assert as_python(data.take([0, 1])) == rows[:2] and as_python(data.take([3004])) == rows[-1:]


def test_an_odd_value_is_found_in_any_part_of_a_large_table(tmp_path):
    rows = [(number * 10**6, "x" if number == 999 else 0.5) for number in range(1000)]
    assert (
        as_python(stoker.open(make(tmp_path / "a.db", "CREATE TABLE t (id INTEGER PRIMARY KEY, v REAL)", rows=rows)))[
            -2:
        ]
        == rows[-2:]
    )


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_values_and_keys_reads_as_stored(tmp_path, seed):
    chance = random.Random(seed)
    makers = [
        lambda: chance.randint(-(2**63), 2**63 - 1) >> chance.choice([0, 20, 50]),
        lambda: chance.random() * 10 ** chance.randint(-300, 300),
        lambda: "".join(chance.choices("aA'\"\0,)é\n", k=chance.randint(0, 6))),
        lambda: chance.randbytes(chance.randint(0, 4)),
        lambda: None,
    ]
    kinds = [chance.sample(makers[:4], chance.randint(1, 4)), *(chance.sample(makers, 2) for _ in range(3))]
    rows = {row[0]: row for row in ([chance.choice(some)() for some in kinds] for _ in range(600))}
    path = make(tmp_path / "a.db", "CREATE TABLE t (k PRIMARY KEY, a, b, c) WITHOUT ROWID", rows=list(rows.values()))
    with closing(sqlite3.connect(path)) as connection:
        expected = connection.execute("SELECT * FROM t ORDER BY k").fetchall()
    data, some = stoker.open(path), chance.choices(range(len(rows)), k=200)
    assert as_python(data) == expected
    assert as_python(data.take(some)) == [expected[row] for row in some]


def test_unusual_tables_are_read(tmp_path):
    wide = ", ".join(f"c{number} DEFAULT {number}" for number in range(1500))
    path = make(
        tmp_path / "odd #1 100%?.db",
        "PRAGMA encoding = 'UTF-16le'",
        "CREATE TABLE shadows (rowid TEXT, _rowid_ TEXT, twice AS (rowid || rowid))",
        "INSERT INTO shadows VALUES ('é', 'b'), ('a', 'b')",
        "CREATE VIRTUAL TABLE search USING fts5(body)",
        "INSERT INTO search VALUES ('one'), ('two')",
        f"CREATE TABLE wide ({wide})",
        "INSERT INTO wide DEFAULT VALUES",
    )
    assert as_python(stoker.sql(f"sqlite:///{path}", "SHADOWS")) == [("é", "b", "éé"), ("a", "b", "aa")]
    assert as_python(stoker.open(path, table="search")) == [("one",), ("two",)]
    assert as_python(stoker.open(path, table="wide")) == [tuple(range(1500))]


def test_text_that_is_not_utf8_names_its_column(tmp_path):
    path = make(tmp_path / "a.db", "CREATE TABLE t (s TEXT)", "INSERT INTO t VALUES (CAST(x'ff' AS TEXT))")
    with pytest.raises(stoker.DataError, match=r"column 's' of .*a\.db.*CAST"):
        stoker.open(path)[:]


def test_an_idle_wal_database_gets_no_new_files_and_later_writes_are_seen(tmp_path):
    path = make(
        tmp_path / "a.db",
        "PRAGMA journal_mode = WAL",
        "CREATE TABLE t (id INTEGER PRIMARY KEY)",
        rows=[(n,) for n in range(100)],
    )
    data = stoker.open(path)
    assert len(data[:]["id"]) == 100 and os.listdir(tmp_path) == ["a.db"]
    make(path, "DELETE FROM t WHERE id = 5")
    with pytest.raises(stoker.DataError, match="vanished"):
        data[:]
    assert os.listdir(tmp_path) == ["a.db"]


def test_rows_that_are_only_in_the_log_are_read(tmp_path):
    path = make(tmp_path / "a.db", "PRAGMA journal_mode = WAL", "CREATE TABLE t (id INTEGER PRIMARY KEY)")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("INSERT INTO t VALUES (1), (2)")
        data = stoker.open(tmp_path / "a.db*")
        writer.execute("INSERT INTO t VALUES (3)")
        assert data[:]["id"].tolist() == [1, 2] and len(stoker.open(path)) == 3
        writer.execute("DELETE FROM t WHERE id = 1")
        with pytest.raises(stoker.DataError, match="vanished"):
            data[:]
        assert writer.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    make(path, "INSERT INTO t VALUES (1)")
    assert data[:]["id"].tolist() == [1, 2]


def test_a_fork_beside_running_queries_reads_or_says_to_spawn(tmp_path):
    path = make(tmp_path / "a.db", "CREATE TABLE t (s TEXT)", rows=[("x",)] * 3000)
    code = """
        import os, signal, sys, threading, stoker
        data, done = stoker.open(sys.argv[1]), threading.Event()
        def read():
            while not done.is_set():
                data[::3]
        for _ in range(3):
            threading.Thread(target=read).start()
        statuses = set()
        for _ in range(15):
            if not (child := os.fork()):
                signal.alarm(20)
                try:
                    os._exit(data[5]["s"] != "x")
                except ConnectionError as error:
                    os._exit("spawn" not in str(error))
            statuses.add(os.waitpid(child, 0)[1])
        done.set()
        print(statuses)
    """
    assert run_python(code, path).strip() == "{0}"


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_reads_are_right_while_another_process_appends(tmp_path, mode):
    rows = [(number * 2, number / 2) for number in range(5000)]
    schema = "CREATE TABLE t (id INTEGER PRIMARY KEY, x REAL)"
    data = stoker.open(make(tmp_path / "a.db", f"PRAGMA journal_mode = {mode}", schema, rows=rows))
    code = (
        "import sqlite3, sys, time\nfor n in range(100):\n c = sqlite3.connect(sys.argv[1], timeout=60)\n"
        " c.execute('INSERT INTO t VALUES (?, 0)', [n * 50 + 1]); c.commit(); c.close(); time.sleep(0.002)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "a.db"]) as writer:
        while writer.poll() is None:
            assert as_python(data) == rows
    assert writer.returncode == 0


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_bad_files_are_named_and_none_is_made(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    with pytest.raises(FileNotFoundError, match="check the path"):
        stoker.sql(f"{kind}:///{path}", "t")
    assert not os.listdir(tmp_path)
    path.write_bytes(b"not a database " * 2000)
    with pytest.raises(stoker.DataError, match=rf"a\.{kind} cannot be read.*damaged"):
        stoker.open(path)


def test_a_damaged_or_replaced_file_is_an_error(tmp_path):
    path = make(tmp_path / "a.db", "CREATE TABLE t (s TEXT)", rows=[("x" * 100,)] * 5000)
    with stoker.open(path) as data, open(path, "r+b") as stream:
        stream.seek(40 * 4096)
        stream.write(b"\xff" * 4096)
    with pytest.raises(stoker.DataError, match=r"a\.db cannot be read.*damaged"):
        data[:]
    with pytest.raises(stoker.DataError, match="damaged"):
        stoker.open(path)
    os.replace(make(tmp_path / "b.db", "CREATE TABLE t (s TEXT)"), path)
    with pytest.raises(stoker.DataError, match="replaced"):
        list(stoker.Loader(data, 10))


def test_many_files_need_few_descriptors(tmp_path):
    first = make(tmp_path / "0.db", "CREATE TABLE t (n INTEGER)", "CREATE VIEW v AS SELECT 1", rows=[(1,), (2,)])
    for number in range(1, 150):
        shutil.copy(first, tmp_path / f"{number}.db")
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        print(sum(batch["n"].sum() for batch in stoker.Loader(stoker.open(sys.argv[1]), 64, shuffle=True)))
    """
    assert int(run_python(code, tmp_path)) == 450


def test_a_missing_driver_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite", None)
    with pytest.raises(ModuleNotFoundError, match=r"stoker\[sql\].*pip install adbc-driver-sqlite"):
        stoker.open(make(tmp_path / "a.db", "CREATE TABLE t (n)"))


def test_duckdb_types(tmp_path):
    uuid = "00000000-0000-0000-0000-000000000001"
    columns = {
        "1::UTINYINT": np.array([1], np.uint8),
        "true": [True],
        "[1, 2]::FLOAT[2]": np.array([[1, 2]], np.float32),
        "[1, 2, 3]::INTEGER[]": stoker.Ragged(np.array([1, 2, 3], np.int32), [0, 3]),
        "1.25::DECIMAL(4, 2)": [Decimal("1.25")],
        f"{2**127 - 1}::HUGEINT": [2**127 - 1],
        f"'{uuid}'::UUID": [uuid],
        "'b'::ENUM('a', 'b')": ["b"],
        "{'a': 1}": [{"a": 1}],
        "'\\xFF'::BLOB": [b"\xff"],
        "'101'::BIT": ["101"],
        "TIMESTAMPTZ '2020-01-01 02:00:00+02'": np.array(["2020-01-01"], "M8[us]"),
        "'infinity'::DATE": np.array(["NaT"], "M8[D]"),
        "INTERVAL 1 DAY": np.array([86_400 * 10**6], "m8[us]"),
    }
    with duckdb.connect(tmp_path / "it's.db") as connection:
        values = ", ".join(f"{value} AS c{at}" for at, value in enumerate(columns))
        connection.execute(f"CREATE SCHEMA other; CREATE TABLE other.t AS SELECT {values}")
    expected = {f"c{at}": column for at, column in enumerate(columns.values())}
    check_source(stoker.open(tmp_path / "it's.db"), expected)
    for key in ("c4", "c6", "c7", "c9", "c11"):
        assert stoker.open(tmp_path / "it's.db", table="other.t", key=key)[0]["c0"] == 1
    assert os.listdir(tmp_path) == ["it's.db"]


def test_duckdb_fetches_no_extension_and_reads_beside_the_users_connection(tmp_path):
    with duckdb.connect(tmp_path / "a.duckdb") as connection:
        connection.execute("CREATE TABLE t AS SELECT 1 AS n; CREATE VIEW v AS SELECT * FROM a.main.t")
    with stoker.open(tmp_path / "a.duckdb", table="v") as data:
        assert data[0]["n"] == 1
    settings = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    with duckdb.connect(tmp_path / "a.duckdb", read_only=True):
        assert stoker.open(tmp_path / "a.duckdb", query=settings)[:]["value"] == ["false", "false"]


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """Each scan of a table's types, with files of any size remembered."""
    made, real = [], sqlite_types.kinds_in
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("stoker.sources.sql.sqlite._LEAST_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(sqlite_types, "kinds_in", lambda *arguments: (made.append(1), real(*arguments))[1])
    return made


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_types_are_scanned_once_until_the_file_changes(tmp_path, scans, journal):
    path = make(tmp_path / "a.db", f"PRAGMA journal_mode = {journal}", "CREATE TABLE t (a, b)", rows=[(1, 2.5), (3, 4)])
    for _ in range(2):
        with stoker.open(path) as data:
            assert as_python(data) == [(1, 2.5), (3, 4.0)] and len(scans) == 1
    before = path.stat()
    make(path, "UPDATE t SET a = 'x' WHERE a = 3")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with stoker.open(path) as data:
        assert as_python(data) == [(1, 2.5), ("x", 4.0)] and len(scans) == 2


@pytest.mark.parametrize("moment", ["sqlite.SQLite.select", "sqlite_types.derived", "sqlite_types.kinds_in"])
def test_a_file_that_is_replaced_while_it_is_opened_does_not_get_the_old_ones_types(tmp_path, scans, moment):
    path = make(tmp_path / "a.db", "CREATE TABLE t (a)", rows=[(1,), (0.5,)])
    new = make(tmp_path / "new.db", "CREATE TABLE t (a)", rows=[(1,), (2**60 + 1,)])
    real = pkgutil.resolve_name(target := f"stoker.sources.sql.{moment}")
    with pytest.MonkeyPatch.context() as patch, suppress(stoker.DataError):
        patch.setattr(target, lambda *arguments: (new.exists() and new.replace(path), real(*arguments))[1])
        stoker.open(path).close()
    assert not new.exists() and as_python(stoker.open(path)) == [(1,), (2**60 + 1,)]


def test_rows_that_are_still_in_the_log_are_scanned(tmp_path, scans):
    path = make(tmp_path / "a.db", "PRAGMA journal_mode = wal", "CREATE TABLE t (a)", rows=[(1,)])
    stoker.open(path).close()
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("INSERT INTO t VALUES ('x')")
        with stoker.open(path) as data:
            assert as_python(data) == [(1,), ("x",)]


@pytest.mark.parametrize("damage", ["", "[1]", '[["b", []]]', '[["a", ["reel"]]]', None])
def test_a_record_of_types_that_is_damaged_or_cannot_be_written_is_done_without(tmp_path, scans, damage):
    path = make(tmp_path / "a.db", "CREATE TABLE t (a)", rows=[(1.5,)])
    if damage is None:
        (tmp_path / "cache").touch()
    else:
        stoker.open(path).close()
        next((tmp_path / "cache").rglob("kinds.json")).write_text(damage)
    assert as_python(stoker.open(path)) == [(1.5,)]
