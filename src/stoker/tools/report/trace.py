"""A run in Chrome's trace-event format, which Perfetto opens."""

import json
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.tools.report.record import Run, Steps
from stoker.tools.report.words import plain

# Over all ranks. A longer run is shown in groups of steps, but for its longest waits.
_MOST_STEPS = 50_000


def write_trace(run: Run, path: str | os.PathLike[str]) -> None:
    """Each rank is a process, with a slice for each wait and each compute."""
    about = {"title": run.title, "verdict": run.verdict, **run.figures, **run.facts}
    about |= {f"seconds in {stage}": f"{seconds:.6f}" for stage, seconds in run.stages.items()}
    most, zero = max(_MOST_STEPS // max(len(run.ranks), 1), 16), run.span()[0]
    with open(path, "w", encoding="ascii") as file:
        file.write('{"traceEvents":[')
        comma = "\n"
        for rank, steps in enumerate(run.ranks):
            for event in _events(rank, steps, zero, most):
                file.write(comma + json.dumps(event, separators=(",", ":")))
                comma = ",\n"
        other = json.dumps({plain(name): plain(fact) for name, fact in about.items()})
        file.write(f'\n],"displayTimeUnit":"ms","otherData":{other}}}\n')


def _events(rank: int, steps: Steps, zero: float, most: int) -> Iterator[dict[str, Any]]:
    # Perfetto takes 0 for the kernel's idle task.
    track = {"pid": rank + 1, "tid": rank + 1}
    yield {"ph": "M", "name": "process_name", **track, "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": "training loop"}}
    # Eighths of a microsecond are exact both as floats and in nanoseconds, so slices that touch never overlap.
    began, fetched, ended = (np.round((edge - zero) * 8e6) / 8 for edge in steps.edges())

    def piece(name: str, start: float, stop: float, **details: float) -> dict[str, Any]:
        return {"ph": "X", "name": name, **track, "ts": float(start), "dur": float(stop - start), "args": details}

    for first, stop in pairwise(_cuts(steps, most)):
        if stop - first > 1:
            wait, compute = (round(float(times[first:stop].sum()), 9) for times in (steps.wait, steps.compute))
            totals = {"count": stop - first, "wait_seconds": wait, "compute_seconds": compute}
            yield piece("steps", began[first], ended[stop - 1], step=first, **totals)
            continue
        for name, start, end in (("wait", began[first], fetched[first]), ("compute", fetched[first], ended[first])):
            if end > start:
                yield piece(name, start, end, step=first)


def _cuts(steps: Steps, most: int) -> list[int]:
    if len(steps) <= most:
        return list(range(len(steps) + 1))
    longest = np.argpartition(-steps.wait, most // 8)[: most // 8]
    even = np.arange(most // 2 + 1) * len(steps) // (most // 2)
    cuts: list[int] = np.unique(np.concatenate([even, longest, longest + 1])).tolist()
    return cuts
