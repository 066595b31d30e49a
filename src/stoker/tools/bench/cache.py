"""The page cache: whether it could hold the data, and emptying it without root."""

import os
from collections.abc import Iterable
from contextlib import suppress

from stoker.tools.bench.usage import Counter


def memory_bytes() -> int:
    """Return the memory of the machine, or of the container if that has less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as limit:  # no limit reads "max"
        total = min(total, int(limit.read()))
    return total


def require_evictable(folder: str) -> None:
    if not hasattr(os, "posix_fadvise"):
        raise ValueError("--cold needs posix_fadvise, which this system lacks; use more data than it has memory")
    path, kinds = os.path.realpath(folder) + "/", dict[str, str]()
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        kinds = {point.replace(r"\040", " ").rstrip("/") + "/": kind for _, point, kind, *_ in map(str.split, mounts)}
    kind = kinds.get(max(filter(path.startswith, kinds), key=len, default=""))
    if kind in ("tmpfs", "ramfs"):
        raise ValueError(f"--cold cannot be honoured in {folder}, which is on {kind} and so in memory; use a disk")


def misses_are_counted(path: str) -> bool:
    """Return whether Linux counts what a file's file system fetches from the storage. Not all of them report it."""
    evict([path])
    before = (counter := Counter()).read()
    with open(path, "rb", buffering=0) as file:
        file.read(1)
    return counter.read().since(before).fetched > 0


def evict(paths: Iterable[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # Pages that are not yet written would stay. A file system that cannot be written has none.
            with suppress(OSError):
                os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
