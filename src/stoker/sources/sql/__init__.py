"""Tables, views and queries in SQLite, DuckDB and PostgreSQL."""

from collections.abc import Callable, Sequence

from stoker import arguments
from stoker.arguments import require_columns
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.column_source import ColumnSource
from stoker.sources.opened import Chain, Opened
from stoker.sources.sql import text, urls
from stoker.sources.sql.database import Database, Relation
from stoker.sources.sql.duckdb import DuckDB
from stoker.sources.sql.held import Held
from stoker.sources.sql.keyed import Keyed
from stoker.sources.sql.postgres import Postgres
from stoker.sources.sql.sqlite import SQLite
from stoker.storage.derived import downloaded
from stoker.storage.remote.urls import is_url

Names = Sequence[str] | None


def open_sql(url: str, table: str | None, query: str | None, key: Names, columns: Names) -> Opened:
    scheme, rest = urls.split(url)
    if scheme == "postgresql":
        return _open(Postgres(urls.server(rest)), table, query, key, columns)
    return _open((SQLite if scheme == "sqlite" else DuckDB)(urls.path(scheme, rest)), table, query, key, columns)


def open_sqlite(
    paths: Sequence[str], columns: Names, *, table: str | None = None, query: str | None = None, key: Names = None
) -> Opened:
    return _open_each(SQLite, paths, table, query, key, columns)


def open_duckdb(
    paths: Sequence[str], columns: Names, *, table: str | None = None, query: str | None = None, key: Names = None
) -> Opened:
    return _open_each(DuckDB, paths, table, query, key, columns)


def _open_each(
    kind: Callable[[str], Database],
    paths: Sequence[str],
    table: str | None,
    query: str | None,
    key: Names,
    columns: Names,
) -> Opened:
    # A pattern such as `data.db*` matches a database's journals too.
    journals = {path + ending for path in paths for ending in ("-wal", "-shm", "-journal", ".wal")}
    paths = [path for path in paths if path not in journals]
    parts = [_open(_database(kind, path), table, query, key, columns) for path in paths]
    return parts[0] if len(parts) == 1 else Chain(parts, paths)


def _database(kind: Callable[[str], Database], path: str) -> Database:
    if not is_url(path):
        return kind(path)
    database = kind(downloaded(path, ("-wal", ".wal")))
    database.label = str(path)
    return database


def _open(database: Database, table: str | None, query: str | None, key: Names, columns: Names) -> ColumnSource:
    key = None if key is None else arguments.column_names("key", key)
    for name, given in (("key", key), ("columns", columns)):
        if given is not None and not given:
            raise ValueError(f"{name} is empty; name at least one column, or leave it out")
    try:
        relation = _relation(database, table, query)
        types = database.describe(relation)
        require_columns([*(columns or ()), *(key or ())], types, relation)
        found = database.find_key(relation, types, key)
        if found is None:
            return Held(database, relation, types, list(columns or types))
        return Keyed(database, relation, found, database.select(relation, {n: types[n] for n in columns or types}))
    except BaseException:
        database.pool.close()
        raise


def _relation(database: Database, table: str | None, query: str | None) -> Relation:
    for name, given in (("table", table), ("query", query)):
        if given is not None and not isinstance(given, str):
            raise TypeError(f"{name} must be a string, not {type(given).__name__}")
        if given is not None and (not given.strip(" \n;") or "\0" in given):
            raise ValueError(f"{name} is empty or holds a NUL character; give its plain text")
    if query is not None:
        if table is not None:
            raise ValueError("table and query are both given; pass one of them")
        return Relation(text.subquery(query), f"the query on {database}", "query", ordered=text.is_ordered(query))
    if table is not None and (found := database.find(table)):
        return found
    offered = database.relations()
    names = listing(map(repr, offered), 30)
    if not offered:
        raise DataError(f"{database} has no tables; check that it is the right database")
    if table is not None:
        hint = "; for a SELECT pass query=" if table.lower().split()[:1] in (["select"], ["with"]) else ""
        raise ValueError(f"{database} has no table or view {table!r}; it has {names}{hint}")
    tables = [name for name, is_view in offered.items() if not is_view] or list(offered)
    if len(tables) == 1 and (found := database.find(tables[0])):
        return found
    raise ValueError(f"{database} has {names}; choose one with table=, or pass query=")
