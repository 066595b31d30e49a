"""Keeping the block that `data[i]` keeps asking for."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker.engine.overflow import Allowance
from stoker.engine.window import Window, by_view
from stoker.order.spans import Spans
from stoker.views.layout import leaves
from stoker.views.request import Context, WindowRows
from stoker.views.view import View

# Of a larger block, so much is kept from the row that is asked for.
_MOST_BYTES = 32 << 20


class LastBlock:
    """Decodes a block once two rows in a row have come from it, so that a lone row costs no more than it must."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._is_useful = not view.varies and any(leaf.access == "chunked" for leaf in leaves(view))
        self._latest = -1
        self._held: tuple[range, Mapping[object, Sequence[WindowRows]]] = range(0), {}

    def windows_for(self, row: int) -> Mapping[object, Sequence[WindowRows]]:
        rows, windows = self._held
        if row in rows or not self._is_useful:
            return windows
        blocks = self._view.blocks
        block, latest = int(blocks.holding(np.array([row]))[0]), self._latest
        self._latest = block
        if block != latest or blocks.rows is not None:
            return {}
        rows = range(*blocks.edges[block : block + 2].tolist())
        if (fitting := len(rows) * _MOST_BYTES // max(int(blocks.sizes[block]), 1)) < len(rows):
            rows = range(row, min(row + max(fitting, 1), rows.stop))
        spans, context = Spans.between(rows.start, rows.stop), Context(explains=False)
        (window := Window.in_memory(self._view, spans, Allowance(_MOST_BYTES), context)).fill()
        self._held = rows, (windows := by_view([window]))
        return windows
