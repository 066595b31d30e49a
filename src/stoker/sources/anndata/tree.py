"""What AnnData needs of an HDF5 file or a Zarr store."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.columns.arrays import Array
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.column_source import ColumnSource
from stoker.storage.files import Extent


class Element(NamedTuple):
    """A group, which has no `shape`, or an array. Attributes that are text are `str`."""

    attributes: Mapping[str, Any]
    shape: tuple[int, ...] | None = None
    fields: tuple[str, ...] = ()

    @property
    def encoding(self) -> str:
        """Return its `encoding-type`, which for a sparse matrix of anndata 0.6 is made from the older attribute."""
        old = self.attributes.get("h5sparse_format")
        return str(self.attributes.get("encoding-type", f"{old}_matrix" if old else ""))


class Vector:
    """An array of numbers with one axis, read by stretches. `unit` items of it are decoded together."""

    def __init__(self, source: BlockSource, unit: int) -> None:
        self.source, self.unit = source, unit
        ((self._name, field),) = source.schema.items()
        self.dtype = field.dtype

    def __len__(self) -> int:
        return len(self.source)

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        (part,) = self.source.read_ranges([Range(0, start, stop, {})], [self._name])
        return np.asarray(part[self._name], self.dtype)

    def extents(self, start: int, stop: int) -> Iterable[Extent]:
        source: Any = self.source
        return source.byte_ranges(np.array([start, stop - 1]), [self._name]) if start < stop else ()


class Tree(Protocol):
    """The groups and arrays of one file or store, by their paths. The root's path is empty."""

    where: str

    def element(self, path: str) -> Element | None: ...

    def children(self, path: str) -> list[str]:
        """Return the names in a group, sorted."""

    def source(self, name: str, path: str, field: str | None = None) -> ColumnSource:
        """Return an array, or one field of it, as the column `name`."""

    def vector(self, path: str) -> Vector: ...

    def single(self, path: str) -> Any:
        """Return the value of an array that has no axis."""
