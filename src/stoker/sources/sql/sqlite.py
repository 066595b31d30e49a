"""SQLite, through its ADBC driver."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

from stoker.arguments import need
from stoker.sources.sql import sqlite_types, text
from stoker.sources.sql.adbc import AdbcConnection
from stoker.sources.sql.database import Database, Key, Relation, Result, Selected, Types, key_of
from stoker.sources.sql.pool import Connection, Handle
from stoker.storage.files import File, version

_BUSY_MILLISECONDS = 30_000
# A writer that comes and goes can spoil these ways of reading, so later attempts use the ordinary one.
_UNLOCKED_ATTEMPTS, _BORROWING_ATTEMPTS = 2, 4
_GUARDED_COLUMNS = 64
_LEAST_REMEMBERED_BYTES = 16 << 20
# What a reader meets while a writer is making or removing the log's index.
_PASSING = ("unable to open", "readonly database", "locking protocol")
_CATALOGUE = "FROM pragma_table_list WHERE schema = 'main' AND type != 'shadow'"


class _Connection(AdbcConnection):
    """With a `stamp` it takes no locks, and is right only while the file keeps that stamp."""

    # SQLite would take the parent's locks for the child's.
    outlives_fork = False

    def __init__(self, path: str, options: str, stamp: tuple[int, ...] | None = None) -> None:
        driver = need("adbc_driver_sqlite", "sql", "adbc-driver-sqlite")
        super().__init__(lambda: Handle(driver.connect(f"file:{quote(os.fsencode(path))}?mode=ro{options}")))
        self._path, self._stamp, self._log = path, stamp, _log_number(path)
        self._borrows_index = "readonly_shm" in options
        for setting in (f"busy_timeout = {_BUSY_MILLISECONDS}", "query_only = ON"):
            list(self.stream(f"PRAGMA {setting}", 2))

    def options(self, rows: int) -> dict[str, str]:
        return {"adbc.sqlite.query.batch_rows": str(rows)}

    def is_lost(self, problem: str) -> bool:
        return self._borrows_index and any(sign in problem for sign in _PASSING)

    def is_stale(self) -> bool:
        if self._stamp is not None:
            return self._stamp != _quiet_stamp(self._path)
        # A writer in this process does not see our lock, and removes the log that we hold open.
        now = _log_number(self._path)
        self._log = self._log or now
        return self._log != now


def _log_number(path: str) -> int | None:
    try:
        return os.stat(f"{path}-wal").st_ino
    except FileNotFoundError:
        return None


def _quiet_stamp(path: str) -> tuple[int, ...] | None:
    """Return None unless the file alone holds the whole database.

    Every writer makes a journal before it changes the file.
    """
    if os.path.exists(f"{path}-wal") or os.path.exists(f"{path}-journal") or not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class SQLite(Database):
    format = "sqlite"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.files = [File.at(path)]
        self._opened_as = version([path])
        self._path = os.path.realpath(path)
        self._wal = self.files[0].read(18, 2) == b"\2\2"

    def connect(self, attempt: int) -> Connection:
        self.check()
        # An ordinary reader of an idle database in WAL mode would leave two files beside it.
        if self._wal and attempt < _UNLOCKED_ATTEMPTS and (stamp := _quiet_stamp(self._path)):
            # A write within the same tick of the file system's clock would not change the stamp.
            tick = 0.02 if stamp[0] % 10**9 else 2.0
            time.sleep(min(max(stamp[0] / 1e9 + tick - time.time(), 0), tick))
            return _Connection(self._path, "&immutable=1", stamp)
        # The driver has its own copy of SQLite, which cannot see the locks of a writer in this process.
        # It would take that writer's index of the log for a leftover, and clear it.
        borrows = attempt < _BORROWING_ATTEMPTS and os.path.exists(f"{self._path}-shm")
        return _Connection(self._path, "&readonly_shm=1" * borrows)

    def relations(self) -> dict[str, bool]:
        found = self.rows(self, f"SELECT name, type {_CATALOGUE} AND substr(name, 1, 7) != 'sqlite_' ORDER BY name")
        return {name: kind == "view" for name, kind in found}

    def find(self, name: str) -> Relation | None:
        for wanted in dict.fromkeys((name, name.removeprefix("main."))):
            named = f"name = {text.string(wanted)} COLLATE NOCASE"
            for known, kind, keyed in self.rows(self, f"SELECT name, type, wr {_CATALOGUE} AND {named}"):
                label = f"{'view' if kind == 'view' else 'table'} {known!r} in {self}"
                return Relation(text.identifier("main", known), label, "without rowid" if keyed else kind, known)
        return None

    def describe(self, relation: Relation) -> Types:
        declared = dict(self.rows(relation, f"SELECT name, type FROM pragma_table_xinfo({text.string(relation.name)})"))
        return {name: declared.get(name, "") for name in self.column_names(relation)}

    def find_key(self, relation: Relation, types: Types, names: Sequence[str] | None) -> Key | None:
        table = text.string(relation.name)
        found = self.rows(relation, f"SELECT name FROM pragma_table_info({table}) WHERE pk ORDER BY pk")
        primary = [name for (name,) in found]
        if relation.kind == "table" and len(primary) == 1 and list(names or primary) == primary:
            indexed = self.rows(relation, f"SELECT 1 FROM pragma_index_list({table}) WHERE origin = 'pk'")
            if not indexed:  # so the column is the rowid
                return key_of(primary, types, None, enforced=True)
        if names is None and relation.kind != "without rowid":
            return self._rowid(relation, types)
        names = list(names or primary)
        integer = len(names) == 1 and sqlite_types.holds_integers(self, relation, names[0])
        return key_of(
            names, types, None if integer else _literal, relation.kind == "without rowid" and names == primary
        )

    def _rowid(self, relation: Relation, types: Types) -> Key | None:
        """VACUUM renumbers such rows, and the last numbers are used again. Either changes what the last one holds."""
        if (rowid := sqlite_types.rowid(relation, types)) is None:
            return None
        key = Key("rowid", (rowid,), enforced=True)
        parts = [f"hex(substr({text.column(name)}, 1, 256))" for name in list(types)[:_GUARDED_COLUMNS]]
        content, source = " || ',' || ".join(parts), f"FROM {relation.sql} AS s"
        for last, held in self.rows(relation, f"SELECT {rowid}, {content} {source} ORDER BY {rowid} DESC LIMIT 1"):
            key = replace(key, guard=f"(SELECT {content} {source} WHERE {rowid} = {last}) = '{held}'")
        return key

    def select(self, relation: Relation, types: Types, names: Sequence[str]) -> dict[str, Selected]:
        # The last column comes first, for the reason that `Projection` gives.
        positions = {name: position for position, name in enumerate(types)}
        types = {name: types[name] for name in sorted(names, key=positions.__getitem__, reverse=True)}
        find, file = partial(sqlite_types.kinds_in, self, relation, types), self.files[0]
        # A view may read a clock, and a virtual table other files.
        if relation.kind in ("table", "without rowid") and file.size >= _LEAST_REMEMBERED_BYTES and self._is_still():
            kinds = sqlite_types.remembered(file, relation, types, find, self._is_still)
        else:
            kinds = find()
        return {name: sqlite_types.selected(name, types[name], kinds[name], positions[name]) for name in names}

    def _is_still(self) -> bool:
        """Return whether the file alone holds the database, and is as it was before any connection was made."""
        return _quiet_stamp(self._path) is not None and version([self.files[0].path]) == self._opened_as

    def among(self, key: Key, literals: list[str]) -> str:
        if key.literal is None:
            return f"{key.columns[0]} IN (SELECT value FROM json_each('[{','.join(literals)}]'))"
        return f"({', '.join(key.columns)}) IN (SELECT * FROM (VALUES ({'),('.join(literals)})))"

    def results(
        self, selects: Sequence[str], examples: Sequence[str], rows: int, use: Callable[[Iterator[Any]], Result]
    ) -> Callable[[Connection], Result]:
        """The driver guesses each result's types from its first rows, so a row of examples goes ahead of them."""
        return super().results(
            [f"SELECT {', '.join(examples)}", *selects],
            examples,
            rows + 2,
            lambda pieces: use(chain([next(pieces).slice(1)], pieces)),
        )


def _literal(name: str) -> str:
    """`quote` cuts text short at a NUL."""
    value = text.column(name)
    whole = f"'CAST(' || quote(CAST({value} AS BLOB)) || ' AS TEXT)'"
    return f"iif(typeof({value}) = 'text' AND instr({value}, char(0)), {whole}, quote({value}))"
