"""The rows of a CSR matrix on disk."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.columns import sparse
from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch
from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Tree
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.cf.source import Wrapper
from stoker.storage.files import Extent

# Rows do not end where chunks do, so each block shares a chunk with the next. With so many chunks in a block, one in
# so many is decoded twice. These two fix the blocks, and so the order.
_BLOCK_CHUNKS, _LEAST_BLOCK_BYTES = 8, 1 << 20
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
        self._width, self._indptr = int(shape[1]), indptr.read(0, len(indptr))
        most = min(len(self._data), len(self._indices))
        if self._indptr[0] or self._indptr[-1] > most or (self._indptr[1:] < self._indptr[:-1]).any():
            raise self._damaged(f"its indptr must rise from 0 to at most the number of its values, {most:,}")
        self.schema = {name: sparse.field(self._data.dtype, self._width)}
        self._divide(sparse.entry_dtype(self.schema[name]).itemsize)

    def _damaged(self, problem: str) -> DataError:
        return DataError(f"{self._name!r} in {self._where} is no valid CSR matrix: {problem}; write the file again")

    def _divide(self, entry_bytes: int) -> None:
        """Each block begins with the first row that begins in some chunk."""
        self._unit = unit = max(self._data.unit, self._indices.unit)
        step = unit * max(_BLOCK_CHUNKS, _LEAST_BLOCK_BYTES // (unit * entry_bytes))
        marks = np.arange(0, max(int(self._indptr[-1]), 1), step).astype(self._indptr.dtype)
        starts = np.unique(self._indptr.searchsorted(marks))
        self.block_starts = starts[starts < len(self)].astype(np.int64)
        entries = np.diff(self._indptr[self.block_edges].astype(np.int64))
        self.block_bytes = {self._name: entries * entry_bytes + np.diff(self.block_edges) * _OFFSET_BYTES}

    def __len__(self) -> int:
        return len(self._indptr) - 1

    @property
    def file_starts(self) -> Indices:
        return np.array([0, len(self)], np.int64)

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            indptr = self._indptr[asked.start : asked.stop + 1].astype(np.int64)
            low, high = indptr.item(0), indptr.item(-1)
            try:
                rows = sparse.from_csr(
                    self._data.read(low, high), self._indices.read(low, high), indptr - low, self._width
                )
            except sparse.IndexOutsideRow as error:
                raise DataError(
                    f"{self._name!r} has the index {error.index} in {self.locate_row(asked.start + error.row)}, which "
                    f"is outside its shape of ({len(self)}, {self._width}); the matrix is damaged, so write it again"
                ) from None
            decoded = min(-(-high // self._unit) * self._unit, len(self._data)) - low // self._unit * self._unit
            asked.decoded = round(len(rows) * decoded / max(high - low, 1))
            yield {self._name: rows}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        spans = [self._indptr[[rows[low], rows[high - 1] + 1]].tolist() for _, low, high in self._by_block(rows)]
        return [extent for span in spans for part in (self._data, self._indices) for extent in part.extents(*span)]

    def content_version(self, columns: Sequence[str]) -> str | None:
        versions = [part.content_version(columns) for part in self._parts]
        return None if None in versions else ascii((versions, self._width))

    def check_unchanged(self) -> None:
        for part in self._parts:
            part.check_unchanged()

    def locate_row(self, row: int) -> str:
        return f"row {row} of {self._where}"
