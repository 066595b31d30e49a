"""A Zarr store, as AnnData looks at it."""

from typing import Any

from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Vector
from stoker.sources.column_source import ColumnSource
from stoker.sources.zarr.arrays import Local
from stoker.sources.zarr.source import Chunks, in_blocks, refuse_pickles
from stoker.sources.zarr.stores import Node, node_at


class ZarrTree:
    def __init__(self, root: Node, allow_pickle: bool) -> None:
        self._root, self._allow_pickle, self.where = root, allow_pickle, root.store.path

    def _node(self, path: str) -> Node | None:
        return node_at(self._root.store, f"{self._root.prefix}{path}/") if path else self._root

    def element(self, path: str) -> Element | None:
        if (node := self._node(path)) is None:
            return None
        document = node.document()
        if node.is_group():
            return Element(node.attributes(document))
        records = document.get("dtype")
        fields = tuple(field[0] for field in records) if isinstance(records, list) else ()
        return Element(node.attributes(document), tuple(document.get("shape", ())), fields)

    def children(self, path: str) -> list[str]:
        names = self._root.store.folders(f"{self._root.prefix}{path}/")
        return sorted(name for name in names if self._node(f"{path}/{name}"))

    def _array(self, path: str) -> Local:
        if (node := self._node(path)) is None or node.is_group() or not (array := Local(node, path)).shape:
            raise DataError(f"{self.where} has no array {path!r} with rows; copy or write it again")
        refuse_pickles(array, self._allow_pickle)
        array.pin(False)
        return array

    def source(self, name: str, path: str, field: str | None = None) -> ColumnSource:
        return in_blocks({path: [self._array(path)]}, {path: {name: field}})[0]

    def vector(self, path: str) -> Vector:
        if len((array := self._array(path)).shape) != 1:
            raise DataError(f"{self.where} has no array {path!r} with one axis; copy or write it again")
        return Vector(Chunks([array], {path: None}, array.shape[0] or 1, array.dtype.itemsize), array.chunks[0])

    def single(self, path: str) -> Any:
        raise DataError(
            f"{path!r} in {self.where} is a lone category of anndata 0.6; read it with anndata and write it again"
        )
