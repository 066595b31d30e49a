"""Compressed arrays. Each is one stream, which can be entered only where a decoder's state has been kept."""

import math
import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.sources.flat import Stored
from stoker.sources.series import Fields, Series
from stoker.sources.zips import BadChecksum, Cursor, Damage, Entry
from stoker.storage.files import Extent
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

# These fix the blocks, and so the order that saved states depend on.
_BLOCK_BYTES = 1 << 20
_LEAST_SPACING, _MOST_SPACING, _CHECKPOINTS = 256 << 10, 4 << 20, 2048
# The bzip2 and LZMA decoders that a source keeps, to go on from where they stopped. Each holds megabytes.
_MOST_PAUSED = 8


class Located(NamedTuple):
    """An array in an archive. The entry's bytes begin at `start`, and the array's offset counts from there."""

    entry: Entry
    start: int
    array: Stored

    @property
    def stretches(self) -> int:
        """Return the number of places in which the bytes of a row lie."""
        return max(math.prod(self.array.shape[1:]), 1) if self.array.fortran else 1


def rows_in_block(runs: Sequence[Sequence[Located]]) -> int:
    """Return one block size for deflated arrays that lie side by side. A block costs a checkpoint for each stretch."""
    total = sum(one.array.nbytes for run in runs for one in run)
    if not total:
        return 1 << 62
    spacing = min(max(total // _CHECKPOINTS, _LEAST_SPACING), _MOST_SPACING)
    size = max(_BLOCK_BYTES, spacing * sum(run[0].stretches for run in runs))
    return max(size * sum(one.array.shape[0] for one in runs[0]) // total, 1)


# These are the latest cursors that stopped inside their entries.
Paused: TypeAlias = PerProcess[LRU[Entry, Cursor]]


def _new_paused() -> LRU[Entry, Cursor]:
    return LRU(_MOST_PAUSED)


class Stream:
    """One compressed array. Thread-safe.

    A deflated one gains a checkpoint at the start of each block when decoding first passes it. The others
    cannot copy their state, and can only go on from where they `paused`.
    """

    def __init__(self, name: str, located: Located, step: int, paused: Paused) -> None:
        self._name, self._located, self._paused = name, located, paused
        self._entry, array = located.entry, located.array
        self.where, self.dtype, self.shape = self._entry.file.path, array.dtype, array.shape
        count = max(self.shape[0], 1)
        self.step = min(step, count) if self._entry.is_deflated else count
        self._row_bytes = array.nbytes // count
        # Where the checkpoints belong. The first is the entry's start, and needs none.
        self._marks = [0]
        if self.step < count and array.nbytes:
            rows = np.arange(located.stretches)[:, None] * count + np.arange(0, count, self.step)
            self._marks += (array.offset + rows.ravel()[1:] * (self._row_bytes // located.stretches)).tolist()
        self._checkpoints: list[Cursor] = []
        self._fault: str | None = None
        self._lock = PerProcess(threading.Lock)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_checkpoints": []}

    def forget(self) -> None:
        self._checkpoints = []
        self._paused.get().clear()

    def fill(self, wanted: Sequence[tuple[int, Array]]) -> list[int]:
        if not self._row_bytes:
            return [len(out) for _, out in wanted]
        # Threads that have yet to make checkpoints take turns, so that the stream is passed through once.
        checkpoints, decoded = self._checkpoints, []
        with nullcontext() if 0 < len(checkpoints) == len(self._marks) - 1 else self._lock.get():
            for first, out in wanted:
                try:
                    decoded.append(-(-self._fill(first, out, checkpoints) // self._row_bytes))
                except Damage as error:
                    self._entry.file.check()
                    rows = f"rows {first}-{first + len(out) - 1}"
                    if isinstance(error, BadChecksum):
                        self._fault, rows = str(error), f"some of the rows 0-{self.shape[0] - 1}"
                    raise DataError(
                        f"{rows} of {self._name!r} in {self.where} cannot be decoded, as the array is damaged "
                        f"({error}); copy or write the file again"
                    ) from error
        return decoded

    def extents(self, start: int, stop: int) -> list[Extent]:
        """Return the bytes that these rows need, or nothing until their checkpoints have been made."""
        block, checkpoints, (entry, begin, _) = start // self.step, self._checkpoints, self._located
        if (
            not entry.is_deflated
            or self._located.stretches > 1
            or len(checkpoints) < min(block + 1, len(self._marks) - 1)
        ):
            return []
        low = checkpoints[block - 1].offset if block else begin
        high = checkpoints[block].offset if block < len(checkpoints) else begin + entry.packed_size
        return [Extent.between(entry.file, low, high)]

    def _fill(self, first: int, out: Array, checkpoints: list[Cursor]) -> int:
        """Fill `out` with the rows from `first` on, and return how many bytes were decoded."""
        if self._fault:
            raise BadChecksum(self._fault)
        offset, stretches, count = self._located.array.offset, self._located.stretches, self.shape[0]
        if stretches == 1:
            return self._read(offset + first * self._row_bytes, out, checkpoints)
        if self.step == count:
            stored = np.empty(self.shape[::-1], self.dtype)
            decoded = self._read(offset, stored, checkpoints)
            out[...] = stored.T[first : first + len(out)]
            return decoded
        stored = np.empty((stretches, len(out)), self.dtype)
        starts = (offset + (at * count + first) * self.dtype.itemsize for at in range(stretches))
        decoded = sum(self._read(start, line, checkpoints) for start, line in zip(starts, stored, strict=True))
        out[...] = stored.reshape(out.shape[::-1]).T
        return decoded

    def _read(self, start: int, out: Array, checkpoints: list[Cursor]) -> int:
        """Fill `out` from a place in the entry, with bytes that pass no mark."""
        cursor = self._cursor_before(start, checkpoints)
        began, stop, size = cursor.position, start + out.nbytes, self._entry.size
        for mark in self._marks[len(checkpoints) + 1 : bisect_right(self._marks, start)]:
            cursor.advance(mark)
            checkpoints.append(cursor.copy())
        cursor.advance(start)
        cursor.advance(stop, out.reshape(-1).view(np.uint8).data)
        if self._marks[len(checkpoints) + 1 : len(checkpoints) + 2] == [stop]:
            checkpoints.append(cursor.copy())
        elif start >= self._marks[-1] and size - stop <= _BLOCK_BYTES:
            cursor.advance(size)  # for the checksum
        elif not self._entry.is_deflated:
            self._paused.get().put(self._entry, cursor)
        return cursor.position - max(began, self._located.array.offset)

    def _cursor_before(self, start: int, checkpoints: list[Cursor]) -> Cursor:
        if (paused := self._paused.get().pop(self._entry)) and paused.position <= start:
            return paused
        passed = min(bisect_right(self._marks, start) - 1, len(checkpoints))
        cursor = checkpoints[passed - 1].copy() if passed else Cursor(self._entry, self._located.start)
        if passed < len(checkpoints):
            cursor.crc = None  # the next checkpoint has counted these bytes
        return cursor


class Packed(Series[Stream]):
    format = "npz"

    def __init__(self, name: str, run: Sequence[Located], fields: Fields, step: int) -> None:
        paused = PerProcess(_new_paused)
        streams = [Stream(name, located, step, paused) for located in run]
        super().__init__(streams, fields, [stream.step for stream in streams])
        self._name, self.files = name, [located.entry.file for located in run]
        self.reads_forward = not run[0].entry.is_deflated and run[0].stretches == 1

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(self._name, self._fields)

    def close(self) -> None:
        for stream in self.parts:
            stream.forget()
