"""Reading consecutive rows of one open array."""

from collections.abc import Collection
from itertools import product
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, store
from stoker.errors import DataError
from stoker.sources.hdf5 import filters
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, h5py

# For chunks smaller than this, HDF5's own loop is faster than one in Python.
_LEAST_RAW_BYTES = 8 << 10


class Reader:
    """Gives rows in `dtype`, which of a compound type may have only the wanted `fields`. For one thread.

    With `raw`, it may decode chunks itself. `label` names the column and the file in errors.
    """

    def __init__(self, dataset: Any, layout: Layout, fields: Collection[str | None], raw: bool, label: str) -> None:
        self._dataset, self._layout, self._label = dataset, layout, label
        self._chunk_bytes = layout.chunk_bytes
        self._raw = raw and layout.exact and bool(layout.filters) and self._chunk_bytes >= _LEAST_RAW_BYTES
        self._raw = self._raw and filters.can_undo(layout.filters)
        self.dtype = dtype = layout.dtype
        if not self._raw and None not in fields:
            self.dtype = np.dtype([(name, dtype[name]) for name in dtype.names or () if name in fields])
        # Made when HDF5 is first asked for values.
        self._type: Any = None
        self._space: Any = None
        # Compression adds a little to a chunk that it cannot shrink.
        self._scratch = np.empty(self._chunk_bytes * 9 // 8 + 64 if self._raw else 0, np.uint8)

    def read(self, start: int, stop: int, out: Array | None = None) -> Array:
        """Return the rows, in `out` if that has their dtype."""
        shape = (stop - start, *self._layout.shape[1:])
        if out is None or out.dtype != self.dtype.base:
            out = np.empty(shape, self.dtype)
        if not out.size:
            return out
        origin = (0,) * (len(shape) - 1)
        if not self._raw:
            self._through_h5py((start, *origin), shape, out)
            return out
        chunks = self._layout.chunks
        assert chunks is not None
        if shape == chunks and not start % chunks[0] and (chunk := self._decode((start, *origin), chunks)) is not None:
            _copy(chunk, out)
            return out
        axes = (range(0, size, step) for size, step in zip(shape[1:], chunks[1:], strict=True))
        for corner in product(range(start - start % chunks[0], stop, chunks[0]), *axes):
            first = max(corner[0], start)
            later = (slice(at, at + step) for at, step in zip(corner[1:], chunks[1:], strict=True))
            target = out[(slice(first - start, corner[0] + chunks[0] - start), *later)]
            if (chunk := self._decode(corner, chunks)) is None:
                chunk = np.empty(target.shape, target.dtype)
                self._through_h5py((first, *corner[1:]), target.shape[: len(shape)], chunk)
            else:
                chunk = chunk[first - corner[0] :][tuple(map(slice, target.shape))]
            _copy(chunk, target)
        return out

    def _decode(self, corner: tuple[int, ...], chunks: tuple[int, ...]) -> Array | None:
        """Return a whole chunk, or None if HDF5 must say what it holds, as for one that was never written."""
        layout = self._layout
        try:
            with h5py._objects.phil:  # h5py 3.14 does not take its lock here
                skipped, data = self._dataset.read_direct_chunk(corner, out=self._scratch)
        except FAILURES:
            return None
        size = self._chunk_bytes
        # A file may leave its edge chunks unfiltered. No mask says so, and h5py cannot ask.
        if len(data) == size and any(at + n > end for at, n, end in zip(corner, chunks, layout.shape, strict=True)):
            return None
        try:
            data = filters.undo(self._scratch[: len(data)], layout.filters, skipped, size)
        except filters.Damaged as problem:
            raise self._damaged(corner[0], min(corner[0] + chunks[0], layout.shape[0]), problem) from None
        return np.ndarray(chunks, self.dtype, data)

    def _through_h5py(self, corner: tuple[int, ...], shape: tuple[int, ...], out: Array) -> None:
        if not out.dtype.hasobject:
            # HDF5 leaves the memory as it is where nothing was written and there is no fill value.
            out.reshape(-1).view(np.uint8)[...] = 0
        if self._space is None:
            self._space, stored = self._dataset.get_space(), self._dataset.get_type()
            # Opaque types convert only to themselves.
            self._type = stored if stored.get_class() == h5py.h5t.OPAQUE else h5py.h5t.py_create(self.dtype)
        try:
            self._space.select_hyperslab(corner, shape)
            self._dataset.read(h5py.h5s.create_simple(shape), self._space, out, self._type)
        except FAILURES as error:
            if missing := filters.unavailable(self._layout.filters):
                raise DataError(
                    f"{self._label} needs HDF5 filter {missing[0]}, which neither h5py nor hdf5plugin has; "
                    "install that plugin and name its folder in HDF5_PLUGIN_PATH"
                ) from None
            step = (self._layout.chunks or (1,))[0]
            stop = min(-(-(corner[0] + shape[0]) // step) * step, self._layout.shape[0])
            raise self._damaged(corner[0] - corner[0] % step, stop, error) from error

    def _damaged(self, start: int, stop: int, problem: Exception) -> DataError:
        return DataError(
            f"rows {start}-{stop - 1} of {self._label} cannot be read: {problem}; "
            "the file is damaged, so copy or write it again"
        )


def _copy(source: Array, target: Array) -> None:
    """NumPy is slow over a short last axis and over fields, so each run of bytes is copied as one item."""
    if source.ndim > 1 and not target.flags.c_contiguous:
        run = np.dtype((np.void, source.shape[-1] * source.itemsize))
        source, target = source.view(run), target.view(run)
    elif source.dtype.names:
        source, target = source.view(np.uint8), target.view(np.uint8)
    store(source, target)
