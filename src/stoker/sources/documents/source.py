"""Documents that lie end to end in files of tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices, offsets_of, part_at, runs_of
from stoker.columns.schema import Batch, Field
from stoker.sources.column_source import ColumnSource
from stoker.sources.flat import Stored
from stoker.sources.protocol import Place
from stoker.storage.files import Extent, File


class Shard(NamedTuple):
    tokens: Stored
    index_file: File
    edges: Indices  # where each document starts and the last ends, in tokens
    mask: File | None = None  # a byte for each token


class Documents(ColumnSource):
    """The shards have one dtype, and all or none have a mask. Eight bytes a document are held in memory."""

    def __init__(self, shards: Sequence[Shard], format: str) -> None:
        self.format = format
        self.files = [file for shard in shards for file in (shard.tokens.file, shard.index_file, shard.mask) if file]
        self.schema = {"tokens": Field(shards[0].tokens.dtype, (None,))}
        self._holders = {"tokens": [shard.tokens.file for shard in shards]}
        if masks := [shard.mask for shard in shards if shard.mask]:
            self.schema["loss_mask"], self._holders["loss_mask"] = Field(np.dtype(bool), (None,)), masks
        self._first_rows = offsets_of(np.array([len(shard.edges) - 1 for shard in shards]))
        self._first_tokens = offsets_of(np.array([shard.edges[-1] for shard in shards]))
        # Counted through all the shards, as if they were one file.
        self._edges = np.empty(self._first_rows[-1] + 1, np.int64)
        for shard, row, token in zip(shards, self._first_rows, self._first_tokens, strict=False):
            np.add(shard.edges, token, out=self._edges[row : row + len(shard.edges)])
        self.mapped_row_bytes = self.estimate_row_bytes(["tokens"])

    def __len__(self) -> int:
        return len(self._edges) - 1

    @property
    def file_starts(self) -> Indices:
        return self._first_rows

    @property
    def file_paths(self) -> Sequence[str]:
        return [file.path for file in self._holders["tokens"]]

    def lengths(self, column: str) -> Indices:
        require_columns([column], self.schema)
        return np.diff(self._edges)

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        tokens = int(self._edges[-1]) // max(len(self), 1)
        return sum(tokens * self.schema[name].dtype.itemsize + 8 for name in columns)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        owners = self._first_rows.searchsorted(rows, "right") - 1
        if (owners[1:] >= owners[:-1]).all():
            return {name: self._gather(name, rows, owners, place) for name in columns}
        order = np.argsort(rows)
        rising, owners, back = rows[order], owners[order], np.argsort(order)
        return {
            name: ragged.take(self._gather(name, rising, owners, Place()), back, partial(place, name), later=True)
            for name in columns
        }

    def _gather(self, name: str, rows: Indices, owners: Indices, place: Place) -> ragged.Ragged:
        """Read rows that are grouped by their shard."""
        dtype, starts = self.schema[name].dtype, self._edges[rows]
        lengths = self._edges[rows + 1] - starts
        offsets = offsets_of(lengths)
        values = place(name, (int(offsets[-1]),), dtype)
        places, sizes = (starts - self._first_tokens[owners]) * dtype.itemsize, lengths * dtype.itemsize
        for low, high in runs_of(owners):
            if len(out := values[offsets[low] : offsets[high]].view(np.uint8)):
                self._holders[name][owners[low]].read_ranges(places[low:high], sizes[low:high], out)
        return ragged.unchecked(values, offsets)

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        bounds = rows.searchsorted(self._first_rows)
        for owner in np.flatnonzero(np.diff(bounds)).tolist():
            own = rows[bounds[owner] : bounds[owner + 1]]
            starts, lengths = self._edges[own] - self._first_tokens[owner], self._edges[own + 1] - self._edges[own]
            for name in columns:
                size = self.schema[name].dtype.itemsize
                yield Extent(self._holders[name][owner], starts * size, lengths * size)

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def locate_row(self, row: int) -> str:
        owner, there = part_at(self._first_rows, row)
        return f"document {there} of {self._holders['tokens'][owner].path}"


def read_array(file: File, offset: int, count: int, dtype: str) -> Array:
    out = np.empty(count, dtype)
    if count:
        file.read_ranges(np.array([offset], np.int64), np.array([out.nbytes], np.int64), out.view(np.uint8))
    return out


def rises(edges: Indices, end: int) -> bool:
    """Return whether they go from 0 to `end` and never fall."""
    return bool(len(edges) and edges[0] == 0 and edges[-1] == end and (edges[1:] >= edges[:-1]).all())
