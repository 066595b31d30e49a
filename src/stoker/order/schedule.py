"""From the data's layout and the loader's options to a plan for any epoch and rank."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from stoker.order.arrangements import Arrangement, InOrder, Permuted, Spill
from stoker.order.blocks import Blocks
from stoker.order.keys import digest, key
from stoker.order.plans import BlockPlan, FullPlan, PlacePlan
from stoker.order.shuffle import USUAL_MEMORY, Shuffle
from stoker.order.state import Position
from stoker.order.steps import Steps
from stoker.order.strands import Strands
from stoker.order.windows import Deck, blocks_in_window, lane_edge, window_edges

# Unshuffled windows only keep a block from being decoded twice, and small ones start sooner.
_UNSHUFFLED_BYTES = 32 << 20


@dataclass(frozen=True)
class Drawing:
    """What one epoch's order is drawn from. No window spans one of the places in `cuts`."""

    seed: int = 0
    epoch: int = 0
    shuffle: Shuffle | None = None
    cuts: tuple[int, ...] = ()
    lanes: int = 1

    @property
    def key(self) -> int:
        return key(self.seed, self.epoch)

    def in_lanes(self, count: int, lanes: int) -> "Drawing":
        return replace(self, cuts=tuple(lane_edge(count, lanes, lane) for lane in range(1, lanes)), lanes=lanes)


@dataclass(frozen=True)
class Order:
    """The order of a dataset's rows. `blocks` is None where rows are read as they are needed, and in a mix."""

    count: int
    mode: Literal["none", "full", "blocks"]
    reason: str
    blocks: Blocks | None = None
    memory: int = USUAL_MEMORY
    parts: tuple["Order", ...] = ()  # of a mix
    spill: Spill | None = None
    # What it was chosen for, which in a part of a mix is that part's share.
    shuffle: Shuffle | None = None

    @property
    def windows(self) -> int:
        """How many are in use at once, in one lane."""
        return sum(part.windows for part in self.parts) + (self.blocks is not None)

    @property
    def fits(self) -> bool:
        """Whether one window holds it all."""
        room = {"none": _UNSHUFFLED_BYTES, "full": self.memory, "blocks": -1}[self.mode]
        return self.blocks is not None and self.blocks.total <= room

    @property
    def digest(self) -> int:
        """Of the blocks."""
        if self.blocks is None:
            return key(*(part.digest for part in self.parts))
        stored = digest(self.blocks.edges, self.blocks.sizes)
        return stored if self.spill is None else key(stored, self.spill.piece_bytes, self.spill.strands)

    @property
    def disk(self) -> int:
        """The most bytes that one lane decodes to the disk."""
        if self.blocks is None or self.spill is None:
            return sum(part.disk for part in self.parts)
        return int(self.blocks.total * min(self.spill.share, 1)) if self.blocks.costs.any() else 0

    def dealt_blocks(self) -> Blocks:
        """Return the units that are dealt, which are pieces of the blocks if the disk holds all of those."""
        assert self.blocks is not None
        if self.spill is None or self.spill.strands:
            return self.blocks
        return self.blocks.split(self.blocks.sizes // self.spill.piece_bytes)

    def arranged(self, drawing: Drawing, persistent: bool = True) -> Arrangement:
        if self.mode == "none":
            return self._in_order()
        if self.mode == "full" or self.blocks is None:
            return Permuted(self.count, drawing.key, 0 if self.blocks is None else self.memory, persistent)
        if self.spill is not None and self.spill.strands:
            return Strands(self.blocks, self.memory, drawing.lanes, drawing.cuts, drawing.key, self.spill)
        blocks = self.dealt_blocks()
        strata = blocks_in_window(blocks, self.memory, drawing.lanes)
        return Deck(blocks, self.memory, strata, drawing.cuts, drawing.key, self.spill)

    def _in_order(self) -> InOrder:
        """Return the unshuffled arrangement. A part of a mix may have less `memory` than an unshuffled window takes."""
        if self.blocks is None:
            return InOrder(self.count)
        edges = unshuffled_windows(self.blocks)
        if self.memory >= _UNSHUFFLED_BYTES or self.blocks.rows is not None:
            return InOrder(self.count, edges, _UNSHUFFLED_BYTES if self.blocks.rows is None else USUAL_MEMORY)
        inner = [edge for low, high in pairwise(edges) for edge in window_edges(self.blocks, low, high, self.memory)]
        return InOrder(self.count, edges, self.memory, inner)


@dataclass(frozen=True)
class Schedule:
    """One rank's share of an order."""

    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    lanes: int

    def steps(self, count: int, start: int = 0) -> Steps:
        return Steps(count, start, self.batch_size, self.world_size, self.drop_last)

    def fitted(self, order: Order, start: Position) -> Position:
        """Return a position that suits these ranks.

        In block mode, what is left is cut again if they cannot share the lanes.
        """
        if order.mode != "blocks":
            return start
        cuts = start.cuts or ((0, self.lanes),)
        if cuts[-1][1] % self.world_size:
            cuts = (*(cut for cut in cuts if cut[0] < start.row), (start.row, self.world_size))
        return replace(start, cuts=cuts)

    def plan(self, arrangement: Arrangement, start: Position, steps: Steps) -> PlacePlan:
        """Return the plan from a position that has been fitted."""
        return (BlockPlan if start.cuts else FullPlan)(arrangement, start, steps, self.rank)


def unshuffled_windows(blocks: Blocks) -> list[int]:
    """Return the rows at which to start a new window when reading in order."""
    if blocks.rows is None:
        return window_edges(blocks, 0, blocks.count, _UNSHUFFLED_BYTES)
    # Reordered rows may touch every block in each window, so these are few and large.
    return window_edges(Blocks.virtual(blocks.count, blocks.total // blocks.count), 0, blocks.count, USUAL_MEMORY)
