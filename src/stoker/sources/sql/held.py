"""A view or a query with no key. Its rows could not be found again, so they are read once and kept."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECTS, Batch
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.sources.protocol import Place
from stoker.sources.sql.database import Database, Relation, Types, as_table
from stoker.sources.sql.results import Projection, Values, column_of, digest, stable_bytes
from stoker.sources.sql.source import Output, SqlSource, field_of
from stoker.support.forks import PerProcess

MOST_ROWS, MOST_BYTES = 2_000_000, 256 << 20
_BATCH_ROWS = 1024
_FIX = "pass key= a column, or a list of them, that is unique and never null"


class Held(SqlSource):
    rows_in_memory = True

    def __init__(self, database: Database, relation: Relation, types: Types, columns: Sequence[str]) -> None:
        self.format, self.files, self._label = database.format, database.files, str(relation)
        source = f"FROM {relation.sql} AS s"
        [(count,)] = database.rows(relation, f"SELECT count(*) FROM (SELECT 1 {source} LIMIT {MOST_ROWS + 1}) AS s")
        if count > MOST_ROWS:
            raise DataError(f"{relation} has no key, and over {MOST_ROWS:,} rows, too many to keep in memory; {_FIX}")
        # All columns are asked for, as fewer may give another plan, and so another order.
        selected = database.select(relation, types, list(types))
        former = {name: selected[name].former or selected[name] for name in columns}
        projection = Projection([*selected.values(), *former.values()])
        select = f"SELECT {projection.sql} {source} {database.stable_order(relation, types)}"
        work = database.results([select], projection.examples, _BATCH_ROWS, lambda pieces: as_table(self._few(pieces)))

        def formerly(result: Any) -> Batch:
            values = {name: projection.values(relation, name, one, result) for name, one in former.items()}
            return {name: column_of(relation, name, one, field_of(one)) for name, one in values.items()}

        first = digest(formerly(database.run(relation, work)))
        made = formerly(result := database.run(relation, work))
        self._count, self._digest = len(result), digest(made)
        if self._digest != first:
            raise DataError(
                f"{relation} has no key and gave other rows, or another order, when it was run twice, so ranks "
                f"would not agree on them; leave shuffling to the Loader, store the result in a table, or {_FIX}"
            )
        self._values: dict[str, Values] = {n: projection.values(relation, n, selected[n], result) for n in columns}
        self._note_types(self._values, selected)
        self._bytes = {name: stable_bytes(column) for name, column in made.items()}
        self._stored_bytes = {name: size // max(self._count, 1) for name, size in self._bytes.items()}
        self._columns = {name: column for name, column in made.items() if selected[name].former is None}
        self._coded = PerProcess[Batch](dict)
        database.pool.close()

    def present(self, outputs: Mapping[str, Output]) -> None:
        super().present(outputs)
        made, sizes = self._columns, self._bytes
        self._columns, self._bytes = {}, {}
        for name, (_, stored, widen, _) in outputs.items():
            if stored is not None and stored in made and widen is None:
                self._columns[name] = made[stored]
            else:
                self._columns[name] = self._column(name, self._values, len(self))
            self._bytes[name] = max(0 if stored is None else sizes[stored], self._row_bytes(name) * len(self))
        # Only strings may be asked for in another form.
        strings = self._stored_names(name for name in outputs if self.schema[name] == OBJECTS)
        self._values = {name: self._values[name] for name in strings}

    def _few(self, pieces: Iterator[Any]) -> Iterator[Any]:
        size = 0
        for piece in pieces:
            size += piece.nbytes
            if size > MOST_BYTES:
                raise DataError(f"{self} has no key, and over {size_text(MOST_BYTES)} to keep in memory; {_FIX}")
            yield piece

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        return self._label

    @property
    def fingerprint(self) -> str:
        return self._digest

    def content_version(self, columns: Sequence[str]) -> str:
        return self.content_digest(columns)

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return max(sum(self._bytes[name] for name in columns) // max(len(self), 1), 1)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        coded = self._coded.get()
        wanted = {name for name in columns if name in place.coded and self.schema[name] == OBJECTS}
        for name in wanted - coded.keys():
            coded[name] = self._column(name, self._values, len(self), coded=True)
        return {name: batch.take((coded if name in wanted else self._columns)[name], rows) for name in columns}

    def check_unchanged(self) -> None:
        """Nothing is read from the database any more."""
