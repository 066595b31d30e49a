"""Large gathers, divided among a loader's idle threads.

`prefetch` holds only a few large batches, and a few threads cannot copy as fast as a device can take.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, TypeAlias

from numpy.typing import NDArray

# Asks up to so many threads to call a function, now, later or never.
Offer: TypeAlias = Callable[[Callable[[], None], int], None]

_PART_BYTES = 16 << 20
_local = threading.local()


def offer_through(offer: Offer | None) -> None:
    """For the gathers of the calling thread."""
    _local.offer = offer


os.register_at_fork(after_in_child=lambda: offer_through(None))


def in_parts(gather: Callable[[NDArray[Any], NDArray[Any]], object], rows: NDArray[Any], out: NDArray[Any]) -> None:
    """`gather(rows, out)`. The caller does every part that no other thread has begun, so it waits for no queue."""
    count = min(-(-out.nbytes // _PART_BYTES), len(rows))
    if count < 2 or (offer := getattr(_local, "offer", None)) is None:
        gather(rows, out)
        return
    edges = [len(rows) * part // count for part in range(count + 1)]
    left = deque((gather, rows[low:high], out[low:high]) for low, high in pairwise(edges))
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        while _do_one(left, outcomes):
            pass

    offer(work, count - 1)
    work()
    # Every part ends before any failure is raised, as `out` may then be given to another batch.
    if errors := list(filter(None, [outcomes.get() for _ in range(count)])):
        raise errors.pop()


def _do_one(left: deque[Any], outcomes: SimpleQueue[BaseException | None]) -> bool:
    try:
        gather, rows, out = left.popleft()
    except IndexError:
        return False
    try:
        gather(rows, out)
    except BaseException as error:
        outcomes.put(error)
    else:
        outcomes.put(None)
    return True
