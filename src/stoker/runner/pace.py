"""How far to run ahead, how many batches to make in one job, and where to finish them."""

from dataclasses import dataclass
from typing import Any

from stoker import arguments

_FEWEST_AHEAD, _MOST_AHEAD = 2, 8192
# Handing a job between threads costs more than a small batch does, and a long one delays the first.
# The size leaves uneven batches some room below a power of two, so that their buffers are of one class.
JOB_SECONDS = 0.008
_JOB_BYTES, _MOST_IN_JOB = 14 << 20, 2048
_LONG_EPOCH_BYTES = 256 << 20
# A job that nobody is waiting for may take this many times as long.
_PATIENCE = 16
# Python that takes less than this for a batch costs the loop less than a fight with a worker over the GIL would.
_CHEAP_SECONDS = 400e-6


@dataclass(frozen=True)
class Prefetch:
    count: int | None = None
    size: int = 0

    @staticmethod
    def of(value: Any) -> "Prefetch":
        if isinstance(value, str):
            return Prefetch(size=arguments.byte_size("prefetch", value))
        if (count := arguments.integer("prefetch", value, 1)) > 1 << 20:
            raise ValueError(f'prefetch={count} would be that many batches; give a size as a string, such as "256MiB"')
        return Prefetch(count)


class Pace:
    """Follows the size and the cost of the batches that have been made. A job should take about `job_seconds`."""

    def __init__(self, prefetch: Prefetch, threads: int, at_first: int, job_seconds: float = JOB_SECONDS) -> None:
        self._prefetch, self._threads, self._job_seconds = prefetch, threads, job_seconds
        self._bytes = self._seconds = 0.0
        self.most_ahead = prefetch.count or max(at_first, _FEWEST_AHEAD)
        self._in_job = self._most_in_job = 1
        # Whether the user's functions are cheap enough to run in the loop's own thread.
        self.is_cheap = False
        self._misjudged = self._doubts = 0

    def next_size(self, ahead: int) -> int:
        """Return the number of batches for the next job, or 0 if there is no room for it.

        Once many batches are ahead, a longer job delays nobody, and fewer jobs take the GIL from the loop less often.
        """
        size = max(self._in_job, min(ahead // (2 * self._threads or 1), self._most_in_job))
        return size if ahead + size <= self.most_ahead else 0

    def record(self, batches: int, size: int, seconds: float, in_epoch: int = 0) -> None:
        """Note a job's bytes and seconds. `in_epoch` is the number of batches in a whole epoch, if that is known."""
        # Sizes are believed at once when they grow, and costs when they fall.
        self._bytes = max(size / batches, (self._bytes + size / batches) / 2, 1)
        self._seconds = min(seconds / batches, self._seconds * 2 or seconds) + 1e-9
        if self._prefetch.count is None:
            self.most_ahead = min(max(int(self._prefetch.size / self._bytes), _FEWEST_AHEAD), _MOST_AHEAD)
        share = self.most_ahead // (2 * self._threads) if self._threads else self.most_ahead
        # New pages are slow to touch, so a short epoch does not repay large buffers.
        room = _JOB_BYTES if in_epoch * self._bytes >= _LONG_EPOCH_BYTES else _JOB_BYTES / 2
        fitting, timely = min(room / self._bytes, _MOST_IN_JOB, share), self._job_seconds / self._seconds
        self._in_job = max(int(min(fitting, timely, 16 * self._in_job)), 1)
        self._most_in_job = int(min(fitting, _PATIENCE * timely))

    def record_in_worker(self, quickest: float) -> None:
        """Note a job's quickest batch. The others may have waited for the GIL, which says nothing of their cost."""
        if quickest < _CHEAP_SECONDS:
            self._doubts = max(self._doubts - 1, 0)
            self.is_cheap = not self._doubts

    def record_in_loop(self, mean: float) -> None:
        """Note what a job's batches cost the loop. Each time that is too much, workers keep them for longer."""
        if self.is_cheap and mean > 2 * _CHEAP_SECONDS:
            self._misjudged += 1
            self.is_cheap, self._doubts = False, 2**self._misjudged
