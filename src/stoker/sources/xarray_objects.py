"""xarray's datasets and arrays. What xarray has not loaded is read a block at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Indices, native, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Field
from stoker.errors import DataError
from stoker.sources.arrays import Arrays
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.dimensions import Labels, axes_along, require_along
from stoker.sources.labelled import label, named_axes
from stoker.sources.opened import Beside, Opened

# The size of a block where nothing is chunked, and that up to which small chunks are grouped.
_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 1 << 20, 64 << 10
_WHERE = "the xarray Dataset"


def holds_columns(value: Any) -> bool:
    return hasattr(type(value), "data_vars")


def adapt_table(dataset: Any, names: Sequence[str] | None = None, dim: str | None = None) -> Opened:
    """Return the variables along the rows' dimension. `names` chooses among them, if they are all there."""
    # The levels of a MultiIndex are variables too, so its tuples would only repeat them.
    stacked = {name for name, index in dataset.indexes.items() if index.nlevels > 1 and name in dataset.dims}
    variables = {str(name): one for name, one in dataset.variables.items() if name not in stacked}
    if not any(one.ndim for one in variables.values()):
        raise DataError(f"{_WHERE} has no variable with a dimension; give it one, as with expand_dims")
    labels = {name: _labels(dataset, variable) for name, variable in variables.items()}
    chosen = names if names and set(names) <= set(labels) else None
    leading = {first for name in chosen or () for first in labels[name].dimensions[:1]}
    axes = axes_along(_WHERE, labels, leading.pop() if dim is None and len(leading) == 1 else dim)
    dim = next(labels[name].dimensions[axis] for name, axis in axes.items())
    if names and len(names) != len(axes):
        require_columns(names, labels, _WHERE)
    for name in chosen or ():
        require_along(_WHERE, name, labels[name], dim)
    return Beside([_column(name, variables[name], axes[name]) for name in chosen or axes], list(chosen or axes))


def adapt_column(name: str, array: Any, dim: str | None = None) -> Opened:
    if holds_columns(array):
        raise TypeError(f"column {name!r} is a whole {type(array).__name__}; pass it alone, or one of its variables")
    if not array.ndim:
        raise TypeError(f"column {name!r} has no rows to index; give an array with at least one dimension")
    labels = Labels(tuple(map(str, array.dims)), array.shape)
    if dim is not None:
        require_along("from_arrays", name, labels, dim)
    return _column(name, getattr(array, "variable", array), 0 if dim is None else labels.dimensions.index(dim))


def _labels(dataset: Any, variable: Any) -> Labels:
    """Decoding moves some attributes to `encoding`."""
    coordinates = " ".join(map(str, dataset.coords))
    attributes = {**variable.encoding, **variable.attrs, "coordinates": coordinates}
    unlimited = (str(one) for one in variable.dims if one in dataset.encoding.get("unlimited_dims", ()))
    labels = Labels.of(map(str, variable.dims), variable.shape, attributes, unlimited)
    return labels._replace(holds_dates=labels.holds_dates or variable.dtype.kind == "M")


def _column(name: str, variable: Any, axis: int) -> Opened:
    axes = {name: named_axes(list(map(str, variable.dims)), axis)}
    if variable._in_memory or hasattr(variable, "level_names"):  # an index is in memory, whatever it says
        values = np.moveaxis(variable.values, axis, 0)
        return label(Arrays({name: values.tolist() if values.dtype.kind in "OT" else values}), axes)
    return label(Lazy(name, variable, axis), axes)


class Lazy(BlockSource):
    """A variable that dask computes, or that one of xarray's backends reads, with one of its axes as the rows."""

    format = "a lazy xarray variable"

    def __init__(self, name: str, variable: Any, axis: int) -> None:
        self._name, self._variable, self._axis = name, variable, axis
        shape = variable.shape[:axis] + variable.shape[axis + 1 :]
        field = OBJECTS if variable.dtype.kind in "OT" else Field(native(variable.dtype), shape)
        row_bytes = max(math.prod(shape) * (OBJECT_BYTES if field == OBJECTS else field.dtype.itemsize), 1)
        self.schema, self.block_starts = {name: field}, self._starts(row_bytes)
        self.block_bytes = {name: np.diff(self.block_edges) * row_bytes}

    def _starts(self, row_bytes: int) -> Indices:
        """Blocks begin where dask's chunks do, or else where the file's do."""
        variable = self._variable
        if variable.chunks is not None:
            starts = offsets_of(np.array(variable.chunks[self._axis]))[:-1]
        else:
            stored = variable.encoding.get("preferred_chunks", {}).get(variable.dims[self._axis])
            starts = np.arange(0, len(self), stored if isinstance(stored, int) else _BLOCK_BYTES // row_bytes or 1)
        _, firsts = np.unique(starts // (_LEAST_BLOCK_BYTES // row_bytes or 1), return_index=True)
        grouped: Indices = starts[firsts].astype(np.int64)
        return grouped

    def __len__(self) -> int:
        return int(self._variable.shape[self._axis])

    @property
    def fingerprint(self) -> str:
        """A sample of its values could cost any amount of computing, so a state knows it by its layout alone."""
        return ascii((self._name, self._variable.dims, self._variable.shape, len(self.block_starts)))

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            part = self._variable[(*[slice(None)] * self._axis, slice(asked.start, asked.stop))]
            # The loader's threads are the parallelism, so dask starts none of its own.
            values = np.moveaxis(part.compute(scheduler="synchronous").values, self._axis, 0)
            yield {self._name: values.tolist() if self.schema[self._name] == OBJECTS else values}

    def __str__(self) -> str:
        return f"the xarray variable {self._name!r}"
