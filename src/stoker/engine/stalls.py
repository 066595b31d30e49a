"""Saying where the work is stuck."""

import logging
from collections.abc import Iterable

from stoker.engine.tasks import Task

log = logging.getLogger("stoker")

FIRST_WARNING_SECONDS = 10.0
BACKOFF = 3


def describe(tasks: Iterable[Task | None]) -> str:
    """None stands for a thread that is asking the producer for a task."""
    places = (
        "planning the epoch" if task is None else f"in the {task.meter.stage} stage, on {task.meter.subject}"
        for task in tasks
    )
    return "the work is " + (" and ".join(dict.fromkeys(places)) or "about to start")


def report(waited: float, activity: str) -> None:
    log.warning("no batch for %.0f s: %s. Pass timeout= to make this an error", waited, activity)
