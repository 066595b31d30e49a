"""How far to run ahead, and how many batches to make in one job."""

from dataclasses import dataclass
from typing import Any

from stoker import arguments

_FEWEST_AHEAD, _MOST_AHEAD = 2, 1024
# Handing a job between threads costs more than a small batch does, and a long one delays the first.
# The size leaves uneven batches some room below a power of two, so that their buffers are of one class.
_TASK_BYTES, _TASK_SECONDS, _MOST_IN_TASK = 14 << 20, 0.008, 256
_LONG_EPOCH_BYTES = 256 << 20
# A job on a cluster costs milliseconds to start.
_DISTANT_TASK_SECONDS = 0.25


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
    """Follows the size and the cost of the batches that have been made."""

    def __init__(self, prefetch: Prefetch, threads: int, at_first: int, distant: bool = False) -> None:
        self._job_seconds = _DISTANT_TASK_SECONDS if distant else _TASK_SECONDS
        self._prefetch, self._threads = prefetch, threads
        self._bytes = self._seconds = 0.0
        self.most_ahead = prefetch.count or max(at_first, _FEWEST_AHEAD)
        self._in_job = 1

    def next_size(self, ahead: int) -> int:
        """The batches for the next job, or 0 if there is no room for it."""
        return self._in_job if ahead + self._in_job <= self.most_ahead else 0

    def record(self, batches: int, size: int, seconds: float, in_epoch: int = 0) -> None:
        """`in_epoch` is the batches of a whole epoch, if they are known."""
        # Sizes are believed at once when they grow, and costs when they fall.
        self._bytes = max(size / batches, (self._bytes + size / batches) / 2, 1)
        self._seconds = min(seconds / batches, self._seconds * 2 or seconds) + 1e-9
        if self._prefetch.count is None:
            self.most_ahead = min(max(int(self._prefetch.size / self._bytes), _FEWEST_AHEAD), _MOST_AHEAD)
        share = self.most_ahead // (2 * self._threads) if self._threads else self.most_ahead
        # Fresh memory is dear, so a short epoch does not repay large buffers.
        room = _TASK_BYTES if in_epoch * self._bytes >= _LONG_EPOCH_BYTES else _TASK_BYTES / 2
        fitting = min(room / self._bytes, self._job_seconds / self._seconds)
        limits = (fitting, _MOST_IN_TASK, share, 16 * self._in_job)
        self._in_job = max(int(min(limits)), 1)
