"""One tar file, whose members are read in place."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from stoker.columns.arrays import Indices, offsets_of
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.sources.webdataset.index import KEY, Index, index_of
from stoker.sources.webdataset.values import MOST_BYTES
from stoker.storage.files import Extent, File
from stoker.storage.unpack import packing_of, unpacked

T = TypeVar("T")


class Shard:
    """Thread-safe."""

    def __init__(self, path: str) -> None:
        self.file = File.opened(path)
        self._found: tuple[File, Index] | None = None
        plain, index = self._find()
        self.summary, self.plain_size = index.summary, plain.size

    def __getstate__(self) -> dict[str, Any]:
        """Another machine has a cache folder of its own."""
        return vars(self) | {"_found": None}

    def _find(self) -> tuple[File, Index]:
        packing = packing_of(self.file.read(0, 16))
        plain = self.file if packing is None else unpacked(self.file, packing)
        found = self._found = plain, index_of(self.file, plain)
        return found

    def _using(self, work: Callable[..., T], *arguments: object) -> T:
        if (found := self._found) is not None:
            try:
                return work(*found, *arguments)
            except FileNotFoundError:
                pass  # the cache folder may have been cleared
        self.file.check()
        return work(*self._find(), *arguments)

    def read(self, rows: Indices, columns: Sequence[str]) -> dict[str, list[bytes | None]]:
        """Return those of the columns that it has, with None for a missing member."""
        return self._using(self._read, rows, columns)

    def extent(self, rows: Indices, columns: Sequence[str]) -> Extent:
        return self._using(self._extent, rows, columns)

    def _extent(self, plain: File, index: Index, rows: Indices, columns: Sequence[str]) -> Extent:
        places = [at for at, name in enumerate(index.summary.totals) if name in columns and name != KEY]
        offsets, sizes = index.entries(rows)[:, places].reshape(-1, 2).T
        wanted = (sizes > 0) & (sizes <= MOST_BYTES)
        return Extent(plain, offsets[wanted], sizes[wanted])

    def _read(self, plain: File, index: Index, rows: Indices, columns: Sequence[str]) -> dict[str, list[bytes | None]]:
        places = {name: at for at, name in enumerate(index.summary.totals) if name in columns}
        entries, result = index.entries(rows), {}
        if places.pop(KEY, None) is not None:
            result[KEY] = _pieces(index.file, entries[:, 0])
        if places:
            # All at once and sample by sample, so that storage can merge what lies close.
            wanted = entries[:, list(places.values())].reshape(-1, 2)
            if (largest := int(wanted[:, 1].max())) > MOST_BYTES:
                raise DataError(
                    f"{self.file.path} has a member of {size_text(largest)}, over the limit of "
                    f"{size_text(MOST_BYTES)}; leave its extension out with columns=[...]"
                )
            pieces = _pieces(plain, wanted)
            result |= {name: pieces[at :: len(places)] for at, name in enumerate(places)}
        return result


def _pieces(file: File, entries: Indices) -> list[bytes | None]:
    sizes = np.maximum(entries[:, 1], 0)
    edges, present = offsets_of(sizes), sizes > 0
    joined = np.empty(edges[-1], np.uint8)
    if len(joined):
        file.read_ranges(entries[present, 0], sizes[present], joined)
    view, spans = joined.data, zip(entries[:, 1].tolist(), pairwise(edges.tolist()), strict=True)
    return [None if size < 0 else view[start:stop].tobytes() for size, (start, stop) in spans]
