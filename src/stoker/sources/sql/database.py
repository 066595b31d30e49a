"""What a source needs of a database, and what the three have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from stoker.arguments import need, repeats
from stoker.errors import DataError
from stoker.sources.sql import text
from stoker.sources.sql.pool import Connection, Lost, Pool, Refused
from stoker.storage.descriptors import too_many_open_files
from stoker.storage.files import File
from stoker.storage.handles import require_spare_descriptors

pa = need("pyarrow", "sql", "pyarrow")

Result = TypeVar("Result")
# Each column's type, in the database's own words.
Types: TypeAlias = Mapping[str, str]

_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class Relation:
    """A table, a view or a query. `sql` can follow FROM."""

    sql: str
    label: str
    kind: str
    name: str = ""  # as the catalogue knows it
    ordered: bool = False  # whether it has an ORDER BY of its own

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Key:
    """What tells rows apart, and gives their order."""

    name: str
    columns: tuple[str, ...]
    # Unless the key is one integer: an expression that gives a row's key as SQL literals, with commas between.
    # The database writes them and reads them back, so that any type that it can sort will do.
    literal: str | None = None
    types: tuple[str, ...] = ()
    # Whether the database sees to it that the key is unique, never null, and indexed.
    enforced: bool = False
    # Whether the index serves only one range a SELECT.
    one_range: bool = False
    # For a key that is only a place in storage: a condition that is false once rows may have moved.
    guard: str | None = None


@dataclass(frozen=True)
class Selected:
    """How a column is read. `combine` makes one Arrow array, or a list of objects, of the expressions' results."""

    expressions: tuple[str, ...]
    combine: Callable[..., Any] | None = None
    # For SQLite: a literal of each expression's type.
    examples: tuple[str, ...] = ()
    # A condition for the rows that had other values in release 0.2.0, whose `cache` entries must not be served.
    revised: str = ""
    # How release 0.2.0 read it, if it was another kind of column then. Sizes and fingerprints still go by that.
    former: "Selected | None" = None
    # For SQLite: its place in a stored row, and whether no row had a value to take the type from.
    position: int = 0
    all_null: bool = False


class Database(ABC):
    """Every query runs on a pooled connection, and fails with an error that says what to do."""

    format: str
    files: Sequence[File] = ()

    def __init__(self, name: str) -> None:
        # The label is what messages call it.
        self.name, self.label, self.pool = name, name, Pool()

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def connect(self, attempt: int) -> Connection:
        """Raise `Lost` if another attempt may succeed."""

    @abstractmethod
    def relations(self) -> dict[str, bool]:
        """Return the names of the tables and views, each with whether it is a view."""

    @abstractmethod
    def find(self, name: str) -> Relation | None: ...

    @abstractmethod
    def describe(self, relation: Relation) -> Types: ...

    @abstractmethod
    def find_key(self, relation: Relation, types: Types, names: Sequence[str] | None) -> Key | None:
        """Return the key made of these columns, or else the relation's own, if it has one."""

    @abstractmethod
    def select(self, relation: Relation, types: Types, names: Sequence[str]) -> dict[str, Selected]:
        """Return how to read some of the columns that `describe` gave."""

    @abstractmethod
    def among(self, key: Key, literals: list[str]) -> str:
        """Return the condition that a row has one of these keys, however many they are."""

    def stable_order(self, relation: Relation, types: Types) -> str:
        """Return an ORDER BY for a relation without a key, if its rows would otherwise come in no fixed order."""
        return ""

    def results(
        self, selects: Sequence[str], examples: Sequence[str], rows: int, use: Callable[[Iterator[Any]], Result]
    ) -> Callable[[Connection], Result]:
        """Return the work of giving `use` the rows of all the SELECTs, from one query."""
        return _work(" UNION ALL ".join(selects), rows, use)

    def scan(self, subject: object, sql: str, use: Callable[[Iterator[Any]], Result]) -> Result:
        """`use` gets the record batches, and is called again if the connection drops."""
        return self.run(subject, _work(sql, _BATCH_ROWS, use))

    def rows(self, subject: object, sql: str) -> list[tuple[Any, ...]]:
        """Return a small result, as Python's values."""
        columns = self.scan(subject, sql, as_table).columns
        return list(zip(*(column.to_pylist() for column in columns), strict=True))

    def column_names(self, relation: Relation) -> list[str]:
        names = self.scan(relation, f"SELECT * FROM {relation.sql} AS s LIMIT 0", as_table).schema.names
        if repeated := repeats(names):
            raise DataError(f"{relation} has two columns named {repeated[0]!r}; rename one with AS")
        if not names:
            raise DataError(f"{relation} has no columns; choose another table")
        return list(names)

    def run(self, subject: object, work: Callable[[Connection], Result]) -> Result:
        failure: Exception
        try:
            return self.pool.run(self.connect, work)
        except Refused as error:
            problem = str(error).lower()
            failure = DataError(f"{subject} cannot be read: {error}; {_advice(problem)}")
        except Lost as error:
            problem = str(error).lower()
            failure = ConnectionError(
                f"the connection to {self} was lost, and retrying did not help: {error}; check that it is running"
            )
        if "too many open files" in problem:
            raise too_many_open_files(self.label)
        if "unable to open" in problem or "failed to open" in problem:
            require_spare_descriptors(self.label)
        raise failure

    def check(self) -> None:
        """A database file may grow and shrink, but must stay the same file."""
        for file in self.files:
            now = os.stat(file.path)
            if file.stamp and file.stamp[0] != now.st_ino and file.stamp[1] != now.st_mtime_ns:
                raise DataError(f"{file.path} was replaced after it was opened; open it again")


