"""Records of one size, numbered through many files and read in place."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.errors import DataError
from stoker.sharing import in_parts
from stoker.storage.files import Extent, File, expecting

# Files that total no more than this are taken to fit the page cache.
SMALL_BYTES = 1 << 30


class Stretch(NamedTuple):
    """`length` records of a file, the first of which is at `offset`."""

    file: File
    offset: int
    length: int


class Records:
    """Each record is `width` bytes, and starts `stride` bytes after the one before. Thread-safe."""

    def __init__(self, stretches: Sequence[Stretch], stride: int, width: int) -> None:
        self._arguments = stretches, stride, width
        self.files = [stretch.file for stretch in stretches]
        sizes, offsets, counts = np.array([(s.file.size, s.offset, s.length) for s in stretches], np.int64).T.copy()
        self._starts = np.append(0, np.cumsum(counts))
        self._offsets, self._remote = offsets, any(file.remote for file in self.files)
        paths = [os.fsencode(file.path) for file in self.files]
        self._kernel = _kernels.Files(paths, sizes, offsets, counts, stride, width, int(sizes.sum()) <= SMALL_BYTES)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, self._arguments

    def gather(self, records: NDArray[np.int64], out: NDArray[Any]) -> None:
        if self._remote:
            return self._gather_ranges(records, out)
        try:
            in_parts(self._kernel.gather, records, out)
        except _kernels.FileFault as fault:
            self._explain(*fault.args)

    def widen(
        self, records: NDArray[np.int64], dtype: np.dtype[Any], inputs: NDArray[np.int64], targets: NDArray[np.int64]
    ) -> tuple[int, int]:
        """Reads records of tokens as inputs and targets. Returns the least and the greatest token."""
        if self._remote:
            self._gather_ranges(records, tokens := np.empty((len(records), inputs.shape[1] + 1), dtype))
            inputs[...], targets[...] = tokens[:, :-1], tokens[:, 1:]
            # As in the kernel, an id that does not fit int64 shows as a negative one.
            tokens = tokens.astype(np.int64) if dtype.itemsize == 8 else tokens
            return (int(tokens.min()), int(tokens.max())) if len(records) else (0, 0)
        signed, swap = dtype.kind == "i", not dtype.isnative
        try:
            return _kernels.widen(self._kernel, records, dtype.itemsize, signed, swap, inputs, targets)
        except _kernels.FileFault as fault:
            self._explain(*fault.args)

    def extents(self, records: NDArray[np.int64]) -> Iterator[Extent]:
        """Where some rising records lie: a range for each, file by file."""
        _, stride, width = self._arguments
        owners = self._starts.searchsorted(records, "right") - 1
        for low, high in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), len(records)]):
            owner = owners[low]
            offsets = self._offsets[owner] + (records[low:high] - self._starts[owner]) * stride
            yield Extent(self.files[owner], offsets, np.full(high - low, width, np.int64))

    def _gather_ranges(self, records: NDArray[np.int64], out: NDArray[Any]) -> None:
        if len(records) and not 0 <= records.min() <= records.max() < len(self):
            raise IndexError(f"a record is out of range for the {len(self)} of {self.files[0].path}")
        order = None if (records[1:] >= records[:-1]).all() else np.argsort(records, kind="stable")
        rows = out.reshape(-1).view(np.uint8).reshape(len(records), self._arguments[2])
        rising, done = rows if order is None else np.empty_like(rows), 0
        extents = list(self.extents(records if order is None else records[order]))
        with expecting(extents):
            for file, offsets, sizes in extents:
                file.read_ranges(offsets, sizes, rising[done : done + len(offsets)])
                done += len(offsets)
        if order is not None:
            rows[order] = rising

    def locate(self, record: int) -> tuple[File, int]:
        """The file that holds a record, and its number there."""
        index = int(self._starts.searchsorted(record, "right")) - 1
        return self.files[index], record - int(self._starts[index])

    def check(self) -> None:
        """Files that have not been opened yet are checked when they are."""
        for index in self._kernel.touched():
            self.files[index].check()

    def _explain(self, index: int, errno: int) -> NoReturn:
        file = self.files[index]
        if errno:
            raise OSError(errno, os.strerror(errno), file.path) from None
        file.check()
        raise DataError(f"{file.path} changed while it was read, or its disk failed; open it again") from None
