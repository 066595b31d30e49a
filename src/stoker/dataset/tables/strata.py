"""Dealing rows to the parts of a split so that each part has its share of every class."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.order.keys import key, permuted


def shuffled(count: int, seed: int | None, purpose: str) -> Indices:
    """Return the numbers below `count` in a random order, or rising if there is no seed."""
    return np.arange(count) if seed is None or not count else permuted(0, count, count, key("split", purpose, seed))


def parts_by_class(classes: Array, counts: Sequence[int], seed: int | None) -> Array:
    """Return the part of each row. Without a seed, the first rows of each class go to the first part."""
    sizes = np.bincount(classes)
    turns = shuffled(len(sizes), seed, "classes")
    quotas = np.empty((len(sizes), len(counts)), np.int64)
    quotas[turns] = _quotas(sizes[turns], counts)
    rows = shuffled(len(classes), seed, "rows")
    rows = rows[np.argsort(classes[rows], kind="stable")]
    numbers = np.arange(len(counts), dtype=np.min_scalar_type(len(counts)))
    parts = np.empty(len(classes), numbers.dtype)
    parts[rows] = np.repeat(np.tile(numbers, len(sizes)), quotas.ravel())
    return parts


def _quotas(sizes: Indices, counts: Sequence[int]) -> Indices:
    """Return how many rows of each class each part gets: its exact share, rounded up or down so that all sums hold.

    Each class first rounds up its largest remainders. Rows then pass from the parts that this overfills to those that
    it leaves short, by way of the classes that mind it least.
    """
    exact = np.outer(sizes.astype(object if sum(counts) >= 2**31 else np.int64), counts)
    floors, remainders = (exact // sum(counts)).astype(np.int64), (exact % sum(counts)).astype(np.int64)
    ranks = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1)
    is_up = ranks < (sizes - floors.sum(axis=1))[:, None]
    while (excess := (floors + is_up).sum(axis=0) - counts).any():
        can_rise = ~is_up & (remainders > 0)
        chain = _chain(is_up, can_rise, excess)
        movable = [np.flatnonzero(is_up[:, giver] & can_rise[:, taker]) for giver, taker in pairwise(chain)]
        amount = min(excess[chain[0]], -excess[chain[-1]], *map(len, movable))
        for (giver, taker), among in zip(pairwise(chain), movable, strict=True):
            moved = among[np.argsort(remainders[among, giver] - remainders[among, taker], kind="stable")[:amount]]
            is_up[moved, giver], is_up[moved, taker] = False, True
    quotas: Indices = floors + is_up
    return quotas


def _chain(is_up: Array, can_rise: Array, excess: Indices) -> list[int]:
    """Return the fewest parts, from an overfull one to a short one, of which each can pass a row to the next.

    There always are some, because the unrounded shares have the right sums.
    """
    chains = deque([[int(excess.argmax())]])
    seen = set(chains[0])
    while excess[(chain := chains.popleft())[-1]] >= 0:
        can_take = can_rise[is_up[:, chain[-1]]].any(axis=0)
        takers = [part for part in np.flatnonzero(can_take).tolist() if part not in seen]
        seen.update(takers)
        chains.extend([*chain, part] for part in takers)
    return chain
