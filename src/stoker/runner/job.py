"""What the runner runs, and where that comes from."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from time import thread_time
from typing import Protocol

from stoker.support.meter import Meter


class Job(ABC):
    """Makes `batches` batches. One that makes none only prepares for those that come later."""

    # Whether to count its CPU time. Linux may give the core away in that call, while the thread holds the GIL.
    clocked = True

    def __init__(self, batches: int) -> None:
        self.batches = batches
        self.meter = Meter()
        self.error: BaseException | None = None
        self.done = False
        # Asks up to so many idle threads to call a function, now, later or never.
        self.offer: Callable[[Callable[[], None], int], None] | None = None

    @abstractmethod
    def work(self) -> None: ...

    def run(self) -> None:
        """Do the work, and keep a failure for whoever wants the result."""
        began = thread_time() if self.clocked else None
        try:
            self.work()
        except BaseException as error:
            self.error = error
        self.meter.rest()
        if began is not None:
            self.meter.cpu += thread_time() - began


class Failed(Job):
    """Takes the place of the job that could not be made."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(1)
        self.error = error

    def work(self) -> None:
        pass


class Jobs(Protocol):
    def next_job(self, ahead: int) -> Job | None:
        """Return the next job, or None for now. `ahead` batches have been asked for and not yet delivered.

        One thread calls it at a time. It is asked again when a job ends and when one is delivered.
        """


class JobQueue(deque[Job]):
    """Passes on jobs that the caller's own thread makes. The runner must be nudged after each is added."""

    def next_job(self, ahead: int) -> Job | None:
        return self.popleft() if self else None
