"""Records of one size, numbered through many files and read in place."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.errors import DataError
from stoker.storage.descriptors import naming_the_limit
from stoker.storage.files import Extent, File, expecting

# Files that total no more than this are taken to fit the page cache.
SMALL_BYTES = 1 << 30
# A read is made again after a harmless change to a file, such as `chmod`, up to this many times in all.
_MOST_TRIES = 4

T = TypeVar("T")


class Segment(NamedTuple):
    """A run of `length` records in a file, the first of which is at `offset`."""

    file: File
    offset: int
    length: int


class Records:
    """Each record is `width` bytes, and starts `stride` bytes after the one before. Thread-safe.

    Every read raises if it finds that one of its files has changed.
    """

    def __init__(self, segments: Sequence[Segment], stride: int, width: int) -> None:
        self._arguments = segments, stride, width
        self.files = [segment.file for segment in segments]
        sizes, offsets, counts = np.array([(s.file.size, s.offset, s.length) for s in segments], np.int64).T.copy()
        self._starts = np.append(0, np.cumsum(counts))
        self._offsets, self._remote = offsets, any(file.remote for file in self.files)
        paths = [os.fsencode(file.path) for file in self.files]
        self._kernel = _kernels.Files(paths, sizes, offsets, counts, stride, width, int(sizes.sum()) <= SMALL_BYTES)
        for index in range(len(self.files)):
            self._expect(index)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, self._arguments

    def gather(self, records: NDArray[np.int64], out: NDArray[Any], check: Callable[[], None] | None = None) -> None:
        """Copy records to `out`. After a change to a file that `File.check` allows, `check` may still refuse it."""
        if self._remote:
            return self._gather_ranges(records, out)
        try:
            self._kernel.gather(records, out)
        except _kernels.FileFault as fault:
            self._retry(fault, records, lambda: self._kernel.gather(records, out), check)

    def confirm(self, records: NDArray[np.int64]) -> None:
        """Raise as a read of these local records would. It is for a source that maps the files itself."""
        try:
            self._kernel.confirm(records)
        except _kernels.FileFault as fault:
            self._retry(fault, records, lambda: self._kernel.confirm(records))

    def widen(
        self, records: NDArray[np.int64], dtype: np.dtype[Any], inputs: NDArray[np.int64], targets: NDArray[np.int64]
    ) -> tuple[int, int]:
        """Read records of tokens as inputs and targets. Return the least and the greatest token."""
        if self._remote:
            self._gather_ranges(records, tokens := np.empty((len(records), inputs.shape[1] + 1), dtype))
            inputs[...], targets[...] = tokens[:, :-1], tokens[:, 1:]
            # As in the kernel, an id that does not fit int64 shows as a negative one.
            tokens = tokens.astype(np.int64) if dtype.itemsize == 8 else tokens
            return (int(tokens.min()), int(tokens.max())) if len(records) else (0, 0)
        arguments = self._kernel, records, dtype.itemsize, dtype.kind == "i", not dtype.isnative, inputs, targets
        try:
            return _kernels.widen(*arguments)
        except _kernels.FileFault as fault:
            return self._retry(fault, records, lambda: _kernels.widen(*arguments))

    def extents(self, records: NDArray[np.int64]) -> Iterator[Extent]:
        """Yield the byte ranges of some rising records, file by file."""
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
        """Return the file that holds a record, and the record's number there."""
        index = int(self._starts.searchsorted(record, "right")) - 1
        return self.files[index], record - int(self._starts[index])

    def check(self) -> None:
        """Raise if a file has changed. Files that have not been opened yet are checked when they are."""
        for index in self._kernel.touched():
            self.files[index].check()

    def _expect(self, index: int) -> None:
        file = self.files[index]
        if (seen := file.seen) is not None:
            self._kernel.expect(index, seen.inode, seen.modified, seen.changed)
        elif file.ends is not None:  # it was opened on another machine, so its first read here must lead to a check
            self._kernel.expect(index, 0, 0, 0)

    def _retry(
        self,
        fault: Exception,
        records: NDArray[np.int64],
        read: Callable[[], T],
        check: Callable[[], None] | None = None,
    ) -> T:
        """Raise what a fault of the kernel means, or read again if the files are as good as they were."""
        for _ in range(_MOST_TRIES - 1):
            index, errno = fault.args
            if errno:
                with naming_the_limit():
                    raise OSError(errno, os.strerror(errno), self.files[index].path) from None
            # A change to one file has often been made to all, and a try for each would be slow.
            owners = np.unique(self._starts.searchsorted(records, "right") - 1).tolist()
            indices = [index, *(owner for owner in owners if 0 <= owner < len(self.files))]
            try:
                for index in indices:
                    self.files[index].examine()
                if check is not None:
                    check()
            except DataError as error:
                raise error from None
            for index in indices:
                self._expect(index)
            try:
                return read()
            except _kernels.FileFault as another:
                fault = another
        path = self.files[fault.args[0]].path
        raise DataError(f"{path} changed while it was read, or its disk failed; open it again") from None


def watch(files: Sequence[File], counts: Sequence[int]) -> Records:
    """Return empty records, so many in each file, whose `confirm` tells if the files of some rows have changed."""
    return Records([Segment(file, file.size // 2, count) for file, count in zip(files, counts, strict=True)], 0, 0)
