"""Drawing rows in proportion to their weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.order.keys import Indices, key, permuted


def draw_counts(weights: NDArray[Any], length: int, drawing: int) -> Indices:
    """Return how often each row appears: its share of `length`, rounded up or down at random so that they add up.

    The rows that are rounded up are picked at even steps along their remainders, laid end to end in a random order.
    """
    # A running sum has one order of additions, which `sum` does not promise.
    expected = weights * (length / np.cumsum(weights)[-1])
    counts: Indices = np.floor(expected + 1e-9).astype(np.int64)
    if (left := length - int(counts.sum())) > 0:
        order = permuted(0, len(weights), len(weights), drawing)
        ends = np.cumsum(np.maximum(expected - counts, 0)[order])
        offset = (key(drawing, "offset") >> 11) / (1 << 53)
        reached = np.minimum(np.floor(ends / ends[-1] * left + offset), left).astype(np.int64)
        counts[order] += np.diff(reached, prepend=0)
    return counts
