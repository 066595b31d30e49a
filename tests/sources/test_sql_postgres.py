"""PostgreSQL: its types, its connections and its passwords."""

import datetime
import json
import logging
import threading
import time
import traceback
from decimal import Decimal

import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.sql import pool
from stoker.testing import check_source
from tests.postgres import Server
from tests.support import few_blocks

OURS = "FROM pg_stat_activity WHERE application_name = 'stoker'"


@pytest.fixture(scope="module")
def server():
    with Server() as started:
        started.run("CREATE TABLE t AS SELECT n::bigint AS id FROM generate_series(0, 99999) n")
        started.run("ALTER TABLE t ADD PRIMARY KEY (id)")
        yield started


def test_types(server):
    uuid = "00000000-0000-0000-0000-000000000001"
    columns = {
        "1::smallint": np.array([1], np.int16),
        "0.5::real": np.array([0.5], np.float32),
        "true": [True],
        "2::age": np.array([2], np.int32),
        "12345678901234567890.123456789": [Decimal("12345678901234567890.123456789")],
        "ARRAY[1.5, NULL]": [[Decimal("1.5"), None]],
        "ARRAY[1, 2]": stoker.Ragged(np.array([1, 2], np.int32), [0, 2]),
        "'{}'::real[]": stoker.Ragged(np.empty(0, np.float32), [0, 0]),
        "ARRAY['a', NULL]": [["a", None]],
        "ARRAY[['a', 'b'], ['c', 'd']]": [[["a", "b"], ["c", "d"]]],
        "ARRAY['sad'::mood]": [["sad"]],
        "timestamp '1960-01-01 00:00:00.000001'": np.array(["1960-01-01T00:00:00.000001"], "M8[us]"),
        "timestamptz '2020-01-01 02:00+02'": np.array(["2020-01-01"], "M8[us]"),
        "timestamp 'infinity'": np.array(["NaT"], "M8[us]"),
        "date '2020-02-29'": np.array(["2020-02-29"], "M8[D]"),
        "time '01:02'": [datetime.time(1, 2)],
        "interval '1 day 1 second'": np.array([86_401 * 10**6], "m8[us]"),
        f"'{uuid}'::uuid": [uuid],
        """'{"a":  1}'::json""": ['{"a":  1}'],
        """'{"a":  1}'::jsonb""": ['{"a": 1}'],
        "'ok'::mood": ["ok"],
        "'\\x00ff'::bytea": [b"\0\xff"],
        "'a\\'::char(3)": ["a\\ "],
        "point(1, 2)": ["(1,2)"],
    }
    values = ", ".join(f"{value} AS c{at}" for at, value in enumerate(columns))
    server.run(
        "CREATE TYPE mood AS ENUM ('sad', 'ok')", "CREATE DOMAIN age AS int", f"CREATE TABLE kinds AS SELECT {values}"
    )
    expected = {f"c{at}": column for at, column in enumerate(columns.values())}
    check_source(stoker.sql(server.url(), "kinds"), expected)
    check_source(stoker.sql(server.url(), query="TABLE kinds"), expected)
    sortable = [f"c{at}" for at, value in enumerate(columns) if not value.endswith(("::json", "point(1, 2)"))]
    for key in (sortable, "c6", "c20", "c22"):
        assert stoker.sql(server.url(), "kinds", key=key, columns="c0")[0]["c0"] == 1


def test_the_items_of_arrays_follow_the_rules_for_columns(server):
    columns = {
        "ARRAY['infinity', '2020-02-29']::date[]": stoker.Ragged(np.array(["NaT", "2020-02-29"], "M8[D]"), [0, 2]),
        "ARRAY['-infinity']::timestamptz[]": stoker.Ragged(np.array(["NaT"], "M8[us]"), [0, 1]),
        "ARRAY[['infinity'], ['2020-02-29']]::timestamp[]": [[[None], [datetime.datetime(2020, 2, 29)]]],
        "ARRAY['1 second', NULL]::interval[]": stoker.Ragged(np.array([10**6, "NaT"], "m8[us]"), [0, 2]),
        "'{}'::interval[]": stoker.Ragged(np.array([], "m8[us]"), [0, 0]),
        "ARRAY[['1 day', '2 days']]::interval[]": [[[datetime.timedelta(1), datetime.timedelta(2)]]],
        "ARRAY['a', NULL]::char(3)[]": [["a  ", None]],
        "NULL::char(3)[]": [None],
        "ARRAY['a']::varchar(3)[]": [["a"]],
        "ARRAY[1, 2]::few[]": stoker.Ragged(np.array([1, 2], np.int32), [0, 2]),
        "ARRAY['infinity']::\"My day\"[]": stoker.Ragged(np.array(["NaT"], "M8[D]"), [0, 1]),
        "ARRAY['{1,2}'::counts]": [["{1,2}"]],
        "ARRAY[B'101']": [["101"]],
        "ARRAY[timetz '12:00+05']": [["12:00:00+05"]],
    }
    domains = {"count": "int", "few": "count", '"My day"': "date", "counts": "int[]"}
    values = ", ".join(f"{value} AS c{at}" for at, value in enumerate(columns))
    server.run(
        *(f"CREATE DOMAIN {name} AS {base}" for name, base in domains.items()), f"CREATE TABLE a AS SELECT {values}"
    )
    expected = {f"c{at}": column for at, column in enumerate(columns.values())}
    check_source(stoker.sql(server.url(), "a"), expected)
    check_source(stoker.sql(server.url(), query="TABLE a"), expected)
    with pytest.raises(stoker.DataError, match="cannot hold"):
        stoker.sql(server.url(), query="SELECT ARRAY[time '24:00']")


