"""The same rows without the order of the user's lists, for uses in which that order does not show.

`glob` gives each machine an order of its own. Shuffles, random splits and caches start from natural order, so that
they are the same on every rank and in every run.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.dataset.combine import Concat, Zip
from stoker.dataset.listed import Listed
from stoker.dataset.mix import Mix
from stoker.dataset.node import Node
from stoker.dataset.resample import Resample
from stoker.dataset.sliding import Sliding
from stoker.dataset.subsets import Part, Take
from stoker.dataset.views import WithIndex
from stoker.order.spans import Spans


class Unlisted(NamedTuple):
    """Row i of the original is row `order.at(i)` of `node`, or row i if there is no order."""

    node: Node
    order: Spans | None = None


def unlisted(node: Node) -> Unlisted:
    if isinstance(node, Listed):
        return Unlisted(node.child, node.order)
    parts = list(map(unlisted, node.children))
    children = [part.node for part in parts]
    if children == list(node.children):
        return Unlisted(node)
    order = parts[0].order
    if isinstance(node, Mix):
        return Unlisted(node.of(children))
    if all(part.order is None for part in parts):
        return Unlisted(node.over(children))
    if isinstance(node, Concat):
        return Unlisted(node.over(children), _one_after_another(parts))
    if order is None or (isinstance(node, Zip) and not all(_same(order, part.order) for part in parts)):
        return Unlisted(node)
    if isinstance(node, Resample):
        return Unlisted(Resample(children[0], node.weights[order.inverse().rows()], node.count))
    if isinstance(node, Take):
        return _subset(node, children[0], order)
    if isinstance(node, Sliding):
        return _windows(node, children[0], order)
    if isinstance(node, WithIndex):
        return Unlisted(WithIndex(children[0], node.name, order.inverse()), order)
    return Unlisted(node.over(children), order)


def _same(first: Spans, second: Spans | None) -> bool:
    return second is not None and np.array_equal([first.starts, first.stops], [second.starts, second.stops])


def _one_after_another(parts: list[Unlisted]) -> Spans:
    starts = np.cumsum([0, *(part.node.count for part in parts)])
    orders = (Spans.between(0, part.node.count) if part.order is None else part.order for part in parts)
    return Spans.chain([order.shifted(start) for order, start in zip(orders, starts, strict=False)])


def _subset(node: Take, child: Node, order: Spans) -> Unlisted:
    make = partial(Part, by_name=False) if isinstance(node, Part) else Take
    own = node.source_rows(np.arange(node.count))
    rows = order.at(own)
    if not node.count or (np.diff(own) < 0).any():
        return Unlisted(make(child, rows))
    rising = np.argsort(rows, kind="stable")
    return Unlisted(make(child, rows[rising]), Spans.along(np.argsort(rising)))


def _windows(node: Sliding, child: Node, order: Spans) -> Unlisted:
    """Windows that run from one file into the next depend on the order of the files."""
    if node.across_files:
        return Unlisted(node)
    other = Sliding(child, node.size, node.stride, across_files=False)
    firsts = other.offsets[other.starts.searchsorted(order.at(node.starts))]
    return Unlisted(other, Spans(firsts, firsts + np.diff(node.offsets)))
