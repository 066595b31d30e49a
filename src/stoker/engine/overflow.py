"""Keeping a window within its memory when its rows turn out to be larger than their estimate."""

import pickle
import threading
from itertools import pairwise

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Allocate, Array, Indices, offsets_of
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column, Field
from stoker.engine.scratch import ScratchFile
from stoker.messages import size_text

# Estimates are rough, and memory is far quicker than the disk, so they may be somewhat wrong for free.
_TOLERANCE, _LEAST_BYTES = 1.5, 4 << 20


class Allowance:
    """The memory of one window, which was planned to take so many bytes. Thread-safe."""

    def __init__(self, planned: int, allocate: Allocate = np.empty) -> None:
        self.allocate, self.planned, self._expected, self._used = allocate, planned, 0, 0
        self._file: ScratchFile | None = None
        self._lock = threading.Lock()

    def expect(self, size: int, certain: int) -> None:
        """Note a view's estimate, of which some bytes are certain. A window of one block may exceed its plan."""
        with self._lock:
            self._expected += size
            self._used += certain

    def claim(self, size: int) -> bool:
        """Take so many bytes, or return False if they are not left."""
        with self._lock:
            fits = self._used + size <= max(_TOLERANCE * max(self.planned, self._expected), _LEAST_BYTES)
            self._used += size * fits
            return fits

    @property
    def file(self) -> ScratchFile:
        """The file for all that does not fit."""
        with self._lock:
            self._file = self._file or ScratchFile(
                f"The rows are larger than the data's metadata suggests, so those that a window of "
                f"{size_text(self.planned)} cannot hold are kept there"
            )
            return self._file


class Overflow:
    """Those of a window's `count` rows of one uneven column that are on the disk."""

    def __init__(self, field: Field, count: int, file: ScratchFile) -> None:
        self._field, self._file = field, file
        self._offsets, self._sizes = np.full((2, count), -1, np.int64)

    def put(self, first: int, piece: Ragged | list[object]) -> None:
        if isinstance(piece, Ragged):
            data = np.ascontiguousarray(piece.values).reshape(-1).view(np.uint8).data
            sizes = piece.lengths * piece.values[:1].nbytes
        else:
            items = [pickle.dumps(item, 5) for item in piece]
            data, sizes = memoryview(b"".join(items)), np.fromiter(map(len, items), np.int64)
        self._offsets[first : first + len(piece)] = self._file.append([data]) + offsets_of(sizes)[:-1]
        self._sizes[first : first + len(piece)] = sizes

    def holds(self, positions: Indices) -> Array:
        """Return a mask of the positions that are here."""
        return self._sizes[positions] >= 0

    def take(self, positions: Indices) -> Column:
        edges = offsets_of(sizes := self._sizes[positions])
        data = self._file.read(self._offsets[positions], sizes, np.empty(edges[-1], np.uint8))
        if self._field.dtype.hasobject:
            return [pickle.loads(data.data[low:high]) for low, high in pairwise(edges.tolist())]
        values = data.view(self._field.dtype).reshape(-1, *(axis or 0 for axis in self._field.shape[1:]))
        return ragged.unchecked(values, edges // max(values[:1].nbytes, 1))
