"""Which of a dataset's columns are masks and boxes. Every loader asks, so nothing that decodes images is imported."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from stoker.sources.protocol import AxisLabels
from stoker.views.columns import ColumnView, Rename
from stoker.views.user_code import Transform
from stoker.views.view import View


@dataclass(frozen=True)
class Annotations:
    """What padding must know of the masks and boxes that a dataset has decoded."""

    # In these columns 0 is a class, so it cannot be the padding.
    masks: frozenset[str] = frozenset()
    # The user's code has had the masks since, so they may be under other names too.
    untraced: bool = False
    boxes: bool = False

    def __or__(self, other: "Annotations") -> "Annotations":
        return Annotations(self.masks | other.masks, self.untraced or other.untraced, self.boxes or other.boxes)

    def may_hide_mask(self, dtype: np.dtype[Any], axes: int) -> bool:
        """Say whether rows of this kind could be masks under another name. Images are unsigned, with three axes."""
        return self.untraced and ((dtype.kind == "i" and axes >= 2) or (dtype.kind == "u" and axes == 2))


class Annotated:
    """A view that adds masks or boxes to those below it."""

    annotations: Annotations


class Stored(Annotated, ColumnView):
    """Holds the rows of a tree that is no longer below it, and remembers what that tree's columns meant."""

    axes: dict[str, AxisLabels]


def annotations_of(view: View) -> Annotations:
    """Return what every `Decode` on the way to a view has made of masks and boxes."""
    found = reduce(or_, map(annotations_of, view.children), Annotations())
    if isinstance(view, Annotated):
        return found | view.annotations
    if isinstance(view, Rename):
        return replace(found, masks=frozenset(view.recipe.get(name, name) for name in found.masks))
    return replace(found, untraced=True) if found.masks and isinstance(view, Transform) else found
