"""A rank's steps, when each position of the epoch is a group of sequences."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.groups import GroupOrder
from stoker.order.keys import Indices
from stoker.order.plans import PlacePlan, Plan
from stoker.order.rules import divided
from stoker.order.steps import Steps

# How many of an epoch's last steps may give up batches to the ones after them.
_MOST_UNEVEN = 64


class GroupPlan(Plan):
    """Its rows are pieces. With `splits`, a step that has fewer groups than ranks splits them among all."""

    def __init__(self, order: GroupOrder, plan_of: Callable[[Steps], PlacePlan], steps: Steps, splits: bool) -> None:
        self._order, self._places = order, plan_of(steps)
        self._uneven = steps.count
        if splits and (steps.stop - steps.start) % steps.world_size:
            steps = steps.ending(self._last_edges(steps))
            self._places, self._uneven = plan_of(steps), steps.count - len(steps.tail)
        super().__init__(self._places.start, steps)
        self.windows, self.most_windows = self._places.windows, self._places.most_windows

    def _last_edges(self, steps: Steps) -> list[int]:
        """Return where the steps begin that have fewer batches than ranks.

        Each takes enough to give every rank a row.
        """
        ranks, edges = steps.world_size, [steps.stop]
        lacking = (steps.start - steps.stop) % ranks
        while lacking and len(edges) <= min(steps.count, _MOST_UNEVEN):
            places = self._places.places(max(edges[-1] - ranks, steps.start), edges[-1])
            rows = np.cumsum(np.diff(self._order.pieces(places)[1])[::-1])
            if (taken := max(int(rows.searchsorted(ranks)) + 1, ranks - lacking)) > len(places):
                break
            lacking -= ranks - taken
            edges.append(edges[-1] - taken)
        return steps.tail if lacking else edges[:0:-1]

    def rows(self, first: int, last: int) -> tuple[NDArray[Any], list[int]]:
        middle = min(max(self._uneven, first), last)
        places, bounds = self._places.rows(first, middle) if first < middle else (np.zeros(0, np.int64), [0])
        pieces, starts = self._order.pieces(places)
        parts, bounds = [pieces], starts[bounds].tolist()
        for step in range(middle, last):
            parts.append(self._share(*self.steps.edges(step, step + 1)))
            bounds.append(bounds[-1] + len(parts[-1]))
        return np.concatenate(parts), bounds

    def _share(self, start: int, stop: int) -> NDArray[Any]:
        """Divide batches among the ranks. A batch's first part stays with the rank whose windows hold it."""
        pieces, starts = self._order.pieces(self._places.places(start, stop))
        owners, ranks = self._places.owners(start, stop), self.steps.world_size
        bounds = divided(starts, ranks - len(owners))
        takers: Indices = np.empty(len(bounds) - 1, np.int64)
        begins = np.isin(bounds[:-1], starts)
        takers[begins], takers[~begins] = owners, np.setdiff1d(np.arange(ranks), owners)[: len(takers) - len(owners)]
        own = np.flatnonzero(takers == self._places.rank)
        return pieces[bounds[own[0]] : bounds[own[0] + 1]] if len(own) else pieces[:0]
