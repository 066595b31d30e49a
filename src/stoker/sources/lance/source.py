"""The live rows of one version of a Lance table.

Lance can fetch any row, but a run of small rows costs a fortieth as much for each. So fragments are cut into blocks.
"""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, dense_bytes, dense_shape
from stoker.sources.arrow.convert import ArrowArray, ArrowField, field_for, pa, to_coded, to_column
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.lance.columns import array_in, chosen_names
from stoker.sources.lance.table import Table
from stoker.sources.protocol import Place
from stoker.sources.table_axes import nested_fields

# A block has the first size, or more if each column would get too little for its calls. The order depends on these.
_BLOCK_BYTES, _COLUMN_BYTES, _MOST_BLOCK_BYTES = 2 << 20, 128 << 10, 8 << 20
# Rows are sampled for their sizes: a few, and then as many more as these limits allow.
_FIRST_SAMPLES, _MOST_SAMPLES, _MOST_SAMPLED_BYTES = 4, 512, 8 << 20
_SURVEYED_ROWS = 1024
# To fetch a row by itself takes as long as to scan this much.
_SEEK_BYTES = 8 << 10
# Without this, Lance gives a blob's place in a file instead of its bytes.
_BLOBS = "all_binary"


class Lance(BlockSource):
    format = "lance"

    def __init__(self, table: Table, columns: Sequence[str] | None) -> None:
        self._table, self.table_version = table, table.version
        names = chosen_names(table.handle().dataset.schema, columns, table.path)
        with table.reading() as handle:
            self._fragment_starts = offsets_of(np.array([one.count_rows() for one in handle.fragments], np.int64))
            read, described = (
                handle.dataset.scanner(names, blob_handling=way).projected_schema for way in (_BLOBS, None)
            )
        self._blobs = {name for name in names if read.field(name).type != described.field(name).type}
        fields = {name: _as_read(read.field(name)) for name in names}
        self.schema = {name: field_for(field) for name, field in fields.items()}
        types = {name: field.type for name, field in fields.items()}
        self.schema = {**self.schema, **nested_fields(types, self._whole, table.manifest, table.fingerprint)}
        self._row_bytes = sizes = self._column_bytes()
        wanted = min(max(_BLOCK_BYTES, _COLUMN_BYTES * len(names)), _MOST_BLOCK_BYTES)
        self.block_starts = _cut(self._fragment_starts, max(wanted // max(sum(sizes.values()), 1), 1))
        self.block_bytes = {name: np.diff(self.block_edges) * size for name, size in sizes.items()}

    def _whole(self, name: str) -> Generator[ArrowArray, None, None]:
        with self._table.reading() as handle:
            for rows in handle.dataset.to_batches(
                [name], batch_size=_SURVEYED_ROWS, batch_readahead=2, fragment_readahead=1
            ):
                yield from array_in(pa.Table.from_batches([rows]), name).chunks

    def _column_bytes(self) -> dict[str, int]:
        """Return the mean size of a row in each column, from a sample where the type does not tell it."""
        sizes = {name: dense_bytes({name: field}) for name, field in self.schema.items()}
        if len(self) and (uneven := [name for name, field in self.schema.items() if dense_shape(field) is None]):
            first = sum(self._sampled_bytes(uneven, _FIRST_SAMPLES).values())
            sizes |= self._sampled_bytes(uneven, min(max(_MOST_SAMPLED_BYTES // first, _FIRST_SAMPLES), _MOST_SAMPLES))
        return sizes

    def _sampled_bytes(self, columns: Sequence[str], count: int) -> dict[str, int]:
        # Steps of the golden ratio are spread evenly, and fall in with no period that the rows may have.
        rows = np.unique((np.arange(count) * 0.6180339887498949 % 1 * len(self)).astype(np.int64))
        sample = self._converted(self._take(rows, columns), columns, frozenset())
        return {name: -(-_decoded_size(column) // len(rows)) for name, column in sample.items()}

    def __len__(self) -> int:
        return int(self._fragment_starts[-1])

    def __str__(self) -> str:
        return str(self._table)

    @property
    def fingerprint(self) -> str:
        return self._table.fingerprint

    def content_version(self, columns: Sequence[str]) -> str:
        return f"lance {self.fingerprint}"

    def check_unchanged(self) -> None:
        self._table.handle()

    def close(self) -> None:
        self._table.close()

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Fetch the rows one by one if that is quicker than to scan the ranges in which they lie."""
        rising = rows if (rows[1:] > rows[:-1]).all() else np.unique(rows)
        spans = self._by_block(rising) if len(rows) else []
        between = sum(int(rising[high - 1] - rising[low]) + 1 - (high - low) for _, low, high in spans)
        size = sum(self._row_bytes[name] for name in columns)
        if between * size + 16 * _SEEK_BYTES * max(len(spans) - 1, 0) <= len(rising) * _SEEK_BYTES:
            return super().read_columns(rows, columns, place)
        place.decoded = len(rising) * size
        found, order = self._converted(self._take(rising, columns), columns, place.coded), rising.searchsorted(rows)
        return {name: batch.take(column, order, partial(place, name)) for name, column in found.items()}

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            asked.decoded = asked.stop - asked.start
            yield self._converted(self._scan(asked.start, asked.stop, columns), columns, asked.coded)

    def _scan(self, start: int, stop: int, columns: Sequence[str]) -> Any:
        """Return consecutive rows of one fragment."""
        number, count = int(self._fragment_starts.searchsorted(start, "right")) - 1, stop - start
        offset = start - int(self._fragment_starts[number])
        with self._table.reading() as handle:
            options = {"offset": offset, "limit": count, "batch_size": count, "blob_handling": _BLOBS}
            return handle.fragments[number].scanner(columns=list(columns), **options).to_table()

    def _take(self, rows: Indices, columns: Sequence[str]) -> Any:
        """Return scattered rows. Only a scan gives the bytes of blobs."""
        if not self._blobs.isdisjoint(columns):
            return pa.concat_tables(self._scan(row, row + 1, columns) for row in rows.tolist())
        with self._table.reading() as handle:
            return handle.dataset.take(rows.tolist(), list(columns))

    def _converted(self, table: Any, columns: Sequence[str], coded: frozenset[str]) -> Batch:
        found = {}
        for name in columns:
            array, field = array_in(table, name), self.schema[name]
            found[name] = to_coded(array) if name in coded and field == OBJECTS else to_column(array, field)
        return found


def _as_read(stored: ArrowField) -> ArrowField:
    """Return a field in the type that `array_in` gives it."""
    return stored.with_type(array_in(pa.Table.from_batches([], pa.schema([stored])), stored.name).type)


def _cut(edges: Indices, most: int) -> Indices:
    """Return the starts of equal blocks of at most so many rows, none of which crosses an edge."""
    starts = [np.empty(0, np.int64)]
    for first, count in zip(edges[:-1].tolist(), np.diff(edges).tolist(), strict=True):
        if blocks := -(-count // most):
            starts.append(first + np.arange(blocks) * count // blocks)
    return np.concatenate(starts)


def _decoded_size(value: Any) -> int:
    """Return about how many bytes a column takes. The order depends on it, so it may not depend on the interpreter."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(OBJECT_BYTES + _decoded_size(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 0))
