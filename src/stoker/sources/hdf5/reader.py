"""Reading consecutive rows of one open array."""

from collections.abc import Collection
from operator import mul
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, store
from stoker.columns.boxes import chunks_in
from stoker.errors import DataError
from stoker.sources.hdf5 import filters
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, h5py

# For chunks smaller than this, HDF5's own loop is faster than one in Python.
_LEAST_RAW_BYTES = 8 << 10
# No memory is kept for the stored bytes of a larger chunk.
_MOST_SCRATCH_BYTES = 4 << 20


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
        small = self._raw and self._chunk_bytes <= _MOST_SCRATCH_BYTES
        self._scratch = np.empty(self._chunk_bytes * 9 // 8 + 64, np.uint8) if small else None
        self._steps = filters.applied(layout.filters, 0)

    def read(self, start: int, stop: int, out: Array | None = None) -> Array:
        """Return the rows, in `out` if that has their dtype."""
        shape = (stop - start, *self._layout.shape[1:])
        if out is None or out.dtype != self.dtype.base:
            out = np.empty(shape, self.dtype)
        if not out.size:
            return out
        chunks = self._layout.chunks
        if not self._raw or chunks is None:
            self._through_h5py((start, *(0,) * (len(shape) - 1)), shape, out)
        elif chunks[1:] == shape[1:]:
            self._read_whole_rows(start, stop, chunks, out)
        else:
            self.read_box((start,), out)
        return out

    def read_box(self, corner: tuple[int, ...], out: Array) -> None:
        """Fill a contiguous array with the box at a corner, which is 0 on the axes that it leaves out."""
        axes, chunks = len(self._layout.shape), self._layout.chunks
        if not self._raw or chunks is None:
            return self._through_h5py((*corner, *(0,) * (axes - len(corner))), out.shape[:axes], out)
        for place, inside, into in chunks_in(corner, out.shape, chunks):
            origin, target = tuple(map(mul, place, chunks)), out[into]
            is_whole = target.shape[:axes] == chunks and target.flags.c_contiguous
            data = self._decode(origin, chunks, 0, target.reshape(-1).view(np.uint8) if is_whole else None)
            if data is None:
                first = tuple(at + part.start for at, part in zip(origin, inside, strict=True))
                self._through_h5py(first, target.shape[:axes], tile := np.empty(target.shape, target.dtype))
                _copy(tile, target)
            elif not is_whole:
                _copy(np.ndarray(chunks, self.dtype, data)[inside], target)
        return None

    def _read_whole_rows(self, start: int, stop: int, chunks: tuple[int, ...], out: Array) -> None:
        """A chunk's rows are consecutive bytes of `out`, so the last filter writes them there."""
        step, origin, target = chunks[0], (0,) * (len(chunks) - 1), out.reshape(-1).view(np.uint8)
        width = self._chunk_bytes // step
        for top in range(start - start % step, stop, step):
            low, high = max(top, start), min(top + step, stop)
            part = target[(low - start) * width : (high - start) * width]
            if self._decode((top, *origin), chunks, (low - top) * width, part) is None:
                self._through_h5py((low, *origin), (high - low, *chunks[1:]), out[low - start : high - start])

    def _decode(
        self, corner: tuple[int, ...], chunks: tuple[int, ...], start: int = 0, out: Array | None = None
    ) -> Array | None:
        """Return the bytes of a chunk, or fill `out` with those from `start` on.

        Return None if HDF5 must say what it holds, as for one that was never written.
        """
        layout, size = self._layout, self._chunk_bytes
        try:
            with h5py._objects.phil:  # h5py 3.14 does not take its lock here
                room = self._room_for(corner, out) if self._scratch is None else self._scratch
                skipped, data = self._dataset.read_direct_chunk(corner, out=room)
        except FAILURES:
            return None
        # A file may leave its edge chunks unfiltered. No mask says so, and h5py cannot ask.
        if len(data) == size and any(at + n > end for at, n, end in zip(corner, chunks, layout.shape, strict=True)):
            return None
        steps = filters.applied(layout.filters, skipped) if skipped else self._steps
        try:
            return filters.undo(room[: len(data)], steps, size, start, out)
        except filters.Damaged as problem:
            raise self._damaged(corner[0], min(corner[0] + chunks[0], layout.shape[0]), problem) from None

    def _room_for(self, corner: tuple[int, ...], out: Array | None) -> Array:
        """Return memory for the stored bytes of a large chunk. They wait in `out` if they fit, which saves a copy."""
        stored = min(self._dataset.get_chunk_info_by_coord(corner).size, self._chunk_bytes * 9 // 8 + 64)
        return out if out is not None and stored <= len(out) else np.empty(stored, np.uint8)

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
