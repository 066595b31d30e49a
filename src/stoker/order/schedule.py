"""From the data's layout and the loader's options to a plan for any epoch and rank."""

from dataclasses import dataclass, replace
from typing import Literal

from stoker import arguments
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.plans import BlockPlan, FullPlan, Plan
from stoker.order.state import Position
from stoker.order.steps import Steps
from stoker.order.windows import Deck, window_edges

MOST_LANES = 1 << 20
# Unshuffled windows only keep a block from being decoded twice, and small ones start sooner.
_UNSHUFFLED_BYTES = 32 << 20


@dataclass(frozen=True, init=False)
class Shuffle:
    """How to shuffle.

    `memory` is the size of one lane's window, of which two are held. `mode` is "full" or "blocks", and by
    default follows from the data's layout. `lanes` is how many streams of blocks the ranks share, by default
    one for each rank of the first run.
    """

    memory: int
    mode: Literal["full", "blocks"] | None
    lanes: int | None

    def __init__(
        self, memory: int | str = "256MiB", *, mode: Literal["full", "blocks"] | None = None, lanes: int | None = None
    ) -> None:
        arguments.one_of("mode", mode, ("full", "blocks", None))
        if lanes is not None and arguments.integer("lanes", lanes, 1) > MOST_LANES:
            raise ValueError(f"lanes must be at most {MOST_LANES:,}, not {lanes:,}; one a rank is usual")
        object.__setattr__(self, "memory", arguments.byte_size("memory", memory))
        object.__setattr__(self, "mode", mode)
        object.__setattr__(self, "lanes", None if lanes is None else int(lanes))


@dataclass(frozen=True)
class Order:
    """The order of a dataset's rows. `blocks` is None where rows are read as they are needed."""

    count: int
    mode: Literal["none", "full", "blocks"]
    reason: str
    blocks: Blocks | None = None
    memory: int = Shuffle().memory


@dataclass(frozen=True)
class Schedule:
    """One rank's share of an order."""

    seed: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    lanes: int

    def steps(self, count: int, start: int = 0) -> Steps:
        return Steps(count, start, self.batch_size, self.world_size, self.drop_last)

    def plan(self, order: Order, start: Position) -> Plan:
        steps, epoch_key = self.steps(order.count, start.row), key(self.seed, start.epoch)
        if order.mode == "blocks":
            assert order.blocks is not None
            start = self._fitted(start)
            deck = Deck(order.blocks, order.memory, start.cuts[0][1], epoch_key)
            return BlockPlan(start, steps, self.rank, order.count, deck)
        plan = FullPlan(start, steps, self.rank, order.count, epoch_key if order.mode == "full" else None)
        if order.blocks is not None and steps.count:
            if order.mode == "full":
                plan.hold_everything()
            else:
                plan.hold_in_turn(unshuffled_windows(order.blocks))
        return plan

    def _fitted(self, start: Position) -> Position:
        """Cuts what is left again, one lane a rank, if the ranks cannot share the lanes."""
        cuts = start.cuts or ((0, self.lanes),)
        if cuts[-1][1] % self.world_size:
            cuts = (*(cut for cut in cuts if cut[0] < start.row), (start.row, self.world_size))
        return replace(start, cuts=cuts)


def unshuffled_windows(blocks: Blocks) -> list[int]:
    """The rows at which to start a new window when reading in order."""
    if blocks.rows is None:
        return window_edges(blocks, 0, blocks.count, _UNSHUFFLED_BYTES)
    # Reordered rows may touch every block in each window, so these are few and large.
    return window_edges(Blocks.virtual(blocks.count, blocks.total // blocks.count), 0, blocks.count, Order.memory)
