"""The same rows without the order of the user's lists, for uses in which that order does not show.

`glob` gives each machine an order of its own. Shuffles, random splits and caches start from natural order, so that
they are the same on every rank and in every run.
"""

from functools import partial
from typing import NamedTuple, cast

import numpy as np

from stoker.order.spans import Spans
from stoker.views.columns import WithIndex
from stoker.views.combine import Concat, Zip
from stoker.views.flow_mix import FlowMix
from stoker.views.listed import Listed
from stoker.views.mix import Mix
from stoker.views.patches import Patches, RandomPatches
from stoker.views.resample import Resample
from stoker.views.series import Episodes
from stoker.views.sliding import Sliding
from stoker.views.subsets import Part, Take
from stoker.views.view import View


class Unlisted(NamedTuple):
    """Row i of the original is row `order.at(i)` of `view`, or row i if there is no order."""

    view: View
    order: Spans | None = None


def unlisted(view: View) -> Unlisted:
    if isinstance(view, Listed):
        return Unlisted(view.child, view.order)
    if isinstance(view, Patches):
        return _patches(view)
    parts = list(map(unlisted, view.children))
    children = [part.view for part in parts]
    if children == list(view.children):
        return Unlisted(view)
    order = parts[0].order
    if isinstance(view, RandomPatches):
        return Unlisted(RandomPatches(cast(Patches, children[0]), view.count))
    if isinstance(view, Mix):
        return Unlisted(view.of(children))
    if isinstance(view, FlowMix) or all(part.order is None for part in parts):
        return Unlisted(view.over(children))
    if isinstance(view, Concat):
        return Unlisted(view.over(children), _one_after_another(parts))
    if order is None or (isinstance(view, Zip) and not all(_same(order, part.order) for part in parts)):
        return Unlisted(view)
    if isinstance(view, Resample):
        return Unlisted(Resample(children[0], view.weights[order.inverse().rows()], view.count))
    if isinstance(view, Take):
        return _subset(view, children[0], order)
    if isinstance(view, Sliding):
        return _windows(view, children[0], order)
    if isinstance(view, Episodes):
        return Unlisted(Episodes(children[0], np.union1d(order.at(view.breaks), order.starts)), order)
    if isinstance(view, WithIndex):
        return Unlisted(WithIndex(children[0], view.name, order.inverse()), order)
    return Unlisted(view.over(children), order)


def _same(first: Spans, second: Spans | None) -> bool:
    return second is not None and np.array_equal([first.starts, first.stops], [second.starts, second.stops])


def _one_after_another(parts: list[Unlisted]) -> Spans:
    starts = np.cumsum([0, *(part.view.count for part in parts)])
    orders = (Spans.between(0, part.view.count) if part.order is None else part.order for part in parts)
    return Spans.chain([order.shifted(start) for order, start in zip(orders, starts, strict=False)])


def _subset(view: Take, child: View, order: Spans) -> Unlisted:
    make = partial(Part, by_name=False) if isinstance(view, Part) else Take
    own = view.source_rows(np.arange(view.count))
    rows = order.at(own)
    if not view.count or (np.diff(own) < 0).any():
        return Unlisted(make(child, rows))
    rising = np.argsort(rows, kind="stable")
    return Unlisted(make(child, rows[rising]), Spans.along(np.argsort(rising)))


def _windows(view: Sliding, child: View, order: Spans) -> Unlisted:
    """Return the sliding windows over the files.

    Windows that run from one file into the next depend on the order of the files.
    """
    if view.across_files:
        return Unlisted(view)
    return _by_stretch(view, view.of(child), order)


def _patches(view: Patches) -> Unlisted:
    """Return the patches of the files, whose corners still count the rows as the user has them."""
    volume, order = unlisted(view.volume)
    if volume is view.volume or (order is not None and view.across_files):
        return Unlisted(view)
    if order is None:
        return Unlisted(view.of(volume))
    return _by_stretch(view, view.of(volume, order.inverse()), order)


def _by_stretch(view: Sliding | Patches, other: Sliding | Patches, order: Spans) -> Unlisted:
    firsts = other.offsets[other.starts.firsts.searchsorted(order.at(view.starts.firsts))]
    return Unlisted(other, Spans(firsts, firsts + np.diff(view.offsets)))
