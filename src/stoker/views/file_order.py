"""Putting opened files in the order that the user listed, or in that of the files beside them."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import offsets_of
from stoker.errors import DataError
from stoker.order.spans import Spans
from stoker.sources.finding.pairing import partners
from stoker.sources.finding.selection import Selection
from stoker.sources.opened import Opened, file_rows
from stoker.views.listed import reordered
from stoker.views.view import View


class OpenedFiles(NamedTuple):
    """`view` has the rows of the selected files, in natural order."""

    view: View
    opened: Opened
    selection: Selection

    def in_order(self, paths: Sequence[str]) -> View:
        """Return the view with the rows of these files, which are all of its own, one after another."""
        if list(paths) == self.selection.files:
            return self.view
        places, counts = self._places(paths)
        order, edges = np.argsort(places, kind="stable"), offsets_of(np.array(counts, np.int64))
        return reordered(self.view, Spans(edges[:-1][order], edges[1:][order]))

    def counts(self, paths: Sequence[str]) -> list[int]:
        """Return the number of rows that each of these files has."""
        places, counts = self._places(paths)
        return list(np.bincount(places, counts, len(paths)).astype(np.int64).tolist())

    def _places(self, paths: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the position in `paths` and the number of rows of each file that was read."""
        positions: dict[str, list[int]] = {}
        for position, path in enumerate(paths):
            positions.setdefault(path, []).append(position)
        names, seen = sorted(positions), Counter[str]()
        places, counts = list[int](), list[int]()
        for path, count in file_rows(self.opened, self.selection.files[0]):
            own = positions.get(path) or positions[_nearest(path, names)]
            places.append(own[seen[path] % len(own)])
            counts.append(count)
            seen[path] += 1
        return places, counts


def _nearest(path: str, names: Sequence[str]) -> str:
    """Return the name that led to a file which was not named itself: its folder, its index or its manifest."""
    at = bisect_left(names, path)
    return max(names[max(at - 1, 0) : at + 1], key=lambda name: len(os.path.commonprefix([name, path])))


def side_by_side(sides: Mapping[str, OpenedFiles]) -> list[View]:
    """Return each side's view. Lists keep their order, and what folders and patterns find follows one side by name."""
    selections = {name: side.selection for name, side in sides.items()}
    orders = {name: selection.listed for name, selection in selections.items()}
    several = [name for name, paths in orders.items() if len(paths) > 1]
    # The side whose order the user has said most about leads.
    leader = min(several, key=lambda name: (selections[name].searched, len(selections[name].groups) == 1), default="")
    for name in several:
        if name != leader and selections[name].searched:
            orders[name] = partners(selections[leader].groups, selections[name].groups, (leader, name))
            counts = (sides[side].counts(orders[side]) for side in (leader, name))
            for first, second, ours, theirs in zip(orders[leader], orders[name], *counts, strict=True):
                if ours != theirs:
                    raise DataError(
                        f"columns differ in length: {first} has {ours} rows and its partner {second} has {theirs}; "
                        "files side by side must have the same rows"
                    )
    return [side.in_order(orders[name]) for name, side in sides.items()]
