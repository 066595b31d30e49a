"""What one job is doing now, and what it has cost so far."""

from collections import defaultdict
from time import perf_counter

STAGES = ("read", "transform", "collate", "deliver")


class Meter:
    """Belongs to the thread that runs the job. Others only look at `stage` and `subject`."""

    __slots__ = ("_since", "cells", "cpu", "decoded", "held", "needed", "padding", "seconds", "stage", "subject")

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.stage = "start"
        self.subject: object = "the loader"
        self.decoded = self.needed = self.cpu = 0.0
        self.padding = self.cells = 0
        self.held = 0  # the bytes that have been read for batches that are still to be finished
        self._since = perf_counter()

    def enter(self, stage: str, subject: object) -> None:
        """End the current stage and begin another. `subject` is turned into text only if the job stalls."""
        now = perf_counter()
        self.seconds[self.stage] += now - self._since
        self.stage, self.subject, self._since = stage, subject, now

    def rest(self) -> None:
        """End the current stage, and begin none."""
        self.enter("done", "nothing")

    @property
    def busy_seconds(self) -> float:
        """How long the current stage has lasted."""
        return 0.0 if self.stage == "done" else perf_counter() - self._since

    @property
    def total_seconds(self) -> float:
        return sum(seconds for stage, seconds in self.seconds.items() if stage not in ("start", "done"))

    def add(self, other: "Meter") -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        self.decoded += other.decoded
        self.needed += other.needed
        self.cpu += other.cpu
        self.padding += other.padding
        self.cells += other.cells
