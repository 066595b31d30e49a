"""One timed run of a loader."""

import math
import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter, process_time, sleep
from typing import NamedTuple

import numpy as np

from stoker.dataset.dataset import Dataset, view_of
from stoker.engine.stats import Stats
from stoker.loader.loader import Loader
from stoker.tools.profiling.settings import Settings
from stoker.tools.report import Steps

_LOOK_SECONDS = 0.1
_WARMING = 0.1
_LEAST_STEPS, _MOST_STEPS = 3, 2_000_000


@dataclass(frozen=True)
class Trial:
    """`stats`, `cores` and `disk_bytes` leave out the warm-up, and `steps` and `total` do not."""

    settings: Settings
    steps: Steps
    stats: Stats
    total: Stats
    cores: float
    disk_bytes: int | None
    # The most that is decoded before it is needed.
    ahead_bytes: int = 0

    @property
    def rate(self) -> float:
        return self.stats.rows_per_second

    @property
    def waiting(self) -> float:
        return self.stats.wait_seconds / self.stats.elapsed_seconds

    @property
    def decode_ratio(self) -> float:
        """Return a lower bound, since some were decoded for rows that the run did not reach."""
        return max((self.total.decoded_bytes - self.ahead_bytes) / (self.total.needed_bytes or math.inf), 1)


class _Mark(NamedTuple):
    stats: Stats
    time: float
    cpu: float
    disk: int | None

    @staticmethod
    def of(loader: Loader) -> "_Mark":
        now = perf_counter()
        return _Mark(loader.stats(), now, process_time(), _disk_bytes())


def _disk_bytes() -> int | None:
    """Return what this process has had fetched from storage, where the system tells."""
    try:
        with open("/proc/self/io") as counters:
            return next(int(line.split()[1]) for line in counters if line.startswith("read_bytes:"))
    except (OSError, StopIteration):
        return None


class _Loop(threading.Thread):
    """The training loop. It has a thread of its own so that it can be given up in the middle of a slow batch."""

    def __init__(self, loader: Loader, step: float, seconds: float, warms: bool) -> None:
        super().__init__(name="stoker-profile", daemon=True)
        self._loader, self._step, self._seconds, self._warms = loader, step, seconds, warms
        self.fetched, self.ended = array("d"), array("d")
        self.marks = [_Mark.of(loader)]
        self.error: BaseException | None = None
        self.over = False

    def run(self) -> None:
        try:
            self._train()
        except BaseException as error:
            self.error = error

    def _train(self) -> None:
        loader, step, fetched, ended = self._loader, self._step, self.fetched, self.ended
        batches = iter(loader)

        def until(deadline: float, least: int) -> None:
            now = perf_counter()
            while (now < deadline or len(ended) < least) and len(ended) < _MOST_STEPS and not self.over:
                next(batches)
                fetched.append(now := perf_counter())
                if step:
                    sleep(step)
                    now = perf_counter()
                ended.append(now)

        until(0, 1)
        first = perf_counter()
        if self._warms:
            until(first + _WARMING * self._seconds, 1)
            self.marks.append(_Mark.of(loader))
        until(first + self._seconds, len(ended) + _LEAST_STEPS)
        self.marks.append(_Mark.of(loader))


def counts_start(dataset: Dataset, settings: Settings) -> bool:
    """Return whether rows come from windows, one after another.

    Leaving out the first load would count its rows as free.
    """
    order = settings.order(dataset)
    return bool(order.windows) and not order.fits and view_of(dataset).holdable


def measure(
    dataset: Dataset,
    settings: Settings,
    seed: int,
    step: float,
    seconds: float,
    limit: float,
    watch: Callable[[float], None],
) -> Trial | None:
    """Run for `seconds` from the first batch, and never much past `limit` in all. Return None if no batch came.

    `watch` is told the rows a second, a few times a second.
    """
    with settings.loader(dataset, seed) as loader:
        loop = _Loop(loader, step, seconds, warms=bool(step) or not counts_start(dataset, settings))
        began = loop.marks[0].time
        loop.start()
        try:
            while loop.is_alive() and perf_counter() < began + limit:
                loop.join(min(_LOOK_SECONDS, max(began + limit - perf_counter(), 0)))
                watch(loader.stats().rows / (perf_counter() - began))
        finally:
            loop.over = True
        cut_short, count, marks = loop.is_alive(), len(loop.ended), list(loop.marks)
        if loop.error is not None:
            raise loop.error
        if cut_short and count:
            marks.append(_Mark.of(loader))
    loop.join(1)
    if not count:
        return None
    ended, fetched = np.array(loop.ended[:count]), np.array(loop.fetched[:count])
    starts = np.append(began, ended[:-1])
    last = marks[-1]
    first = next(mark for mark in marks[::-1] if mark.stats.batches < count)
    steps = Steps(starts, fetched - starts, ended - fetched)
    stats = _between(first, last, steps)
    disk = None if first.disk is None or last.disk is None else last.disk - first.disk
    ahead = 2 * (order := settings.order(dataset)).memory + order.disk
    return Trial(settings, steps, stats, last.stats, (last.cpu - first.cpu) / (last.time - first.time), disk, ahead)


def _between(first: _Mark, last: _Mark, steps: Steps) -> Stats:
    """Count whole steps only, since a run that was cut short may have taken a batch whose step never ended."""
    before, after = first.stats, last.stats
    waits, computes = steps.wait[before.batches : after.batches], steps.compute[before.batches : after.batches]
    whole = len(waits) / (after.batches - before.batches)
    return replace(
        after,
        rows=round((after.rows - before.rows) * whole),
        batches=len(waits),
        bytes=round((after.bytes - before.bytes) * whole),
        elapsed_seconds=float(waits.sum() + computes.sum()),
        wait_seconds=float(waits.sum()),
        stage_seconds={name: spent - before.stage_seconds[name] for name, spent in after.stage_seconds.items()},
    )
