"""An HDF5 file, as AnnData looks at it."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Vector
from stoker.sources.block_source import BlockSource
from stoker.sources.column_source import ColumnSource
from stoker.sources.hdf5.access import Holder, inside
from stoker.sources.hdf5.library import FAILURES, decoded, h5py
from stoker.sources.hdf5.opening import describe, examined
from stoker.sources.hdf5.piece import Piece
from stoker.sources.hdf5.remote import chunk_table
from stoker.sources.hdf5.source import Decoded, InPlace
from stoker.storage.files import Extent, File
from stoker.support.lazy import cached_property

_ATTRIBUTES = ("encoding-type", "_index", "column-order", "categories", "shape", "h5sparse_format", "h5sparse_shape")


class Hdf5Tree:
    def __init__(self, holder: Holder) -> None:
        self._holder, self.where = holder, str(holder)
        self._elements: dict[str, Element | None] = {}

    def element(self, path: str) -> Element | None:
        if path not in self._elements:
            self._elements[path] = self._look_at(path)
        return self._elements[path]

    def _look_at(self, path: str) -> Element | None:
        with examined(self._holder) as root:
            name = inside(self._holder, path)
            try:
                item = h5py.h5o.open(root, name)
            except FAILURES:
                if name in root and root.links.get_info(name).type == h5py.h5l.TYPE_HARD:
                    raise
                return None
            with closing(item):
                stored = h5py.AttributeManager(h5py.HLObject(item))
                present = (key for key in _ATTRIBUTES if h5py.h5a.exists(item, key.encode()))
                attributes = {key: _plain(stored[key]) for key in present}
                if isinstance(item, h5py.h5d.DatasetID):
                    return Element(attributes, item.shape or (), item.dtype.names or ())
                return Element(attributes)

    def children(self, path: str) -> list[str]:
        with examined(self._holder) as root, closing(h5py.h5g.open(root, inside(self._holder, path))) as group:
            return sorted(map(decoded, group))

    def _piece(self, name: str, path: str, field: str | None = None) -> Piece:
        with examined(self._holder) as root, closing(h5py.h5d.open(root, inside(self._holder, path))) as dataset:
            return describe(self._holder, path, dataset, {name: field}, False)

    def source(self, name: str, path: str, field: str | None = None) -> ColumnSource:
        piece = self._piece(name, path, field)
        return InPlace([piece]) if piece.stored else Decoded([piece], [piece.block_rows(0)], "utf-8")

    def vector(self, path: str) -> Vector:
        if len((self.element(path) or Element({})).shape or ()) != 1:
            raise DataError(f"{self.where} has no array {path!r} with one axis; copy or write it again")
        piece = self._piece(path, path)
        source, layout = Decoded([piece], [piece.layout.shape[0] or 1], None), piece.layout
        if piece.file and layout.exact and not layout.filters and (layout.chunks or layout.offset is not None):
            return _Unfiltered(source, piece, piece.file)
        return Vector(source, piece.unit)

    def single(self, path: str) -> Any:
        with examined(self._holder) as root, closing(h5py.h5d.open(root, inside(self._holder, path))) as dataset:
            return _plain(h5py.Dataset(dataset)[()])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value.tolist()] if value.ndim else _plain(value[()])
    return decoded(value) if isinstance(value, bytes) else value


class _Unfiltered(Vector):
    """It is read straight from the file, and so on many threads at once, which h5py cannot do."""

    def __init__(self, source: BlockSource, piece: Piece, file: File) -> None:
        super().__init__(source, 1)
        self._piece, self._file = piece, file
        self._step = piece.layout.chunks[0] if piece.layout.chunks else max(len(source), 1)

    @cached_property
    def _offsets(self) -> Indices | None:
        """Where each chunk lies, or None if only HDF5 can read them."""
        if self._piece.layout.offset is not None:
            return np.array([self._piece.layout.offset])
        with self._piece.open() as dataset:
            # HDF5's releases differ in whether a chunk's offset counts the user block.
            if h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock():
                return None
            _, offsets, sizes = chunk_table(dataset)
        all_written = len(offsets) == -(-len(self) // self._step) and (sizes == self._piece.layout.chunk_bytes).all()
        return offsets.copy() if all_written else None

    def read(self, starts: Indices, stops: Indices) -> Array:
        if self._offsets is None:
            return super().read(starts, stops)
        out = np.empty(int((stops - starts).sum()), self._piece.layout.dtype)
        for file, offsets, sizes in self.extents(starts, stops):
            file.read_ranges(offsets, sizes, out.view(np.uint8))
        return out.astype(self.dtype, copy=False)

    def extents(self, starts: Indices, stops: Indices) -> Iterable[Extent]:
        starts, stops, step = starts[starts < stops], stops[starts < stops], self._step
        if self._offsets is None or not len(starts):
            return super().extents(starts, stops)
        counts = (stops - 1) // step - starts // step + 1
        chunks = np.repeat(starts // step - offsets_of(counts)[:-1], counts) + np.arange(counts.sum())
        lows = np.maximum(np.repeat(starts, counts) - chunks * step, 0)
        highs = np.minimum(np.repeat(stops, counts) - chunks * step, step)
        size = self.dtype.itemsize
        return [Extent(self._file, self._offsets[chunks] + lows * size, (highs - lows) * size)]
