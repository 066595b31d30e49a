"""Sharing a part of a mix among lanes, so that they go through each of its passes together."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.order.keys import Indices
from stoker.order.spans import Spans

# A part's draws go on for ever, and this number stands for that.
NEVER = 1 << 62
# What was drawn further ahead than so many passes, and so many draws, is not remembered. That bounds a state's size.
_KEPT_PASSES, _KEPT_DRAWS = 64, 1 << 16


class Run(NamedTuple):
    """Some of a part's turns in one lane and one pass, and the position in the queue that the first takes."""

    turns: range
    position: int


class Rounds:
    """Says which draws a part's turns take in one epoch. Draw d is place `d % count` of pass `d // count`.

    The `queue` has the draws that were owed at turn 0, in rising order, and lane k has the turns from `edges[k]` to
    `edges[k + 1]`. The epoch takes the queue's positions from its first turn to its last. A round is those of one
    pass. Each lane takes one stretch of each round, as long as if the positions had been dealt one at a time.
    """

    def __init__(self, queue: Spans, count: int, edges: Sequence[int]) -> None:
        self.queue, self.count, self._edges = queue, count, list(edges)
        sizes = np.diff(edges)
        self._lanes, self._least = len(sizes), int(sizes.min())
        # The few turns by which lanes are longer than the shortest are dealt last.
        self._odd = np.append(0, np.cumsum(sizes - self._least))

    def _dealt(self, lanes: int, positions: Indices) -> Indices:
        """Return how many of the epoch's first so many positions are dealt to the first so many lanes."""
        even = np.minimum(positions, self._least * self._lanes)
        whole, rest = np.divmod(even, self._lanes)
        dealt: Indices = whole * lanes + np.minimum(rest, lanes) + np.minimum(positions - even, self._odd[lanes])
        return dealt

    def _located(self, lane: int, turns: Indices) -> tuple[Indices, Indices]:
        """Return the position that each of a lane's turns takes, and the turn at which the lane leaves that round."""
        first, least, along = self._edges[0], self._least, turns - self._edges[lane]
        dealt = np.minimum(along, least) * self._lanes + np.where(along < least, lane, self._odd[lane] + along - least)
        passes = self.queue.at(first + dealt) // self.count
        ends = (self.queue.count_below(np.stack([passes, passes + 1]) * self.count) - first).clip(
            0, self._edges[-1] - first
        )
        before = self._dealt(lane, ends)
        own = self._dealt(lane + 1, ends) - before
        return first + ends[0] + before[1] - before[0] + along - own[0], self._edges[lane] + own[1]

    def draws(self, turns: Indices) -> Iterator[tuple[int, Indices]]:
        """Yield the draws of some turns that never fall, a lane at a time, with the place of each lane's first."""
        if self._lanes == 1:
            yield 0, self.queue.at(turns)
            return
        starts = turns.searchsorted(self._edges)
        for lane in np.flatnonzero(np.diff(starts)).tolist():
            yield int(starts[lane]), self.queue.at(self._located(lane, turns[starts[lane] : starts[lane + 1]])[0])

    def draws_of(self, turns: Indices) -> Indices:
        """Return the draws of some turns that never fall."""
        return np.concatenate([turns[:0], *(draws for _, draws in self.draws(turns))])

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        while start < stop:
            position, end = self._located(bisect_right(self._edges, start) - 1, np.array([start], np.int64))
            yield Run(range(start, min(int(end[0]), stop)), int(position[0]))
            start = int(end[0])

    def left(self, owed: Spans) -> Spans:
        """Return the queue that is left when the epoch has had all its turns but these, which are merged spans."""
        lanes = [owed.within(*self._edges[lane : lane + 2]) for lane in range(self._lanes)]
        # All is owed from here on.
        tail = self._edges[0]
        for own, start, stop in zip(lanes, self._edges, self._edges[1:], strict=False):
            if (end := int(own.starts[-1]) if len(own) and own.stops[-1] == stop else stop) > start:
                tail = max(tail, next(self.runs(end - 1, end)).position + 1)
        lanes = [own for own in lanes if len(own)]
        earliest = min((next(self.runs(int(own.starts[0]), NEVER)).position for own in lanes), default=tail)
        tail = min(tail, earliest + max(_KEPT_PASSES * self.count, _KEPT_DRAWS))
        positions = [Spans.between(tail, len(self.queue))]
        for own in lanes:
            for turns, position in self.runs(int(own.starts[0]), int(own.stops[-1])):
                if position >= tail:
                    break
                positions.append(own.within(turns.start, turns.stop).shifted(position - turns.start))
        return self.queue.picked(Spans.chain(positions).merged()).merged()
