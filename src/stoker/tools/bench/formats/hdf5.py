"""HDF5. Samples are the rows of `records`, or of `records_0`, `records_1` and so on together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array, Indices, runs_of
from stoker.errors import DataError
from stoker.sources.hdf5.access import open_file
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, h5py
from stoker.sources.hdf5.reader import Reader
from stoker.sources.hdf5.remote import chunk_table, reading_through_hdf5
from stoker.storage.files import Extent, File, expecting
from stoker.storage.remote.urls import Url
from stoker.tools.bench.formats.base import Format, Samples
from stoker.tools.bench.settings import Settings

_MOST_TEMPLATES, _MOST_TEMPLATE_BYTES = 1024, 64 << 10
_HEADER_BYTES = 16 << 10


class _Part(NamedTuple):
    name: bytes
    layout: Layout
    row_bytes: int
    stored: float  # for each row


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    if not isinstance(path, Url):
        yield h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY)
        return
    # HDF5 reads one file at a time, so the header is requested before its turn comes.
    (remote := File.at(path)).hint(0, _HEADER_BYTES)
    with reading_through_hdf5(remote):
        file = open_file(path)
        try:
            yield file
        finally:
            file.close()


class Hdf5(Format):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._parts: dict[str, list[_Part]] = {}
        self._templates: dict[int, tuple[list[_Part], bytes]] = {}
        self._chunks: dict[tuple[str, bytes], Indices] = {}

    def read(self, path: str, items: Indices) -> Samples:
        parts = self._parts.get(path) or self._parts.setdefault(path, self._describe(path))
        if len(parts) == 1:
            return self._rows(path, parts[0], items), parts[0].stored * len(items)
        rows = np.hstack([self._rows(path, part, items).copy() for part in parts])
        return rows, sum(part.stored for part in parts) * len(items)

    def _rows(self, path: str, part: _Part, items: Indices) -> Array:
        offset, size = part.layout.offset, part.row_bytes
        if offset is not None and len(items) == 1:
            return self.disk.read(path, offset + int(items[0]) * size, size)[None]
        if offset is not None:
            return self.disk.ranges(path, offset + items * size, np.full(len(items), size)).reshape(-1, size)
        self.require_plain_reads("chunked HDF5")
        out = np.empty((len(items), *part.layout.shape[1:]), part.layout.dtype)
        with expecting(self._remote_chunks(path, part, items)), _opened(path) as file:
            self._decode(Reader(h5py.h5d.open(file, part.name), part.layout, [None], True, path), items, out)
        return out.reshape(len(items), -1).view(np.uint8)

    def _decode(self, reader: Reader, items: Indices, out: Array) -> None:
        for low, high in runs_of(items - np.arange(len(items))):
            reader.read(int(items[low]), int(items[high - 1]) + 1, out[low:high])

    def _remote_chunks(self, path: str, part: _Part, items: Indices) -> list[Extent]:
        """Return the chunks that hold some rows of an object, so that they are requested before h5py takes its lock."""
        if not isinstance(path, Url) or not part.layout.chunks:
            return []
        if (table := self._chunks.get((path, part.name))) is None:
            with _opened(path) as file:
                table = self._chunks[path, part.name] = chunk_table(h5py.h5d.open(file, part.name))
        wanted = np.isin(table[0], items - items % part.layout.chunks[0])
        return [Extent(File.at(path), table[-2][wanted], table[-1][wanted])]

    def _describe(self, path: str) -> list[_Part]:
        """A file that differs from an earlier one only in its samples is laid out like it, and needs no h5py."""
        size = File.at(path).size if isinstance(path, Url) else os.path.getsize(path)
        if (template := self._templates.get(size)) and self._frame(path, size, template[0]) == template[1]:
            return template[0]
        try:
            with _opened(path) as file:
                names = list(takewhile(file.__contains__, (b"records_%d" % number for number in count())))
                if not names and b"records" not in file:
                    raise DataError(f"{path} has no dataset records; name a reader for it in reader.reader_classname")
                parts = [self._part(path, name, h5py.h5d.open(file, name)) for name in names or [b"records"]]
        except (DataError, ConnectionError, PermissionError):
            raise
        except FAILURES as error:
            raise DataError(f"{path} is damaged or no HDF5 file ({error}); generate the data again") from error
        if len(self._templates) < _MOST_TEMPLATES and (frame := self._frame(path, size, parts)):
            self._templates[size] = parts, frame
        return parts

    def _part(self, path: str, name: bytes, dataset: "h5py.h5d.DatasetID") -> _Part:
        layout = Layout.of(dataset)
        self.require(path, layout.shape[0] if layout.shape else 0)
        if layout.dtype.hasobject or not layout.row_bytes:
            raise DataError(f"{path} has records that are empty or no numbers; generate the data again")
        return _Part(name, layout, layout.row_bytes, dataset.get_storage_size() / layout.shape[0])

    def _frame(self, path: str, size: int, parts: list[_Part]) -> bytes | None:
        """Return all of a file but its samples, if that is little."""
        start, length = parts[0].layout.offset, parts[0].row_bytes * parts[0].layout.shape[0]
        if start is None or len(parts) > 1 or size - length > _MOST_TEMPLATE_BYTES:
            return None
        if size < _MOST_TEMPLATE_BYTES:
            whole = self.disk.read(path, 0, size).tobytes()
            return whole[:start] + whole[start + length :]
        head = self.disk.read(path, 0, start).tobytes()
        return head + self.disk.read(path, start + length, size - start - length).tobytes()
