"""Saying where the work is stuck."""

import logging
from collections.abc import Iterable

from stoker.runner.job import Job

log = logging.getLogger("stoker")

FIRST_WARNING_SECONDS = 10.0
BACKOFF = 3


def describe(jobs: Iterable[Job | None]) -> str:
    """Say where a job is stuck. None stands for a thread that is asking for the next job."""
    places = (
        "planning the epoch" if job is None else f"in the {job.meter.stage} stage, on {job.meter.subject}"
        for job in jobs
    )
    return "the work is " + (" and ".join(dict.fromkeys(places)) or "about to start")


def report(waited: float, activity: str) -> None:
    log.warning("no batch for %.0f s: %s. Pass timeout= to make this an error", waited, activity)
