"""What the kernel says of a reader: the CPU that it used and waited for, and the bytes that it read.

What a plugin says of itself is not asked. Where there is no /proc, all but the CPU time is 0.
"""

import glob
import os
import resource
import threading
import time
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple


class Usage(NamedTuple):
    cpu: float = 0.0  # seconds on a CPU
    queued: float = 0.0  # seconds spent ready to run, with no CPU free
    called: int = 0  # bytes read by calls such as read
    fetched: int = 0  # bytes that had to come from the storage, including those of memory maps

    def since(self, before: "Usage") -> "Usage":
        return Usage._make(max(now - then, 0) for now, then in zip(self, before, strict=True))

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(sum, zip(self, other, strict=True)))


class Counter:
    """Counts for this thread and process, or with `descendants` for all their `helpers` too."""

    def __init__(self, descendants: bool = False) -> None:
        self._own, self._descendants = 0, descendants
        self._others = set(self._children("self"))
        self._waits, self._waited = dict[str, int](), 0

    def read(self) -> Usage:
        helpers, processes = (self.helpers(), self._family()) if self._descendants else (Usage(), ["self"])
        queued = self._wait("/proc/thread-self") / 1e9
        called, fetched = -self._own, 0
        for process in processes:
            if words := self._words(f"/proc/{process}/io"):
                called, fetched = called + int(words[1]), fetched + int(words[9])
        return Usage(time.process_time(), queued, called, fetched).plus(helpers)

    def helpers(self) -> Usage:
        """Return the CPU time of child processes, running or finished, and all other threads' waits for a CPU.

        Linux forgets the waits of a thread that has ended, so those since the last call are missing.
        """
        family, finished = self._family(), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = finished.ru_utime + finished.ru_stime
        for child in family[1:]:
            # The times of the process and of its own finished children follow its name, which may hold spaces.
            fields = b" ".join(self._words(f"/proc/{child}/stat")).rpartition(b")")[2].split()
            cpu += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        waits = {task: self._wait(task) for process in family for task in glob.glob(f"/proc/{process}/task/*")}
        waits.pop(f"/proc/self/task/{threading.get_native_id()}", None)
        self._waited += sum(max(wait - self._waits.get(task, 0), 0) for task, wait in waits.items())
        self._waits = waits
        return Usage(cpu, self._waited / 1e9)

    def _family(self) -> list[str]:
        """Return this process, and then those that descend from it and were not there at the start."""
        processes = ["self"]
        for process in processes:
            processes += [child for child in self._children(process) if child not in self._others]
        return processes

    def _wait(self, task: str) -> int:
        words = self._words(f"{task}/schedstat")
        return int(words[1]) if words else 0

    def _words(self, path: str) -> list[bytes]:
        """Read a file of /proc, and note its size, so that it does not count as data."""
        self._own += len(text := _read(path))
        return text.split()

    def _children(self, process: str) -> list[str]:
        return [word.decode() for path in glob.glob(f"/proc/{process}/task/*/children") for word in self._words(path)]


class Ticks(NamedTuple):
    """The time of the CPUs that this process may use, whichever program had them."""

    busy: int = 0
    total: int = 0

    @staticmethod
    def now() -> "Ticks":
        busy = total = 0
        with suppress(OSError), open("/proc/stat") as lines:
            usable = {f"cpu{number}" for number in os.sched_getaffinity(0)}
            for name, *counts in map(str.split, takewhile(lambda line: line.startswith("cpu"), lines)):
                if name in usable:
                    user, nice, system, idle, iowait, irq, softirq, steal = map(int, counts[:8])
                    working = user + nice + system + irq + softirq + steal
                    busy, total = busy + working, total + working + idle + iowait
        return Ticks(busy, total)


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
