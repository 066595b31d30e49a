"""Indexed records as a source."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, Batch, Column, dense_bytes, dense_shape
from stoker.errors import DataError
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.sources.tfrecord.decode import BadRecord, decode
from stoker.sources.tfrecord.features import Feature
from stoker.sources.tfrecord.table import Table
from stoker.storage.files import Extent

# These fix the blocks, and so the order that saved states depend on.
_WIDE_BYTES = 4096
_BLOCK_BYTES, _MOST_BLOCKS = 64 << 10, 1 << 20


def source_of(table: Table, features: Mapping[str, Feature], growth: Mapping[str, float]) -> "TFRecords":
    """Wide records are read one by one. For narrow ones that would cost more than parsing, so they come in blocks."""
    narrow = table.edges[-1] < _WIDE_BYTES * len(table)
    return (Blocked if narrow else TFRecords)(table, features, growth)


class TFRecords(ColumnSource):
    """`growth` is, for each column that is no plain array, its bytes in memory for each byte of the files."""

    format = "tfrecord"

    def __init__(self, table: Table, features: Mapping[str, Feature], growth: Mapping[str, float]) -> None:
        self._table, self._features = table, features
        self.files = [shard.file for shard in table.shards]
        self.schema = {name: feature.field for name, feature in features.items()}
        self.mapped_row_bytes = int(table.edges[-1]) // max(len(table), 1)
        # What each column takes in memory: for each row, and for each byte of the files.
        self._costs = {
            name: (dense_bytes({name: field}) or (OBJECT_BYTES if field.dtype.hasobject else 8), growth.get(name, 0))
            for name, field in self.schema.items()
        }

    def __len__(self) -> int:
        return len(self._table)

    @property
    def file_starts(self) -> Indices:
        return self._table.starts

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        features = {name: self._features[name] for name in columns}
        if not len(rows):
            return batch.empty({name: self.schema[name] for name in columns})
        shapes = {name: shape for name in columns if (shape := dense_shape(self.schema[name])) is not None}
        plain = {name: place(name, (len(rows), *shape), self.schema[name].dtype) for name, shape in shapes.items()}
        parts: dict[str, list[Column]] = {name: [] for name in columns}
        for span, data, starts, sizes in self._table.pieces(rows):
            try:
                outs = {name: out[span] for name, out in plain.items()}
                piece = decode(data, starts, sizes, features, outs, place)
            except BadRecord as bad:
                raise self._explain(bad, int(rows[span][bad.place])) from None
            for name, column in piece.items():
                parts[name].append(column)
        result: Batch = {}
        for name, own in parts.items():
            if name in plain and all(type(part) is np.ndarray for part in own):
                result[name] = plain[name]
            else:
                result[name] = own[0] if len(own) == 1 else batch.join(own, partial(place, name))
        return result

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> list[Extent]:
        return self._table.extents(rows)

    def _explain(self, bad: BadRecord, row: int) -> DataError:
        shard, place = self._table.locate(row)
        shard.file.check()
        stale = f", or delete {shard.index} if that is stale" if bad.misplaced and shard.index else ""
        return DataError(f"{place} {bad.problem}{stale}")

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        costs = map(self._costs.__getitem__, columns)
        return sum(fixed + int(growth * self.mapped_row_bytes) for fixed, growth in costs)

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version({name: self._features[name] for name in columns})

    def file_options(self, columns: Sequence[str]) -> str:
        return ascii([self._features[name] for name in columns])

    def locate_row(self, row: int) -> str:
        return self._table.locate(row)[1]


class Blocked(TFRecords, BlockSource):
    """Its blocks are only a hint, as any record can still be read alone."""

    def __init__(self, table: Table, features: Mapping[str, Feature], growth: Mapping[str, float]) -> None:
        super().__init__(table, features, growth)
        total = int(table.edges[-1])
        marks = table.edges.searchsorted(np.arange(0, total, max(_BLOCK_BYTES, total // _MOST_BLOCKS)))
        edges = np.union1d(marks, table.starts)
        self.block_starts = edges[:-1]
        self.block_bytes = _BlockBytes(self._costs, np.diff(edges), np.diff(table.edges[edges]))

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        place.decoded = len(rows) * self.estimate_row_bytes(columns)
        return super().read_columns(rows, columns, place)

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            yield self.read_columns(np.arange(asked.start, asked.stop), columns, Place())


class _BlockBytes(Mapping[str, Indices]):
    """Made when asked for, since there may be thousands of columns and a million blocks."""

    def __init__(self, costs: Mapping[str, tuple[int, float]], counts: Indices, stored: Indices) -> None:
        self._costs, self._counts, self._stored = costs, counts, stored

    def __getitem__(self, name: str) -> Indices:
        fixed, growth = self._costs[name]
        sizes: Indices = self._counts * fixed + (self._stored * growth).astype(np.int64)
        return sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)