def test_arrays_are_never_flattened_in_silence(server):
    server.run(
        "CREATE TABLE axes AS SELECT id, CASE id WHEN 1500 THEN ARRAY[[1], [2]] ELSE ARRAY[1] END AS a "
        "FROM t WHERE id < 2000 ORDER BY id"
    )
    with pytest.raises(stoker.DataError, match="'a' holds arrays of one axis at first"):
        stoker.sql(server.url(), "axes")[:]


def test_uuid_keys_schemas_partitions_and_materialized_views(server):
    server.run(
        'CREATE SCHEMA "My data"',
        'CREATE TABLE "My data".u (k uuid PRIMARY KEY, id bigint) PARTITION BY HASH (k)',
        *(f'CREATE TABLE u{n} PARTITION OF "My data".u FOR VALUES WITH (MODULUS 2, REMAINDER {n})' for n in range(2)),
        'INSERT INTO "My data".u SELECT md5(id::text)::uuid, id FROM t WHERE id < 700',
        'CREATE MATERIALIZED VIEW m AS SELECT * FROM "My data".u ORDER BY k',
    )
    rows = server.rows('SELECT k::text, id FROM "My data".u ORDER BY u.k')
    expected = {"k": [row[0] for row in rows], "id": [row[1] for row in rows]}
    for name in ("My data.u", '"My data".u', "public.M"):
        check_source(stoker.sql(server.url().replace("postgresql:", "postgres:"), name), expected)


def test_the_server_refuses_a_write_inside_a_select(server):
    server.run("CREATE SEQUENCE counter")
    with pytest.raises(stoker.DataError, match="read-only"):
        stoker.sql(server.url(), query="SELECT nextval('counter')")


def test_dropped_connections_lose_no_row(server):
    data, ids = stoker.sql(server.url(), "t"), []
    with stoker.Loader(data, 10_000, shuffle=stoker.Shuffle("256KiB"), prefetch=1) as loader, few_blocks():
        for batch in loader:
            ids.append(batch["id"])
            server.rows(f"SELECT pg_terminate_backend(pid) {OURS}")
    assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(100_000))


def test_a_connection_dropped_halfway_through_the_keys_loses_none(server):
    server.run(
        "CREATE TABLE pause AS SELECT 60 AS seconds",
        "CREATE VIEW slow AS SELECT * FROM t WHERE id != 90000 OR (SELECT pg_sleep(seconds) FROM pause) IS NOT NULL",
    )

    def drop():
        while not server.rows(f"SELECT 1 {OURS} AND wait_event = 'PgSleep'"):
            time.sleep(0.02)
        server.run("UPDATE pause SET seconds = 0")
        server.rows(f"SELECT pg_terminate_backend(pid) {OURS}")

    thread = threading.Thread(target=drop, daemon=True)
    thread.start()
    assert len(stoker.sql(server.url(), "slow", key="id")) == 100_000
    thread.join()


def everything_shown(action):
    with pytest.raises((ValueError, TypeError, ConnectionError)) as caught:
        action()
    error, shown = caught.value, []
    while error:
        shown += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "\n".join(shown)


def test_a_restart_is_waited_for_and_a_stop_is_reported(server, monkeypatch):
    data = stoker.sql(server.url(), "t")
    server.stop()
    restart = threading.Timer(0.1, server.start)
    restart.start()
    try:
        assert data[5]["id"] == 5
    finally:
        restart.join()
    monkeypatch.setattr(pool, "PAUSES", (0, 0))
    server.stop()
    try:
        shown = everything_shown(lambda: data[5])
    finally:
        server.start()
    assert "was lost" in shown and server.password not in shown
    assert data[6]["id"] == 6


@pytest.mark.parametrize("password", ["hunter2%40x", "hunter2@x/y#z:w%zz?x y"])
def test_a_password_works_as_written_and_never_shows(server, password, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    real, place = password.replace("%40", "@"), f"127.0.0.1:{server.port}"
    server.run("DROP ROLE IF EXISTS reader", f"CREATE ROLE reader LOGIN PASSWORD '{real}' IN ROLE pg_read_all_data")
    state = stoker.Loader(stoker.sql(server.url(), "t"), 10, shuffle=True).state_dict()
    for url in (
        f"postgresql://reader:{password}@{place}/postgres",
        f"postgresql+psycopg://{place}/postgres?user=reader&password={password}",
    ):
        data = stoker.sql(url, "t")
        with stoker.Loader(data, 10, shuffle=True) as loader:
            assert loader.state_dict() == state
            next(iter(loader))
            source = view_of(data).source
            shown = [data, loader, loader.stats(), source, vars(source._database), json.dumps(loader.state_dict())]
        shown += map(
            everything_shown,
            [
                lambda url=url: stoker.sql(url, "nope"),
                lambda url=url: stoker.sql(url, query="SELEC"),
                lambda url=url: stoker.sql(url.replace("reader", "nobody"), "t"),
                lambda url=url: stoker.sql(url.replace(place, f"{place}x"), "t"),
                lambda url=url: stoker.sql(url.replace("postgresql", "mysql"), "t"),
                lambda url=url: stoker.sql(url.replace("postgresql", "sqlite"), "t"),
                lambda url=url: stoker.sql(url.partition("://")[2], "t"),
                lambda url=url: stoker.sql(url.encode(), "t"),
                lambda url=url: stoker.sql(url + ("&" if "user=" in url else "?") + "nope=1", "t"),
            ],
        )
        assert "hunter2" not in f"{shown} {list(map(str, shown))} {caplog.text} {capfd.readouterr()}"
