"""DuckDB, through its own package."""

import os
import secrets
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, cast

from stoker.arguments import need
from stoker.sources.sql import duckdb_types, text
from stoker.sources.sql.database import Database, Key, Relation, Selected, Types, at_least_one, key_of, pa
from stoker.sources.sql.pool import Connection, Handle, Refused, Shared
from stoker.storage.files import File

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # A query runs on the thread that asks. So there are no threads to lose in a fork, and rows come in one order.
    "threads": 1,
    # By default it would keep what it reads until most of the machine's memory is full.
    "memory_limit": "512MiB",
}
_INTEGERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
_LEAST_ROWS = 1024


class _Connection(Connection):
    def __init__(self, instance: Handle, catalogue: str) -> None:
        self._error = _driver().Error
        super().__init__()
        self._instance: Handle | None = instance
        self._cursor = instance.value.cursor()
        self._cursor.execute(f"USE {text.identifier(catalogue, 'main')}")

    def stream(self, sql: str, rows: int) -> Generator[Any, None, None]:
        try:
            result = self._cursor.sql(sql)
            # A relation takes an attribute that it lacks for a column, so its class is asked.
            read = result.to_arrow_reader if hasattr(type(result), "to_arrow_reader") else result.fetch_arrow_reader
            with read(max(rows, _LEAST_ROWS)) as reader:
                yield from at_least_one(reader)
        except (self._error, pa.ArrowException, OSError) as error:
            raise Refused(_words(error)) from None

    def types(self, sql: str) -> list[duckdb_types.DuckType]:
        """Return the types of a query's columns, without running it."""
        try:
            return list(self._cursor.sql(sql).types)
        except self._error as error:
            raise Refused(_words(error)) from None

    def interrupt(self) -> None:
        """A thread that comes back from DuckDB during shutdown aborts the process."""
        with suppress(self._error, AttributeError):  # it has been closed, or is still being made
            self._cursor.interrupt()

    def close(self) -> None:
        self._cursor.close()
        self._instance = None


def _driver() -> Any:
    return need("duckdb", "sql", "duckdb")


def _words(error: Exception) -> str:
    return " ".join(str(error).partition("\nLINE ")[0].split())[:500]


class DuckDB(Database):
    format = "duckdb"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.files = [File.at(path)]
        self._instance = Shared()
        # The name that DuckDB would give it, which views may use.
        stem = os.path.basename(path).lstrip(".").partition(".")[0]
        self._alias = f"{stem}_db" if stem.lower() in ("", "main", "memory", "system", "temp") else stem

    def connect(self, attempt: int) -> Connection:
        self.check()
        return _Connection(self._instance.get(self._attach), self._alias)

    def _attach(self) -> Any:
        """Connecting to the file itself would share an instance, and its settings, with the user's connections."""
        driver = _driver()
        spill = os.path.join(tempfile.gettempdir(), f"stoker-duckdb-{secrets.token_hex(8)}")
        attach = f"ATTACH {text.string(self.name)} AS {text.identifier(self._alias)} (READ_ONLY, TYPE duckdb)"
        try:
            with ExitStack() as on_failure:
                instance = driver.connect(":memory:", config=_SETTINGS | {"temp_directory": spill})
                on_failure.callback(instance.close)
                instance.execute(attach)
                on_failure.pop_all()
        except driver.Error as error:
            raise Refused(_words(error)) from None
        return instance

    def _catalogue(self) -> dict[str, tuple[str, str, bool]]:
        parts = (
            f"SELECT schema_name, {kind}_name, {kind == 'view'} FROM duckdb_{kind}s() "
            "WHERE database_name = current_database() AND NOT internal"
            for kind in ("table", "view")
        )
        found = sorted(self.rows(self, " UNION ALL ".join(parts)), key=lambda row: (row[0] == "main", row))
        return {
            (name if schema == "main" else f"{schema}.{name}"): (schema, name, view) for schema, name, view in found
        }

    def relations(self) -> dict[str, bool]:
        return {name: is_view for name, (_, _, is_view) in sorted(self._catalogue().items())}

    def find(self, name: str) -> Relation | None:
        catalogue = {known.lower(): (known, *rest) for known, rest in self._catalogue().items()}
        if not (found := catalogue.get(name.lower()) or catalogue.get(name.lower().removeprefix("main."))):
            return None
        known, schema, table, is_view = found
        kind = "view" if is_view else "table"
        return Relation(text.identifier(self._alias, schema, table), f"{kind} {known!r} in {self}", kind)

    def describe(self, relation: Relation) -> Types:
        return {row[0]: row[1] for row in self.rows(relation, f"DESCRIBE SELECT * FROM {relation.sql} AS s")}

    def find_key(self, relation: Relation, types: Types, names: Sequence[str] | None) -> Key | None:
        def literal(name: str) -> str:
            quoted = f"replace(CAST({text.column(name)} AS VARCHAR), '''', '''''')"
            return f"'''' || replace({quoted}, chr(0), ''' || chr(0) || ''') || ''''"

        def typed(name: str) -> str:
            return f"'CAST(' || {literal(name)} || {text.string(f' AS {types[name]})')}"

        if names is not None:
            return key_of(names, types, None if len(names) == 1 and types[names[0]] in _INTEGERS else typed)
        if relation.kind != "table" or "rowid" in map(str.lower, types):
            return None
        # A checkpoint after deletions may renumber rows, which changes what the last number holds.
        key, source = Key("rowid", ("s.rowid",), enforced=True), f"FROM {relation.sql} AS s"
        [(last,)] = self.rows(relation, f"SELECT coalesce(max(s.rowid), 0) {source}")
        content = f"SELECT hash({', '.join(map(text.column, list(types)[:16]))}) {source} WHERE s.rowid = {last}"
        for (held,) in self.rows(relation, content):
            key = replace(key, guard=f"({content}) = {held}")
        return key

    def select(self, relation: Relation, types: Types, names: Sequence[str]) -> dict[str, Selected]:
        sql = f"SELECT {', '.join(map(text.column, names))} FROM {relation.sql} AS s"
        found = self.run(relation, lambda connection: cast(_Connection, connection).types(sql))
        return {name: duckdb_types.selected(text.column(name), type) for name, type in zip(names, found, strict=True)}

    def among(self, key: Key, literals: list[str]) -> str:
        if key.literal is None:  # one string is parsed ten times faster than a list of numbers
            return f"{key.columns[0]} IN (SELECT CAST(unnest(string_split('{','.join(literals)}', ',')) AS BIGINT))"
        return f"({', '.join(key.columns)}) IN (SELECT * FROM (VALUES ({'),('.join(literals)})))"
