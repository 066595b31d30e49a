"""Local and remote files, each of which notices if it changes after it was opened."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeAlias, cast
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.errors import DataError
from stoker.storage.descriptors import open_descriptor
from stoker.storage.remote import listing
from stoker.storage.remote.urls import Url, is_url, located

Indices: TypeAlias = NDArray[np.int64]

_SAMPLED_FILES = 16
_SAMPLE_BYTES = 4096
# The checksum of a file up to this size covers all of it.
_WHOLE_BYTES = 64 << 10
_MOST_RECALLED_BYTES = 64 << 10
# These stand in for an offset when `File.recalled` is asked for something other than a range of bytes.
ENDS, FOOTER, RANGES = -1, -2, -3

Recall: TypeAlias = Callable[["File", tuple[int, int], Callable[[], bytes]], bytes]
# `heads.remembered` sets this while many files are opened.
recall: ContextVar[Recall | None] = ContextVar("recall", default=None)


class State(NamedTuple):
    """What `stat` says of a file. The times are in nanoseconds."""

    inode: int
    size: int
    modified: int
    changed: int


def _state(status: os.stat_result) -> State:
    return State(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class File:
    """A file as it was when it was opened. If its path is a URL it is `remote`, and only these methods can read it."""

    remote: ClassVar[bool] = False
    path: str
    size: int
    # The inode and the time of modification. They mean nothing on another machine, so they are dropped there.
    stamp: tuple[int, int] | None = None
    # A checksum of both ends, or of all of a small file, which can then be told from one that was only touched.
    ends: int | None = field(default=None, compare=False)
    # The last state in which it passed `check`, so that a harmless change is looked into only once.
    seen: State | None = field(default=None, compare=False, repr=False, kw_only=True)

    @staticmethod
    def opened(path: str) -> "File":
        """Return a file that may not change at all while it is in use. Each read confirms that it has not."""
        file = File.at(path)
        if file.remote:
            return file
        ends = file.recalled((ENDS, 0), lambda: file._sum_ends().to_bytes(4, "little"))
        return File(path, file.size, file.stamp, int.from_bytes(ends, "little"), seen=file.seen)

    @staticmethod
    def made(path: str) -> "File":
        """Return a file of the cache folder. Its path decides its bytes, so any process may make it again."""
        return File(path, os.stat(path).st_size)

    @staticmethod
    def at(path: str) -> "File":
        """Return the file as it is now. Its bytes may change later, but `check` refuses another size or inode."""
        if is_url(path):
            return RemoteFile.of(located(path))
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file, so it cannot be read at any place; save it to one")
        return File(path, status.st_size, (status.st_ino, status.st_mtime_ns), seen=_state(status))

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes from `offset`."""
        if 0 <= count <= _MOST_RECALLED_BYTES and 0 <= offset < self.size:
            return self.recalled((offset, count), lambda: self._read(offset, count))
        return self._read(offset, count)

    def recalled(self, read: tuple[int, int], fetch: Callable[[], bytes]) -> bytes:
        """Return what `fetch` gives, perhaps from a record. It may depend only on the file and on `read`."""
        if (record := recall.get()) is None:
            return fetch()
        token = recall.set(None)  # the reads that it is made of need no record
        try:
            return record(self, read, fetch)
        finally:
            recall.reset(token)

    def _read(self, offset: int, count: int) -> bytes:
        with open(self.path, "rb", opener=open_descriptor) as stream:
            stream.seek(offset)
            data = stream.read(count)
            self.confirm(stream.fileno())
            return data

    def hint(self, offset: int, count: int) -> None:
        """Note that a few bytes will be read soon."""

    def stream(self) -> BinaryIO:
        """Return a buffered, seekable stream for one thread. The caller closes it, and then calls `check`."""
        return open(self.path, "rb", opener=open_descriptor)

    def read_ranges(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64], out: NDArray[Any]) -> None:
        """Lay ranges of bytes end to end in `out`, which they fill. They may be in any order, and may overlap."""
        descriptor = open_descriptor(self.path)
        try:
            whole = _kernels.read_ranges(descriptor, offsets, sizes, out)
            self.confirm(descriptor)
        finally:
            os.close(descriptor)
        if not whole:
            self.check()
            raise DataError(f"{self.path} is cut short, or its disk failed; copy or write it again")

    def confirm(self, descriptor: int) -> None:
        """Raise if what has been read from this descriptor may not be the bytes of a file from `opened`.

        A write changes a file's times before its bytes, so this is called after reading, and not before.
        """
        if self.ends is not None and (now := _state(os.fstat(descriptor))) != self.seen:
            self.examine()
            if now != self.seen:
                raise DataError(f"{self.path} changed while it was read; open it again")

    def check(self) -> None:
        """Raise if the file has gone, changed size or been replaced, or if one from `opened` has been written to."""
        if _state(os.stat(self.path)) != self.seen:
            self.examine()

    def examine(self) -> None:
        """Check a local file that may have changed. Opening it makes a network file system ask its server."""
        seen = self.seen
        with open(self.path, "rb", buffering=0, opener=open_descriptor) as stream:
            now = _state(os.fstat(stream.fileno()))
        if now.size != self.size:
            raise DataError(
                f"{self.path} had {self.size:,} bytes when it was opened and has {now.size:,} now; "
                "restore it, or open it again"
            )
        # Some file systems renumber inodes, and `chmod` or a new link sets the time of change. Neither alone is proof.
        replaced = seen and now.inode != seen.inode and (now.modified, now.changed) != (seen.modified, seen.changed)
        if replaced or (self.ends is not None and self.ends != self._sum_ends()):
            raise DataError(f"{self.path} was replaced after it was opened; open it again")
        if seen and self.ends is not None and now.modified != seen.modified and self.size > _WHOLE_BYTES:
            raise DataError(
                f"{self.path} was written to or touched after it was opened, so its rows may have changed; "
                "open it again"
            )
        if seen or self.ends is not None:
            object.__setattr__(self, "seen", now)

    def _sum_ends(self) -> int:
        with open(self.path, "rb", buffering=0, opener=open_descriptor) as stream:
            if self.size <= _WHOLE_BYTES:
                return crc32(stream.read(self.size))
            head = stream.read(_SAMPLE_BYTES)
            stream.seek(self.size - _SAMPLE_BYTES)
            return crc32(head + stream.read(_SAMPLE_BYTES))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.path, self.size, self.ends, _machine(), self.stamp, self.seen and tuple(self.seen))


