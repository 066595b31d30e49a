"""Arrays whose rows lie along a later axis than the first."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.boxes import Crops
from stoker.columns.schema import Batch, Field, dense_bytes
from stoker.errors import DataError
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.cf.source import Wrapper
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.storage.files import Extent

# The size of a block where nothing is chunked, and that up to which small chunks are grouped.
_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 1 << 20, 64 << 10


def turned(stored: ColumnSource, axis: int) -> ColumnSource:
    """Return a source of one array, whose shape is the same in each of its files, with `axis` as the rows."""
    return Turned(stored, axis) if axis else stored


class Turned(Wrapper, BlockSource):
    """Some of its rows are a box of the stored array, which is whole on every other axis."""

    def __init__(self, stored: Any, axis: int) -> None:
        super().__init__(stored)
        name, field = next(iter(stored.schema.items()))
        chunks = stored.chunk_shape(name) if hasattr(stored, "chunk_shape") else None
        if chunks is None:
            raise DataError(
                f"column {name!r} in {stored} holds strings or records, whose rows must be their first dimension; "
                "leave it out with columns=[...], or save it transposed"
            )
        self._name, self._axis, self.mapped_row_bytes = name, axis, 0
        self._shape: tuple[int, ...] = (int(stored.file_starts[1]), *field.shape)
        self._length, self._files = self._shape[axis], len(stored.file_starts) - 1
        self.schema = {name: Field(field.dtype, self._shape[:axis] + self._shape[axis + 1 :])}
        row_bytes = max(dense_bytes(self.schema), 1)
        unit = chunks[axis - 1] if chunks else _BLOCK_BYTES // row_bytes or 1
        within = np.arange(0, self._length, unit * (_LEAST_BLOCK_BYTES // (unit * row_bytes) or 1))
        self.block_starts = (self.file_starts[:-1, None] + within).ravel()
        self.block_bytes = {name: np.diff(self.block_edges) * row_bytes}

    def __len__(self) -> int:
        return self._length * self._files

    @property
    def file_starts(self) -> Indices:
        return np.arange(self._files + 1) * self._length

    def _box(self, start: int, stop: int) -> Crops:
        file, row = divmod(start, self._length)
        count = self._shape[0]
        origins = np.zeros((count, self._axis), np.int64)
        origins[:, -1] = row
        return Crops(np.arange(count) + file * count, origins, (*self._shape[1 : self._axis], stop - start))

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            box = self._stored.read_crops(self._box(asked.start, asked.stop), columns, Place())[self._name]
            yield {self._name: np.moveaxis(box, self._axis, 0)}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        boxes = (self._box(int(rows[low]), int(rows[high - 1]) + 1) for _, low, high in self._by_block(rows))
        return [extent for box in boxes for extent in self._stored.crop_ranges(box, columns)]

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} along axis {self._axis}"

    def content_version(self, columns: Sequence[str]) -> str | None:
        version = super().content_version(columns)
        return version and f"{version} along axis {self._axis}"

    def locate_row(self, row: int) -> str:
        file, there = divmod(row, self._length)
        return f"row {there} of {self.file_paths[file]}"
