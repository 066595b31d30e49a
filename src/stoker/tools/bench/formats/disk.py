"""Reading bytes the way that the workload asks: directly or through the page cache, and so many at a time.

An object in a store is requested afresh for each read.
"""

import errno
import os
import threading

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.storage.files import File
from stoker.storage.remote.urls import Url
from stoker.tools.bench.settings import Settings

_BLOCK = 4096
_MOST_AT_ONCE = 1 << 30


def cut_short(path: str) -> DataError:
    return DataError(f"{path} is cut short; generate the data again")


def damaged(path: str, cause: object) -> DataError:
    return DataError(f"{path} is cut short or damaged ({cause}); generate the data again")


def _aligned(size: int) -> Array:
    memory = np.empty(size + _BLOCK, np.uint8)
    return memory[-memory.__array_interface__["data"][0] % _BLOCK :][:size]


class Disk:
    """Thread-safe. Each read opens its file, and what it returns lasts until the thread's next, unless it is kept."""

    def __init__(self, settings: Settings) -> None:
        if settings.odirect and not hasattr(os, "O_DIRECT"):
            raise ValueError("Stoker cannot honour reader.odirect on this system, which has no O_DIRECT")
        self._flags = os.O_RDONLY | (os.O_DIRECT if settings.odirect else 0)
        self._unit = _BLOCK if settings.odirect else 1
        self._most = -(-min(settings.transfer_size or _MOST_AT_ONCE, _MOST_AT_ONCE) // self._unit) * self._unit
        self.is_plain = not (settings.odirect or settings.transfer_size)
        self._local = threading.local()

    def read(self, path: str, offset: int = 0, size: int | None = None, keep: bool = False) -> Array:
        """Read part of a file, or by default the whole file."""
        if isinstance(path, Url):
            size = File.at(path).size if size is None else size
            return self._request(path, np.array([offset]), np.array([size]), keep)
        descriptor = self._open(path)
        try:
            return self._read(path, descriptor, offset, os.fstat(descriptor).st_size if size is None else size, keep)
        finally:
            os.close(descriptor)

    def ranges(self, path: str, offsets: Indices, sizes: Indices) -> Array:
        """Return the bytes of these ranges, laid end to end."""
        if isinstance(path, Url):
            return self._request(path, offsets, sizes, keep=False)
        if len(offsets) == 1 or (offsets[1:] == offsets[:-1] + sizes[:-1]).all():
            return self.read(path, int(offsets[0]), int(sizes.sum()))
        descriptor = self._open(path)
        try:
            if not self.is_plain:
                places = zip(offsets.tolist(), sizes.tolist(), strict=True)
                return np.concatenate([self._read(path, descriptor, *place, keep=True) for place in places])
            if not _kernels.read_ranges(descriptor, offsets, sizes, out := self._scratch(int(sizes.sum()))):
                raise cut_short(path)
            return out
        finally:
            os.close(descriptor)

    def _request(self, url: Url, offsets: Indices, sizes: Indices, keep: bool) -> Array:
        out = np.empty(int(sizes.sum()), np.uint8) if keep else self._scratch(int(sizes.sum()))
        File.at(url).read_ranges(offsets, sizes, out)
        return out

    def _open(self, path: str) -> int:
        try:
            return os.open(path, self._flags)
        except OSError as error:
            if error.errno == errno.EINVAL and self._unit > 1:
                raise ValueError(f"Stoker cannot honour reader.odirect: the file system of {path} lacks it") from None
            raise

    def _read(self, path: str, descriptor: int, offset: int, size: int, keep: bool) -> Array:
        before = offset % self._unit
        room = -(-(before + size) // self._unit) * self._unit
        out, done = _aligned(room) if keep else self._scratch(room), 0
        while done < before + size:
            if not (count := os.preadv(descriptor, [out[done : done + self._most].data], offset - before + done)):
                raise cut_short(path)
            done += count
        return out[before : before + size]

    def _scratch(self, size: int) -> Array:
        memory: Array | None = getattr(self._local, "memory", None)
        if memory is None or len(memory) < size:
            memory = self._local.memory = _aligned(size + size // 4)
        return memory[:size]
