"""Formats whose samples lie one after another, with an index: TFRecord and indexed binary."""

import mmap

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.errors import DataError
from stoker.sources.protocol import Place
from stoker.sources.tfrecord.decode import BadRecord, decode
from stoker.sources.tfrecord.features import BYTES, FEATURES, Feature
from stoker.sources.tfrecord.framing import HEADER_BYTES, MOST_RECORD_BYTES, Shard
from stoker.sources.tfrecord.index import index_of
from stoker.storage.files import File
from stoker.storage.remote.reading import reading
from stoker.storage.remote.urls import Url
from stoker.tools.bench import stores
from stoker.tools.bench.formats.base import Format, Samples
from stoker.tools.bench.settings import Settings

_FEATURES = {"image": Feature("image", FEATURES, BYTES)}


class TFRecord(Format):
    """Both checksums of each record are verified, and its Example is parsed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._edges: dict[str, Indices] = {}

    def read(self, path: str, items: Indices) -> Samples:
        if self.settings.num_samples_per_file == 1:
            data = self.disk.read(path)
            if not len(sizes := _kernels.frame_records(data, MOST_RECORD_BYTES)[:1]):
                raise self._no_record(path)
        else:
            if (edges := self._edges.get(path)) is None:
                edges = self._edges[path] = self.recent(path, lambda: self._index(path))
            data = self.disk.ranges(path, edges[items], sizes := edges[items + 1] - edges[items])
        try:
            images = decode(data, offsets_of(sizes)[:-1], sizes, _FEATURES, {}, Place())["image"]
        except BadRecord as bad:
            raise DataError(f"record {items[bad.place]} of {path} {bad.problem}") from None
        if None in images:
            raise DataError(f"{path} has a record with no image; name a reader for it in reader.reader_classname")
        return [np.frombuffer(image, np.uint8) for image in images], sum(map(len, images))

    def _index(self, path: str) -> Indices:
        file = File.at(path)
        if _kernels.record_length(file.read(0, HEADER_BYTES)) is None:
            raise self._no_record(path)
        # The index is looked for by name, in the same store.
        with reading([path.store] if isinstance(path, Url) else ()):
            sizes = index_of(Shard(file, MOST_RECORD_BYTES, None, file), False, None).sizes
        self.require(path, len(sizes))
        return offsets_of(sizes.astype(np.int64))

    def _no_record(self, path: str) -> DataError:
        return DataError(f"{path} is compressed, cut short or no TFRecord file; generate the data again")


class Indexed(Format):
    def read(self, path: str, items: Indices) -> Samples:
        offsets, sizes = (self._entries(path, f"{path}.{kind}.idx", items) for kind in ("off", "sz"))
        size = File.at(path).size
        if min(offsets.min(), sizes.min() - 1) < 0 or (sizes > size - offsets).any():
            raise DataError(f"{path} is cut short, or its index is damaged; generate the data again")
        maps = self.settings.format.startswith("mmap") and not (self.settings.dont_use_mmap or isinstance(path, Url))
        data = self._mapped(path, offsets, sizes) if maps else self.disk.ranges(path, offsets, sizes)
        even = (sizes == sizes[0]).all()
        return data.reshape(len(items), -1) if even else np.split(data, sizes.cumsum()[:-1]), len(data)

    def _entries(self, path: str, index: str, items: Indices) -> Indices:
        """An index may be larger than the memory."""
        index = stores.beside(path, index) if isinstance(path, Url) else index
        self.require(index, (file := File.at(index)).size // 8)
        file.read_ranges(items * 8, np.full(len(items), 8), entries := np.empty(len(items), np.int64))
        return entries

    def _mapped(self, path: str, offsets: Indices, sizes: Indices) -> Array:
        self.require_plain_reads("mapped files, unless reader.dont_use_mmap is set")
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        ends = offsets_of(sizes)
        _kernels.gather_ragged(np.frombuffer(mapped, np.uint8), offsets, ends, out := np.empty(ends[-1], np.uint8))
        return out
