"""What the engine runs, and where that comes from."""

from abc import ABC, abstractmethod
from time import thread_time
from typing import Protocol

from stoker.meter import Meter


class Task(ABC):
    """Makes `batches` batches. One that makes none only prepares for those that come later."""

    # Whether to count its CPU time. Linux may give the core away in that call, while the thread holds the GIL.
    clocked = True

    def __init__(self, batches: int) -> None:
        self.batches = batches
        self.meter = Meter()
        self.error: BaseException | None = None
        self.done = False

    @abstractmethod
    def work(self) -> None: ...

    def run(self) -> None:
        """Keeps a failure for whoever wants the result."""
        began = thread_time() if self.clocked else None
        try:
            self.work()
        except BaseException as error:
            self.error = error
        self.meter.enter("done", "nothing")
        if began is not None:
            self.meter.cpu += thread_time() - began


class Failed(Task):
    """Takes the place of the task that could not be made."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(1)
        self.error = error

    def work(self) -> None:
        pass


class Producer(Protocol):
    def next_task(self, ahead: int) -> Task | None:
        """The next task, or None for now. `ahead` batches have been asked for and not yet delivered.

        One thread calls it at a time. It is asked again when a task ends and when one is delivered.
        """
