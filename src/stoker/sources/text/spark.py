"""Telling the part files that Spark writes."""

import re

# Such as part-00003-<the job's id>-c000.csv.gz, which on Databricks has the task's numbers after the id.
_PART = re.compile(r"part-\d{5,}-(.+?)(?:-\d{1,9}-\d{1,3})?(?:_\d{5})?[-.]c\d{3}\.[^/]+")


def job_of(path: str) -> str | None:
    """Return the id of the Spark job that wrote a file, if one did. A job writes all of its parts alike."""
    found = _PART.fullmatch(path.rpartition("/")[2])
    return found[1] if found else None