def key_of(names: Sequence[str], types: Types, literal: Callable[[str], str] | None, enforced: bool = False) -> Key:
    """`literal` writes one column's value as SQL. Without it the key is one integer."""
    name, columns = ", ".join(map(repr, names)), tuple(map(text.column, names))
    whole = None if literal is None else " || ',' || ".join(map(literal, names))
    return Key(name, columns, whole, tuple(map(types.__getitem__, names)), enforced, enforced and len(names) > 1)


def as_table(pieces: Iterator[Any]) -> Any:
    return pa.Table.from_batches(list(pieces))


def at_least_one(reader: Any) -> Iterator[Any]:
    """Yield a reader's record batches. If it has none, an empty one tells the schema."""
    empty = True
    for piece in reader:
        empty = False
        yield piece
    if empty:
        yield pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in reader.schema], schema=reader.schema)


def as_durations(microseconds: Any) -> Any:
    """Return integers, alone or in lists, as durations."""

    def retyped(type: Any) -> Any:
        return pa.list_(retyped(type.value_type), getattr(type, "list_size", -1)) if type.num_fields else duration

    duration = pa.duration("us")
    return microseconds.cast(retyped(microseconds.type))


def _work(sql: str, rows: int, use: Callable[[Iterator[Any]], Result]) -> Callable[[Connection], Result]:
    def work(connection: Connection) -> Result:
        with closing(connection.stream(sql, rows)) as pieces:
            return use(pieces)

    return work


_ADVICE = {
    ("malformed", "not a database", "corrupt", "not a valid duckdb"): (
        "the file is damaged, encrypted or of another kind, so check the path or restore it"
    ),
    ("is locked", "conflicting lock", "handle conflict"): "close the connection that is writing to it, or read a copy",
    ("readonly database",): "a write to it was cut short, so open it once with sqlite3 to roll that back",
    ("unable to open", "failed to open"): "check that you may read the file and those beside it",
    ("permission denied",): "read it as a user who may",
    ("type mismatch",): "values of another type were written after it was opened, so open it again",
}


def _advice(problem: str) -> str:
    known = (advice for signs, advice in _ADVICE.items() if any(sign in problem for sign in signs))
    return next(known, "a query must be one valid SELECT that writes nothing, and a changed table must be opened again")
