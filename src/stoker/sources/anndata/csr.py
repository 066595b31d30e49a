"""The rows of a CSR matrix on disk."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.columns import sparse
from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.schema import Batch
from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Tree
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.cf.source import Wrapper
from stoker.sources.protocol import Place
from stoker.storage.files import Extent

# Rows do not end where chunks do, so each block shares a chunk with the next. With so many chunks in a block, one in
# so many is decoded twice. These two fix the blocks, and so the order.
_BLOCK_CHUNKS, _LEAST_BLOCK_BYTES = 8, 128 << 10
_OFFSET_BYTES = 8


class CsrRows(Wrapper, BlockSource):
    """It keeps `indptr` in memory, and reads `data` and `indices` a block at a time."""

    def __init__(self, tree: Tree, name: str, path: str, element: Element) -> None:
        self._name, self._where = name, tree.where
        self._data, self._indices, indptr = (tree.vector(f"{path}/{part}") for part in ("data", "indices", "indptr"))
        super().__init__(self._data.source)
        self._parts: list[Any] = [vector.source for vector in (self._data, self._indices, indptr)]
        shape = np.ravel(element.attributes.get("shape", element.attributes.get("h5sparse_shape", ())))
        if shape.size != 2 or shape.dtype.kind not in "iu" or not 0 <= shape[1] <= sparse.MOST_COLUMNS:
            raise self._damaged(f"its shape is {shape.tolist()}")
        if self._data.dtype.kind not in "biufc" or {self._indices.dtype.kind, indptr.dtype.kind} - {"i", "u"}:
            raise self._damaged("its indices and indptr must be integers, and its data numbers")
        if len(indptr) != shape[0] + 1 or not len(indptr):
            raise self._damaged(f"it has {shape[0]:,} rows, and its indptr has {len(indptr):,} items, not one more")
        self._width, self._indptr = int(shape[1]), indptr.read(np.array([0]), np.array([len(indptr)]))
        most = min(len(self._data), len(self._indices))
        if self._indptr[0] or self._indptr[-1] > most or (self._indptr[1:] < self._indptr[:-1]).any():
            raise self._damaged(f"its indptr must rise from 0 to at most the number of its values, {most:,}")
        self.schema = {name: sparse.field(self._data.dtype, self._width)}
        self._entry_bytes = sparse.entry_dtype(self.schema[name]).itemsize
        self._divide()

    def _damaged(self, problem: str) -> DataError:
        return DataError(f"{self._name!r} in {self._where} is no valid CSR matrix: {problem}; write the file again")

    def _divide(self) -> None:
        """Each block begins with the first row that begins in some chunk."""
        self._unit = unit = max(self._data.unit, self._indices.unit)
        step = unit * max(_BLOCK_CHUNKS, _LEAST_BLOCK_BYTES // (unit * self._entry_bytes))
        marks = np.arange(0, max(int(self._indptr[-1]), 1), step).astype(self._indptr.dtype)
        starts = np.unique(self._indptr.searchsorted(marks))
        self.block_starts = starts[starts < len(self)].astype(np.int64)
        entries = np.diff(self._indptr[self.block_edges].astype(np.int64))
        self.block_bytes = {self._name: entries * self._entry_bytes + np.diff(self.block_edges) * _OFFSET_BYTES}

    def __len__(self) -> int:
        return len(self._indptr) - 1

    @property
    def file_starts(self) -> Indices:
        return np.array([0, len(self)], np.int64)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Runs of rows, such as a window asks for, are read in one call, so that no parts need be joined."""
        breaks = np.flatnonzero(np.diff(rows) != 1)
        blocks = self.block_edges.searchsorted([rows[breaks], rows[breaks + 1]], "right")
        if not len(rows) or (blocks[0] >= blocks[1]).any():
            return super().read_columns(rows, columns, place)
        firsts, lasts = rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)]
        starts, stops = self._stretches(firsts, lasts + 1)
        place.decoded = self._decoded(starts, stops) * self._entry_bytes + len(rows) * _OFFSET_BYTES
        return {self._name: self._read_rows(rows, starts, stops)}

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            starts, stops = self._stretches([asked.start], [asked.stop])
            rows = np.arange(asked.start, asked.stop)
            asked.decoded = round(len(rows) * self._decoded(starts, stops) / max(stops.item() - starts.item(), 1))
            yield {self._name: self._read_rows(rows, starts, stops)}

    def _stretches(self, firsts: Indices | list[int], ends: Indices | list[int]) -> tuple[Indices, Indices]:
        """Return where some runs of rows begin and end among the values."""
        return self._indptr[firsts].astype(np.int64), self._indptr[ends].astype(np.int64)

    def _decoded(self, starts: Indices, stops: Indices) -> int:
        """Return how many values the chunks that hold some stretches have."""
        ends = np.minimum(-(-stops // self._unit) * self._unit, len(self._data))
        return int((ends - starts // self._unit * self._unit).sum())

    def _read_rows(self, rows: Indices, starts: Indices, stops: Indices) -> sparse.Sparse:
        offsets = offsets_of((self._indptr[rows + 1] - self._indptr[rows]).astype(np.int64))
        values, indices = self._data.read(starts, stops), self._indices.read(starts, stops)
        try:
            return sparse.from_csr(values, indices, offsets, self._width)
        except sparse.IndexOutsideRow as error:
            raise DataError(
                f"{self._name!r} has the index {error.index} in {self.locate_row(int(rows[error.row]))}, which is "
                f"outside its shape of ({len(self)}, {self._width}); the matrix is damaged, so write it again"
            ) from None

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        _, lows, highs = np.array(self._by_block(rows)).T
        stretches = self._stretches(rows[lows], rows[highs - 1] + 1)
        return [*self._data.extents(*stretches), *self._indices.extents(*stretches)]

    def content_version(self, columns: Sequence[str]) -> str | None:
        versions = [part.content_version(columns) for part in self._parts]
        return None if None in versions else ascii((versions, self._width))

    def check_unchanged(self) -> None:
        for part in self._parts:
            part.check_unchanged()

    def locate_row(self, row: int) -> str:
        return f"row {row} of {self._where}"
