"""What one rank reads in each step of one epoch, and which windows must be in memory for it."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from stoker import _kernels
from stoker.order.keys import Indices
from stoker.order.spans import Spans
from stoker.order.state import Position
from stoker.order.steps import Steps
from stoker.order.windows import Deck, places_of_lanes


@dataclass(frozen=True, eq=False)
class Stay:
    """A window is needed for the steps from `first` to `stop`. A `lasting` one serves every epoch."""

    first: int
    stop: int
    contents: Callable[[], Spans]
    lasting: bool = False


class Plan(ABC):
    """The rest of an epoch, from `start`. Thread-safe."""

    def __init__(self, start: Position, steps: Steps) -> None:
        self.start, self.steps = start, steps
        self.stays: list[Stay] = []  # by first step
        self.lanes = 1  # that this rank owns

    @abstractmethod
    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        """The rows of the steps from `first` to `last`, and the bounds of each step among them."""


class FullPlan(Plan):
    """Each step takes the next positions of one order, and the ranks divide them."""

    def __init__(self, start: Position, steps: Steps, rank: int, count: int, permutation: int | None) -> None:
        super().__init__(start, steps)
        self._rank, self._count, self._permutation = rank, count, permutation

    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        if self.steps.world_size == 1:
            edges = self.steps.edges(first, last)
            rows, bounds = np.arange(edges[0], edges[-1], dtype=np.int64), [edge - edges[0] for edge in edges]
        else:
            spans, counts = self.steps.slices(first, last, self._rank)
            rows, bounds = spans.rows(), [0, *counts.cumsum().tolist()]
        if self._permutation is not None:
            _kernels.permute(rows, self._count, self._permutation)
        return rows, bounds

    def hold_everything(self) -> None:
        self.stays = [Stay(0, self.steps.count, partial(Spans.between, 0, self._count), lasting=True)]

    def hold_in_turn(self, edges: list[int]) -> None:
        """For an unshuffled epoch: this rank's rows between each pair of edges are a window."""
        steps, rank = self.steps, self._rank

        def contents(first: int, stop: int, low: int, high: int) -> Spans:
            return steps.slices(first, stop, rank)[0].within(low, high).merged()

        for low, high in pairwise(min(max(edge, steps.start), steps.stop) for edge in edges):
            if low < high:
                first, stop = steps.taking(low), steps.taking(high - 1) + 1
                self.stays.append(Stay(first, stop, partial(contents, first, stop, low, high)))


class BlockPlan(Plan):
    """Positions go round the lanes, and rank r of W owns lanes r, r + W, r + 2W and so on.

    So the rank's own rows go round its own lanes. A turn counts them from the last cut.
    """

    def __init__(self, start: Position, steps: Steps, rank: int, count: int, deck: Deck) -> None:
        super().__init__(start, steps)
        cut, lanes = start.cuts[-1]
        self._origin, self._deck = cut + rank, deck
        self.lanes = lanes // steps.world_size
        # For each lane, the windows it visits with its places in each, and how far along it each begins.
        self._visits: list[list[tuple[range, range]]] = []
        self._marks: list[list[int]] = []
        for lane, places in enumerate(places_of_lanes(count, start.cuts, range(rank, lanes, steps.world_size))):
            ranges = zip(places.starts.tolist(), places.stops.tolist(), strict=True)
            visits = [visit for low, high in ranges for visit in deck.windows(low, high)]
            marks = np.cumsum([0, *(len(share) for _, share in visits)]).tolist()
            self._visits.append(visits)
            self._marks.append(marks)
            ahead = self._along(lane, self._turn(steps.start), self._turn(steps.stop))
            for (window, _), (low, high) in zip(visits, pairwise(marks), strict=True):
                low, high = max(low, ahead.start), min(high, ahead.stop)
                if low < high:
                    first, last = self._step(lane, low), self._step(lane, high - 1)
                    self.stays.append(Stay(first, last + 1, partial(deck.contents, window)))
        self.stays.sort(key=lambda stay: stay.first)

    def rows(self, first: int, last: int) -> tuple[Indices, list[int]]:
        turns = [self._turn(edge) for edge in self.steps.edges(first, last)]
        rows = np.empty(turns[-1] - turns[0], np.int64)
        for lane, (visits, marks) in enumerate(zip(self._visits, self._marks, strict=True)):
            wanted = self._along(lane, turns[0], turns[-1])
            out, at = rows[(lane - turns[0]) % self.lanes :: self.lanes], wanted.start
            while at < wanted.stop:
                visit = bisect_right(marks, at) - 1
                window, places = visits[visit]
                places = places[at - marks[visit] : wanted.stop - marks[visit]]
                out[at - wanted.start :][: len(places)] = self._deck.rows(window, places)
                at += len(places)
        return rows, [turn - turns[0] for turn in turns]

    def _turn(self, position: int) -> int:
        return -((self._origin - position) // self.steps.world_size)

    def _along(self, lane: int, first_turn: int, last_turn: int) -> range:
        return range(-((lane - first_turn) // self.lanes), -((lane - last_turn) // self.lanes))

    def _step(self, lane: int, along: int) -> int:
        return self.steps.taking(self._origin + (along * self.lanes + lane) * self.steps.world_size)
