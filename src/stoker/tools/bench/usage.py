"""What the kernel says of a reader: the CPU that it used and waited for, and the bytes that it read.

What a plugin says of itself is not asked. Where there is no /proc, all but the CPU time is 0.
"""

import glob
import os
import time
from contextlib import suppress
from typing import NamedTuple


class Usage(NamedTuple):
    cpu: float = 0.0  # seconds on a CPU
    queued: float = 0.0  # seconds spent ready to run, with no CPU free
    called: int = 0  # bytes read by calls such as read
    fetched: int = 0  # bytes that had to come from the storage, including those of memory maps

    def since(self, before: "Usage") -> "Usage":
        return Usage._make(max(now - then, 0) for now, then in zip(self, before, strict=True))


class Counter:
    """Counts for this thread and process, or with `descendants` for the processes that it starts from now on too."""

    def __init__(self, descendants: bool = False) -> None:
        self._own = 0
        self._others = set(self._children("self")) if descendants else None

    def read(self) -> Usage:
        processes, threads = ["self"], ["/proc/thread-self/schedstat"]
        if self._others is not None:
            for process in processes:
                processes += [child for child in self._children(process) if child not in self._others]
            threads = [path for process in processes for path in glob.glob(f"/proc/{process}/task/*/schedstat")]
        times = [words for path in threads if (words := self._words(path))]
        cpu, queued = (sum(int(words[at]) for words in times) / 1e9 for at in (0, 1))
        called, fetched = -self._own, 0
        for process in processes:
            if words := self._words(f"/proc/{process}/io"):
                called, fetched = called + int(words[1]), fetched + int(words[9])
        return Usage(time.process_time() if self._others is None else cpu, queued, called, fetched)

    def _words(self, path: str) -> list[bytes]:
        """Read a file of /proc, and note its size, so that it does not count as data."""
        self._own += len(text := _read(path))
        return text.split()

    def _children(self, process: str) -> list[str]:
        return [word.decode() for path in glob.glob(f"/proc/{process}/task/*/children") for word in self._words(path)]


def queued_seconds() -> float:
    """Return how long this thread has waited for a CPU since it started."""
    words = _read("/proc/thread-self/schedstat").split()
    return int(words[1]) / 1e9 if words else 0.0


def cpus_of_rank(ranks_on_host: int) -> float:
    """Return this rank's share of the CPUs. A launcher may have bound it to fewer."""
    own = shared = float(os.cpu_count() or 1)
    with suppress(AttributeError, OSError):
        own = len(os.sched_getaffinity(0))
        shared = max(own, len(os.sched_getaffinity(os.getppid())))
    with suppress(ValueError):  # no quota reads "max"
        quota, period = map(int, _read("/sys/fs/cgroup/cpu.max").split())
        shared = min(shared, quota / period)
    return min(own, shared / ranks_on_host)


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(4096)
    return b""
