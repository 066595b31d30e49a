"""Where the windows along one axis begin."""

import numpy as np

from stoker.order.keys import Indices
from stoker.order.spans import Spans


class Starts:
    """Windows of one `size` begin `stride` apart in each stretch between two `edges`, and none leaves its stretch.

    `firsts` are the starts of the stretches that hold a window, and `offsets` the number of windows before each.
    """

    def __init__(self, edges: Indices, size: int, stride: int) -> None:
        # Beyond the axis's length, neither changes anything.
        size, self.stride = (min(value, int(edges[-1]) + 1) for value in (size, stride))
        counts = (np.diff(edges) - size) // self.stride + 1
        self.firsts, self._counts = edges[:-1][counts > 0], counts[counts > 0]
        self._spans = Spans(self.firsts, self.firsts + self._counts)
        self.offsets = self._spans.offsets

    def __len__(self) -> int:
        return len(self._spans)

    def at(self, windows: Indices) -> Indices:
        """Return where some windows begin."""
        if self.stride == 1:
            return self._spans.at(windows)
        stretch = self.offsets.searchsorted(windows, "right") - 1
        starts: Indices = self.firsts[stretch] + (windows - self.offsets[stretch]) * self.stride
        return starts

    def before(self, places: Indices) -> Indices:
        """Return how many windows begin before each place. There must be some."""
        stretch = np.maximum(self.firsts.searchsorted(places, "right") - 1, 0)
        within = np.clip(-((self.firsts[stretch] - places) // self.stride), 0, self._counts[stretch])
        counts: Indices = self.offsets[stretch] + within
        return counts
