"""Tables, views and queries in SQLite, DuckDB and PostgreSQL."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from stoker import arguments
from stoker.arguments import require_columns
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.arrow.partitions import partition_values
from stoker.sources.arrow.unify import spellings
from stoker.sources.opened import Chain, Opened
from stoker.sources.sql import text, urls
from stoker.sources.sql.database import Database, Relation, Types
from stoker.sources.sql.duckdb import DuckDB
from stoker.sources.sql.held import Held
from stoker.sources.sql.keyed import Keyed
from stoker.sources.sql.postgres import Postgres
from stoker.sources.sql.source import SqlSource
from stoker.sources.sql.sqlite import SQLite
from stoker.sources.sql.union import Folders, unified
from stoker.storage.derived import downloaded
from stoker.storage.remote.urls import is_url

Names = Sequence[str] | None


def open_sql(url: str, table: str | None, query: str | None, key: Names, columns: Names) -> Opened:
    scheme, rest = urls.split(url)
    if scheme == "postgresql":
        database: Database = Postgres(urls.server(rest))
    else:
        database = (SQLite if scheme == "sqlite" else DuckDB)(urls.path(scheme, rest))
    return _open([database], [{}], table, query, key, columns)[0]


def _open_files(
    kind: Callable[[str], Database],
    paths: Sequence[str],
    columns: Names,
    *,
    table: str | None = None,
    query: str | None = None,
    key: Names = None,
    partitions: bool = True,
) -> Opened:
    arguments.one_of("partitions", partitions, (True, False))
    # A pattern such as `data.db*` matches a database's journals too.
    journals = {path + ending for path in paths for ending in ("-wal", "-shm", "-journal", ".wal")}
    paths = [path for path in paths if path not in journals]
    folders = partition_values(paths) if partitions else [{} for _ in paths]
    parts = _open((_database(kind, path) for path in paths), folders, table, query, key, columns)
    return parts[0] if len(parts) == 1 else Chain(parts, paths)


open_sqlite, open_duckdb = partial(_open_files, SQLite), partial(_open_files, DuckDB)


def _database(kind: Callable[[str], Database], path: str) -> Database:
    if not is_url(path):
        return kind(path)
    database = kind(downloaded(path, ("-wal", ".wal")))
    database.label = str(path)
    return database


def _open(
    databases: Iterable[Database],
    folders: Sequence[Folders],
    table: str | None,
    query: str | None,
    key: Names,
    columns: Names,
) -> list[SqlSource]:
    """Return a source for each database, all with the same columns."""
    key = None if key is None else arguments.column_names("key", key)
    for name, given in (("key", key), ("columns", columns)):
        if given is not None and not given:
            raise ValueError(f"{name} is empty; name at least one column, or leave it out")
    with ExitStack() as on_failure:
        sources, offered = [], dict.fromkeys(name for values in folders for name in values)
        for database in databases:
            on_failure.callback(database.pool.close)
            relation = _relation(database, table, query)
            types = database.describe(relation)
            offered |= dict.fromkeys(types)
            sources.append(_source(database, relation, types, key, columns))
        subject = str(sources[0]) + " and the other files" * (len(sources) > 1)
        require_columns(columns or (), offered, subject)
        outputs = unified(sources, folders)
        names = spellings(columns or outputs[0], outputs[0])
        require_columns(list(names.values()), outputs[0], subject)
        for source, own in zip(sources, outputs, strict=True):
            source.present({name: own[spelled] for name, spelled in names.items()})
        on_failure.pop_all()
    return sources


def _source(database: Database, relation: Relation, types: Types, key: Names, columns: Names) -> SqlSource:
    """Return a source for those of the columns that this database has."""
    require_columns(key or (), types, relation)
    chosen = [name for name in spellings(columns or types, types).values() if name in types]
    if (found := database.find_key(relation, types, key)) is None:
        return Held(database, relation, types, chosen)
    return Keyed(database, relation, found, database.select(relation, types, chosen) if chosen else {})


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
