"""The one loop that waits for work: loaders, streams, scans and the drop-ins all take their results from it."""

import os
from collections.abc import Callable

from stoker.runner.inline import Inline
from stoker.runner.job import Job, Jobs
from stoker.runner.threads import Threads

FORKED = "a running loader cannot go on in a forked process, which has none of its threads; make a new loader there"


class Runner:
    """Runs jobs ahead in `threads` threads, or with 0 in the caller's, and returns them in order.

    `persistent` threads stay until `close`, for objects that belong to the thread that first used them. `low_priority`
    ones take no core from a running thread when they wake. With `watched`, a long wait is logged even with no threads.
    In a forked child, `take` raises and the rest does nothing.
    """

    def __init__(
        self,
        threads: int,
        *,
        timeout: float | None = None,
        persistent: bool = False,
        low_priority: bool = False,
        in_order: bool = True,
        watched: bool = False,
    ) -> None:
        self.threads, self._timeout, self._pid = threads, timeout, os.getpid()
        self._workers = Threads(threads, persistent, in_order, low_priority) if threads else Inline(watched)

    @property
    def forked(self) -> bool:
        return self._pid != os.getpid()

    def start(self, jobs: Jobs) -> None:
        """Drop any earlier jobs for these. None runs before `take`, `nudge` or `rest`."""
        self._here(self._workers.start, jobs)

    def take(self) -> Job:
        """Wait for the next job that makes batches, and return it. The one before it counts as delivered.

        After a `TimeoutError` the work goes on, and the next call waits for the same job.
        """
        if self.forked:
            raise RuntimeError(FORKED)
        try:
            return self._workers.take(self._timeout)
        except RuntimeError as error:
            # Ctrl-C inside `threading` can leave a lock in a state that its caller then trips over.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def nudge(self) -> None:
        """Ask again for jobs, as there may be more now."""
        self._here(self._workers.nudge)

    def rest(self, delay: float = 0) -> None:
        """Note that nobody is waiting. What has been made is kept, and more is made after `delay` seconds."""
        self._here(self._workers.rest, delay)

    def stop(self, wait: bool = False) -> None:
        """Drop the jobs and their results. With `wait`, give those that are running a second to end."""
        self._here(self._workers.stop, wait)

    def pause(self) -> None:
        self._here(self._workers.pause)

    def resume(self) -> None:
        self._here(self._workers.resume)

    def reset(self) -> None:
        """Stop, and end the threads unless they are persistent. New ones start with the next jobs."""
        self._here(self._workers.dismiss, False)

    def close(self) -> None:
        """Stop, and end the threads. One that is stuck is logged and left. Repeatable."""
        self._here(self._workers.dismiss, True)

    def _here(self, method: Callable[..., None], *arguments: object) -> None:
        """Call a method, unless this is a forked child.

        A forked child may have inherited a lock that will never be released.
        """
        if not self.forked:
            method(*arguments)
