"""A file as it was when it was opened."""

import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from stoker.errors import DataError

_SAMPLED_FILES = 16
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class File:
    path: str
    size: int
    # The inode and the time of change. They mean nothing on another machine, so they are not pickled.
    stamp: tuple[int, int] | None = None

    @staticmethod
    def at(path: str) -> "File":
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file, so it cannot be read at any place; save it to one")
        return File(path, status.st_size, (status.st_ino, status.st_mtime_ns))

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        with open(self.path, "rb") as stream:
            stream.seek(offset)
            return stream.read(count)

    def check(self) -> None:
        """Raises if the file has gone, changed size or been replaced."""
        now = File.at(self.path)
        if now.size != self.size:
            raise DataError(
                f"{self.path} had {self.size:,} bytes when it was opened and has {now.size:,} now; "
                "restore it, or open it again"
            )
        # Some file systems renumber inodes, and `touch` changes the time, so neither alone is proof.
        if self.stamp and now.stamp and all(old != new for old, new in zip(self.stamp, now.stamp, strict=True)):
            raise DataError(f"{self.path} was replaced after it was opened; open it again")

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.path, self.size)


def version(paths: Iterable[str]) -> str:
    """Changes when a file is written, even if its size and its time of modification are put back."""
    summary = blake2b(digest_size=16)
    for path in paths:
        status = os.stat(path)
        summary.update(ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return summary.hexdigest()


def fingerprint(files: Sequence[File]) -> str:
    """Tells files apart by their sizes and a sample of their bytes, wherever they are kept."""
    summary = blake2b(repr([file.size for file in files]).encode(), digest_size=8)
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        for offset in sorted({0, file.size // 2, max(file.size - _SAMPLE_BYTES, 0)}):
            summary.update(file.read(offset, _SAMPLE_BYTES))
    return summary.hexdigest()