def _unpickled(path: str, size: int, ends: int | None, machine: str, stamp: Any, seen: Any) -> File:
    """Restore a file. Another machine may have its own copy, so only the size and the checksum are kept there."""
    if machine != _machine():
        return File(path, size, None, ends)
    return File(path, size, stamp, ends, seen=seen and State(*seen))


@cache
def _machine() -> str:
    """Return a name for this machine since it started. Machines made from one image may share a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{os.uname().nodename} {boot.read()}"
    return os.uname().nodename


@dataclass(frozen=True)
class RemoteFile(File):
    """An object in a store. What makes its requests is imported on first use, since asyncio is slow to import."""

    path: Url
    identity: str = ""
    remote = True

    @staticmethod
    def of(url: Url) -> "RemoteFile":
        if (entry := url.store.entry(url.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object; check the address", str(url))
        return RemoteFile(url, entry.size, identity=url.store.identity(url.key))

    def __repr__(self) -> str:
        return f"RemoteFile({self.path}, {self.size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.path, self.size, None, None, self.identity)

    def check(self) -> None:
        """Do nothing, since the version of every answer is checked as it comes."""

    def _read(self, offset: int, count: int) -> bytes:
        from stoker.storage.remote import pages

        stop = self.size if count < 0 else min(offset + count, self.size)
        return pages.read(self.path, self.size, offset, stop) if offset < stop else b""

    def hint(self, offset: int, count: int) -> None:
        from stoker.storage.remote import pages

        pages.hint(self.path, self.size, offset, count)

    def stream(self) -> BinaryIO:
        from stoker.storage.remote import pages, streams

        return cast(BinaryIO, io.BufferedReader(streams.ReadAheadStream(self), pages.PAGE_BYTES))

    def read_ranges(self, offsets: Indices, sizes: Indices, out: NDArray[Any]) -> None:
        from stoker.storage.remote import ahead

        if (sizes < 0).any() or int(sizes.sum()) != out.nbytes or (offsets < 0).any():
            raise ValueError("the ranges do not fill out")
        if ((offsets > self.size - sizes) & (sizes > 0)).any():
            raise DataError(f"{self.path} is cut short; copy or write it again")
        if out.nbytes:
            ahead.gather(self, offsets[sizes > 0], sizes[sizes > 0], out.reshape(-1).view(np.uint8))


class Extent(NamedTuple):
    """Ranges of a file's bytes, in any order."""

    file: File
    offsets: Indices
    sizes: Indices

    @staticmethod
    def between(file: File, start: int, stop: int) -> "Extent":
        return Extent(file, np.array([start], np.int64), np.array([stop - start], np.int64))


def expecting(extents: Iterable[Extent]) -> AbstractContextManager[None]:
    """Request all the remote extents at once. Reads inside the context use those requests."""
    if not (remote := [extent for extent in extents if extent.file.remote]):
        return nullcontext()
    from stoker.storage.remote import ahead

    return ahead.expecting(remote)


def exists(path: str) -> bool:
    return listing.exists(located(path)) if is_url(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return listing.is_folder(located(path)) if is_url(path) else os.path.isdir(path)


def names_in(folder: str) -> list[str]:
    return listing.names_in(located(folder)) if is_url(folder) else os.listdir(folder)


def version(paths: Iterable[str]) -> str:
    """Return a digest that changes when a file is written, even if its size and its time are put back."""
    summary = blake2b(digest_size=16)
    for path in paths:
        if is_url(path):
            url = located(path)
            File.at(url)
            summary.update(url.store.identity(url.key).encode())
            continue
        status = os.stat(path)
        summary.update(ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return summary.hexdigest()


def fingerprint(files: Sequence[File]) -> str:
    """Return a digest of the files' sizes and a sample of their bytes, which is the same wherever they are kept."""
    summary = blake2b(repr([file.size for file in files]).encode(), digest_size=8)
    samples = [
        (file, offset)
        for file in files[:: -(-len(files) // _SAMPLED_FILES)]
        for offset in sorted({0, file.size // 2, max(file.size - _SAMPLE_BYTES, 0)})
    ]
    with expecting(Extent.between(file, offset, offset + _SAMPLE_BYTES) for file, offset in samples):
        for file, offset in samples:
            summary.update(file.read(offset, _SAMPLE_BYTES))
    return summary.hexdigest()
