"""How an array is stored. Nothing here walks its chunks, so the time taken does not grow with their number."""

import math
from typing import Any, NamedTuple

import numpy as np

from stoker.sources.hdf5.filters import Filter
from stoker.sources.hdf5.library import h5py


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Whether the stored bytes are those of `dtype`, so that HDF5 would convert nothing.
    exact: bool
    chunks: tuple[int, ...] | None
    filters: tuple[Filter, ...]
    virtual: bool
    # Where the bytes begin in the file, if they lie in one piece and are all there.
    offset: int | None

    @staticmethod
    def of(dataset: Any) -> "Layout":
        options, shape, dtype = dataset.get_create_plist(), dataset.shape, dataset.dtype
        kind, offset = options.get_layout(), None
        if kind == h5py.h5d.CONTIGUOUS and not options.get_external_count():
            # After a user block, HDF5 gives an offset even for storage that was never allocated.
            stored = dataset.get_storage_size()
            offset = dataset.get_offset() if stored and stored == math.prod(shape) * dtype.itemsize else None
        filters = (options.get_filter(number) for number in range(options.get_nfilters()))
        return Layout(
            shape,
            dtype,
            not dtype.hasobject and dataset.get_type() == h5py.h5t.py_create(dtype, logical=True),
            options.get_chunk() if kind == h5py.h5d.CHUNKED else None,
            tuple(Filter(code, values) for code, _, values, _ in filters),
            kind == h5py.h5d.VIRTUAL,
            offset,
        )

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks or (0,)) * self.dtype.itemsize
