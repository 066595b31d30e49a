"""Arrays that lie uncompressed in files, whatever header comes before them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array, Indices, native, offsets_of
from stoker.columns.boxes import Crops
from stoker.columns.schema import Batch, Field
from stoker.sources.column_source import ColumnSource
from stoker.sources.opened import Chain, Opened
from stoker.sources.protocol import Place
from stoker.storage.files import Extent, File
from stoker.storage.records import Records, Segment


class Stored(NamedTuple):
    """Where an array lies. Its first axis is the rows."""

    file: File
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FlatArrays(ColumnSource):
    """Arrays of one dtype and row shape, one after another.

    `columns` gives each column its field of a structured dtype, or None for the array whole. By default they
    are the fields, or else `data`.
    """

    def __init__(self, arrays: Sequence[Stored], format: str, columns: Mapping[str, str | None] | None = None) -> None:
        first = arrays[0]
        self.format, self.files = format, [array.file for array in arrays]
        self._dtype, self._shape = first.dtype, first.shape[1:]
        self._fields = dict(columns or {field: field for field in self._dtype.names or ()} or {"data": None})
        self._offsets = [array.offset for array in arrays]
        self._file_starts = offsets_of(np.array([array.shape[0] for array in arrays], np.int64))
        self._count = int(self._file_starts[-1])
        self.mapped_row_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._runs: dict[tuple[int, int], Records] = {}
        self._by_column = _is_by_column(first)
        if self._by_column:
            size = self._dtype.itemsize
            self._records = Records([Segment(first.file, first.offset, math.prod(first.shape))], size, size)
        else:
            stretches = [Segment(array.file, array.offset, array.shape[0]) for array in arrays]
            self._records = Records(stretches, self.mapped_row_bytes, self.mapped_row_bytes)
        dtypes = {name: self._dtype if field is None else self._dtype[field] for name, field in self._fields.items()}
        self.schema = {key: Field(native(dtype.base), self._shape + dtype.shape) for key, dtype in dtypes.items()}

    def __len__(self) -> int:
        return self._count

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file, and then the number of rows."""
        return self._file_starts

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        shape = (len(rows), *self._shape)
        if self._dtype.isnative and not self._dtype.names and not self._by_column and len(columns) == 1:
            out = place(columns[0], shape, self._dtype)
            self._gather(rows, out)
            return {columns[0]: out}
        if self._by_column:
            stored = np.empty(shape[::-1], self._dtype)
            self._gather(self._items(rows), stored.reshape(-1))
            stored = stored.T
        else:
            self._gather(rows, stored := np.empty(shape, self._dtype))
        batch: Batch = {}
        for name in columns:
            field = self._fields[name]
            values = stored if field is None else stored[field]
            batch[name] = out = place(name, values.shape, self.schema[name].dtype)
            out[...] = values
        return batch

    def _items(self, rows: Indices) -> Indices:
        items: Indices = np.arange(math.prod(self._shape))[:, None] * self._count + rows
        return items.ravel()

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        return self._records.extents(self._items(rows) if self._by_column else rows)

    def _gather(self, records: Indices, out: Array) -> None:
        if out.size:
            self._records.gather(records, out, self.check_unchanged)

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        return None if self._dtype.names else ()

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        runs, numbers = self._runs_of(crops)
        outs = {name: place(name, crops.shape_of(self._shape), native(self._dtype)) for name in columns}
        for out in outs.values():
            runs.gather(numbers, out.reshape(len(numbers), -1), self.check_unchanged)
            if not self._dtype.isnative:
                out.byteswap(inplace=True)
        return dict(outs)

    def crop_ranges(self, crops: Crops, columns: Sequence[str]) -> Iterable[Extent]:
        runs, numbers = self._runs_of(crops)
        return runs.extents(np.sort(numbers))

    def _runs_of(self, crops: Crops) -> tuple[Records, Indices]:
        """Return overlapping records, each a run along the crops' last axis, and the numbers of those needed."""
        if self._by_column:
            steps = np.cumprod([self._count, *self._shape[:-1]])
            inside = np.tensordot(steps, np.indices(crops.shape_of(self._shape)[1:]), 1).ravel()
            return self._records, ((crops.rows + crops.origins @ steps[: len(crops.shape)])[:, None] + inside).ravel()
        *outer, length = crops.shape
        axes, item = self._shape[: len(crops.shape)], math.prod(self._shape[len(crops.shape) :]) * self._dtype.itemsize
        # A file has no run that begins too near its end.
        counts = np.maximum(np.diff(self._file_starts) * math.prod(axes) - length + 1, 0)
        if (runs := self._runs.get(key := (length, item))) is None:
            segments = list(map(Segment, self.files, self._offsets, counts.tolist()))
            runs = self._runs[key] = Records(segments, item, length * item)
        files = self._file_starts.searchsorted(crops.rows, "right") - 1
        firsts = offsets_of(counts)[files] + (crops.rows - self._file_starts[files]) * math.prod(axes)
        firsts += np.ravel_multi_index(tuple(crops.origins.T), axes)
        steps = np.ravel_multi_index(tuple(np.indices((*outer, 1))), axes)
        return runs, (firsts[:, None] + steps.ravel()).ravel()

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(self._dtype.descr, self._fields, self._offsets)

    def file_options(self, columns: Sequence[str]) -> str | None:
        """An NPY file says for itself where its array lies and what that holds."""
        return ascii(self._fields) if self.format == "npy" else None

    def locate_row(self, row: int) -> str:
        file, there = self._records.locate(row)
        return f"row {there} of {file.path}"

    def check_unchanged(self) -> None:
        for records in (self._records, *list(self._runs.values())):
            records.check()


def _is_by_column(array: Stored) -> bool:
    return array.fortran and math.prod(array.shape[1:]) > 1


def open_stored(arrays: Sequence[Stored], format: str) -> Opened:
    """Return one source for each run of like arrays."""

    def likeness(numbered: tuple[int, Stored]) -> object:
        number, array = numbered
        return number if _is_by_column(array) else (array.dtype, array.shape[1:])

    # A writer that had no rows to save often saves the wrong dtype and shape.
    arrays = [array for array in arrays if array.shape[0]] or arrays[:1]
    parts = [FlatArrays([array for _, array in run], format) for _, run in groupby(enumerate(arrays), likeness)]
    return Chain(parts, [part.files[0].path for part in parts])
