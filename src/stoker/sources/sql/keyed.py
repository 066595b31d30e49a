"""Rows that are found by their keys: as ranges where they lie together, and as a list where they do not."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, spread_rows
from stoker.columns.schema import Batch, dense_shape
from stoker.errors import DataError
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.protocol import Place
from stoker.sources.sql import text
from stoker.sources.sql.database import Database, Key, Relation, Selected, as_table, pa
from stoker.sources.sql.keys import as_keys, read_keys
from stoker.sources.sql.results import Projection, Values, column_of, digest, stable_bytes
from stoker.sources.sql.source import Output, SqlSource, field_of
from stoker.storage import files

_BLOCK_BYTES, _KEY_BYTES = 128 << 10, 8
_MOST_RANGES, _LEAST_RANGE_ROWS = 100, 8
# Sizes and the fingerprint come from rows spread over the data. A few tell how many more are affordable.
_FIRST_SAMPLE, _MOST_SAMPLE, _SAMPLE_BYTES = 4, 256, 8 << 20


class Keyed(SqlSource, BlockSource):
    def __init__(self, database: Database, relation: Relation, key: Key, selected: Mapping[str, Selected]) -> None:
        self.format, self.files = database.format, database.files
        self._database, self._relation, self._key, self._selected = database, relation, key, selected
        self._keys = read_keys(database, relation, key)
        self._note_types(self._fetch(np.empty(0, np.int64), selected)[0], selected)
        sample = self._sample(_FIRST_SAMPLE)
        affordable = _SAMPLE_BYTES * _FIRST_SAMPLE // max(sum(map(stable_bytes, sample.values())), 1)
        if min(affordable, len(self)) > _FIRST_SAMPLE:
            sample = self._sample(min(affordable, _MOST_SAMPLE))
        self._digest = self._keys.digest.hex() + digest(sample)
        self._stored_bytes = {name: max(stable_bytes(part) // max(len(part), 1), 1) for name, part in sample.items()}
        rows = max(_BLOCK_BYTES // (sum(self._stored_bytes.values()) or _KEY_BYTES), 1)
        self.block_starts = np.arange(0, len(self), rows, dtype=np.int64)

    def _sample(self, count: int) -> Batch:
        rows = spread_rows(len(self), count)
        values, places = self._fetch(rows, {name: one.former or one for name, one in self._selected.items()})
        order = np.arange(len(rows)) if places is None else places
        return {name: batch.take(column_of(self, name, one, field_of(one)), order) for name, one in values.items()}

    def present(self, outputs: Mapping[str, Output]) -> None:
        super().present(outputs)
        self._sizes_of_rows = {name: self._row_bytes(name) for name in outputs}
        counts = np.diff(self.block_edges)
        sizes = {size: counts * size for size in set(self._sizes_of_rows.values())}
        self.block_bytes = {name: sizes[size] for name, size in self._sizes_of_rows.items()}

    def __len__(self) -> int:
        return self._keys.count

    def __str__(self) -> str:
        return str(self._relation)

    @property
    def fingerprint(self) -> str:
        return self._digest

    def content_version(self, columns: Sequence[str]) -> str | None:
        """A server does not say when it is written to, and a view or a query may read a clock or other files."""
        if not self.files or self._relation.kind in ("view", "query"):
            return None
        path = os.path.realpath(self.files[0].path)
        logs = [name for name in (f"{path}-wal", f"{path}.wal") if os.path.exists(name)]
        return self.files_version(self._relation.sql, self._key.columns, files.version(logs), *self._revised(columns))

    def _revised(self, columns: Sequence[str]) -> list[str]:
        """Return the columns that had other values in release 0.2.0, such as structs that gain others' members."""
        search = f"SELECT 1 FROM {self._relation.sql} AS s WHERE"
        conditions = {name: one for name in self._stored_names(columns) if (one := self._selected[name].revised)}
        found = [name for name, one in conditions.items() if self._database.rows(self, f"{search} {one} LIMIT 1")]
        return found + [name for name in columns if self._outputs[name].widen is not None]

    def check_unchanged(self) -> None:
        self._database.check()

    def close(self) -> None:
        self._database.pool.close()

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        return (self.read_columns(np.arange(asked.start, asked.stop), columns, Place()) for asked in ranges)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Read just these rows, with one query."""
        if not len(rows):
            return batch.empty({name: self.schema[name] for name in columns})
        rising, back = (rows, None) if (rows[1:] > rows[:-1]).all() else np.unique(rows, return_inverse=True)
        values, places = self._fetch(rising, {name: self._selected[name] for name in self._stored_names(columns)})
        self._require_same_types(values)
        if back is not None:
            places = back if places is None else places[back]
        found: Batch = {}
        for name in columns:
            field, is_stored = self.schema[name], self._outputs[name].stored is not None
            column = self._column(name, values, len(rows), name in place.coded)
            order = places if is_stored else None
            if (shape := dense_shape(field)) is None or type(column) is not np.ndarray:
                if order is None and not isinstance(column, list):  # it may share Arrow's memory
                    order = np.arange(len(rows))
                found[name] = column if order is None else batch.take(column, order)
            elif order is None:
                found[name] = out = place(name, (len(rows), *shape), field.dtype)
                out[...] = column
            else:
                found[name] = batch.take(column, order, partial(place, name))
        place.decoded = len(rising) * sum(self._sizes_of_rows[name] for name in columns)
        return found

    def _fetch(self, rows: Indices, selected: Mapping[str, Selected]) -> tuple[dict[str, Values], Indices | None]:
        """Return values that hold these rising rows, and where each row is among them, unless that is in order."""
        key, wanted = self._key, self._keys.at(rows)
        identity = Selected((key.literal or key.columns[0],), examples=("''" if key.literal else "0",))
        projection = Projection([identity, *selected.values()])
        result = self._run(projection, self._conditions(rows, wanted) if len(rows) else ["1 = 0"], len(rows))
        places = self._places(rows, wanted, *projection.parts(result, identity)) if len(rows) else None
        return {name: projection.values(self, name, one, result) for name, one in selected.items()}, places

    def _require_same_types(self, values: Mapping[str, Values]) -> None:
        for name, one in values.items():
            if getattr(one, "type", None) != self.types[name] and field_of(one) != self.fields[name]:
                raise DataError(
                    f"column {name!r} of {self} was {self.fields[name]} when it was opened, and holds values of "
                    "another type now; open it again"
                )

    def _conditions(self, rows: Indices, wanted: Array) -> list[str]:
        key, breaks = self._key, np.flatnonzero(np.diff(rows) != 1)
        if len(breaks) >= _MOST_RANGES or (len(breaks) + 1) * _LEAST_RANGE_ROWS > len(rows):
            return [self._database.among(key, list(map(str, wanted.tolist())))]
        columns = ", ".join(key.columns)
        ends = zip(wanted[np.append(0, breaks + 1)].tolist(), wanted[np.append(breaks, -1)].tolist(), strict=True)
        ranges = [f"({columns}) >= ({low}) AND ({columns}) <= ({high})" for low, high in ends]
        return ranges if key.one_range else [text.balanced("OR", ranges)]

    def _run(self, projection: Projection, conditions: Sequence[str], rows: int) -> Any:
        guard = f" AND {self._key.guard}" if self._key.guard else ""
        selects = [f"SELECT {projection.sql} FROM {self._relation.sql} AS s WHERE {one}{guard}" for one in conditions]
        return self._database.run(self, self._database.results(selects, projection.examples, rows, as_table))

    def _places(self, rows: Indices, wanted: Array, column: Any) -> Indices | None:
        """Return where each wanted key is in the result, or None if they are the same. Newer rows are passed over."""
        if self._key.literal is None and not pa.types.is_integer(column.type):
            raise DataError(f"the key {self._key.name} of {self} holds other values than integers now; open it again")
        got = as_keys(self._key, column)
        if len(got) == len(wanted) and (got == wanted).all():
            return None
        if self._key.literal is None:
            owners = np.minimum(wanted.searchsorted(got), len(wanted) - 1)
            owners[wanted[owners] != got] = -1
        else:
            numbers = dict(zip(wanted.tolist(), range(len(wanted)), strict=True))
            owners = np.fromiter(map(numbers.get, got.tolist(), repeat(-1)), np.int64, len(got))
        kept = np.flatnonzero(owners >= 0)
        counts = np.bincount(owners[kept], minlength=len(wanted))
        if len(odd := np.flatnonzero(counts != 1)):
            raise self._changed(int(rows[odd[0]]), wanted[odd[0]], int(counts[odd[0]]))
        places = np.empty(len(wanted), np.int64)
        places[owners[kept]] = kept
        return places

    def _changed(self, row: int, key: object, count: int) -> DataError:
        where = f"{self.locate_row(row)}, with {self._key.name} = {key!s:.100},"
        if count:
            return DataError(f"{where} shares its key with a newer row; make the key unique, and open it again")
        moved = ", or rows have been changed or moved, which a primary key would allow" * bool(self._key.guard)
        return DataError(f"{where} has vanished since it was opened{moved}; open it again, or read a copy")
