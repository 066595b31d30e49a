"""Timing contenders in turn, and judging the result against a target."""

import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from unittest import mock

import numpy as np

DATA = Path(os.environ.get("STOKER_BENCH_DATA", Path(__file__).parent / "data"))
os.environ["STOKER_CACHE"] = str(DATA / "cache")
# A slow peer is timed over this long, and not over a whole epoch.
SLOW_SECONDS = 2.0
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def number(value):
    value = float(f"{value:.3g}") if abs(value) >= 10_000 else value
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= 10 * scale or (scale > 1e3 and abs(value) >= scale):
            return f"{value / scale:.3g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 999 else f"{value:.3g}"


@dataclass
class Figure:
    """`least` or `most` is what it must reach."""

    name: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None
    aim: float | None = None

    @property
    def met(self):
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)

    @property
    def text(self):
        return self.with_unit(self.value)

    @property
    def target(self):
        bounds = {"≥": self.least, "≤": self.most}
        return "".join(f"{sign} {self.with_unit(bound)}" for sign, bound in bounds.items() if bound is not None)

    def with_unit(self, value):
        return number(value) + (self.unit if self.unit in "×%" else f" {self.unit}")


def made(name, write):
    """The path of a data file, which `write(path)` makes the first time."""
    path = DATA / name
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{name}")
        write(unfinished)
        unfinished.rename(path)
        os.sync()
    return path


@contextmanager
def empty_cache():
    """Stoker finds none of its indexes, as in the first run on some data."""
    with tempfile.TemporaryDirectory(dir=DATA) as empty, mock.patch.dict(os.environ, STOKER_CACHE=empty):
        yield


def warm(*paths):
    """Reads files into the page cache as any sequential reader would, whatever state it was in."""
    buffer = bytearray(4 << 20)
    evict(*paths)
    for path in paths:
        with open(path, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def evict(*paths):
    gc.collect()  # mapped pages cannot be dropped
    for path in paths:
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(batches, count, limit=None):
    """Rows a second over `batches()`, from its call to its end. `count(batch)` is the rows in a batch."""
    gc.collect()
    rows, began = 0, perf_counter()
    for batch in batches():
        rows += count(batch)
        if limit is not None and perf_counter() - began > limit:
            break
    return rows / (perf_counter() - began)


def race(fast, slow, count, rounds=11, before=lambda: None):
    """Median speeds by name. The contenders take turns, and the slow ones run in only three rounds.

    Of those that are named "NAME, N workers", the best counts, as NAME.
    """
    speeds, best = {name: [] for name in fast | slow}, {}
    for turn in range(rounds):
        for name, batches in (fast | slow if turn < 3 else fast).items():
            before()
            speeds[name].append(timed(batches, count, SLOW_SECONDS if name in slow else None))
    for name, values in speeds.items():
        peer = re.sub(r", \d+ workers$", "", name)
        best[peer] = max(best.get(peer, 0), statistics.median(values))
    return best


def with_workers(name, make):
    return {f"{name}, {workers} workers": lambda workers=workers: make(workers) for workers in (0, 2)}


def speeds_as_figures(speeds, unit="rows/s"):
    return [Figure(name, speed, unit) for name, speed in speeds.items()]


def shuffled_rows(count, batch_size):
    """The rows of each batch of an epoch."""
    order = np.random.default_rng(0).permutation(count)
    return [order[start : start + batch_size] for start in range(0, count, batch_size)]


def require_each_once(ids, count):
    assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(count)), "rows were lost or repeated"


def check_rows(batches, x, whole):
    """Each batch has its rows' numbers as `y`. A slow peer shows only its first."""
    ids = []
    for batch in batches:
        ids.append(np.array(batch["y"]))
        assert np.array_equal(batch["x"], x[ids[-1]])
        if not whole:
            return
    require_each_once(ids, len(x))


def in_new_process(code, *arguments):
    """Runs code that prints one JSON value."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent).stdout
    )
