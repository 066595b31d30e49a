"""How many CPUs this rank may keep busy, and how its threads share them."""

import math
import os
from contextlib import suppress

from stoker.support.launchers import ranks_on_host

# The Python in each job holds the GIL, so more threads than this only queue for it.
_MOST_USEFUL = 16


def usable_cpus() -> int:
    """Return how many CPUs this rank may keep busy.

    The ranks on a host share what their launcher may use, and it may have bound each to a part of that.
    """
    own = shared = os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        own = shared = len(os.sched_getaffinity(0))
        shared = max(own, len(os.sched_getaffinity(os.getppid())))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # no quota reads "max"
        quota, period = limit.read().split()
        shared = min(shared, math.ceil(int(quota) / int(period)))
    return min(max(min(own, shared // ranks_on_host()), 1), _MOST_USEFUL)


def never_preempt() -> None:
    """Let the calling thread wait for its turn when it wakes, on Linux. It keeps its share of the CPU.

    Else it may stop the very thread that woke it, while that one holds the GIL, and then neither can run.
    """
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
