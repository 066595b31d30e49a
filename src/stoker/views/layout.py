"""Choosing how to order a dataset from its layout alone, never from the machine."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker.columns.arrays import Indices
from stoker.messages import counted, size_text
from stoker.order.arrangements import Arrangement, WindowSpec
from stoker.order.schedule import Drawing, Order
from stoker.order.shuffle import STRATA, USUAL_MEMORY, Shuffle, Sizing, budgets, enough_strata, share_of, size_window
from stoker.order.windows import blocks_in_window
from stoker.storage.records import SMALL_BYTES
from stoker.views.leaf import Leaf
from stoker.views.view import View

_PAGE_BYTES = 4096
# With fewer blocks than this in the windows of all lanes, sorted data gives visibly lopsided batches.
_FEW_BLOCKS = 32


def leaves(root: View) -> list[Leaf]:
    return [view for view in root.walk() if isinstance(view, Leaf)]


class SelfOrdered(View):
    """A view that shuffles its own rows, and knows which windows they need."""

    @abstractmethod
    def order(self, shuffle: Shuffle | None) -> Order: ...

    @abstractmethod
    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]: ...


class _AsItComes(Arrangement):
    def __init__(self, leader: SelfOrdered, most_windows: int) -> None:
        super().__init__(leader.count)
        self._leader, self.most_windows = leader, max(most_windows, 1)

    def rows(self, places: Indices) -> Indices:
        return places

    def windows_for(self, start: int, stop: int) -> Iterator[WindowSpec]:
        return self._leader.windows_for(start, stop)


class Arranged(NamedTuple):
    """One epoch's tree, and the order of its rows."""

    view: View
    arrangement: Arrangement


def arrange(root: View, order: Order, drawing: Drawing) -> Arranged:
    """Return one epoch of an order that was chosen for this root."""
    view = root.in_epoch(drawing if order.parts else replace(drawing, cuts=()))
    if isinstance(leader := view.numbering, SelfOrdered):
        return Arranged(view, _AsItComes(leader, order.windows))
    if root.varies and order.blocks is not None:
        order = replace(order, blocks=view.blocks)
    return Arranged(view, order.arranged(drawing, persistent=not root.varies))


def order_of_parts(count: int, parts: Sequence[View], weights: Sequence[float], shuffle: Shuffle | None) -> Order:
    """Choose an order for each part of a mix, in the least memory with which they need the least disk."""
    orders = [choose_order(part, shuffle) for part in parts]
    if shuffle is None:
        share = max(USUAL_MEMORY // max(sum(order.windows for order in orders), 1), 1)
        return Order(count, "none", "shuffle is off", parts=tuple(replace(order, memory=share) for order in orders))
    sizes = {at: order.blocks.total if order.blocks else math.inf for at, order in enumerate(orders) if order.windows}
    whole = math.fsum(weights)

    def sharing(budget: int) -> Order:
        """The parts that need windows share the memory equally, but for what the small ones leave."""
        shared, left = list(orders), budget
        for done, at in enumerate(sorted(sizes, key=sizes.__getitem__)):
            share = max(int(min(left // (len(sizes) - done), sizes[at])), 1)
            shared[at] = choose_order(parts[at], share_of(shuffle, share, weights[at] / whole, len(sizes)))
            left -= share
        return with_parts(Order(count, "full", "", memory=budget, shuffle=shuffle), shared)

    least, *larger = budgets(shuffle)
    order = sharing(least)
    return min([order, *map(sharing, larger)], key=lambda order: order.disk) if order.disk else order


def with_parts(order: Order, parts: Sequence[Order]) -> Order:
    """Return the order of a shuffled mix whose parts have these. It is in block mode if any of them is."""
    leading = max(parts, key=lambda part: part.mode == "blocks")
    return replace(order, mode=leading.mode, reason=leading.reason, parts=tuple(parts))


def choose_order(root: View, shuffle: Shuffle | None) -> Order:
    if isinstance(leader := root.numbering, SelfOrdered):
        return leader.order(shuffle)
    return replace(_from_layout(root, shuffle), shuffle=shuffle)


def _from_layout(root: View, shuffle: Shuffle | None) -> Order:
    count, sources = root.count, leaves(root)
    chunked = any(leaf.access == "chunked" for leaf in sources)
    if shuffle is None:
        return Order(count, "none", "shuffle is off", root.blocks if chunked and count else None)
    mapped = {id(leaf.source): leaf for leaf in sources if leaf.access == "mapped"}.values()
    narrow = sum(leaf.count * leaf.mapped_row_bytes for leaf in mapped if leaf.mapped_row_bytes < _PAGE_BYTES)
    wants_blocks, reason = True, "it is stored in chunks, and one row costs a whole chunk"
    if any(leaf.remote for leaf in sources):
        reason = "it is remote, and one row costs a whole request"
    if shuffle.mode is not None:
        wants_blocks, reason = shuffle.mode == "blocks", f"mode={shuffle.mode!r} was asked for"
    elif not chunked and narrow > SMALL_BYTES:
        reason = f"{size_text(narrow)} of rows under 4 KiB may not fit the page cache, and a disk is slow to find each"
    elif not chunked:
        wants_blocks, reason = False, "any row is as cheap to read as the next"
        if narrow:
            reason = "the files are uncompressed and total at most 1 GiB, so the page cache can hold them"
        elif mapped:
            reason = "the files are uncompressed, and rows of 4 KiB or more are cheap to read one by one"
    if not count or not (wants_blocks or chunked):
        return Order(count, "full", reason)
    # A reader's files are blocks too, but it alone knows what a part of one costs.
    memory, spill = size_window(root.blocks, shuffle) if chunked or mapped else Sizing(budgets(shuffle)[0])
    if root.blocks.total <= memory:
        reason = f"all {size_text(root.blocks.total)} fit one window, so they are decoded once"
        return Order(count, "full", reason, root.blocks, memory)
    if not wants_blocks:
        return Order(count, "full", reason)
    return Order(count, "blocks", reason, root.blocks, memory, spill=spill)


def strata_in_window(order: Order, lanes: int) -> int:
    """Return how many stretches of the data a window draws from, in block mode."""
    if order.spill is not None and order.spill.strands:
        return order.spill.strands
    return blocks_in_window(order.dealt_blocks(), order.memory, lanes)


def poor_mixing(order: Order, lanes: int, sharing: int = 1) -> str | None:
    """Return a warning, if the user's limits or the size of a row leave too few strata to mix sorted data.

    So many parts of a mix share the memory.
    """
    if order.parts:
        sharing *= order.windows
        return next(filter(None, (poor_mixing(part, lanes, sharing) for part in order.parts)), None)
    if order.mode != "blocks" or order.blocks is None or order.count <= 2 * len(order.blocks):
        return None
    blocks, held = order.blocks, strata_in_window(order, lanes)
    # A small part of a mix needs fewer strata.
    few = min(_FEW_BLOCKS, enough_strata(order.shuffle or Shuffle()))
    if held * lanes >= few or (held * lanes >= len(blocks) > 1 and order.spill is None):
        return None
    enough = sharing * min(blocks.total, blocks.total * -(-STRATA // lanes) // len(blocks))
    return (
        f"a shuffle window of {size_text(order.memory)} holds only {held} of the "
        f"{counted(len(order.dealt_blocks()), 'block')}, so batches will be poorly mixed if the data is sorted; "
        f'shuffle=Shuffle(memory="{-(-enough >> 20)}MiB") would mix it well'
    )
