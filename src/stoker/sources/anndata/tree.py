"""What AnnData needs of an HDF5 file or a Zarr store."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.columns.arrays import Array, Indices, offsets_of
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

    def read(self, starts: Indices, stops: Indices) -> Array:
        """Return some rising stretches, end to end."""
        edges = offsets_of(stops - starts).tolist()
        out = np.empty(edges[-1], self.dtype)
        spans = zip(starts.tolist(), stops.tolist(), pairwise(edges), strict=True)
        ranges = [
            Range(0, start, stop, {self._name: out[low:high]}) for start, stop, (low, high) in spans if low < high
        ]
        for asked, part in zip(ranges, self.source.read_ranges(ranges, [self._name]), strict=True):
            asked.out[self._name][...] = part[self._name]  # NumPy skips this if it was read into place
        return out

    def extents(self, starts: Indices, stops: Indices) -> Iterable[Extent]:
        source: Any = self.source
        ends = np.column_stack([starts, stops - 1])[starts < stops]
        return [extent for pair in ends for extent in source.byte_ranges(pair, [self._name])]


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
