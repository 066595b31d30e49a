"""What one rank reads in each step of one epoch, and which windows must be in memory for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.arrangements import Arrangement, InOrder, WindowSpec
from stoker.order.keys import Indices
from stoker.order.spans import Spans
from stoker.order.state import Position
from stoker.order.steps import Steps
from stoker.order.windows import places_of_lanes
from stoker.support.lazy import cached_property


class Plan(ABC):
    """The rest of an epoch, from `start`. Thread-safe."""

    def __init__(self, start: Position, steps: Steps) -> None:
        self.start, self.steps = start, steps
        self.windows: list[WindowSpec] = []  # each over a span of steps, by its first
        self.most_windows = 1  # that one step may need

    @abstractmethod
    def rows(self, first: int, last: int) -> tuple[NDArray[Any], list[int]]:
        """Return the rows of the steps from `first` to `last`, and the bounds of each step among them."""


class PlacePlan(Plan):
    """Each position of the epoch is a place in an arrangement, and belongs to one rank."""

    def __init__(self, arrangement: Arrangement, start: Position, steps: Steps, rank: int) -> None:
        super().__init__(start, steps)
        self._arrangement, self.rank = arrangement, rank

    @abstractmethod
    def places(self, start: int, stop: int) -> Indices:
        """Return the places of these positions, whichever ranks they belong to."""

    @abstractmethod
    def owners(self, start: int, stop: int) -> Indices:
        """Return the rank of each position in a step that has at most one for each."""

    def _need(self, specs: Iterable[WindowSpec]) -> None:
        """Note the windows. One that is persistent is needed once, for all the steps."""
        persistent, passing = {}, []
        for spec in specs:
            if spec.persistent:
                persistent[spec.part] = spec._replace(span=range(self.steps.count))
            else:
                passing.append(spec)
        self.windows = sorted([*persistent.values(), *passing], key=lambda spec: spec.span.start)


class FullPlan(PlacePlan):
    """Each step takes the next places, and the ranks divide them."""

    def __init__(self, arrangement: Arrangement, start: Position, steps: Steps, rank: int) -> None:
        super().__init__(arrangement, start, steps, rank)
        self.most_windows = arrangement.most_windows
        self._need(map(self._steps_of, arrangement.windows_for(steps.start, steps.stop)))

    def _steps_of(self, spec: WindowSpec) -> WindowSpec:
        first, stop = self.steps.taking(spec.span[0]), self.steps.taking(spec.span[-1]) + 1
        if isinstance(self._arrangement, InOrder):
            spec = spec._replace(contents=partial(_own_places, self.steps, self.rank, first, stop, spec.span))
        return spec._replace(span=range(first, stop))

    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        if self.steps.world_size == 1:
            edges = self.steps.edges(first, last)
            places, bounds = self.places(edges[0], edges[-1]), [edge - edges[0] for edge in edges]
        else:
            spans, counts = self.steps.slices(first, last, self.rank)
            places, bounds = spans.rows(), [0, *counts.cumsum().tolist()]
        return self._arrangement.rows(places), bounds

    def places(self, start: int, stop: int) -> Indices:
        return np.arange(start, stop, dtype=np.int64)

    def owners(self, start: int, stop: int) -> Indices:
        return np.arange(stop - start, dtype=np.int64)


def _own_places(steps: Steps, rank: int, first: int, stop: int, places: range) -> Spans:
    return steps.slices(first, stop, rank)[0].within(places.start, places.stop).merged()


class BlockPlan(PlacePlan):
    """Positions go round the lanes, and rank r of W owns lanes r, r + W, r + 2W and so on.

    So the rank's own rows go round its own lanes. A turn counts them from the last cut.
    """

    def __init__(self, arrangement: Arrangement, start: Position, steps: Steps, rank: int) -> None:
        super().__init__(arrangement, start, steps, rank)
        self._cut, lanes = start.cuts[-1]
        self._lanes = places_of_lanes(arrangement.count, start.cuts, range(rank, lanes, steps.world_size))
        self.most_windows = len(self._lanes) * arrangement.most_windows
        self._need(spec for lane in range(len(self._lanes)) for spec in self._windows_of(lane))

    def _windows_of(self, lane: int) -> Iterable[WindowSpec]:
        along = self._along(lane, self._turn(self.steps.start), self._turn(self.steps.stop))
        if not along:
            return
        ahead = self._lanes[lane].cut(along.start, along.stop)
        for low, high, offset in zip(ahead.starts.tolist(), ahead.stops.tolist(), ahead.offsets.tolist(), strict=False):
            for spec in self._arrangement.windows_for(low, high):
                first, last = (self._step(lane, along.start + offset + spec.span[end] - low) for end in (0, -1))
                # Each of the rank's lanes has its own blocks on the disk.
                spill = spec.spill and spec.spill._replace(share=spec.spill.share * len(self._lanes))
                yield spec._replace(span=range(first, last + 1), spill=spill)

    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        turns = [self._turn(edge) for edge in self.steps.edges(first, last)]
        rows, count = np.empty(turns[-1] - turns[0], np.int64), len(self._lanes)
        for lane, places in enumerate(self._lanes):
            if wanted := self._along(lane, turns[0], turns[-1]):
                rows[(lane - turns[0]) % count :: count] = self._arrangement.rows(
                    places.rows(wanted.start, wanted.stop)
                )
        return rows, [turn - turns[0] for turn in turns]

    @cached_property
    def _every_lane(self) -> tuple[Spans, Indices]:
        lanes = places_of_lanes(self._arrangement.count, self.start.cuts, range(self.start.cuts[-1][1]))
        return Spans.chain(lanes), np.cumsum([0, *map(len, lanes[:-1])])

    def places(self, start: int, stop: int) -> Indices:
        spans, firsts = self._every_lane
        along, lane = np.divmod(np.arange(start, stop, dtype=np.int64) - self._cut, len(firsts))
        return spans.rows_at(firsts[lane] + along, 0, len(spans))

    def owners(self, start: int, stop: int) -> Indices:
        return (np.arange(start, stop, dtype=np.int64) - self._cut) % self.steps.world_size

    def _turn(self, position: int) -> int:
        return -((self._cut + self.rank - position) // self.steps.world_size)

    def _along(self, lane: int, first_turn: int, last_turn: int) -> range:
        count = len(self._lanes)
        return range(-((lane - first_turn) // count), -((lane - last_turn) // count))

    def _step(self, lane: int, along: int) -> int:
        return self.steps.taking(self._cut + self.rank + (along * len(self._lanes) + lane) * self.steps.world_size)
