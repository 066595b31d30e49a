"""One array in one file: how it is divided into blocks, and opened for reading."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from stoker.columns.schema import Schema, dense_shape
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.rules import ATTRIBUTES
from stoker.sources.flat import Stored
from stoker.sources.hdf5 import values
from stoker.sources.hdf5.access import CHUNK_CACHE_BYTES, CHUNK_CACHE_SLOTS, Holder, inside
from stoker.sources.hdf5.filters import unavailable
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, h5py
from stoker.sources.hdf5.netcdf import attributes_of
from stoker.sources.hdf5.outside import Outside
from stoker.sources.labelled import named_axes
from stoker.sources.protocol import AxisLabels
from stoker.storage.files import File
from stoker.storage.handles import require_spare_descriptors

# Small chunks are grouped until a block has this much of all the open arrays, and the second much of each.
_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 64 << 10, 4 << 10
# Larger chunks are divided, if a part of one is cheap to read.
_MOST_BLOCK_BYTES = 1 << 20
# Values of variable length lie outside the chunks, so a part is cheap once they outweigh the chunk this much.
_HEAP_SHARE = 16


@dataclass(frozen=True)
class Piece:
    holder: Holder
    path: str
    # The file that it is in, which an external link may have led to. None if the user's own handle is used.
    file: File | None
    layout: Layout
    outside: Outside
    # By column: its field of a compound type, or None for the array whole; what it becomes; a row's size in memory.
    fields: Mapping[str, str | None]
    schema: Schema
    row_bytes: Mapping[str, int]
    # What its attributes make of the stored values, if anything, and those attributes unless they are ignored.
    decoding: Decoding | None = None
    attributes: str | None = None
    # Whether it gives no column, as it is a bare dimension.
    omitted: bool = False
    # The axis that is its rows.
    axis: int = 0
    # The names of its dimensions, if it has several and each has one.
    dimensions: tuple[str, ...] = ()

    @property
    def stored(self) -> Stored | None:
        """Return where it lies, if it can be read in place."""
        layout = self.layout
        if self.file is None or layout.offset is None or not layout.exact:
            return None
        if any(dense_shape(field) is None for field in self.schema.values()):
            return None
        dtype = values.plain(layout.dtype)
        return Stored(self.file, layout.offset, dtype.base, layout.shape + dtype.shape)

    @property
    def decodings(self) -> dict[str, Decoding]:
        """Return the decoding of each column, including those that keep their stored values."""
        return {name: self.decoding or Decoding(field.dtype) for name, field in self.schema.items()}

    @property
    def axes(self) -> dict[str, AxisLabels]:
        return {name: named_axes(self.dimensions, self.axis) for name in self.fields if self.dimensions}

    @property
    def unit(self) -> int:
        """Return the rows that are decoded together."""
        return self.layout.chunks[0] if self.layout.chunks and self.layout.filters else self.outside.unit

    def block_rows(self, all_bytes: int) -> int:
        """`all_bytes` is the size of a row over all the arrays that were opened with this one."""
        layout, own = self.layout, max(sum(self.row_bytes.values()), 1)
        step = layout.chunks[0] if layout.chunks else self.outside.unit
        if layout.dtype.hasobject or self.unit == 1:
            step = min(step, max(_MOST_BLOCK_BYTES, _HEAP_SHARE * self.unit * layout.row_bytes) // own or 1)
        wanted = max(_BLOCK_BYTES // max(all_bytes, own), _LEAST_BLOCK_BYTES // own, 1)
        return min(-(-wanted // step) * step, self.outside.most_rows or layout.shape[0] or 1)

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.holder.reach() as (root, kept):
            if not self.path and self.holder.file is None:
                self._require_unchanged(root)
                yield root
            elif kept is None or self.file != self.holder.file or self.outside != Outside():
                # Kept open, it would hold descriptors that the pool does not count.
                with closing(self._open_in(root)) as dataset:
                    yield dataset
                    if self.outside.spans:  # a source that found no descriptor has been read as fill values
                        require_spare_descriptors(str(self.holder))
                # The holder checks its own file, and `Outside.sittings` the sources of a virtual dataset.
                for file in filter(None, (self.file, *(() if self.outside.spans else self.outside.files))):
                    file.check()
            else:
                if (key := (inside(self.holder, self.path), self.layout)) not in kept:
                    kept[key] = self._open_in(root)
                yield kept[key]

    def _open_in(self, root: Any) -> Any:
        layout, access = self.layout, h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        # A new process has not loaded the plugins yet.
        unavailable(layout.filters + self.outside.filters)
        if self.outside.folder is not None:
            access.set_efile_prefix(os.fsencode(self.outside.folder))
        # Nothing is read twice. But with no room for a chunk, HDF5 reads an unfiltered one a run at a time.
        room = 0 if layout.filters or layout.chunk_bytes > CHUNK_CACHE_BYTES else layout.chunk_bytes
        access.set_chunk_cache(CHUNK_CACHE_SLOTS, room, 1.0)
        try:
            dataset = h5py.h5d.open(root, inside(self.holder, self.path), access)
        except FAILURES as error:
            raise DataError(f"{self.holder} no longer has {self.path!r} ({error}); open it again") from None
        with ExitStack() as on_failure:
            on_failure.callback(dataset.close)
            self._require_unchanged(dataset)
            on_failure.pop_all()
        return dataset

    def _require_unchanged(self, dataset: Any) -> None:
        """Rows may have been added."""
        now, then = Layout.of(dataset), self.layout
        grown = now.shape and now.shape[0] >= then.shape[0]
        same = grown and now._replace(shape=(then.shape[0], *now.shape[1:]), offset=then.offset) == then
        if same and self.attributes is not None and self.file is not None and File.at(self.file.path) != self.file:
            same = repr(attributes_of(dataset, ATTRIBUTES)) == self.attributes
        if not same:
            raise DataError(f"{listing(map(repr, self.fields))} in {self.holder} has changed; open it again")
