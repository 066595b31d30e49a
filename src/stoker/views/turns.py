"""Shuffling a `concat` that has a mix among its parts."""

from stoker.order.shuffle import Shuffle
from stoker.views.columns import WithIndex
from stoker.views.combine import Concat
from stoker.views.layout import choose_order
from stoker.views.mix import Mix
from stoker.views.view import View


def as_mix(root: View, shuffle: Shuffle) -> View:
    """Return the tree with such a `concat` made a mix in which each part goes through its rows once an epoch.

    A mix's turns are shuffled already, and run through its parts' windows in order. To shuffle them again in blocks
    would decode each of those windows for every window of the `concat`.
    """
    top = root.numbering
    if type(top) is not Concat or not any(map(_is_mixed, top.children)) or choose_order(root, shuffle).mode != "blocks":
        return root
    return _rebuilt(root) or root


def _is_mixed(view: View) -> bool:
    return isinstance(top := view.numbering, Mix) or (type(top) is Concat and any(map(_is_mixed, top.children)))


def _rebuilt(view: View) -> View | None:
    """Return None if the `concat`'s own row numbers are among the columns."""
    if view.keeps_rows:
        child = None if isinstance(view, WithIndex) else _rebuilt(view.children[0])
        return child and view.over([child])
    parts = [(_rebuilt(part) or part) if type(part.numbering) is Concat else part for part in view.children]
    return Mix(
        parts, [f"dataset {number}" for number in range(len(parts))], [float(part.count) for part in parts], view.count
    )
