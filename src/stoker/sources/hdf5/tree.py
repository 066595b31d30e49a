"""An HDF5 file, as AnnData looks at it."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Vector
from stoker.sources.block_source import BlockSource
from stoker.sources.column_source import ColumnSource
from stoker.sources.flat import Stored
from stoker.sources.hdf5.access import Holder, inside
from stoker.sources.hdf5.library import FAILURES, decoded, h5py
from stoker.sources.hdf5.opening import describe, examined
from stoker.sources.hdf5.piece import Piece
from stoker.sources.hdf5.source import Decoded, InPlace
from stoker.storage.files import Extent

_ATTRIBUTES = ("encoding-type", "_index", "column-order", "categories", "shape", "h5sparse_format", "h5sparse_shape")


class Hdf5Tree:
    def __init__(self, holder: Holder) -> None:
        self._holder, self.where = holder, str(holder)

    def element(self, path: str) -> Element | None:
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
                attributes = {key: _plain(stored[key]) for key in _ATTRIBUTES if key in stored}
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
        source = Decoded([piece], [piece.layout.shape[0] or 1], None)
        return _Contiguous(source, piece.stored) if piece.stored else Vector(source, piece.unit)

    def single(self, path: str) -> Any:
        with examined(self._holder) as root, closing(h5py.h5d.open(root, inside(self._holder, path))) as dataset:
            return _plain(h5py.Dataset(dataset)[()])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value.tolist()] if value.ndim else _plain(value[()])
    return decoded(value) if isinstance(value, bytes) else value


class _Contiguous(Vector):
    """It is read straight from the file, and so on many threads at once."""

    def __init__(self, source: BlockSource, stored: Stored) -> None:
        super().__init__(source, 1)
        self._stored = stored

    def read(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, self._stored.dtype)
        for file, offsets, sizes in self.extents(start, stop):
            file.read_ranges(offsets, sizes, out.view(np.uint8))
        return out.astype(self.dtype, copy=False)

    def extents(self, start: int, stop: int) -> Iterable[Extent]:
        file, offset, size = self._stored.file, self._stored.offset, self.dtype.itemsize
        return [Extent.between(file, offset + start * size, offset + stop * size)] if start < stop else []
