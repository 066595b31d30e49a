"""The user's options for a shuffle, and how large a window they give on some blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from stoker import arguments
from stoker.order.arrangements import Spill
from stoker.order.blocks import VIRTUAL_BYTES, Blocks

MOST_LANES = 1 << 20
USUAL_MEMORY, MOST_MEMORY = 256 << 20, 1 << 30
# A window draws from so many stretches of the data.
STRATA = 128
# A window whose size the user chose keeps its blocks whole as long as it holds so many.
_FEWEST_WHOLE = 4
_PIECE_ROWS = 4


@dataclass(frozen=True, init=False)
class Shuffle:
    """How to shuffle, where the defaults of `shuffle=True` do not suit.

        data = stoker.open("train/*.parquet")
        loader = stoker.Loader(data, 256, shuffle=stoker.Shuffle(memory="2GiB"))

    `memory` is the size of one lane's window, of which two are held. By default it is 256 MiB, and grows with the
    data's blocks up to 1 GiB. Blocks that are too large to mix in it are decoded to the cache folder, of which a lane
    takes at most `disk`; with 0 they are dealt whole. `mode` is "full" or "blocks", and by default follows from the
    data's layout. `lanes` is how many streams of blocks the ranks share, by default one for each rank of the first run.
    """

    memory: int | None
    mode: Literal["full", "blocks"] | None
    lanes: int | None
    disk: int | None
    # A part of a mix has only its share of these two.
    _most_memory: int = field(default=MOST_MEMORY, repr=False)
    _strata: int = field(default=STRATA, repr=False)

    def __init__(
        self,
        memory: int | str | None = None,
        *,
        mode: Literal["full", "blocks"] | None = None,
        lanes: int | None = None,
        disk: int | str | None = None,
    ) -> None:
        arguments.one_of("mode", mode, ("full", "blocks", None))
        if lanes is not None and arguments.integer("lanes", lanes, 1) > MOST_LANES:
            raise ValueError(f"lanes must be at most {MOST_LANES:,}, not {lanes:,}; one a rank is usual")
        vars(self).update(
            memory=None if memory is None else arguments.byte_size("memory", memory),
            mode=mode,
            lanes=None if lanes is None else int(lanes),
            disk=None if disk is None else _size_or_zero(disk),
        )

    def _changed(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other


def _size_or_zero(disk: int | str) -> int:
    if isinstance(disk, str):
        return 0 if re.fullmatch(r"\s*0+\s*[a-zA-Z]*\s*", disk) else arguments.byte_size("disk", disk)
    return arguments.integer("disk", disk, 0)


def budgets(shuffle: Shuffle) -> list[int]:
    """Return the amounts of memory that the parts of a mix may share, from the least."""
    if shuffle.memory is not None:
        return [shuffle.memory]
    return sorted({min(size, shuffle._most_memory) for size in (USUAL_MEMORY, 2 * USUAL_MEMORY, MOST_MEMORY)})


def share_of(shuffle: Shuffle, memory: int, weight: float, parts: int) -> Shuffle:
    """Return the shuffle of one of a mix's parts, which gives the fraction `weight` of its rows."""
    return shuffle._changed(
        memory=shuffle.memory and memory,
        disk=shuffle.disk and max(shuffle.disk // parts, 1),
        _most_memory=memory,
        # The parts' strata add up, but are not spread as evenly as one dataset's.
        _strata=min(max(round(2 * weight * shuffle._strata), 2 * _FEWEST_WHOLE), shuffle._strata),
    )


def saved_share(shuffle: Shuffle) -> list[int | None]:
    """Return what a state needs to give a part of a mix the same order again, whatever the other parts are then."""
    return [shuffle.memory, shuffle.disk, shuffle._most_memory, shuffle._strata]


def loaded_share(shuffle: Shuffle, saved: Sequence[int | None]) -> Shuffle:
    return shuffle._changed(**dict(zip(("memory", "disk", "_most_memory", "_strata"), saved, strict=True)))


def enough_strata(shuffle: Shuffle) -> int:
    """Return the fewest strata that mix well: 96 give 100 sorted classes 95% of a true shuffle's entropy."""
    return shuffle._strata * 3 // 4


class Sizing(NamedTuple):
    memory: int
    spill: Spill | None = None


def size_window(blocks: Blocks, shuffle: Shuffle) -> Sizing:
    """Choose the cheapest way for a window to draw from enough strata: as it is, by growing, or through the disk."""
    shuffle = shuffle._changed(_strata=min(shuffle._strata, blocks.strata or STRATA))
    usual, strata, total = budgets(shuffle)[0], shuffle._strata, blocks.total
    # Blocks of a row or two are mixed by their dealing alone.
    if total <= usual or blocks.count <= 2 * len(blocks):
        return Sizing(usual)
    memory, most, count = usual, shuffle.memory or shuffle._most_memory, max(total // blocks.typical, 1)
    if count // -(-total // usual) < strata:
        windows = max(count // strata, 1)
        # Windows end on the edges of blocks, so each needs room for one more than its share.
        memory = min(max(-(-total // windows) + blocks.typical * (windows > 1), usual), most)
    whole = count // -(-total // memory)
    if total <= memory or whole >= (
        enough_strata(shuffle) if shuffle.memory is None or shuffle.disk else _FEWEST_WHOLE
    ):
        return Sizing(memory)
    piece = max(usual // (2 * strata), VIRTUAL_BYTES, 2 * blocks.overlap, _PIECE_ROWS * total // blocks.count)
    disk = 2 * strata * blocks.typical if shuffle.disk is None else shuffle.disk
    strands = 0 if total <= disk else min(disk // (2 * blocks.typical), strata)
    memory_in_pieces = min(max(piece * strata, usual), most)
    # The piece of each strand brings its overlap along, and half of the window must be left for the rows themselves.
    strands = min(strands, max(memory_in_pieces // max(2 * blocks.overlap, 1), 1))
    if blocks.typical < 2 * piece or (total > disk and strands <= whole):
        return Sizing(memory)
    return Sizing(memory_in_pieces, Spill(piece, strands, disk / total, shuffle.disk is not None))
