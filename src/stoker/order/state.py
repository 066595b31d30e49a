"""Where a loader is, and that place as JSON."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from stoker.arguments import integer
from stoker.errors import StateError

# Version 1 has the same keys, and counts positions in the orders of release 0.2.0.
VERSION = 2
DAMAGED = "the state is damaged; pass what Loader.state_dict() returned, unchanged"

# What a state must share with the loader that takes it, and how to say that it does not.
_IDENTITY = {
    # A state has this only if it reads tables that have versions.
    "tables": "the state is from version {saved} of the table, and this is version {now}; open it with version=",
    "rows": "the state is from {saved} rows, and this dataset has {now}",
    "files": "the state is from {saved} files, and this dataset has {now}",
    "data": "the state is from other data: the number of rows is the same, but their contents or order differ",
    "seed": "the state has seed={saved}, and this loader has seed={now}",
    "shuffle": "the state has the shuffle mode {saved!r}, and this loader has {now!r}",
    "memory": "the state has Shuffle(memory={saved}), and this loader has Shuffle(memory={now})",
    "blocks": "the data's blocks have changed, by other chunks, other columns or another Shuffle(disk=...)",
    # A state has these only if it counts batches by length or packed rows.
    "batching": "the state has the batching {saved}, and this loader has {now}",
    "lengths": "the sequences' lengths or the data's blocks have changed",
    # And this only if it is a stream's.
    "buffer": "the state is from a stream with buffer={saved}, and this one has buffer={now}",
}
_OPTIONAL = {"tables": None, "batching": "of so many rows", "lengths": None, "buffer": None}
# A difference that follows from another is not news.
_CAUSES = {
    "rows": ("tables",),
    "files": ("tables",),
    "data": ("tables", "rows", "files"),
    "memory": ("shuffle",),
    "buffer": ("rows", "shuffle"),
    "blocks": ("tables", "rows", "files", "data", "shuffle"),
    "lengths": ("rows", "files", "data", "shuffle", "memory", "blocks", "batching"),
}


@dataclass(frozen=True)
class Position:
    """`row` counts what all ranks have been given in this epoch. For `cuts`, see `places_of_lanes`."""

    epoch: int = 0
    row: int = 0
    cuts: tuple[tuple[int, int], ...] = ()
    strands: Any = None  # where the readers of a stream are


@dataclass(frozen=True)
class State:
    position: Position
    lanes: int | None  # that later epochs have, in block mode
    loop: int | None  # the epoch in which the running `for` began, if it runs through several


def encode(state: State, identity: Mapping[str, Any], version: int) -> dict[str, Any]:
    return {
        "version": version,
        "epoch": state.position.epoch,
        "position": state.position.row,
        "cuts": [list(cut) for cut in state.position.cuts],
        "lanes": state.lanes,
        "loop": state.loop,
        **identity,
    }


def decode(saved: Any, identity: Mapping[str, Any], most_lanes: int, count: Callable[[State], int]) -> State:
    """`count` gives the positions in a state's epoch."""
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise StateError(f"{reprlib.repr(saved)} is not a loader's state; pass what Loader.state_dict() returned")
    if saved["version"] not in (1, VERSION):
        raise StateError(
            f"the state has version {reprlib.repr(saved['version'])}, and this Stoker reads {VERSION}; upgrade it"
        )
    damaged = StateError(DAMAGED)
    saved, identity = {**_OPTIONAL, **saved}, {**_OPTIONAL, **identity}
    try:
        cuts = tuple((_whole(row), _whole(lanes)) for row, lanes in saved["cuts"])
        position = Position(_whole(saved["epoch"]), _whole(saved["position"]), cuts)
        lanes, loop = (None if saved[name] is None else _whole(saved[name]) for name in ("lanes", "loop"))
        changed = [name for name in _IDENTITY if saved[name] != identity[name]]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged from error
    if any(isinstance(saved[name], list | tuple | Mapping) for name in changed):
        raise damaged
    if changed:
        news = [name for name in changed if not set(_CAUSES.get(name, ())) & set(changed)]
        reasons = "; ".join(_IDENTITY[name].format(saved=saved[name], now=identity[name]) for name in news)
        raise StateError(
            f"{reasons}. Build the loader as it was, or skip load_state_dict and go on from the next epoch "
            f"with set_epoch({position.epoch + (position.row > 0)})"
        )
    rows = [*(row for row, _ in cuts), position.row]
    if (
        bool(cuts) != (identity["shuffle"] == "blocks" and position.row > 0)
        or (cuts and rows[0] != 0)
        or any(before >= after for before, after in pairwise(rows))
        or not all(1 <= many <= most_lanes for many in (*(many for _, many in cuts), 1 if lanes is None else lanes))
        or (position.row and position.row > count(State(position, lanes, loop)))
    ):
        raise damaged
    return State(position, lanes, loop)


def _whole(value: Any) -> int:
    return integer("each number of a state", value, 0)
