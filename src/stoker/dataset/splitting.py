"""Dividing a dataset into parts that share no row."""

from collections.abc import Sequence

import numpy as np

from stoker.dataset import subsets
from stoker.dataset.combine import Concat, Zip
from stoker.dataset.listed import Listed
from stoker.dataset.node import Node
from stoker.dataset.sliding import Sliding
from stoker.dataset.subsets import Part
from stoker.dataset.unlisted import unlisted


def split(node: Node, counts: Sequence[int], seed: int | None) -> list[Node]:
    """Return parts of so many rows, which are consecutive if there is no seed."""
    if node.overlaps and np.count_nonzero(counts) > 1:
        raise ValueError(
            "these rows come from sliding and overlap, so split would put one stored row on both sides; "
            "split first, with shuffle=False, and then call sliding on each part"
        )
    parts = subsets.split(counts, seed)
    order = None if seed is None else unlisted(node).order
    if order is not None:
        back = order.inverse()
        parts = [np.sort(back.at(np.asarray(rows, np.int64))) for rows in parts]
    return [subsets.take(node, rows, lambda child, index: Part(child, index, order is not None)) for rows in parts]


def is_part(node: Node) -> bool:
    """Say whether the node's rows are those of a part of a split."""
    return isinstance(node, Part) or node.hides_split or (_keeps_parts(node) and any(map(is_part, node.children)))


def _keeps_parts(node: Node) -> bool:
    return node.keeps_rows or isinstance(node, Concat | Zip | Sliding | Listed)


def before_split(node: Node) -> Node:
    """Return the same columns over the dataset that was split, or the node itself if it is no part of one."""
    if isinstance(node, Part):
        return before_split(node.child)
    if node.hides_split:
        raise ValueError(
            "this is a cached part of a split, and the other parts' values are not in its cache; "
            "call encode before cache, or pass values="
        )
    if not _keeps_parts(node):
        return node
    children = list(map(before_split, node.children))
    if children == list(node.children):
        return node
    if isinstance(node, Sliding):
        return Sliding(children[0], node.size, node.stride, node.across_files)
    if isinstance(node, Concat):
        return node.of(children)
    return node if isinstance(node, Zip) and len({child.count for child in children}) > 1 else node.over(children)


def require_same_split(nodes: Sequence[Node]) -> None:
    """A random split of a list goes by the files' names, so its rows do not line up with another dataset's."""
    parts = [part for node in nodes if isinstance(part := node.numbering, Part)]
    if any(part.by_name for part in parts) and len({part.recipe for part in parts}) > 1:
        raise ValueError("these parts were split apart, and their rows do not match; zip first, and then split")
