"""A view or a query with no key. Its rows could not be found again, so they are read once and kept."""

from collections.abc import Iterator, Sequence
from typing import Any

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.sources.sql.database import Database, Relation, Types, as_table
from stoker.sources.sql.results import Projection, convert, digest, stable_bytes

MOST_ROWS, MOST_BYTES = 2_000_000, 256 << 20
_BATCH_ROWS = 1024
_FIX = "pass key= a column, or a list of them, that is unique and never null"


class Held(ColumnSource):
    rows_in_memory = True

    def __init__(self, database: Database, relation: Relation, types: Types, columns: Sequence[str]) -> None:
        self.format, self.files, self._label = database.format, database.files, str(relation)
        source = f"FROM {relation.sql} AS s"
        [(count,)] = database.rows(relation, f"SELECT count(*) FROM (SELECT 1 {source} LIMIT {MOST_ROWS + 1}) AS s")
        if count > MOST_ROWS:
            raise DataError(f"{relation} has no key, and over {MOST_ROWS:,} rows, too many to keep in memory; {_FIX}")
        # All columns are asked for, as fewer may give another plan, and so another order.
        selected = database.select(relation, types)
        projection = Projection(selected.values())
        select = f"SELECT {projection.sql} {source} {database.stable_order(relation, types)}"
        work = database.results([select], projection.examples, _BATCH_ROWS, lambda pieces: as_table(self._few(pieces)))

        def read() -> tuple[Batch, Schema]:
            result = database.run(relation, work)
            made = {n: convert(relation, n, selected[n], projection.parts(result, selected[n])) for n in columns}
            return {name: pair[0] for name, pair in made.items()}, {name: pair[1] for name, pair in made.items()}

        first = digest(read()[0])
        self._columns, self.schema = read()
        self._digest = digest(self._columns)
        if self._digest != first:
            raise DataError(
                f"{relation} has no key and gave other rows, or another order, when it was run twice, so ranks "
                f"would not agree on them; leave shuffling to the Loader, store the result in a table, or {_FIX}"
            )
        self._bytes = {name: stable_bytes(column) for name, column in self._columns.items()}
        database.pool.close()

    def _few(self, pieces: Iterator[Any]) -> Iterator[Any]:
        size = 0
        for piece in pieces:
            size += piece.nbytes
            if size > MOST_BYTES:
                raise DataError(f"{self} has no key, and over {size_text(MOST_BYTES)} to keep in memory; {_FIX}")
            yield piece

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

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
        return {name: batch.take(self._columns[name], rows) for name in columns}

    def check_unchanged(self) -> None:
        """Nothing is read from the database any more."""
