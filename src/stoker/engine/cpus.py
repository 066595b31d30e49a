"""How many CPUs this rank may keep busy."""

import math
import os
from contextlib import suppress

# The Python in each task holds the GIL, so more threads than this only queue for it.
_MOST_USEFUL = 16


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pinned = cpus < (os.cpu_count() or 1)
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # no quota reads "max"
        quota, period = limit.read().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    if neighbours.isdecimal() and int(neighbours) and not pinned:
        cpus //= int(neighbours)
    return min(max(cpus, 1), _MOST_USEFUL)
